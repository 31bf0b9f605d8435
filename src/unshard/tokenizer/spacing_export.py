"""Restates `spacing` as a normalizer. It sees the whole text, with the special tokens still in it,
and so does for each stretch between them what sentencepiece's own does for a text."""

from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from unshard.tokenizer import sentencepiece_export
from unshard.tokenizer.sentencepiece_export import SPACE
from unshard.tokenizer.spacing import SIGN, SpacedReader


def to_tokenizer(proto: Any, appended: list[str], reader: SpacedReader) -> Tokenizer:
    normalizer = _normalizer(proto.normalizer_spec, reader)
    tokenizer = sentencepiece_export.to_tokenizer(proto, appended, normalizer, reader.seen_specials)
    if reader.keeps_spaces:
        others = [] if tokenizer.pre_tokenizer is None else [tokenizer.pre_tokenizer]
        cut = pre_tokenizers.Split(SIGN, "removed")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([cut, *others])
    return tokenizer


def _normalizer(spec: Any, reader: SpacedReader) -> normalizers.Normalizer:
    special = reader.seen_special
    steps: list[normalizers.Normalizer] = []

    def replace(pattern: str, text: str = "") -> None:
        steps.append(normalizers.Replace(Regex(pattern), text))

    if reader.keeps_spaces:
        replace("(?<= ) ", f"{SIGN} ")
        replace(r"\A | (?=\n?\z)", f" {SIGN} ")
        replace(r"[\s\x1c-\x1f]+\z")  # as Python's rstrip
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        replace(" {2,}", " ")
        replace(rf"\A |{special}\K ")
        end = special if reader.keeps_spaces else rf"{special}|\z"
        replace(rf"[ {SPACE}]+(?={end})")
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
        replace(rf"\A{SPACE}(?={special})")
        replace(rf"{special}\K(?!{special}|\z)", SPACE)
    elif reader.keeps_spaces:
        replace(f"{SIGN} ", SIGN)
    replace(" ", SPACE)
    if reader.lone_space:
        replace(rf"{special}\K{reader.lone_space}(?=[\s\S]*?{special})")
    return normalizers.Sequence(steps)
