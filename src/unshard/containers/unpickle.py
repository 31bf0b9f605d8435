"""The one unpickler. It imports nothing and calls nothing that the file names."""

import io
import pickle
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from unshard.containers import limits
from unshard.errors import damage, parsing


class Inert:
    """Stands in for any class or function, and only remembers what it was given."""

    pickled_name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **_: Any) -> "Inert":
        return Inert(*arguments)

    def _ignore(self, *_: Any) -> None:
        """Pickle fills subclasses of dict, list and set through these."""

    __setitem__ = append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.pickled_name}>"


class _Table(dict[Any, Any]):
    """A dict that takes attributes, as the OrderedDict of a state dict does."""


class _Frozen(type):
    """A pickle can set attributes on a class, and these classes serve every file."""

    def __setattr__(cls, name: str, value: Any) -> None:
        raise pickle.UnpicklingError("the pickle tries to change a class")


@lru_cache(maxsize=1024)
def _inert_class(name: str) -> type:
    return _Frozen("Inert", (Inert,), {"pickled_name": name})


_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Table,
    "collections.defaultdict": lambda *_: _Table(),
    "torch.Size": tuple,
}


class _Unpickler(pickle.Unpickler):
    known: Mapping[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        function = self.known.get(full) or _PLAIN.get(full)
        # A fresh wrapper, so that whatever the pickle sets on it is forgotten.
        return (lambda *arguments: function(*arguments)) if function else _inert_class(full)

    def persistent_load(self, identity: Any) -> Any:
        return identity


def unpickle(name: str, data: bytes, known: Mapping[str, Callable[..., Any]] = {}) -> Any:
    with parsing(name):
        _screen(name, data)
        unpickler = _Unpickler(io.BytesIO(data), encoding="latin-1")
        unpickler.known = known
        return unpickler.load()


# Opcodes of fixed length, by the size of their argument. A memo index must fit in three bytes.
_FIXED = re.compile(
    rb"(?:[(01NQR\]abde}lostu)2\x81\x88\x89\x8f-\x94]|[\x85-\x87](?![\x85-\x87]{%d})"
    rb"|[Khq\x80].|M..|[Jj]....|r...\0|[G\x95].{8}|[ci][^\n]*\n[^\n]*\n|[FILSVg][^\n]*\n)*+"
    % limits.NESTING,
    re.DOTALL,
)
_LENGTH_BYTES = dict.fromkeys(b"CU\x8a\x8c", 1) | dict.fromkeys(b"BTX\x8b", 4)
_LENGTH_BYTES |= dict.fromkeys(b"\x8d\x8e\x96", 8)


def _screen(name: str, data: bytes) -> None:
    """Python allocates whatever a memo index or a length asks for, so look at them first."""
    position = 0
    while (fixed := _FIXED.match(data, position)) and (position := fixed.end()) < len(data):
        opcode = data[position]
        if opcode == pickle.STOP[0]:
            return
        if opcode not in _LENGTH_BYTES:
            raise damage(name, f"byte {position:,} is no pickle instruction within the limits")
        start = position + 1 + _LENGTH_BYTES[opcode]
        position = start + int.from_bytes(data[position + 1 : start], "little")
        if position > len(data):
            break
    raise damage(name, "its pickle is cut off")
