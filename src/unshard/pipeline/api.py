"""The Python API. Its keyword options are those of a model in params.yaml."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from unshard.containers.documents import read_typed_json
from unshard.containers.place import is_remote, local_path, open_place
from unshard.errors import Refusal
from unshard.evaluation.result import Evaluation
from unshard.parity.verdict import Verdict
from unshard.pipeline.options import Options
from unshard.pipeline.planning import load, open_source, plan
from unshard.pipeline.record import Description
from unshard.tokenizer import files
from unshard.weights import copies
lazy from unshard.evaluation import text as texts
lazy from unshard.pipeline import loss, proof, written
lazy from unshard.pipeline.conversion import Steps
lazy from unshard.pipeline.destination import open_destination
lazy from unshard.pipeline.release import Result

__all__ = [
    "Evaluation",
    "Inspection",
    "Result",
    "Verdict",
    "convert",
    "evaluate",
    "inspect",
    "verify",
]

Address = str | os.PathLike[str]


class Keywords(TypedDict, total=False):
    tokenizer: Address | None
    no_tokenizer: bool
    no_parity: bool
    dtype: str | None
    encoder_only: bool
    max_shard_size: str | int
    device: str
    tolerance: float
    overwrite: bool
    expect: Address | None
    set: dict[str, Any]
    ignore_settings: list[str]
    base: Address | None
    adapter: bool


@dataclass(frozen=True, kw_only=True)
class Inspection(Description):
    config: dict[str, Any]
    origins: dict[str, str]  # where each config value comes from


def convert(source: Address, out: Address, **options: Unpack[Keywords]) -> Result:
    """Converts SOURCE, proves the result, and only then puts it at OUT.

    Raises `Refusal` for a source that is unsupported, ambiguous or damaged, `ParityFailure` if
    the result computes something else, and `UsageError` for options that make no sense.
    """
    return Steps().run(os.fspath(source), os.fspath(out), _options(options), Path.cwd())


def inspect(source: Address, **options: Unpack[Keywords]) -> Inspection:
    """Tells what SOURCE is and what it would become, without reading its weights."""
    planned = plan(load(open_source(os.fspath(source)), _options(options)), needs_tokenizer=False)
    description = planned.description
    if not (planned.target.tokenizer or planned.options.no_tokenizer):
        advice = str(files.missing(planned.checkpoint.tokenizer))
        description = replace(description, notes=[advice, *description.notes])
    return Inspection(
        **vars(description), config=planned.target.config, origins=planned.target.origins
    )


def verify(source: Address, out: Address, **options: Unpack[Keywords]) -> Verdict:
    """Proves any Transformers folder against SOURCE, and changes nothing in it.

    Raises `ParityFailure` if they differ. Its `report` is then a page beside OUT.
    """
    address, folder = os.fspath(out), open_place(out)
    is_adapter = written.is_adapter(folder)
    config = {} if is_adapter else read_typed_json(folder / "config.json")
    is_encoder = "EncoderModel" in str(config.get("architectures"))
    chosen = replace(_options(options), no_parity=False, adapter=is_adapter)
    chosen = replace(chosen, encoder_only=chosen.encoder_only or is_encoder)
    beside = None if is_remote(address) else local_path(address).resolve().parent
    near = beside if beside and os.access(beside, os.W_OK) else None
    planned = plan(
        load(open_source(os.fspath(source), near), chosen), written.has_tokenizer(folder)
    )
    copies.require_equal(planned.target.plan.copies)
    verdict = proof.judge(planned, folder)
    planned.source.inputs.require_unchanged()
    report = open_destination(address, Path.cwd()).failed_report
    proof.require_pass(planned, folder.name, verdict, report)
    return verdict


def evaluate(
    folder: Address,
    text: Address,
    *,
    max_tokens: int | None = None,
    device: str = "auto",
    base: Address | None = None,
) -> Evaluation:
    """The mean token loss of a Transformers folder on a file of text, or on its first tokens.

    `base` is the Transformers folder under a PEFT folder.
    """
    place, device = open_place(folder), Options(device=device).device
    if written.is_adapter(place) != bool(base):
        raise Refusal(
            f"{place} is a whole model, so it takes no --base."
            if base
            else f"{place} is an adapter. Pass --base with the Transformers folder under it."
        )
    if base and written.is_adapter(open_place(base)):
        raise Refusal(f"--base: {base} is an adapter itself, and no whole model.")
    under = written.weights(open_place(base)) if base else None
    return loss.measure(place, under, texts.read(open_place(text), max_tokens), device)


def _options(keywords: Any) -> Options:
    return Options(**keywords)
