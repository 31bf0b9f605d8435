"""The one unpickler. It imports nothing and calls nothing that the file names."""

import io
import pickle
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, ClassVar

from unshard.containers import limits
from unshard.errors import parsing


class Inert:
    """Stands in for any class or function, and only remembers what it was given."""

    pickled_name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    maker: Inert | None = None  # of what a call returned

    def __new__(cls, *arguments: Any, **_: Any) -> Inert:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **_: Any) -> Inert:
        made = Inert(*arguments)
        made.maker = self
        return made

    def _ignore(self, *_: Any) -> None:
        """Pickle fills subclasses of dict, list and set through these."""

    __setitem__ = append = extend = add = _ignore

    def __repr__(self) -> str:
        return f"<{self.pickled_name}>"


class _Table(dict[Any, Any]):
    """A dict that takes attributes, as the OrderedDict of a state dict does."""


class Frozen(type):
    """A pickle can set attributes on a class, and these classes serve every file."""

    def __setattr__(cls, name: str, value: Any) -> None:
        raise pickle.UnpicklingError("the pickle tries to change a class")


@lru_cache(maxsize=1024)
def _inert_class(name: str) -> type:
    return Frozen("Inert", (Inert,), {"pickled_name": name})


_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Table,
    "collections.defaultdict": lambda *_: _Table(),
    "torch.Size": lambda sizes: tuple(map(int, sizes)),
}
_MAKE_TUPLES = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)


def stand_in(name: str, known: Mapping[str, Callable[..., Any]]) -> Any:
    """For the class or function that a pickle names."""
    function = known.get(name) or _PLAIN.get(name) or _inert_class(name)
    # A fresh wrapper, so that whatever the pickle sets on it is forgotten.
    return function if isinstance(function, Frozen) else lambda *arguments: function(*arguments)


def _guarded(load: Callable[[Any], None]) -> Callable[[_Unpickler], None]:
    def load_and_check(unpickler: _Unpickler) -> None:
        load(unpickler)
        unpickler.check_tuple()

    return load_and_check


class _Unpickler(pickle._Unpickler):
    """The one written in Python. The one in C allocates whatever a memo index asks for, and lets
    nobody look at a tuple before it is hashed."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = {
        code: _guarded(load) if bytes([code]) in _MAKE_TUPLES else load
        for code, load in pickle._Unpickler.dispatch.items()
        if bytes([code]) != pickle.BYTEARRAY8  # it allocates before it reads
    }

    def __init__(self, name: str, data: bytes, known: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin-1")
        self._name = name
        self._known = known
        self._nested: dict[int, tuple[int, int, object]] = {}  # id -> depth, size, the tuple

    def find_class(self, module: str, name: str) -> Any:
        return stand_in(f"{module}.{name}", self._known)

    def persistent_load(self, identity: Any) -> Any:
        return identity

    def check_tuple(self) -> None:
        """Hashing a tuple walks through all the tuples in it, shared or not, with no limit."""
        made = self.stack[-1]
        if tuple in map(type, made):
            inner = [self._nested.get(id(x), (1, len(x), x)) for x in made if type(x) is tuple]
            depth, size = 1 + max(i[0] for i in inner), len(made) + sum(i[1] for i in inner)
            limits.enforce(self._name, "nesting", depth, limits.NESTING)
            limits.enforce(self._name, "values in one tuple", size, limits.CONFIG_VALUES)
            self._nested[id(made)] = depth, size, made


def unpickle(name: str, data: bytes, known: Mapping[str, Callable[..., Any]] = {}) -> Any:
    with parsing(name):
        return _Unpickler(name, data, known).load()
