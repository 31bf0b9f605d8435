"""The commands."""

import json
import os
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import unshard
from unshard.cli import arguments as take
from unshard.cli.arguments import given_options
from unshard.errors import UsageError
lazy from unshard.cli import display, project, running, stages
lazy from unshard.pipeline.params import FILE, Params
lazy from unshard.watching.status import of_all_models
lazy from unshard.weights import schema_check

# Typer's boxed help would show each switch as if it took a <bool>.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"unshard {unshard.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool,
        Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Show the version.",
        ),
    ] = False,
) -> None:
    """Convert NeMo, Megatron and T5X checkpoints to Transformers, and prove the result."""


@app.command()
def run(
    context: typer.Context,
    source: Annotated[
        str | None,
        Argument(
            metavar="[SOURCE]", help=take.SOURCE_HELP, show_default="every model in params.yaml"
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="In the registry.", show_default="the source's name")
    ] = None,
    out: Annotated[
        str | None, Option(help="The output folder.", show_default="under models/")
    ] = None,
    tokenizer: take.Tokenizer = None,
    no_tokenizer: take.NoTokenizer = False,
    no_parity: take.NoParity = False,
    dtype: take.Dtype = None,
    encoder_only: take.EncoderOnly = False,
    max_shard_size: take.MaxShardSize = None,
    device: take.Device = None,
    overwrite: take.Overwrite = False,
    set: take.Set = None,
    ignore_settings: take.IgnoreSettings = None,
    base: take.Base = None,
    adapter: take.Adapter = False,
    expect: take.Expect = None,
) -> None:
    """Convert, prove, evaluate and register in MLflow, as a Prefect flow."""
    raise typer.Exit(running.run(source, name, out, given_options(context)))


@app.command()
def convert(
    context: typer.Context,
    source: take.Source,
    out: Annotated[str, Argument(metavar="OUT", help="The Transformers folder to create.")],
    tokenizer: take.Tokenizer = None,
    no_tokenizer: take.NoTokenizer = False,
    no_parity: take.NoParity = False,
    dtype: take.Dtype = None,
    encoder_only: take.EncoderOnly = False,
    max_shard_size: take.MaxShardSize = None,
    device: take.Device = None,
    overwrite: take.Overwrite = False,
    set: take.Set = None,
    ignore_settings: take.IgnoreSettings = None,
    base: take.Base = None,
    adapter: take.Adapter = False,
    expect: take.Expect = None,
    given_config: Annotated[str | None, Option(hidden=True)] = None,
    given_sizes: Annotated[list[str] | None, Option("--given-size", hidden=True)] = None,
    fallback_tokenizer: Annotated[str | None, Option(hidden=True)] = None,
    tokenizer_optional: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Convert and prove, without Prefect and MLflow."""
    with schema_check.started_early(), display.showing_progress():
        result = unshard.convert(source, out, **_with_params(context))
    display.show_result(result, source)


@app.command()
def inspect(
    context: typer.Context,
    source: take.Source,
    as_json: take.Json = False,
    tokenizer: take.Tokenizer = None,
    no_tokenizer: take.NoTokenizer = False,
    dtype: take.Dtype = None,
    encoder_only: take.EncoderOnly = False,
    set: take.Set = None,
    ignore_settings: take.IgnoreSettings = None,
    base: take.Base = None,
    adapter: take.Adapter = False,
) -> None:
    """Show what a checkpoint is and what it would become. Reads no weights."""
    found = unshard.inspect(source, **given_options(context))
    if as_json:
        typer.echo(json.dumps(vars(found), indent=2))
    else:
        display.show_inspection(found)


@app.command()
def verify(
    context: typer.Context,
    source: take.Source,
    out: Annotated[
        str, Argument(metavar="OUT", help="Any Transformers folder. It is not changed.")
    ],
    tokenizer: take.Tokenizer = None,
    no_tokenizer: take.NoTokenizer = False,
    dtype: Annotated[str | None, Option(hidden=True)] = None,  # the folder's files tell it
    encoder_only: take.EncoderOnly = False,
    device: take.Device = None,
    set: take.Set = None,
    ignore_settings: take.IgnoreSettings = None,
    base: take.Base = None,
    adapter: take.Adapter = False,
    expect: take.Expect = None,
) -> None:
    """Prove that a Transformers folder computes what a checkpoint computes."""
    options = _with_params(context)
    with display.showing_progress():
        verdict = unshard.verify(source, out, **options)
    display.show_verdict(verdict)


@app.command()
def evaluate(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A Transformers or PEFT folder.")],
    text: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="A record a line: plain text, or JSON with text, messages, or input and target.",
            show_default="evaluate.text in params.yaml",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Score only the first tokens.", show_default="all")
    ] = None,
    as_json: take.Json = False,
    device: take.Device = None,
    base: Annotated[
        str | None, Option(metavar="FOLDER", help="The Transformers folder under an adapter.")
    ] = None,
) -> None:
    """Give a folder's mean token loss on your text."""
    params = Params()
    listed = params.evaluate()
    if not (text := text or listed.text):
        raise UsageError(f"Give --text FILE, or set evaluate.text in {FILE}.")
    max_tokens = listed.max_tokens if max_tokens is None else max_tokens
    device = params.options({"device": device}).device
    with display.showing_progress():
        found = unshard.evaluate(folder, text, max_tokens=max_tokens, device=device, base=base)
    if as_json:
        typer.echo(json.dumps(vars(found), indent=2))
    else:
        display.show_evaluation(found)


class Stage(StrEnum):
    IDENTIFY = "identify"
    BUILD = "build"
    PARITY = "parity"
    EVALUATE = "evaluate"
    REGISTER = "register"


# The dvc.yaml that 0.1.0 wrote appends the model's options, and has no --model.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def step(
    stage: Stage,
    model: Annotated[
        str | None,
        Option(
            help="A model in params.yaml, or a stage such as build@NAME.",
            show_default="the DVC stage's",
        ),
    ] = None,
) -> None:
    """Run one DVC stage of one model in params.yaml."""
    name = (model or os.environ.get("DVC_STAGE", "")).rpartition("@")[2]
    if not name:
        raise UsageError("Outside a DVC stage, name the model with --model.")
    with schema_check.started_early() if stage is Stage.BUILD else nullcontext():
        stages.run(stage, name)


@app.command()
def init(
    source: Annotated[
        str | None, Argument(metavar="[SOURCE]", help="A first checkpoint to list in params.yaml.")
    ] = None,
    name: Annotated[str | None, Option(help="Its name.", show_default="the source's name")] = None,
    base: take.Base = None,
    adapter: take.Adapter = False,
) -> None:
    """Write params.yaml, dvc.yaml and prefect.yaml here, and set DVC up."""
    project.set_up(Path.cwd(), source, name, {"base": base, "adapter": adapter})


@app.command()
def serve(
    once: Annotated[
        bool, Option("--once", help="Take one look, then exit: for cron and Slurm.")
    ] = False,
) -> None:
    """Watch the runs in params.yaml on a schedule, and listen for events."""
    if once:
        raise typer.Exit(running.look_once())
    running.serve()


@app.command()
def status(as_json: take.Json = False) -> None:
    """Show every step of every model: its outcome, version, aliases and loss."""
    statuses = of_all_models(Params())
    if as_json:
        typer.echo(json.dumps(list(map(vars, statuses)), indent=2))
    else:
        display.show_statuses(statuses)


@app.command()
def ui() -> None:
    """Serve the MLflow and Prefect pages on this machine."""
    running.show_pages()


def _with_params(context: typer.Context) -> dict[str, Any]:
    return vars(Params().options(given_options(context)))
