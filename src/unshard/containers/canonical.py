"""One text for equal settings, whatever the order of their keys and the file that held them."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from unshard.containers import limits
from unshard.containers.unpickle import Inert


def canonical_text(name: object, values: Any) -> str:
    visited = count()

    def text(value: Any, depth: int) -> str:
        limits.enforce(name, "nesting", depth, limits.NESTING)
        limits.enforce(name, "values", next(visited), limits.CONFIG_VALUES)
        if isinstance(value, Mapping):
            return f"{{{','.join(sorted(text(item, depth) for item in value.items()))}}}"
        if isinstance(value, list | tuple):
            return f"[{','.join(text(item, depth + 1) for item in value)}]"
        if isinstance(value, Inert):  # such as an enum's member. Its state is never read.
            return f"{value.pickled_name}{text(value.arguments, depth + 1)}"
        if isinstance(value, int):
            return hex(value)  # Python limits the digits of decimal numbers
        if isinstance(value, str | bytes | float | None):
            return ascii(value)
        return str(getattr(value, "pickled_name", type(value).__name__))

    return text(values, 0)
