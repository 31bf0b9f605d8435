"""A tokenizer as Transformers saved it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from unshard.containers.documents import read_json, read_text
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing
from unshard.tokenizer.fast import ByteVocabulary, FastVocabulary
from unshard.tokenizer.vocabulary import Vocabulary

CONFIG = "tokenizer_config.json"
MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model")
_SLOW_FILES = (*MODEL_FILES, "vocab.json", "merges.txt", "vocab.txt", "added_tokens.json")
FILES = (
    *("tokenizer.json", CONFIG, "special_tokens_map.json", "generation_config.json"),
    *("chat_template.jinja", *_SLOW_FILES),
)
_ROLES = ("bos", "eos", "pad", "unk", "cls", "sep", "mask")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read(folder: Place, tokenizer_file: str = "tokenizer.json") -> Vocabulary:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = optional(CONFIG)
    if config.get("tokenizer_class") == "ByT5Tokenizer":
        return ByteVocabulary()
    with parsing(folder):
        # Transformers reads the older map only where the config does not list the added tokens.
        older = optional("special_tokens_map.json")
        named = older | config if "added_tokens_decoder" in config else config | older
        roles = {r: _text(named[f"{r}_token"]) for r in _ROLES if named.get(f"{r}_token")}
        if (folder / tokenizer_file).exists():
            data = read_text_of(folder / tokenizer_file)
        else:
            data, defaults = _convert_slow_files(folder, config)
            roles = defaults | roles
        tokenizer = Tokenizer.from_str(data)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        _add_listed_tokens(folder, tokenizer, config)
        vocabulary = FastVocabulary(
            tokenizer, roles, data.encode(), json.dumps(_rule(config)).encode()
        )
        _apply_rule(tokenizer, vocabulary, config)
        stops = optional("generation_config.json").get("eos_token_id")
        vocabulary.stop_ids = [
            i for i in (stops if isinstance(stops, list) else [stops]) if i is not None
        ]
    template = folder / "chat_template.jinja"
    vocabulary.chat_template = (
        read_text(template) if template.exists() else config.get("chat_template")
    )
    vocabulary.has_own_rule = True
    return vocabulary


def read_text_of(file: Place) -> str:
    """A tokenizer.json can be larger than any config."""
    return file.blob().read().decode("utf-8-sig")


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _add_listed_tokens(folder: Place, tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    listed = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    for index, token in sorted(listed.items()):
        if tokenizer.token_to_id(token["content"]) is None:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(token["content"], **flags)])
        if tokenizer.token_to_id(token["content"]) != index:
            raise Refusal(f"The files in {folder} disagree on the id of {token['content']!r}.")


def _rule(config: dict[str, Any]) -> dict[str, bool]:
    """These classes let their config overrule what tokenizer.json puts around a text."""
    if not str(config.get("tokenizer_class")).startswith(
        ("Llama", "CodeLlama", "Gemma", "GPTNeoX")
    ):
        return {}
    return {
        role: config[f"add_{role}_token"]
        for role in ("bos", "eos")
        if f"add_{role}_token" in config
    }


def _apply_rule(tokenizer: Tokenizer, vocabulary: Vocabulary, config: dict[str, Any]) -> None:
    if rule := _rule(config):
        tokenizer.post_processor = surround(
            vocabulary, rule.get("bos", True), rule.get("eos", False)
        )


def surround(vocabulary: Vocabulary, bos: bool, eos: bool) -> processors.PostProcessor:
    """Puts bos before and eos after each text, where asked for and where they exist."""
    used = [role for role, on in (("bos", bos), ("eos", eos)) if on and role in vocabulary.roles]

    def template(text: str) -> list[str]:
        return [part for part in ("bos", text, "eos") if part == text or part in used]

    return processors.TemplateProcessing(
        single=template("$A"),
        pair=template("$A") + template("$B"),
        special_tokens=[
            {"id": role, "ids": [vocabulary.role_id(role)], "tokens": [vocabulary.roles[role]]}
            for role in used
        ],
    )


def _convert_slow_files(folder: Place, config: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Only the tokenizer's class knows how to split text, so Transformers has to be asked."""
    from transformers import AutoTokenizer

    # It gets a copy, without the keys that would send it to other files or to code.
    inert = {
        k: v for k, v in config.items() if not k.endswith(("_file", "_files", "_path", "auto_map"))
    }
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, CONFIG).write_text(json.dumps(inert))
        present = [name for name in _SLOW_FILES if (folder / name).is_file()]
        if not set(present) - {"added_tokens.json"}:
            raise Refusal(f"{folder} has a {CONFIG}, but no vocabulary.")
        for name in present:
            Path(copy, name).write_bytes((folder / name).blob().read())
        loaded = AutoTokenizer.from_pretrained(copy, trust_remote_code=False, local_files_only=True)
    roles = {role: getattr(loaded, f"{role}_token") for role in _ROLES}
    return loaded.backend_tokenizer.to_str(), {
        role: token for role, token in roles.items() if token
    }
