"""A rule gives one output tensor as a small expression over the source's tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from unshard.containers import dtypes
from unshard.containers.tensor import Shape, Tensor, concatenate
from unshard.errors import Refusal
from unshard.sources.roles import Parameter, Role
from unshard.weights import layouts
from unshard.weights.bands import Band, joined, of_one_dtype, without_arithmetic

Parameters = Mapping[Role, Parameter]


class Expression(ABC):
    """Evaluating it only rearranges chunks. The writer does the arithmetic, block by block."""

    __slots__ = ()

    @abstractmethod
    def bands(self, parameters: Parameters) -> list[Band]: ...

    @abstractmethod
    def describe(self, parameters: Parameters) -> str: ...

    @property
    @abstractmethod
    def roles(self) -> tuple[Role, ...]: ...


class Rule(NamedTuple):
    target: str
    expression: Expression
    may_be_cast: bool = True
    shape: Shape | None = None  # in the file, if the same values are to have other axes there


@dataclass(frozen=True, slots=True)
class Take(Expression):
    role: Role
    shape: Shape  # as the settings imply

    def bands(self, parameters: Parameters) -> list[Band]:
        parameter = parameters[self.role]
        first, *others = parameter.pieces
        if first.dtype not in dtypes.FLOATS:
            floats = ", ".join(dtypes.FLOATS)
            raise Refusal(f"{first.name} is {first.dtype}. Only {floats} convert.")
        for other in others:
            if (other.shape, other.dtype) != (first.shape, first.dtype):
                raise Refusal(f"{first.name} and {other.name} differ in shape or dtype.")
        try:
            if (tensor := layouts.whole(parameter)).shape == self.shape:
                return [Band(tensor, self.roles)]
        except layouts.Misshapen:
            pass
        each = f" on each of {len(others) + 1} ranks" if others else ""
        raise Refusal(
            f"{first.name} has the shape {list(first.shape)}{each}, which does not give the "
            f"{list(self.shape)} that the settings imply. Is the config from another model?"
        )

    def describe(self, parameters: Parameters) -> str:
        return layouts.describe(parameters[self.role])

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.role,)


@dataclass(frozen=True, slots=True)
class Zeros(Expression):
    shape: Shape

    def bands(self, parameters: Parameters) -> list[Band]:
        return [Band(Tensor.zeros("float32", self.shape), ())]

    def describe(self, parameters: Parameters) -> str:
        return "zeros"

    @property
    def roles(self) -> tuple[Role, ...]:
        return ()


@dataclass(frozen=True, slots=True)
class Joined(Expression):
    """Along the rows, which come in groups that each have a share of every part."""

    parts: tuple[Expression, ...]
    groups: int = 1

    def bands(self, parameters: Parameters) -> list[Band]:
        whole = of_one_dtype([band for part in self.parts for band in part.bands(parameters)])
        shares = (_share(band, i, self.groups) for i in range(self.groups) for band in whole)
        return [joined(list(alike)) for _, alike in groupby(shares, lambda b: (b.shift, b.scale))]

    def describe(self, parameters: Parameters) -> str:
        each = "; then ".join(dict.fromkeys(part.describe(parameters) for part in self.parts))
        return f"{each}; in {self.groups} groups" if self.groups > 1 else each

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(role for part in self.parts for role in part.roles)


def _share(band: Band, index: int, count: int) -> Band:
    rows = band.tensor.shape[0] // count
    return band._replace(tensor=band.tensor.slice(0, index * rows, (index + 1) * rows))


@dataclass(frozen=True, slots=True)
class Alternated(Joined):
    """Its parts take turns along a new axis, by default the last."""

    axis: int | None = None

    def bands(self, parameters: Parameters) -> list[Band]:
        each = of_one_dtype([joined(without_arithmetic(p.bands(parameters))) for p in self.parts])
        axis = len(each[0].tensor.shape) if self.axis is None else self.axis
        return [joined([band._replace(tensor=band.tensor.with_axis(axis)) for band in each], axis)]

    def describe(self, parameters: Parameters) -> str:
        return " alternating with ".join(part.describe(parameters) for part in self.parts[:2])


@dataclass(frozen=True, slots=True)
class Change(Expression, ABC):
    """Something done to the whole of another expression."""

    inner: Expression

    @abstractmethod
    def apply(self, band: Band) -> Band: ...

    def bands(self, parameters: Parameters) -> list[Band]:
        bands = self.inner.bands(parameters)
        return [self.apply(bands[0] if len(bands) == 1 else joined(without_arithmetic(bands)))]

    def describe(self, parameters: Parameters) -> str:
        return f"{self.inner.describe(parameters)}, {self}"

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.inner.roles


@dataclass(frozen=True, slots=True)
class Scaled(Change):
    factor: float

    def apply(self, band: Band) -> Band:
        return band._replace(scale=band.scale * self.factor)

    def __str__(self) -> str:
        return f"times {self.factor:.6g}"


@dataclass(frozen=True, slots=True)
class Shifted(Change):
    amount: float

    def apply(self, band: Band) -> Band:
        return band._replace(shift=band.shift + self.amount / band.scale)

    def __str__(self) -> str:
        return f"plus {self.amount:g}"


@dataclass(frozen=True, slots=True)
class FirstRows(Change):
    count: int

    def apply(self, band: Band) -> Band:
        return band._replace(tensor=band.tensor.slice(0, 0, self.count))

    def __str__(self) -> str:
        return f"rows 0 to {self.count - 1}"


@dataclass(frozen=True, slots=True)
class RopeHalves(Change):
    head_dim: int
    channels: int

    def apply(self, band: Band) -> Band:
        return band._replace(tensor=layouts.rope_halves(band.tensor, self.head_dim, self.channels))

    def __str__(self) -> str:
        return "even channels before odd"


@dataclass(frozen=True, slots=True)
class Padded(Change):
    axis: int
    before: tuple[int, int]  # runs such as heads, and channels in each
    after: tuple[int, int]

    def apply(self, band: Band) -> Band:
        padded = layouts.padded(band.tensor, self.axis, self.before, self.after)
        return band._replace(tensor=padded)

    def __str__(self) -> str:
        return "padded with zeros to {} times {}".format(*self.after)


@dataclass(frozen=True, slots=True)
class Among(Change):
    first: int
    columns: int

    def apply(self, band: Band) -> Band:
        tensor = band.tensor
        rows, own = tensor.shape
        before, after = (
            Tensor.zeros(tensor.dtype, (rows, n))
            for n in (self.first, self.columns - self.first - own)
        )
        placed = concatenate([part for part in (before, tensor, after) if part.shape[1]], 1)
        placed.name = tensor.name
        return band._replace(tensor=placed)

    def __str__(self) -> str:
        return f"from column {self.first} of {self.columns}, among zeros"


@dataclass(frozen=True, slots=True)
class Transposed(Change):
    def apply(self, band: Band) -> Band:
        return band._replace(tensor=band.tensor.transpose())

    def __str__(self) -> str:
        return "transposed"


@dataclass(frozen=True, slots=True)
class CopiedFor(Change):
    """A tensor that the source shares among layers, as the one of a single layer."""

    role: Role

    def apply(self, band: Band) -> Band:
        return band._replace(roles=(self.role,))

    def __str__(self) -> str:
        return "copied"


@dataclass(frozen=True, slots=True)
class RaisedToZero(Change):
    """Adds the least whole number that leaves no value negative. It reads its short vector."""

    def apply(self, band: Band) -> Band:
        lowest = float(band.tensor.floats().min())
        return band._replace(shift=math.ceil(-lowest)) if -math.inf < lowest < 0 else band

    def __str__(self) -> str:
        return "raised until none is negative"
