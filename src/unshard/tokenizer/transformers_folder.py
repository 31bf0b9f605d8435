"""A tokenizer as Transformers saved it."""

import codecs
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from unshard.containers.documents import note_values, read_bytes
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing
from unshard.tokenizer import auto_tokenizer, carried
from unshard.tokenizer.carried import CONFIG
from unshard.tokenizer.fast import ByteVocabulary, FastVocabulary
from unshard.tokenizer.merges import Merges
from unshard.tokenizer.sentencepiece_export import SPACE
from unshard.tokenizer.sentencepiece_file import SentencePieceFile
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS, INPUT_NAMES, Vocabulary

MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model")
_SLOW_FILES = (*MODEL_FILES, "vocab.json", "merges.txt", "vocab.txt")
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = ("tokenizer.json", *_SLOW_FILES)
FILES = (
    *("config.json", CONFIG, carried.GENERATION, carried.TEMPLATE),
    *(*VOCABULARY_FILES, *_TOKEN_LISTS),
)
_ROLES = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
_NO_LIMIT = 10**20  # Transformers' model_max_length is far above this where there is none


def read(folder: Place, file: str | None = None, is_packed: bool = False) -> Vocabulary:
    """As AutoTokenizer loads it.

    Version 5's classes rebuild the rules that split text, where version 4 took tokenizer.json's.
    Those hold if that `file` is named, or if the training run itself saved it with version 4.
    """
    config, passed_on = carried.optional_json(folder / CONFIG), carried.read(folder)
    if config.get("tokenizer_class") == "ByT5Tokenizer":
        byte_vocabulary = ByteVocabulary()
        byte_vocabulary.carried = passed_on
        return byte_vocabulary
    saved, loaded, answer = _load(folder, config, file or "tokenizer.json")
    ran_in_version_4 = is_packed and "backend" not in config
    if ran_in_version_4 and not saved and "T5Tokenizer" in str(config.get("tokenizer_class")):
        _split_as_t5_did(loaded, config)
    tokenizer = saved if saved and (file or ran_in_version_4) else loaded
    for one in filter(None, (saved, loaded)):
        one.no_padding()
        one.no_truncation()
    notes = [*passed_on.notes, *_notes(answer, saved, loaded, tokenizer is saved)]
    _add_listed_tokens(folder, tokenizer, loaded, config)
    tokenizer.encode_special_tokens = bool(answer["options"]["split_special_tokens"])

    named = dict(answer["named_tokens"])
    roles = {role: named.pop(f"{role}_token") for role in _ROLES if f"{role}_token" in named}
    vocabulary = FastVocabulary(tokenizer, roles)
    if tokenizer is saved:
        _apply_version_4_rule(vocabulary, config)
    options = passed_on.options | answer["options"]
    if not isinstance(length := options["model_max_length"], int | float) or length > _NO_LIMIT:
        del options["model_max_length"]
    # Both versions read these spellings. Version 4 crashes on version 5's.
    tokens = {"extra_special_tokens": named, "additional_special_tokens": answer["extra_tokens"]}
    options |= {key: value for key, value in tokens.items() if value}
    notes += _keep_sentencepiece(folder, vocabulary)
    vocabulary.carried = replace(passed_on, options=options, notes=notes)
    vocabulary.has_own_rule = True
    return vocabulary


def _load(
    folder: Place, config: dict[str, Any], file: str
) -> tuple[Tokenizer | None, Tokenizer, auto_tokenizer.Answer]:
    """The tokenizer as `file` has it, if that exists, and as AutoTokenizer builds it."""
    files = _files_to_load(folder, config, file)
    with auto_tokenizer.started(folder) as ask:
        if "tokenizer.json" not in files:
            answer = ask(files)
            return None, Tokenizer.from_str(answer["tokenizer"]), answer
        with parsing(folder / file):
            merges = Merges(files["tokenizer.json"])
        files["tokenizer.json"] = merges.short_file
        answer = ask(files)
    with parsing(folder / file):  # only now: beside that process, it could pass the memory limit
        saved = merges.put_back(merges.short_file)
    return saved, merges.put_back(answer["tokenizer"].encode()), answer


def _files_to_load(folder: Place, config: dict[str, Any], file: str) -> dict[str, bytes]:
    """Transformers gets copies, without the keys that would send it to other files or to code."""
    places = {"tokenizer.json": folder / file}
    if not (folder / file).is_file():
        places = {name: folder / name for name in _SLOW_FILES if (folder / name).is_file()}
    if not places:
        raise Refusal(f"{folder} has a {CONFIG}, but no vocabulary.")
    model_config = (folder / "config.json").unnoted()
    (folder / "config.json").find()  # of its values, only those that choose the class count
    choice = {
        key: value
        for key, value in carried.optional_json(model_config).items()
        if key in ("model_type", "tokenizer_class") and value
    }
    default = {} if note_values(folder, choice) else {"tokenizer_class": "TokenizersBackend"}
    documents = {name: carried.optional_json(folder / name) for name in _TOKEN_LISTS}
    documents |= {CONFIG: default | carried.inert(config), "config.json": choice}
    files = {
        name: read_bytes(place).removeprefix(codecs.BOM_UTF8) for name, place in places.items()
    }
    return files | {
        name: json.dumps(values).encode() for name, values in documents.items() if values
    }


def _split_as_t5_did(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Version 4 built these rules from spiece.model. Version 5 splits at all white space."""
    spaces = [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), SPACE)]
    tokenizer.normalizer = normalizers.Sequence([*filter(None, [tokenizer.normalizer]), *spaces])
    scheme = "first" if config.get("legacy") is False else "always"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE, "never" if config.get("add_prefix_space") is False else scheme
    )


def _notes(
    answer: auto_tokenizer.Answer, saved: Tokenizer | None, loaded: Tokenizer, follows_file: bool
) -> list[str]:
    notes = []
    if others := sorted(set(answer["input_names"]) - set(INPUT_NAMES)):
        notes.append(f"The tokenizer no longer returns {', '.join(others)}: the model takes none.")
    if answer["left_out"] and not follows_file:
        names = ", ".join(answer["left_out"])
        notes.append(
            f"The tokenizer's class would add a {names} that no file has. It was left out."
        )
    texts = (t for t in AWKWARD_TEXTS if saved and saved.encode(t).ids != loaded.encode(t).ids)
    if (text := next(texts, None)) is not None:
        choice = "AutoTokenizer was followed. To follow the file, name it with --tokenizer."
        notes.append(
            f"The given tokenizer.json and Transformers 5's AutoTokenizer split {text!r} "
            f"differently. {'The file was followed.' if follows_file else choice}"
        )
    return notes


def _add_listed_tokens(
    folder: Place, tokenizer: Tokenizer, loaded: Tokenizer, config: dict[str, Any]
) -> None:
    present = tokenizer.get_added_tokens_decoder()
    added = sorted(loaded.get_added_tokens_decoder().items())
    tokenizer.add_tokens([token for index, token in added if index not in present])
    # Transformers would give such a token another id without a word.
    for index, token in config.get("added_tokens_decoder", {}).items():
        if tokenizer.token_to_id(str(token.get("content"))) != int(index):
            raise Refusal(f"The files in {folder} disagree on the id of {token.get('content')!r}.")


def _apply_version_4_rule(vocabulary: FastVocabulary, config: dict[str, Any]) -> None:
    """These classes let their config overrule what tokenizer.json puts around a text."""
    has_rule = str(config.get("tokenizer_class")).startswith(
        ("Llama", "CodeLlama", "Gemma", "GPTNeoX")
    )
    if has_rule and {"add_bos_token", "add_eos_token"} & config.keys():
        vocabulary.build().post_processor = vocabulary.surround(
            config.get("add_bos_token", True), config.get("add_eos_token", False)
        )


def _keep_sentencepiece(folder: Place, vocabulary: Vocabulary) -> list[str]:
    file = next(filter(Place.is_file, (folder / name for name in MODEL_FILES)), None)
    if file is None:
        return []
    with suppress(Refusal):
        model = SentencePieceFile(str(file), read_bytes(file))
        if model.encode(AWKWARD_TEXTS[0]) == vocabulary.encode(AWKWARD_TEXTS[0]):
            vocabulary.sentencepiece = model.sentencepiece
            return []
    return [f"{file.name} was left out, since it does not give the tokenizer's ids."]
