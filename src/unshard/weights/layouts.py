"""Ways to make one tensor of the ranks' pieces. Each only rearranges chunks; none reads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from unshard.containers.tensor import Tensor, concatenate


class Misshapen(Exception):
    """The pieces do not have the shape that the layout needs."""


def _require(condition: object) -> None:
    if not condition:
        raise Misshapen


class Layout(ABC):
    @abstractmethod
    def join(self, ranks: Sequence[Tensor]) -> Tensor: ...

    @abstractmethod
    def __str__(self) -> str:
        """For the key mapping that users read."""


@dataclass(frozen=True)
class Replicated(Layout):
    """Every rank holds the whole."""

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        return ranks[0]

    def __str__(self) -> str:
        return "as stored"


@dataclass(frozen=True)
class Split(Layout):
    axis: int

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        _require(len(ranks[0].shape) > self.axis)
        return concatenate(ranks, self.axis)

    def __str__(self) -> str:
        return f"all {('rows', 'columns')[self.axis]}"


REPLICATED, ROWS, COLUMNS = Replicated(), Split(0), Split(1)


@dataclass(frozen=True)
class VocabularyRows(Layout):
    stored: int
    kept: int

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        whole = ROWS.join(ranks)
        _require(whole.shape[0] == self.stored)
        return whole.slice(0, 0, self.kept)

    def __str__(self) -> str:
        return str(ROWS) if self.kept == self.stored else f"rows 0 to {self.kept - 1}"


@dataclass(frozen=True)
class Interleaved(Layout):
    """Rows are (groups, parts side by side), where the parts have these widths."""

    groups: int
    widths: tuple[int, ...]
    part: int

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        whole, period = ROWS.join(ranks), sum(self.widths)
        _require(whole.shape[0] == self.groups * period)
        first, width = sum(self.widths[: self.part]), self.widths[self.part]
        if width == 1:
            return whole.slice(0, first, whole.shape[0], period)
        starts = range(first, whole.shape[0], period)
        return concatenate([whole.slice(0, start, start + width) for start in starts], 0)

    def __str__(self) -> str:
        return f"part {self.part + 1} of {len(self.widths)} in each of {self.groups} groups"


@dataclass(frozen=True)
class Blocks(Layout):
    """Each rank's rows are (parts, that rank's share of the part)."""

    parts: int
    part: int

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        _require(ranks[0].shape and ranks[0].shape[0] % self.parts == 0)
        rows = ranks[0].shape[0] // self.parts
        start = self.part * rows
        return concatenate([rank.slice(0, start, start + rows) for rank in ranks], 0)

    def __str__(self) -> str:
        return f"block {self.part + 1} of {self.parts} in each rank"


@dataclass(frozen=True)
class OwnColumns(Layout):
    """Every rank holds all columns, but uses and trains only its own share of them."""

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        _require(len(ranks[0].shape) == 2 and ranks[0].shape[1] % len(ranks) == 0)
        width = ranks[0].shape[1] // len(ranks)
        return concatenate([r.slice(1, i * width, (i + 1) * width) for i, r in enumerate(ranks)], 1)

    def __str__(self) -> str:
        return "each rank's own heads"


@dataclass(frozen=True)
class RopeHalves(Layout):
    """Within each head, turns rope's pairs (0 1)(2 3) into the halves (0 2)(1 3)."""

    inner: Layout
    head_dim: int
    rope_dim: int

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        whole = self.inner.join(ranks)
        _require(whole.shape[0] % self.head_dim == 0)
        pieces = []
        for start in range(0, whole.shape[0], self.head_dim):
            turned = start + self.rope_dim
            pieces += [
                whole.slice(0, start, turned, 2),
                whole.slice(0, start + 1, turned, 2),
                whole.slice(0, turned, start + self.head_dim),
            ]
        return concatenate(pieces, 0)

    def __str__(self) -> str:
        return f"{self.inner}, even channels before odd"


@dataclass(frozen=True)
class Stacked(Layout):
    layouts: tuple[Layout, ...]

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        return concatenate([layout.join(ranks) for layout in self.layouts], 0)

    def __str__(self) -> str:
        return ", then ".join(map(str, self.layouts))


@dataclass(frozen=True)
class Transposed(Layout):
    """`heads_axis` is where a three-dimensional kernel keeps (heads, channels) apart."""

    inner: Layout = ROWS
    heads_axis: int | None = None

    def join(self, ranks: Sequence[Tensor]) -> Tensor:
        whole = self.inner.join(ranks)
        if len(whole.shape) == 3 and self.heads_axis is not None:
            whole = whole.merge_axes(self.heads_axis)
        return whole.transpose()

    def __str__(self) -> str:
        return f"{self.inner}, transposed"
