"""What lies between text and the model: the tokenizer, and where generation starts and stops."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import transformers

from unshard.parity.comparison import Comparison

TOKENIZER, SPECIAL_IDS = "the tokenizer", "the special token ids"


@dataclass(frozen=True)
class SourceText:
    """What the source says. Whatever is empty is unknown, and goes unchecked."""

    vocabulary_size: int | None = None
    eos: int | None = None
    stop_ids: list[int] = field(default_factory=list)
    decoder_start: int | None = None
    samples: list[tuple[str, list[int]]] = field(default_factory=list)
    before: list[int] = field(default_factory=list)  # what is put around a text's ids
    after: list[int] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)


def check_special_ids(
    comparison: Comparison, source: SourceText, generation_config: dict[str, Any] | None
) -> None:
    if not comparison.reference.model.head:
        return
    try:
        transformers.GenerationConfig(**deepcopy(generation_config or {}))
    except (ValueError, TypeError) as error:
        comparison.state(SPECIAL_IDS, "generation_config.json", f"it does not load ({error})"[:300])
    config = comparison.candidate.config.to_dict()
    # generate() reads generation_config.json, and config.json only where that file is missing.
    decisive = config if generation_config is None else generation_config
    for values, file in [(config, "config.json"), (generation_config, "generation_config.json")]:
        if values is not None:
            faults = _id_faults(values, source, values is decisive)
            comparison.state(
                SPECIAL_IDS, f"eos and the decoder's start in {file}", next(faults, "")
            )


def _id_faults(values: dict[str, Any], source: SourceText, is_decisive: bool) -> Iterator[str]:
    eos, start = values.get("eos_token_id"), values.get("decoder_start_token_id")
    stops = eos if isinstance(eos, list) else [] if eos is None else [eos]
    lacks_eos = is_decisive and source.eos not in stops
    if source.eos is not None and (lacks_eos or any(stop not in source.stop_ids for stop in stops)):
        yield f"eos_token_id is {eos}, where the source stops on {source.stop_ids}"
    if source.decoder_start not in (None, start) and (is_decisive or start is not None):
        yield f"decoder_start_token_id is {start}, and the source's is {source.decoder_start}"


def check_tokenizer(comparison: Comparison, source: SourceText, folder: Path) -> Any:
    """Returns the tokenizer as users will load it, if it is right."""
    generic: Any = transformers.PreTrainedTokenizerFast
    file = folder / "tokenizer.json"
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Version 5's classes rebuild parts of the file. Version 4 and servers take it as it is.
        plain = (
            generic(tokenizer_file=str(file))
            if type(tokenizer) is not generic and file.exists()
            else None
        )
    except Exception as error:
        comparison.state(TOKENIZER, "loading", f"it does not load ({type(error).__name__})")
        return None
    probes = {
        "every token's id": _misplaced(tokenizer, source),
        f"{len(source.samples)} awkward texts": _misread(tokenizer, source),
        "its special tokens": _wrong_specials(tokenizer, source),
    }
    if plain is not None:
        probes["the same texts, by tokenizer.json alone"] = _misread(plain, source)
    faults = {probe: next(found, "") for probe, found in probes.items()}
    for probe, fault in faults.items():
        comparison.state(TOKENIZER, probe, fault)
    return None if any(faults.values()) else tokenizer


def _misplaced(tokenizer: Any, source: SourceText) -> Iterator[str]:
    found = tokenizer.convert_ids_to_tokens(list(range(min(len(source.tokens), len(tokenizer)))))
    for index, (mine, theirs) in enumerate(zip_longest(found, source.tokens)):
        if theirs and mine != theirs and _unmarked(mine or "") != _unmarked(theirs):
            yield f"id {index} is {mine!r}, where the source has {theirs!r}"


def _unmarked(token: str) -> str:
    return token.replace("▁<extra_id_", "<extra_id_")


def _misread(tokenizer: Any, source: SourceText) -> Iterator[str]:
    for text, theirs in source.samples:
        if (mine := tokenizer(text, add_special_tokens=False).input_ids) != theirs:
            yield f"{text!r} gives {mine}, where the source gives {theirs}"


def _wrong_specials(tokenizer: Any, source: SourceText) -> Iterator[str]:
    text, ids = source.samples[0]
    if (mine := tokenizer(text).input_ids) != (theirs := source.before + ids + source.after):
        yield f"a plain call gives {mine}, where the model expects {theirs}"
    if source.eos is not None and tokenizer.eos_token_id not in source.stop_ids:
        yield f"its eos is {tokenizer.eos_token_id}, where the source's is {source.eos}"
