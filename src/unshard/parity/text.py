"""The tokenizer, as users will load it: from text to ids, and back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import transformers

from unshard.parity.comparison import Comparison

TOKENIZER = "the tokenizer"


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
    decodings: list[tuple[list[int], str]] = field(default_factory=list)
    longest_text: float = math.inf  # the tokenizer's own limit
    chat_templates: dict[str, Any] = field(default_factory=dict)  # by name
    generation: dict[str, Any] = field(default_factory=dict)  # as in generation_config.json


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
        "their ids, decoded": _misdecoded(tokenizer, source),
        "its special tokens": _wrong_specials(tokenizer, source),
    }
    if plain is not None:
        probes["the same texts, by tokenizer.json alone"] = _misread(plain, source)
        probes["the same ids, by tokenizer.json alone"] = _misdecoded(plain, source)
    if tokenizer.model_max_length < min(
        source.longest_text, comparison.reference.model.context or 0
    ):
        comparison.notes.append(
            f"The tokenizer truncates at {tokenizer.model_max_length:,} tokens."
        )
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


def _misdecoded(tokenizer: Any, source: SourceText) -> Iterator[str]:
    """Classes differ in whether they keep a space at the start, which no reader would notice."""
    for ids, theirs in source.decodings:
        mine = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if mine.strip() != theirs.strip():
            yield f"{ids} gives {mine!r}, where the source gives {theirs!r}"


def _wrong_specials(tokenizer: Any, source: SourceText) -> Iterator[str]:
    text, ids = source.samples[0]
    if (mine := tokenizer(text).input_ids) != (theirs := source.before + ids + source.after):
        yield f"a plain call gives {mine}, where the model expects {theirs}"
    if "token_type_ids" in tokenizer(text):
        yield "a plain call gives token_type_ids, which generate() rejects"
    if source.eos is not None and tokenizer.eos_token_id not in source.stop_ids:
        yield f"its eos is {tokenizer.eos_token_id}, where the source's is {source.eos}"
