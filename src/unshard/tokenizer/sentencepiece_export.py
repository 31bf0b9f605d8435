"""Restates a sentencepiece model in the tokenizers library.

There is no pre-tokenizer that splits words: like sentencepiece, the model sees the whole text.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPACE = "▁"
_KIND = ModelProto.SentencePiece
_SENTINEL = re.compile(rf"{SPACE}<extra_id_\w+>")
_NEVER = -1e4  # the score of pieces that text must not spell its way into


def to_tokenizer(
    proto: Any,
    appended: list[str],
    normalizer: normalizers.Normalizer | None = None,
    normalized: Collection[str] = (),
) -> Tokenizer:
    """The `normalized` tokens are looked for only after `normalizer` has seen the text."""
    pieces = [(piece.piece, piece.score, piece.type) for piece in proto.pieces]
    sentinels = _take_sentinels(pieces) if proto.normalizer_spec.add_dummy_prefix else []
    unknown = next(index for index, piece in enumerate(pieces) if piece[2] == _KIND.UNKNOWN)
    byte_fallback = proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
        tokenizer = Tokenizer(models.Unigram(_scores(pieces), unknown, byte_fallback))
    else:
        tokenizer = _bpe(pieces, pieces[unknown][0], byte_fallback)
    tokenizer.normalizer = _normalizer(proto.normalizer_spec) if normalizer is None else normalizer
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)

    control = [text for text, _, kind in pieces if kind in (_KIND.CONTROL, _KIND.UNKNOWN)]
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=True) for text in sentinels])
    tokenizer.add_tokens(
        [AddedToken(t, special=True, normalized=t in normalized) for t in control + appended]
    )
    return tokenizer


def any_of(texts: Iterable[str]) -> str:
    """A pattern, for Python and for the tokenizers library alike."""
    return f"(?:{_alternatives(texts) or '(?!)'})"


def _alternatives(texts: Iterable[str]) -> str:
    return "|".join(re.sub(r"([!-/:-@\[-^`{-~])", r"\\\1", text) for text in texts)


def _take_sentinels(pieces: list[tuple[str, float, int]]) -> list[str]:
    """seqio's last pieces are `▁<extra_id_N>`. As normalized added tokens they gain that mark
    again, so they match the same text and are also found under their usual names."""
    sentinels = []
    while _SENTINEL.fullmatch(pieces[-1][0]):
        sentinels.append(pieces.pop()[0][1:])
    return sentinels[::-1]


def _scores(pieces: list[tuple[str, float, int]]) -> list[tuple[str, float]]:
    fixed = {_KIND.USER_DEFINED: 0.0, _KIND.BYTE: _NEVER, _KIND.UNUSED: _NEVER}
    return [(text, fixed.get(kind, score)) for text, score, kind in pieces]


def _bpe(pieces: list[tuple[str, float, int]], unknown: str, byte_fallback: bool) -> Tokenizer:
    # Sentencepiece joins any two neighbours that spell a piece, the best score first.
    scores = {text: score for text, score, kind in pieces if kind == _KIND.NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: (-scores[text], -len(text)))
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in scores and text[cut:] in scores
    ]
    # User-defined pieces are matched first, and never joined to their neighbours.
    whole = sorted(
        (t for t, _, kind in pieces if kind == _KIND.USER_DEFINED), key=len, reverse=True
    )
    ids = {text: index for index, (text, _, _) in enumerate(pieces)}
    options = {"fuse_unk": True, "byte_fallback": byte_fallback, "ignore_merges": bool(whole)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, **options))
    if whole:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_alternatives(whole)), "isolated")
    return tokenizer


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(rf"\A |[ {SPACE}]+\z"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
