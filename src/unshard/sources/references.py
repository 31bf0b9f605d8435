"""OmegaConf's references to other keys. Resolvers such as oc.env stay text."""

import re
from collections.abc import Mapping
from typing import Any

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
_LONGEST_CHAIN = 5


def follow(
    model: Mapping[str, Any], root: Mapping[str, Any], path: list[str], read: set[str]
) -> Any:
    """The value at `path` in the model's settings. `read` gains the keys that it came through."""

    def value_at(tree: Any, path: list[str], depth: int) -> Any:
        node = tree
        for index, name in enumerate(path):
            node = node.get(name) if isinstance(node, Mapping) else None
            if (
                depth < _LONGEST_CHAIN
                and isinstance(node, str)
                and (match := _REFERENCE.fullmatch(node))
            ):
                dots, target = len(match[1]), match[2].split(".")
                if dots:
                    starts = [(tree, path[: max(0, index + 1 - dots)] + target)]
                else:
                    inside = target[1:] if target[0] in ("model", "cfg") else target
                    starts = [(root, target), (model, inside)]
                read.update(name for _, route in starts for name in route[:1])
                found = (value_at(start, route, depth + 1) for start, route in starts)
                node = next((value for value in found if value is not None), node)
            if isinstance(node, str) and node.startswith("${"):
                break
        return node

    return value_at(model, path, 0)


def is_placeholder(value: object) -> bool:
    return isinstance(value, str) and (value == "???" or value.startswith("${"))
