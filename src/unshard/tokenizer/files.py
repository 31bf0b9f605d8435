"""Finds the vocabulary: in the checkpoint, at a path that the user gives, or on the hub."""

import re

from unshard.containers.documents import read_bytes
from unshard.containers.inputs import Inputs
from unshard.containers.place import Place, open_place
from unshard.errors import Refusal, some
from unshard.privacy import telemetry_off
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer import carried, fast, spaced_tokens, transformers_folder
from unshard.tokenizer.sentencepiece_file import SentencePieceFile
from unshard.tokenizer.tiktoken_file import TiktokenFile, is_tiktoken
from unshard.tokenizer.vocabulary import Vocabulary

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.model)(?<!\.json)(?<!\.txt)")


def open_vocabulary(
    source: TokenizerSource, given: str | None, inputs: Inputs
) -> Vocabulary | None:
    if given:
        return _open(_locate(given, inputs), source, is_packed=False)
    if source.kind == "bytes":
        return fast.ByteVocabulary()
    if source.kind == "gpt2" and source.packed:
        return fast.gpt2(*source.packed)
    if not source.packed:
        return None
    vocabulary = _open(source.packed[0], source, is_packed=True)
    return spaced_tokens.as_nemo_reads_them(vocabulary) if source.by_spelling else vocabulary


def missing(source: TokenizerSource) -> Refusal:
    why = "is not in the checkpoint"
    if source.obstacle:
        why = f"cannot be read from the checkpoint: {source.obstacle}"
    elif source.named:
        why += f"; the config calls it {source.named!r}"
    return Refusal(f"The tokenizer {why}. Pass --tokenizer PATH_OR_HUB_NAME, or --no-tokenizer.")


def _locate(given: str, inputs: Inputs) -> Place:
    place = open_place(given, inputs)
    if place.exists():
        return place
    owner, slash, _ = given.partition("/")
    if not _HUB_NAME.fullmatch(given) or (slash and open_place(owner).exists()):
        raise Refusal(f"The tokenizer {given} does not exist.")
    names = [*transformers_folder.FILES, f"{carried.MORE_TEMPLATES}/*.jinja"]
    try:
        with telemetry_off():
            import huggingface_hub

            return open_place(
                huggingface_hub.snapshot_download(given, allow_patterns=names), inputs
            )
    except (OSError, ValueError) as error:
        raise Refusal(
            f"The tokenizer {given} is not a path here, and the Hugging Face hub did not give it "
            f"({type(error).__name__})."
        ) from None


def _open(place: Place, source: TokenizerSource, is_packed: bool) -> Vocabulary:
    if place.is_dir():
        return _open_folder(place, source, is_packed)
    if is_tiktoken(place) or (is_packed and source.kind == "tiktoken"):
        if not source.tiktoken:
            raise Refusal(
                f"{place} is a tiktoken vocabulary. The checkpoint does not give the pattern and "
                "the special tokens that go with it, so pass a Transformers tokenizer instead."
            )
        return TiktokenFile(place, source.tiktoken)
    if place.name.endswith("tokenizer.json"):
        return transformers_folder.read(place.parent, place.name)
    if place.name.endswith((".json", "merges.txt")):
        return _open_folder(place.parent, source, is_packed)
    if place.name.endswith(".txt") or source.kind == "wordpiece":
        return fast.wordpiece(place, source.lowercase)
    return SentencePieceFile(str(place), read_bytes(place))


def _open_folder(folder: Place, source: TokenizerSource, is_packed: bool) -> Vocabulary:
    names = folder.names()

    def only(*endings: str) -> Place | None:
        found = [name for name in names if name.endswith(endings)]
        if len(found) > 1:
            raise Refusal(f"{folder} holds several vocabularies: {some(found)}. Name one.")
        return folder / found[0] if found else None

    if source.kind == "tiktoken":
        lists = [name for name in names if is_tiktoken(folder / name)]
        if lists and (file := only(*lists)):
            return _open(file, source, is_packed)
    # A Megatron run that read the sentencepiece file never saw what Transformers adds to it.
    wants_model = source.kind == "sentencepiece" and source.additions != "seqio"
    is_transformers = "tokenizer.json" in names or carried.CONFIG in names
    if (wants_model or not is_transformers) and (model := only(".model")):
        vocabulary: Vocabulary = SentencePieceFile(str(model), read_bytes(model))
    elif is_transformers:
        return transformers_folder.read(folder, is_packed=is_packed)
    elif (tokens := only("vocab.json")) and (merges := only("merges.txt")):
        vocabulary = fast.gpt2(tokens, merges)
    elif tokens := only("vocab.txt"):
        vocabulary = fast.wordpiece(tokens, source.lowercase)
    else:
        raise Refusal(f"{folder} holds no tokenizer files.")
    vocabulary.carried = carried.read(folder)
    if is_transformers:
        vocabulary.carried.options.pop("split_special_tokens", None)
        vocabulary.carried.notes.append(
            "The run read a sentencepiece file, so the ids and special tokens are that file's, "
            "and not those of the Transformers tokenizer beside it."
        )
    return vocabulary
