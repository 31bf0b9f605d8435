"""What the `tokenizer` section of a NeMo 1.x config says."""

import re
from dataclasses import replace
from typing import Any

from unshard.containers.place import Place
from unshard.sources.checkpoint import Spacing, TokenizerSource, find_packed
from unshard.sources.megatron import chat_template
from unshard.sources.settings import Settings
from unshard.sources.tiktoken_settings import EARLY_SPECIAL_TOKENS, Tiktoken

SEPARATOR = "▁"


def describe(settings: Settings, folders: list[Place], is_t5: bool) -> TokenizerSource:
    source = _files(settings, folders)
    if source.kind != "tiktoken":  # NeMo passes it nothing but the file
        source = with_special_tokens(
            source,
            settings.peek("tokenizer.special_tokens"),
            settings.peek("tokenizer.additional_special_tokens"),
        )
    source = replace(source, chat_template=chat_template.read(settings))
    if not is_t5:
        return replace(source, adds_bos=True)  # generation's add_BOS is on by default
    starts_with_pad = settings.flag("data.train_ds.replace_bos_with_pad")
    return replace(
        source,
        additions="nemo-t5",
        adds_eos=True,
        sentinels=settings.count("tokenizer.num_sentinel_tokens"),
        sentinels_first=settings.flag("tokenizer.add_sentinel_tokens_first"),
        sentinels_reversed=settings.flag("tokenizer.add_sentinel_tokens_in_reverse_order"),
        ul2_modes=settings.peek("data.dataset_type") == "ul2",
        decoder_start="pad" if starts_with_pad else "bos",
    )


def with_special_tokens(source: TokenizerSource, *groups: Any) -> TokenizerSource:
    """NeMo takes a list of tokens, or a mapping such as `bos_token: <s>`."""
    tokens, named = list(source.extra_tokens), dict(source.named_tokens)
    for group in groups:
        if isinstance(group, dict):
            named |= {
                str(key).removesuffix("_token"): t for key, t in group.items() if isinstance(t, str)
            }
            group = list(group.values())
        for entry in group if isinstance(group, list) else [group]:
            tokens += map(str, entry if isinstance(entry, list) else filter(None, [entry]))
    return replace(source, extra_tokens=tuple(tokens), named_tokens=named)


def read_spacing(settings: Settings, prefix: str, trims_by_default: bool) -> Spacing:
    """From the arguments of the sentencepiece wrapper, which Megatron took over from NeMo."""
    trims = settings.flag(f"{prefix}trim_spm_separator_after_special_token", trims_by_default)
    return Spacing(
        keeps_extra_spaces=not settings.flag(f"{prefix}ignore_extra_whitespaces", True),
        trimmed_piece=(settings.text(f"{prefix}spm_separator") or SEPARATOR) if trims else None,
    )


def _release(settings: Settings) -> tuple[int, ...] | None:
    match = re.match(r"(\d{1,3})\.(\d{1,3})", str(settings.peek("nemo_version")))
    return tuple(map(int, match.groups())) if match else None


def _files(settings: Settings, folders: list[Place]) -> TokenizerSource:
    def packed(*keys: str) -> tuple[Place, ...]:
        places = (find_packed(settings.text(f"tokenizer.{key}"), folders) for key in keys)
        return tuple(place for place in places if place)

    library, kind = settings.text("tokenizer.library"), settings.text("tokenizer.type") or ""
    vocabulary = settings.text("tokenizer.vocab_file")
    if library == "sentencepiece":
        named = settings.text(("tokenizer.model", "tokenizer.tokenizer_model"))
        files = packed("model", "tokenizer_model")[:1]
        spacing = Spacing(trimmed_piece=SEPARATOR if (_release(settings) or ()) >= (2, 2) else None)
        return TokenizerSource(kind="sentencepiece", named=named, packed=files, spacing=spacing)
    if library == "tiktoken":
        is_early = (_release(settings) or (2, 1)) < (2, 1)
        fixed = Tiktoken(special_tokens=EARLY_SPECIAL_TOKENS) if is_early else Tiktoken()
        return TokenizerSource(
            kind="tiktoken", named=vocabulary, packed=packed("vocab_file"), tiktoken=fixed
        )
    if library == "megatron" and "bert" in kind.lower():
        return TokenizerSource(
            kind="wordpiece",
            named=vocabulary or kind,
            packed=packed("vocab_file"),
            lowercase="LowerCase" in kind or "uncased" in kind,
        )
    if library == "megatron" or (library == "huggingface" and kind == "gpt2" and vocabulary):
        files = packed("vocab_file", "merge_file")
        return TokenizerSource(
            kind="gpt2", named=vocabulary or kind, packed=files[: 2 * (len(files) // 2)]
        )
    if library == "huggingface":
        return TokenizerSource(kind="transformers", named=kind, packed=packed("type"))
    return TokenizerSource(obstacle=library and f"its library, {library}, is not supported")
