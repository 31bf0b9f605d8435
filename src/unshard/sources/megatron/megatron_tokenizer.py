"""The tokenizer settings of Megatron-LM and Megatron-Bridge."""

from dataclasses import replace

from unshard.containers.place import Place
from unshard.sources.checkpoint import TokenizerSource, find_packed
from unshard.sources.megatron.nemo1_tokenizer import with_special_tokens
from unshard.sources.settings import Settings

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
    if kind in _SENTENCEPIECE:
        source = TokenizerSource(
            kind="sentencepiece", named=model, packed=packed((model, "tokenizer.model"))
        )
        if kind == "SentencePieceTokenizer" and (old or (legacy is False and not prefix)):
            sentinels = settings.count(f"{prefix}vocab_extra_ids")
            return replace(source, additions="megatron", sentinels=sentinels)
        source = replace(source, adds_bos=old and kind == "Llama2Tokenizer")
        return with_special_tokens(source, settings.peek(f"{prefix}special_tokens"))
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
            return with_special_tokens(source, settings.peek(f"{prefix}special_tokens"))
        return replace(source, sentinels=100)  # whatever vocab_extra_ids says
    if kind == "GPT2BPETokenizer":
        files = packed((vocabulary, "vocab.json"), (merges, "merges.txt"))
        return TokenizerSource(kind="gpt2", named=vocabulary, packed=files)
    if kind == "HuggingFaceTokenizer":
        folder = saved if saved.is_dir() else find_packed(model, folders)
        return TokenizerSource(kind="transformers", named=model, packed=(folder,) if folder else ())
    return TokenizerSource(obstacle=kind and f"its type, {kind}, is not supported")
