"""Where two trees of frozen values differ, in words."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from unshard.errors import some
from unshard.sources.model import Model, Node


class Difference(NamedTuple):
    field: str
    mine: str
    theirs: str
    origin: str


def between(mine: Model, theirs: Model) -> dict[Difference, list[str]]:
    """Each with the blocks that have it."""
    shape, their_shape = ([owner for owner, _ in model.blocks()] for model in (mine, theirs))
    if shape != their_shape:
        return {Difference("the layers", _outline(mine), _outline(theirs), ""): []}
    found: dict[Difference, list[str]] = {d: [] for d in _compare(mine, theirs, "", "")}
    for (owner, block), (_, other) in zip(mine.blocks(), theirs.blocks(), strict=True):
        for difference in _compare(block, other, "", "") if block != other else ():
            found.setdefault(difference, []).append(mine.label(owner))
    return found


def of_an_adapter(adapter: Model, base: Model) -> str:
    """As a sentence, if there are any. A fine-tune often runs with another context."""
    if not (found := between(replace(adapter, context=base.context), base)):
        return ""
    each = (f"{d.field} is {d.mine} in the adapter and {d.theirs} in the base" for d in found)
    return f"The adapter's settings disagree with the base's: {some(list(each), 4)}."


def are_close(one: float, other: float) -> bool:
    """A config states some numbers by another formula than the source."""
    return math.isclose(one, other, rel_tol=1e-8)


def _compare(mine: Any, theirs: Any, path: str, origin: str) -> Iterator[Difference]:
    if isinstance(mine, Mapping):
        for name in mine:
            yield from _compare(mine[name], theirs[name], name, origin)
    elif is_dataclass(mine) and type(mine) is type(theirs):
        for name in (f.name for f in fields(mine) if f.compare and f.name != "blocks"):
            own = mine.origins.get(name, origin) if isinstance(mine, Node) else origin
            inner = path if name == "op" else f"{path} {name}".strip()
            yield from _compare(getattr(mine, name), getattr(theirs, name), inner, own)
    elif mine != theirs and not (type(mine) is type(theirs) is float and are_close(mine, theirs)):
        yield Difference(path.replace("_", " ") or "op", _show(mine), _show(theirs), origin)


def _outline(model: Model) -> str:
    counts = Counter(block.op.kind for _, block in model.blocks())
    return ", ".join(f"{count} of {kind}" for kind, count in counts.items())


def _show(value: object) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case Node():
            return type(value).__name__
    return str(value)
