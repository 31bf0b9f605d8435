"""The source's tokenizer, its special ids, and how many embedding rows belong to it."""

from dataclasses import dataclass, replace
from typing import Any

from unshard.containers.inputs import Inputs
from unshard.errors import Refusal
from unshard.pipeline.options import Options
from unshard.sources.checkpoint import Checkpoint, TokenizerSource
from unshard.tokenizer import files
from unshard.tokenizer.export import SourceTokenizer

LARGEST_TENSOR_PARALLEL = 16
SPARE_ROWS = 0.02  # models such as Qwen keep about this share of rows beyond their tokenizer


@dataclass(frozen=True)
class SpecialIds:
    bos: int | None
    eos: int | None
    pad: int | None
    decoder_start: int | None
    stops: list[int]
    origin: str


def open_tokenizer(
    source: TokenizerSource, options: Options, inputs: Inputs, required: bool
) -> SourceTokenizer | None:
    """Also with --no-tokenizer, since a packed vocabulary tells the padding and the special ids."""
    try:
        vocabulary = files.open_vocabulary(source, options.tokenizer, inputs)
        if vocabulary is None and options.fallback_tokenizer and not options.no_tokenizer:
            vocabulary = files.open_vocabulary(source, options.fallback_tokenizer, inputs)
        if vocabulary is None and required:
            raise files.missing(source)
        given = (
            vocabulary and options.tokenizer and vocabulary.carried.chat_templates.get("default")
        )
        if vocabulary and given and source.chat_template not in (None, given):
            source = replace(source, chat_template=None)
            vocabulary.carried.notes.append(
                "The given tokenizer's chat template replaces the one in the training settings."
            )
        return SourceTokenizer(vocabulary, source) if vocabulary else None
    except Refusal:
        if options.no_tokenizer:
            return None
        raise


def special_ids(
    source: TokenizerSource, tokenizer: SourceTokenizer | None, given: dict[str, Any]
) -> SpecialIds:
    roles = ("bos", "eos", "pad")
    ids: dict[str, Any] = dict(source.default_ids)
    stops = _stops(source.generation)
    origin = "the framework's default" if ids else "unknown without a tokenizer"
    if tokenizer:
        vocabulary, origin = tokenizer.vocabulary, "the tokenizer"
        ids = {role: vocabulary.role_id(role) for role in roles}
        stops += _stops(vocabulary.carried.generation) + vocabulary.stop_ids
    elif not ids and given:
        ids, origin = (
            {role: given.get(f"{role}_token_id") for role in roles},
            "the given config.json",
        )
    if ids.get("eos") is not None and ids["eos"] not in stops:
        stops.insert(0, ids["eos"])
    start = ids.get(source.decoder_start or "")
    return SpecialIds(
        ids.get("bos"), ids.get("eos"), ids.get("pad"), start, list(dict.fromkeys(stops)), origin
    )


def generation_config(
    source: TokenizerSource, tokenizer: SourceTokenizer | None, ids: SpecialIds
) -> dict[str, Any]:
    """The special ids, and whatever defaults came with the checkpoint or the tokenizer."""
    given = source.generation | (tokenizer.vocabulary.carried.generation if tokenizer else {})
    own = {
        "bos_token_id": ids.bos,
        "eos_token_id": ids.stops if len(ids.stops) > 1 else next(iter(ids.stops), None),
        "pad_token_id": ids.pad,
        "decoder_start_token_id": ids.decoder_start,
    }
    config = {key: value for key, value in own.items() if value is not None}
    return config | {
        key: value
        for key, value in sorted(given.items())
        if key not in (*config, "transformers_version") and not key.startswith("_")
    }


def _stops(generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id")
    stops = [i for i in (ids if isinstance(ids, list) else [ids]) if i is not None]
    if not all(type(stop) is int for stop in stops):
        raise Refusal(f"eos_token_id in the generation config is {ids!r}. It has to hold ids.")
    return stops


def rows_to_keep(
    checkpoint: Checkpoint, tokenizer: SourceTokenizer | None, is_users: bool, notes: list[str]
) -> tuple[int, str]:
    """With the origin of that number."""
    stored, padding = checkpoint.embedding_rows, checkpoint.padding
    size = tokenizer.vocabulary.size if tokenizer else 0
    limit = min(stored, (padding and padding.outright) or stored)
    if size > limit:
        raise Refusal(
            f"The tokenizer has {size:,} ids, and the model only {limit:,} embedding rows. They do "
            "not belong together."
        )
    if padding is None:
        return stored, "the rows of the embedding"
    if padding.outright:
        if padding.outright > stored:
            raise Refusal(
                f"{padding.setting} is {padding.outright:,}, but {stored:,} rows are stored."
            )
        return padding.outright, f"set outright: {padding.setting} = {padding.outright}"
    if not tokenizer:
        notes.append(
            "Without a tokenizer, any padding rows of the vocabulary are unknown, and were kept."
        )
        return stored, "the rows of the embedding"

    # The settings may name another tensor-parallel size than the weights were saved with.
    multiples = (padding.multiple * ranks for ranks in range(1, LARGEST_TENSOR_PARALLEL + 1))
    if stored == size or any(stored == -(-size // multiple) * multiple for multiple in multiples):
        return size, f"the tokenizer's size; {stored - size} rows of padding were cut off"
    gap = f"Padding the tokenizer's {size:,} ids does not give the embedding's {stored:,} rows."
    if is_users and stored - size > SPARE_ROWS * stored:
        raise Refusal(
            f"{gap} It seems to be another tokenizer. If it is the right one, pass "
            f"--set {padding.setting}={stored}."
        )
    notes.append(f"{gap} The size must have been set outright, so all rows were kept.")
    return stored, "the rows of the embedding"
