"""A training config, read key by key: typed, with defaults, and with each value's origin."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from unshard.containers.place import Place
from unshard.errors import Causes, Refusal
from unshard.sources import references
from unshard.sources.model import Cited
from unshard.sources.references import is_placeholder

Keys = str | tuple[str, ...]  # several spellings of one setting, which may not disagree
REQUIRED: Any = object()
MOST_OF_A_KIND = 10_000  # layers, or experts in a layer


@dataclass(frozen=True)
class Supplied:
    """Settings that come from the user, under the framework's own names."""

    stated: Mapping[str, Any] = field(default_factory=dict)  # --set: may not contradict
    fallback: Mapping[str, Any] = field(default_factory=dict)  # a given config.json: gives way
    ignored: Collection[str] = ()  # --ignore-setting
    base: Place | None = None  # --base
    used: set[str] = field(default_factory=set)  # of `stated`, by the source or by its base

    def unused(self) -> list[str]:
        return [
            f"--set {key}: no setting of that name bears on this checkpoint's math."
            for key in self.stated.keys() - self.used
        ]


class Settings:
    """Bad values become causes and read as placeholders, so that one run names them all."""

    def __init__(
        self,
        values: Mapping[str, Any],
        file: str,
        framework: str,
        supplied: Supplied,
        root: Mapping[str, Any] | None = None,
    ) -> None:
        self.values = values
        self.causes = Causes()
        self.notes: list[str] = []
        self.file = file
        self.supplied = supplied
        # The size that the tensors show for a key. It stands in for a placeholder.
        self.size_in_tensors: Callable[[str], int | None] = lambda key: None
        self._framework = framework
        self._root = root or {}  # the whole training config, for references
        self._asked: set[str] = set()
        self._trail: list[str] = []

    def beside(self, values: Mapping[str, Any], file: str) -> Settings:
        """Another document of the same checkpoint. Both add to the same causes and notes."""
        other = copy(self)
        other.values, other.file, other._asked, other._trail = values, file, set(), []
        return other

    @contextmanager
    def replaced(self, **values: Any) -> Iterator[None]:
        """For keys that the layers in use ignore, or give a meaning of their own."""
        stored, self.values = self.values, {**self.values, **values}
        try:
            yield
        finally:
            self.values = stored

    def as_stored(self) -> Settings:
        """The same, for a key that --set may raise in one of its meanings and not in another."""
        other = copy(self)
        other.supplied = Supplied()
        return other

    def get(self, keys: Keys, default: Any = None, *, assumed: bool = False) -> Any:
        value, origin = self._find(keys)
        if value is None:
            key = _first(keys)
            if default is REQUIRED:
                self.refuse(f"{self.file} does not give {key}. Pass --set {key}=VALUE.")
                return None
            label = "assumed" if assumed else "default"
            value, origin = default, f"{self._framework} {label}: {key} = {show(default)}"
        self._trail.append(origin)
        return value

    def peek(self, keys: Keys, default: Any = None) -> Any:
        """Reads a setting that is the origin of no config value."""
        value = self._find(keys)[0]
        return default if value is None else value

    def is_of(self, framework: str) -> bool:
        return self._framework == framework

    def first_held(self, *keys: str) -> str:
        """Of keys that each fall back on the next, the one to read."""
        self._asked.update(keys)
        given = (k for k in keys if k in self.supplied.stated)
        held = (k for k in keys if self._held(k) is not None)
        return next(held, None) or next(given, keys[-1])

    def number(self, keys: Keys, default: Any = REQUIRED, *, assumed: bool = False) -> float:
        value = self.get(keys, default, assumed=assumed)
        try:
            if not isinstance(value, bool) and 1e-30 < float(value) < 1e30:
                return float(value)
        except TypeError, ValueError, OverflowError:
            pass
        return self._wrong(keys, value, "a number above zero, of a usual size", 1.0)

    def optional_number(self, keys: Keys) -> float | None:
        return None if self.get(keys) in (None, 0) else self.number(keys)

    def integer(self, keys: Keys, default: Any = REQUIRED, *, assumed: bool = False) -> int:
        value = self.number(keys, default, assumed=assumed)
        if value.is_integer() and value < 1 << 31:
            return int(value)
        return self._wrong(keys, value, "a whole number of a usual size", 1)

    def at_least(self, name: str, *keys: str) -> int:
        """The first of `keys` that is held, unless `--set name` raises it."""
        key, stated = self.first_held(*keys), self.supplied.stated.get(name)
        if key != name and key in self.supplied.stated and self._held(key):
            self.refuse(f"--set {key}: for a longer context, pass --set {name}=N.")
        held = self._held(key)
        if not (type(stated) is int and isinstance(held, int | float)):
            return self.integer(key)
        if not held <= stated < 1 << 31:
            self.refuse(
                f"--set {name}={stated} contradicts {self.file}, where {key} is {show(held)}. It "
                "may only be raised, to a usual size."
            )
        self.supplied.used.add(name)
        self.add_origin(f"--set {name} = {stated}")
        return stated

    def within_limit(self, key: str, count: int) -> int:
        """For a number of things that are then made one by one."""
        if count <= MOST_OF_A_KIND:
            return count
        self.refuse(f"{key} is {count:,}, past the limit of {MOST_OF_A_KIND:,}.")
        return 1

    def flag(self, keys: Keys, default: bool = False, *, assumed: bool = False) -> bool:
        value = self.get(keys, default, assumed=assumed)
        return bool(value) if value in (0, 1) else self._wrong(keys, value, "true or false", False)

    def choice[T](self, keys: Keys, default: str, meanings: Mapping[str, T]) -> T:
        value = self.get(keys, default)
        for name, meaning in meanings.items():
            if isinstance(value, str) and value.lower() == name.lower():
                return meaning
        self.refuse(f"{_first(keys)} is {show(value)}. Only {', '.join(meanings)} convert.")
        return next(iter(meanings.values()))

    def text(self, keys: Keys) -> str | None:
        value = self._find(keys, strict=False)[0]
        return value if isinstance(value, str) and value else None

    def count(self, keys: Keys) -> int:
        """A number of things, which may be none."""
        return self.integer(keys) if self.peek(keys) else 0

    def require_off(self, key: str, *off: object, why: str = "", default: object = None) -> None:
        value = self.peek(key, default)
        if value is not None and value not in (off or (False, "", [], {})):
            reason = why or "That changes the math in a way that no supported class has."
            # Free text may hold a secret.
            is_plain = not isinstance(value, str) or re.fullmatch(r"[\w.*|/-]*", value)
            self.refuse(f"{key} is {show(value) if is_plain else 'set'}. {reason}")

    def refuse(self, cause: str) -> None:
        self.causes.append(cause)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add_origin(self, origin: str) -> None:
        """For a value that comes from no setting."""
        self._trail.append(origin)

    def cited(self, value: object) -> Cited:
        """A value that has just been read."""
        return Cited(value, self.take_origin())

    def take_origin(self) -> str:
        """Where the values read since the last call came from."""
        trail, self._trail = self._trail, []
        return "; ".join(dict.fromkeys(trail)) or f"fixed in {self._framework}"

    def finish(self) -> None:
        if not self.supplied.base:  # which may yet use them
            self.causes += self.supplied.unused()
        self.causes.refuse_if_any()

    def unread(self, sections: Collection[str] = ()) -> dict[str, Any]:
        """The settings that nobody has asked for, also those within `sections`."""
        held = {str(key): value for key, value in self.values.items() if key not in sections}
        for name in sections:
            if isinstance(inner := self.values.get(name), dict):
                held |= {f"{name}.{key}": value for key, value in inner.items()}
        asked = self._asked | {key.partition(".")[0] for key in self._asked}
        return {key: value for key, value in held.items() if key not in asked}

    def _find(self, keys: Keys, strict: bool = True) -> tuple[Any, str]:
        keys = (keys,) if isinstance(keys, str) else keys
        self._asked.update(keys)
        held = [(key, self._held(key)) for key in keys]
        held = [(key, value) for key, value in held if value is not None]
        held.sort(key=lambda pair: is_placeholder(pair[1]))
        key, value = next(iter(held), (keys[0], None))
        open_ended = is_placeholder(value)
        for other, differing in held[1:] if strict else ():
            if not is_placeholder(differing) and not _are_equal(differing, value):
                self.refuse(
                    f"{self.file} states one setting twice: {key} is {show(value)}, and {other} is "
                    f"{show(differing)}. It does not show which of them ran."
                )

        for name, stated in self.supplied.stated.items():
            if any(_names_the_same(name, spelling) for spelling in keys):
                self.supplied.used.add(name)
                if value is not None and not open_ended and not _are_equal(value, stated):
                    self.refuse(
                        f"--set {name}={show(stated)} contradicts {self.file}, where {key} is "
                        f"{show(value)}. --set only supplies what a checkpoint lacks."
                    )
                return stated, f"--set {name} = {show(stated)}"
        if open_ended and (size := self.size_in_tensors(key)):
            return size, f"the tensors: {key} = {size}"
        if open_ended and strict:
            self.refuse(f"{key} is {value}, which is never evaluated. Pass --set {key}=VALUE.")
            return None, ""
        if value is None and (given := self.supplied.fallback.get(key)) is not None:
            return given, f"the given config.json: {key} = {show(given)}"
        return value, f"{self.file}: {key} = {show(value)}"

    def _held(self, key: str) -> Any:
        return references.follow(self.values, self._root, key.split("."), self._asked)

    def _wrong[T](self, keys: Keys, value: Any, expected: str, placeholder: T) -> T:
        if value is not None:
            self.refuse(f"{_first(keys)} is {show(value)}, which is not {expected}.")
        return placeholder


def section(value: object, name: str) -> dict[str, Any]:
    """A part of a config that has to hold further settings."""
    if not isinstance(value, dict):
        raise Refusal(
            f"{name} is {'missing' if value is None else 'not of the form `key: value`'}."
        )
    return {str(key): item for key, item in value.items()}


def show(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if isinstance(value, Mapping):
        return "set"  # a section may hold paths and secrets
    try:
        return json.dumps(value, default=repr, ensure_ascii=False)[:120]
    except TypeError, ValueError, RecursionError:
        return "unreadable"


def _are_equal(one: Any, other: Any) -> bool:
    return bool(one == other) or show(one) == show(other)


def _first(keys: Keys) -> str:
    return keys if isinstance(keys, str) else keys[0]


def _names_the_same(stated: str, key: str) -> bool:
    """`activation` reaches `encoder.activation`, and `T5Config.num_heads` reaches `num_heads`."""
    return f".{key}".endswith(f".{stated}") or bool(
        re.search(rf"[A-Z]\w*\.{re.escape(key)}$", stated)
    )
