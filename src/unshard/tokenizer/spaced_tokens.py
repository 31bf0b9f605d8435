"""NeMo 2 feeds its T5 by cutting a text into tokens, and looking each up by its spelling.

A token that takes up the white space beside it is then spelled with that space, and is unknown.
"""

import json
import re

from tokenizers import AddedToken, Tokenizer

from unshard.errors import Refusal
from unshard.tokenizer.fast import FastVocabulary
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS, Vocabulary


def as_nemo_reads_them(vocabulary: Vocabulary) -> Vocabulary:
    plain, unknown = vocabulary.build(), vocabulary.roles.get("unk")
    spaced = [t for t in plain.get_added_tokens_decoder().values() if t.lstrip or t.rstrip]
    if not (spaced and unknown and isinstance(vocabulary, FastVocabulary)):
        return vocabulary
    changed, first = _with_unknown_for(spaced, unknown, plain), spaced[0].content
    for text in (*AWKWARD_TEXTS, f"a {first} b{first}c {first}{first}\n{first}"):
        spellings = plain.encode(text, add_special_tokens=False).tokens
        ids = [plain.token_to_id(spelling) for spelling in spellings]
        wanted = [plain.token_to_id(unknown) if index is None else index for index in ids]
        if changed.encode(text, add_special_tokens=False).ids != wanted:
            raise Refusal(
                f"NeMo read {first} beside white space as {unknown}, and no tokenizer.json can do "
                "so for this vocabulary. To do without that, name its folder with --tokenizer."
            )
    vocabulary.tokenizer = changed
    vocabulary.carried.notes.append(
        f"NeMo read {first} and its like as {unknown} where white space touched them, and so does "
        "this tokenizer. To have them always found, name the run's tokenizer with --tokenizer."
    )
    return vocabulary


def _with_unknown_for(spaced: list[AddedToken], unknown: str, plain: Tokenizer) -> Tokenizer:
    """The normalizer writes `unknown` in their place, so all are only looked for after it."""
    saved = json.loads(plain.to_str())
    later = {unknown, *(token.content for token in spaced)}
    for entry in saved["added_tokens"]:
        if entry["content"] in later:
            entry.update(normalized=True, lstrip=False, rstrip=False)
    pattern = "|".join(spelling for token in spaced for spelling in _with_space(token))
    steps = [{"type": "Replace", "pattern": {"Regex": pattern}, "content": unknown}]
    saved["normalizer"] = {
        "type": "Sequence",
        "normalizers": steps + ([saved["normalizer"]] if saved["normalizer"] else []),
    }
    return Tokenizer.from_str(json.dumps(saved))


def _with_space(token: AddedToken) -> list[str]:
    text, after = re.escape(token.content), r"\s*" * token.rstrip
    return [rf"\s+{text}{after}"] * token.lstrip + [rf"{text}\s+"] * token.rstrip
