"""Progress on stderr, and results on stdout."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import typer
from rich.filesize import decimal
lazy from rich import progress as bars
lazy from rich.console import Console

from unshard.evaluation.result import Evaluation
from unshard.parity.verdict import PROOFS, Verdict
from unshard.pipeline import progress
from unshard.privacy import printable, without_credentials

if TYPE_CHECKING:
    from unshard.pipeline.api import Inspection
    from unshard.pipeline.record import Description
    from unshard.pipeline.release import Result
    from unshard.registry.outcomes import StepStatus

Rows = list[tuple[str, str]]
_DOING = {
    "prefect": "Starting Prefect",
    "load": "Reading the checkpoint",
    "config": "Choosing the class and its config",
    "waiting": "Waiting for another run at the same OUT",
    "download": "Downloading the weights",
    "remap": "Writing the weights",
    "tokenizer": "Writing the tokenizer and the record",
    "parity": "Proving parity",
    "evaluate": "Evaluating",
    "register": "Registering in MLflow",
}


@contextmanager
def showing_progress() -> Iterator[None]:
    with progress.listening(_ProgressLines()) if not sys.stderr.isatty() else _progress_bars():
        yield


class _ProgressLines:
    """For logs: a line when a step starts, and one for each quarter of it."""

    def __init__(self) -> None:
        self._last, self._start = ("", 0), time.monotonic()

    def __call__(self, step: str, done: float) -> None:
        quarter = (step, int(done * 4))
        if quarter != self._last and done < 1:
            line = f"[{time.monotonic() - self._start:5.1f} s] {_DOING[step]}"
            print(f"{line}: {done:.0%}" if quarter[1] else line, file=sys.stderr, flush=True)
        self._last = quarter


@contextmanager
def _progress_bars() -> Iterator[None]:
    columns = (
        bars.SpinnerColumn(finished_text="[green]✓"),
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as display:
        running: dict[str, bars.TaskID] = {}

        def update(step: str, done: float) -> None:
            if step not in running:
                running[step] = display.add_task(_DOING[step], total=None)
            if done:
                display.update(
                    running.pop(step) if done == 1 else running[step], completed=done, total=1
                )

        with progress.listening(update):
            yield


def show_result(result: Result, source: str) -> None:
    rows, version = _about(result.record) + _parity(result.verdict), result.version
    rows += [_loss(result.evaluation)] if result.evaluation else []
    rows.append(("Folder", result.out + (" (already there)" if result.reused else "")))
    rows.append(("Report", f"{result.out}/conversion/report.html"))
    if version:
        marks = [f"alias {alias}" for alias in version.aliases]
        marks += [] if version.is_new else ["already there"]
        rows.append(("Registered", version.uri + (f" ({', '.join(marks)})" if marks else "")))
    rows += [("Note", note) for note in (*result.record.notes, *result.notes)]
    if result.verdict.proof == "none":
        advice = shlex.join(["unshard", "verify", without_credentials(source), result.out])
        advice += " --base BASE" * bool(result.record.base)
    elif version:
        advice = f"mlflow.pyfunc.load_model({version.uri!r}), or browse with `unshard ui`"
    elif result.record.is_adapter:
        advice = f"peft.PeftModel.from_pretrained(converted_base, {result.out!r})"
    else:
        advice = f"transformers.{result.record.architecture}.from_pretrained({result.out!r})"
    _print([*rows, ("Next", advice)])


def show_verdict(verdict: Verdict) -> None:
    _print(_parity(verdict) + [("Note", note) for note in verdict.notes])


def show_evaluation(found: Evaluation) -> None:
    _print([_loss(found), *(("Note", note) for note in found.notes)])


def _loss(found: Evaluation) -> tuple[str, str]:
    return "Loss", f"{found.loss:.4f} nats for each of {found.tokens:,} tokens"


def show_statuses(statuses: list[StepStatus]) -> None:
    if not statuses:
        print("No model has been registered, and params.yaml lists none.")
        return
    table = [("Model", "Step", "Version", "Loss", "Aliases", "Outcome")]
    for one in statuses:
        aliases = (alias + " (pinned)" * (alias in one.pinned) for alias in one.aliases)
        step = PurePosixPath(one.source or "-").name if one.step is None else str(one.step)
        loss = "-" if one.loss is None else f"{one.loss:.4f}"
        outcome = one.outcome + (f": {' '.join(one.cause.split())}" if one.cause else "")
        table.append(
            (one.model, step, str(one.version or "-"), loss, ", ".join(aliases) or "-", outcome)
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        line = printable("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
        typer.echo(typer.style(line, bold=True) if row is table[0] else line)


def show_inspection(found: Inspection) -> None:
    rows = _about(found) + [("Note", note) for note in found.notes]
    _print(rows)
    print()
    values = {key: json.dumps(value) for key, value in found.config.items()}
    _print([(key, f"{value:<12}  {found.origins[key]}") for key, value in values.items()])


def _about(about: Description) -> Rows:
    rows = [
        ("Source", about.source_format + ("" if about.step is None else f", step {about.step}")),
        *([("Base", about.base)] if about.base else []),
        (
            "Adapter" if about.is_adapter else "Model",
            f"{'for ' * about.is_adapter}{about.architecture}, {about.parameters:,} parameters in "
            f"{about.dtype}, {decimal(about.weight_bytes)}",
        ),
    ]
    if about.unknown_settings:
        rows.append(
            ("Ignored", "settings that unshard does not know: " + ", ".join(about.unknown_settings))
        )
    return rows


def _parity(verdict: Verdict) -> Rows:
    if verdict.proof == "none":
        return [("Parity", "not checked, so this model is unproven")]
    checks = f"{len(verdict.checks)} checks on {verdict.device}"
    rows = [
        ("Parity", f"passed: it {PROOFS[verdict.proof]}"),
        ("Largest error", f"{verdict.largest_error:.1e} (relative), in {checks}"),
    ]
    if loss := verdict.rounding_loss:
        cost = f"moves the output by {loss['relative_error']:.1e}"
        if "mean_kl" in loss:
            cost += f"; top-1 agreement {loss['top1_agreement']:.1%}, mean KL {loss['mean_kl']:.1e}"
        rows.append(("Rounding", cost))
    return rows


def _print(rows: Rows) -> None:
    """Plain lines that never wrap, so that paths can be copied and searched for."""
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        typer.echo(f"{typer.style(label.ljust(width), bold=True)}  {printable(text)}")
