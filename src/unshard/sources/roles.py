"""What each tensor is for (its role), and how the checkpoint stores it (its parameter)."""

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Literal, NamedTuple, NewType

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

# A weight's job within its owner. Each op defines its own. A norm's is the name of its field.
Part = NewType("Part", str)
NORM_BEFORE, NORM_AFTER, FINAL_NORM = Part("norm_before"), Part("norm_after"), Part("final_norm")
STREAM_SCALE = Part("stream_scale")
OUTPUT = Part("output")  # the projection with which an op ends
Factor = Literal["A", "B", "magnitude"]  # of a weight's adapter: [rank, in], [out, rank] and [out]


class Owner(NamedTuple):
    """The model, a stack, a block or an expert: whichever its fields narrow it down to."""

    stack: str | None = None
    layer: int | None = None
    block: str | None = None
    expert: int | str | None = None


class Role(NamedTuple):
    owner: Owner
    part: Part
    is_bias: bool = False
    factor: Factor | None = None

    def of(self, factor: Factor) -> Role:
        return Role(self.owner, self.part, factor=factor)

    def __str__(self) -> str:
        words = [*self.owner, self.part, "bias" if self.is_bias else None, self.factor]
        return ".".join(str(word) for word in words if word is not None)


EMBEDDING = Role(Owner(), Part("embedding"))
POSITIONS = Role(Owner(), Part("positions"))
HEAD = Role(Owner(), Part("head"))
HEAD_BIAS = HEAD._replace(is_bias=True)


class Arrangement(Enum):
    """How the tensor-parallel ranks' pieces make up an [out, in] matrix, or a vector."""

    COPIES = "as stored"
    ROWS = "all rows"
    COLUMNS = "all columns"
    OWN_COLUMNS = "each rank's own heads"  # every rank holds all columns, and trains its share
    KERNEL = "transposed"  # Flax's [in, out] or [in, heads, channels]
    KERNEL_FROM_HEADS = "transposed, from heads"  # [heads, channels, out]


class Fusion(NamedTuple):
    """Several weights in one tensor. Its rows come in groups, each with a share of every weight."""

    sizes: tuple[int, ...]  # each weight's rows, over all groups
    groups: int
    position: int  # of the weight that is meant

    @property
    def widths(self) -> list[int]:
        return [size // self.groups for size in self.sizes]


@dataclass(frozen=True, slots=True, eq=False)
class Parameter:
    pieces: list[Tensor]  # one for each rank, unjoined
    arrangement: Arrangement = Arrangement.COPIES
    fusion: Fusion | None = None
