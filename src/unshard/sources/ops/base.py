"""What an op needs in order to be read from a Megatron checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

from unshard.sources.model import Activation, Node, Norm, Op
from unshard.sources.ops.rope import Rope
from unshard.sources.roles import Arrangement, Part
from unshard.sources.settings import Settings, show

# The axes of fused attention rows, within one rank.
RowOrder = Literal["group, role, channel", "role, head, channel", "head, channel, role"]


@dataclass(frozen=True, kw_only=True)
class Basics(Node):
    """The settings that each framework spells in its own way. Ops read the others themselves."""

    layers: int
    hidden: int
    heads: int
    groups: int
    norm: Norm
    activation: Activation
    gated: bool
    linear_bias: bool  # on every linear layer but the head
    qkv_bias: bool
    tied: bool
    context: int
    learned_positions: bool
    rope: Rope | None


class Packing(NamedTuple):
    """How a stack's layers fuse their weights. The defaults are Megatron Core's."""

    row_order: RowOrder = "group, role, channel"
    fused_gate: bool = True


class Module(NamedTuple):
    """The parts that one stored tensor holds. With several, see `Fusion`.

    Where there are more `sizes` than `parts`, the last rows are unused.
    """

    parts: tuple[Part, ...]
    arrangement: Arrangement = Arrangement.COPIES
    sizes: tuple[int, ...] = ()
    groups: int | None = None  # one for each rank, unless given
    expert: int | str | None = None
    is_bias: bool = False  # for a whole key; otherwise its ending tells
    may_be_copied: bool = False  # by some layers to every rank, each of which then has all `sizes`


@dataclass(frozen=True, kw_only=True)
class MegatronOp(Op, ABC):
    letter: ClassVar[str]  # in the pattern of a hybrid model
    replaces: ClassVar[str] = ""  # the letter of the usual op, whose place it can take

    @classmethod
    def replaces_the_usual(cls, settings: Settings, layers: int, layer: int) -> bool:
        """Whether this layer has this op in place of plain attention, or of a plain MLP."""
        return False

    @classmethod
    @abstractmethod
    def read(cls, settings: Settings, basics: Basics, layer: int) -> Self: ...

    @abstractmethod
    def modules(self, packing: Packing) -> dict[str, Module]:
        """By their keys within a layer, which `weight` or `bias` may follow."""


def is_on_in_layer(
    settings: Settings,
    key: str,
    layers: int,
    layer: int,
    of_a_period: Literal["first", "last", "not last"],
) -> bool | None:
    """Reads a list with a 0 or 1 for each layer, or the length of a period."""
    if not settings.peek(key):
        return None
    match pattern := settings.get(key):
        case int() if pattern > 0:
            is_first, is_last = layer % pattern == 0, (layer + 1) % pattern == 0
            return {"first": is_first, "last": is_last, "not last": not is_last}[of_a_period]
        case list() if len(pattern) == layers and all(entry in (0, 1) for entry in pattern):
            return bool(pattern[layer])
    settings.refuse(
        f"{key} is {show(pattern)}, which is neither a period nor a 0 or 1 for each of the "
        f"{layers} layers."
    )
    return None


def split_up(prefix: str, widths: Mapping[Part, int], names: Sequence[str]) -> dict[str, Module]:
    """A fused tensor, whose parts a distributed checkpoint saves under names of their own."""
    modules = {prefix: Module(tuple(widths), Arrangement.ROWS, tuple(widths.values()))}
    for part, name in zip(widths, names, strict=False):
        modules[f"{prefix}weight.{name}"] = Module((part,), Arrangement.ROWS)
        modules[f"{prefix}bias.{name}"] = Module((part,), Arrangement.ROWS, is_bias=True)
    return modules
