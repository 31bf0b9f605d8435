"""The user's text: plain lines, or JSON lines."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from unshard.containers import limits
from unshard.containers.blob import Blob
from unshard.containers.place import LFS_POINTER, Place
from unshard.errors import Refusal, UsageError

Form = Literal["text", "messages", "pair"]
_KEYS: dict[Form, tuple[str, ...]] = {
    "text": ("text",),
    "messages": ("messages",),
    "pair": ("input", "target"),
}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that is not UTF-8 decodes to a surrogate


class Line(NamedTuple):
    where: str
    form: Form
    values: dict[str, Any]


@dataclass(frozen=True)
class Text:
    file: Place
    blob: Blob  # it notices a change to the file
    max_tokens: int | None
    digest: str  # of the records and `max_tokens`, however the file spells them
    first_of_form: dict[Form, str]

    def lines(self) -> Iterator[Line]:
        return _lines(self.file, self.blob)

    def require_suited(self, has_encoder: bool, has_template: bool) -> None:
        others = [where for form, where in self.first_of_form.items() if form != "pair"]
        if has_encoder and others:
            raise Refusal(
                f"{others[0]} has no `input` and `target`. An encoder-decoder needs JSON lines "
                "with both."
            )
        if not has_template and (where := self.first_of_form.get("messages")):
            raise Refusal(f"{where} has `messages`, and the tokenizer has no chat template.")


def read(file: Place, max_tokens: int | None = None) -> Text:
    """Checks every line, so that a bad one is named before any weight is read."""
    if max_tokens is not None and max_tokens < 1:
        raise UsageError(f"max_tokens is {max_tokens}. Write 1 or more, or leave it out.")
    if not (found := file.find()):
        raise Refusal(f"The text {file} does not exist, or is a folder or a pipe. Name a file.")
    if file.name.lower().endswith((".csv", ".tsv")):
        raise Refusal(f"{file} is a table. Save its texts one a line, or as JSON lines.")
    if found.blob.head(len(LFS_POINTER)) == LFS_POINTER:
        raise Refusal(f"{file} is a git-lfs pointer, not the text itself. Run `git lfs pull`.")
    digest, firsts = hashlib.sha256(repr(max_tokens).encode()), dict[Form, str]()
    for line in _lines(file, found.blob):
        digest.update(json.dumps(line.values).encode())
        firsts.setdefault(line.form, line.where)
    if not firsts:
        raise Refusal(f"{file} holds no text.")
    return Text(file, found.blob, max_tokens, digest.hexdigest()[:32], firsts)


def _lines(file: Place, blob: Blob) -> Iterator[Line]:
    stream = io.TextIOWrapper(blob.open(1 << 20), "utf-8", "surrogateescape")
    name = str(file)
    is_json: bool | None = file.name.lower().endswith(_JSON_SUFFIXES) or None
    for number, raw in enumerate(iter(partial(stream.readline, limits.LINE + 2), ""), 1):
        where, line = f"{name}, line {number}", raw.removesuffix("\n").removeprefix("\ufeff")
        limits.enforce(where, "characters in a line", len(line), limits.LINE)
        if _NOT_TEXT.search(line):
            raise Refusal(f"{where} is not UTF-8 text, or holds a NUL. Save the file as UTF-8.")
        if not line.strip():
            continue
        if is_json is None:
            is_json = bool(_JSON_START.match(line))
        yield _parsed(where, line) if is_json else Line(where, "text", {"text": line})


def _parsed(where: str, line: str) -> Line:
    try:
        given = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "it is nested too deeply or has too long a number")
        raise Refusal(f"{where} is not JSON ({problem}). Write one object a line.") from None
    if not isinstance(given, dict):
        raise Refusal(f"{where} is not a JSON object. Write one object a line.")
    forms = [form for form, keys in _KEYS.items() if None not in map(given.get, keys)]
    if not forms:
        raise Refusal(f"{where} has neither `text`, nor `messages`, nor `input` and `target`.")
    if len(forms) > 1:
        one, other, *_ = (_KEYS[form][0] for form in forms)
        raise Refusal(f"{where} has both `{one}` and `{other}`. Keep the one to be scored.")
    values = {key: given[key] for key in _KEYS[forms[0]]}
    if forms == ["messages"]:
        if not _is_chat(values["messages"]):
            raise Refusal(f"{where}: `messages` must list objects with a `role` and a `content`.")
        values["tools"] = given.get("tools") or None
    elif wrong := [key for key, value in values.items() if not isinstance(value, str)]:
        raise Refusal(f"{where}: `{wrong[0]}` must be a string.")
    if re.search("[\ud800-\udfff]", json.dumps(values, ensure_ascii=False)):
        raise Refusal(f"{where} has half of a surrogate pair, which is no character.")
    return Line(where, forms[0], values)


def _is_chat(messages: object) -> bool:
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
            for message in messages
        )
    )
