"""Finds the vocabulary: in the checkpoint, at a path that the user gives, or on the hub."""

import re

from unshard.containers.place import Place, open_place
from unshard.errors import Refusal, some
from unshard.privacy import without_credentials
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer import fast, transformers_folder
from unshard.tokenizer.sentencepiece_file import SentencePieceFile
from unshard.tokenizer.vocabulary import Vocabulary

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.model)(?<!\.json)(?<!\.txt)")


def open_vocabulary(source: TokenizerSource, given: str | None) -> Vocabulary | None:
    if given:
        return _open(_locate(given), source)
    if source.kind == "bytes":
        return fast.ByteVocabulary()
    if source.kind == "gpt2" and source.packed:
        return fast.gpt2(*source.packed)
    return _open(source.packed[0], source) if source.packed else None


def missing(source: TokenizerSource) -> Refusal:
    why = "is not in the checkpoint"
    if source.obstacle:
        why = f"cannot be read from the checkpoint: {source.obstacle}"
    elif source.named:
        why += f"; the config calls it {without_credentials(source.named)!r}"
    return Refusal(f"The tokenizer {why}. Pass --tokenizer PATH_OR_HUB_NAME, or --no-tokenizer.")


def _locate(given: str) -> Place:
    place = open_place(given)
    if place.exists():
        return place
    owner, slash, _ = given.partition("/")
    if not _HUB_NAME.fullmatch(given) or (slash and open_place(owner).exists()):
        raise Refusal(f"The tokenizer {given} does not exist.")
    import huggingface_hub

    try:
        names = list(transformers_folder.FILES)
        return open_place(huggingface_hub.snapshot_download(given, allow_patterns=names))
    except (OSError, ValueError) as error:
        raise Refusal(
            f"The tokenizer {given} is not a path here, and the Hugging Face hub did not give it "
            f"({type(error).__name__})."
        ) from None


def _open(place: Place, source: TokenizerSource) -> Vocabulary:
    if place.is_dir():
        return _open_folder(place, source)
    if place.name.endswith("tokenizer.json"):
        return transformers_folder.read(place.parent, place.name)
    if place.name.endswith((".json", "merges.txt")):
        return _open_folder(place.parent, source)
    if place.name.endswith(".txt") or source.kind == "wordpiece":
        return fast.wordpiece(place, source.lowercase)
    return SentencePieceFile(place.blob())


def _open_folder(folder: Place, source: TokenizerSource) -> Vocabulary:
    names = folder.names()

    def only(*endings: str) -> Place | None:
        found = [name for name in names if name.endswith(endings)]
        if len(found) > 1:
            raise Refusal(f"{folder} holds several vocabularies: {some(found)}. Name one.")
        return folder / found[0] if found else None

    # A Megatron run that read the sentencepiece file never saw what Transformers adds to it.
    wants_model = source.kind == "sentencepiece" and source.additions != "seqio"
    is_transformers = "tokenizer.json" in names or transformers_folder.CONFIG in names
    if (wants_model or not is_transformers) and (model := only(".model")):
        return SentencePieceFile(model.blob())
    if is_transformers:
        return transformers_folder.read(folder)
    if (vocabulary := only("vocab.json")) and (merges := only("merges.txt")):
        return fast.gpt2(vocabulary, merges)
    if vocabulary := only("vocab.txt"):
        return fast.wordpiece(vocabulary, source.lowercase)
    raise Refusal(f"{folder} holds no tokenizer files.")
