"""How an op lists the weights that its Transformers module holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import NamedTuple

from unshard.containers.tensor import Shape
from unshard.sources.model import Norm, Op
from unshard.sources.roles import Owner, Part, Role
from unshard.weights.rules import Expression, Joined


class Weight(NamedTuple):
    role: Role
    target: str
    shape: Shape
    may_be_cast: bool = True  # by --dtype
    join: Callable[[tuple[Expression, ...]], Expression] = Joined  # those with the same target
    target_shape: Shape | None = None  # if it has other axes than what `join` gives


@dataclass(frozen=True)
class Scope:
    """A module of the class. Its methods take the usual name, which the family may override."""

    owner: Owner
    path: str
    hidden: int
    renamed: Mapping[Part, str]

    def linear(self, part: Part, name: str, shape: Shape, bias: bool = False) -> Iterator[Weight]:
        yield Weight(Role(self.owner, part), f"{self._path(part, name)}.weight", shape)
        if bias:
            yield Weight(Role(self.owner, part, True), f"{self._path(part, name)}.bias", shape[:1])

    def norm(self, part: Part, name: str, norm: Norm | None, size: int) -> Iterator[Weight]:
        if norm and norm.has_weight:
            yield from self.linear(part, name, (size,), norm.has_bias)

    def vector(self, part: Part, name: str, size: int) -> Weight:
        return Weight(Role(self.owner, part), self._path(part, name), (size,))

    def precise(self, part: Part, name: str, shape: Shape) -> Weight:
        """A small tensor that Transformers keeps in float32, whatever the model's dtype."""
        return Weight(Role(self.owner, part), self._path(part, name), shape, may_be_cast=False)

    def of_expert(self, expert: int | str, part: Part, name: str) -> Scope:
        path = self._path(part, name).format(expert=expert)
        return replace(self, owner=self.owner._replace(expert=expert), path=path)

    def _path(self, part: Part, name: str) -> str:
        return f"{self.path}.{self.renamed.get(part, name)}".removeprefix(".")


def in_groups(groups: int, *parts: Iterable[Weight]) -> Iterator[Weight]:
    """Weights of one target, whose rows come in groups that each have a share of every part."""
    join = partial(Joined, groups=groups)
    return (weight._replace(join=join) for part in parts for weight in part)


@singledispatch
def weights(op: Op, scope: Scope) -> Iterator[Weight]:
    """Each file in `families/ops/` registers its own."""
    raise NotImplementedError(f"families/ops/ has no file for {type(op).__name__}")
