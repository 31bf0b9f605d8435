"""The tokenizer settings of Megatron-LM and Megatron-Bridge."""

from dataclasses import replace

from unshard.containers.place import Place
from unshard.sources import tiktoken_settings
from unshard.sources.checkpoint import Spacing, TokenizerSource, find_packed
from unshard.sources.megatron.nemo1_tokenizer import SEPARATOR, read_spacing, with_special_tokens
from unshard.sources.settings import Settings
from unshard.sources.tiktoken_settings import (
    EARLY_SPECIAL_TOKENS,
    PATTERNS,
    SPECIAL_TOKENS,
    Tiktoken,
)

_SENTENCEPIECE = ("Llama2Tokenizer", "GPTSentencePieceTokenizer", "SentencePieceTokenizer")


def describe(settings: Settings, step: Place, prefix: str) -> TokenizerSource:
    source = _files(settings, step, prefix)
    return replace(source, chat_template=settings.text(f"{prefix}chat_template"))


def _files(settings: Settings, step: Place, prefix: str) -> TokenizerSource:
    kind = settings.text(f"{prefix}tokenizer_type")
    model, vocabulary, merges = (
        settings.text(prefix + key) for key in ("tokenizer_model", "vocab_file", "merge_file")
    )
    saved = step / "tokenizer"
    folders = [saved, step, step.parent]

    def packed(*names: tuple[str | None, str]) -> tuple[Place, ...]:
        places = [
            find_packed(given, folders) or find_packed(usual, [saved]) for given, usual in names
        ]
        return tuple(place for place in places if place) if all(places) else ()

    # 0.15 brought new tokenizers and `legacy_tokenizer`; 0.17 removed the old ones again.
    renewed = {"legacy_tokenizer", "tokenizer_metadata", "metadata_path"} & settings.values.keys()
    legacy = settings.peek(f"{prefix}legacy_tokenizer")
    old = bool(legacy) or not (prefix or renewed)
    # 0.16 and 0.17 have the first name.
    specials = settings.peek(
        settings.first_held(f"{prefix}tokenizer_special_tokens", f"{prefix}special_tokens")
    )
    if kind == "TikTokenizer":
        source = TokenizerSource(
            kind="tiktoken", named=model, packed=packed((model, "tokenizer.json"))
        )
        return _with_tiktoken(source, settings, prefix, specials, old)
    if kind in _SENTENCEPIECE:
        source = TokenizerSource(
            kind="sentencepiece", named=model, packed=packed((model, "tokenizer.model"))
        )
        if kind == "SentencePieceTokenizer" and (old or (legacy is False and not prefix)):
            sentinels = settings.count(f"{prefix}vocab_extra_ids")
            return replace(source, additions="megatron", sentinels=sentinels)
        source = replace(source, adds_bos=old and kind == "Llama2Tokenizer")
        if old:
            return source
        return with_special_tokens(replace(source, spacing=_spacing(settings, prefix)), specials)
    if kind in ("BertWordPieceCase", "BertWordPieceLowerCase"):
        source = TokenizerSource(
            kind="wordpiece",
            named=vocabulary,
            packed=packed((vocabulary, "vocab.txt")),
            lowercase="LowerCase" in kind,
            additions="sentinels",
        )
        if old:
            source = replace(source, sentinels=settings.count(f"{prefix}vocab_extra_ids"))
            return with_special_tokens(source, {"bos_token": "[BOS]", "eos_token": "[EOS]"})
        if source.lowercase:
            return with_special_tokens(source, specials)
        return replace(source, sentinels=100)  # whatever vocab_extra_ids says
    if kind == "GPT2BPETokenizer":
        files = packed((vocabulary, "vocab.json"), (merges, "merges.txt"))
        return TokenizerSource(kind="gpt2", named=vocabulary, packed=files)
    if kind == "HuggingFaceTokenizer":
        folder = saved if saved.is_dir() else find_packed(model, folders)
        return TokenizerSource(kind="transformers", named=model, packed=(folder,) if folder else ())
    return TokenizerSource(obstacle=kind and f"its type, {kind}, is not supported")


def _spacing(settings: Settings, prefix: str) -> Spacing:
    if prefix and settings.peek(f"{prefix}tokenizer_sentencepiece_legacy") is None:
        return read_spacing(settings, f"{prefix}sp_tokenizer_kwargs.", True)  # before Bridge 0.5
    ignores = settings.flag(f"{prefix}tokenizer_sentencepiece_ignore_extra_whitespaces", True)
    return Spacing(keeps_extra_spaces=not ignores, trimmed_piece=SEPARATOR)


def _with_tiktoken(
    source: TokenizerSource, settings: Settings, prefix: str, specials: object, old: bool
) -> TokenizerSource:
    pattern = settings.text(f"{prefix}tiktoken_pattern") or "v2"
    if pattern not in PATTERNS:
        return TokenizerSource(obstacle="its tiktoken_pattern is neither v1 nor v2")
    if isinstance(bridge := settings.values.get("tokenizer"), dict) and prefix:
        old |= not {"metadata_path", "sp_tokenizer_kwargs"} & bridge.keys()  # before its 0.3
    size, special_ids = tiktoken_settings.read_sizes(
        settings, f"{prefix}vocab_size", f"{prefix}tiktoken_num_special_tokens"
    )
    listed = specials or settings.peek(f"{prefix}tiktoken_special_tokens")
    tiktoken = Tiktoken(
        size=size,
        special_ids=special_ids,
        special_tokens=tiktoken_settings.special_tokens(
            listed, EARLY_SPECIAL_TOKENS if old else SPECIAL_TOKENS
        ),
        pattern=PATTERNS[pattern],
        finds_typed_specials=not old,
    )
    return replace(source, tiktoken=tiktoken)
