"""The math of a model, as a tree of frozen values in words that belong to no framework."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from unshard.sources.roles import Owner

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "relu", "relu2"]
Kind = Literal["decoder", "encoder", "encoder-decoder"]
NormKind = Literal["RMSNorm", "LayerNorm"]


@dataclass(frozen=True)
class Cited:
    """A config value, with the training settings that it comes from."""

    value: object
    origin: str


@dataclass(frozen=True, kw_only=True)
class Node:
    origins: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def cite(self, name: str, value: object = ...) -> Cited:
        """The field `name` with its origin, or a value that was derived from it."""
        origin = self.origins.get(name, "follows from the class")
        return Cited(getattr(self, name) if value is ... else value, origin)

    def but(self, **changes: Any) -> Self:
        """With other values. Those that are `Cited` bring their origins."""
        cited = {name: value for name, value in changes.items() if isinstance(value, Cited)}
        origins = {**self.origins, **{name: value.origin for name, value in cited.items()}}
        values = changes | {name: value.value for name, value in cited.items()}
        return replace(self, **values, origins=origins)


@dataclass(frozen=True, kw_only=True)
class Norm(Node):
    kind: NormKind = "RMSNorm"
    epsilon: float
    adds_one: bool = False  # to its weight
    has_weight: bool = True
    has_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class Op(Node):
    """What a block computes between its norms. `sources/ops/` has one file for each."""

    kind: ClassVar[str]  # a layer has at most one block of a kind


@dataclass(frozen=True, kw_only=True)
class Block(Node):
    """x += norm_after(op(norm_before(x)))"""

    layer: int
    op: Op
    norm_before: Norm | None
    norm_after: Norm | None = None
    scales_stream: bool = False  # x is then multiplied by a stored number
    # A hybrid model saves each block as a layer of its own.
    stored_layer: int | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Stack(Node):
    blocks: tuple[Block, ...]
    final_norm: Norm

    @property
    def layers(self) -> int:
        return self.blocks[-1].layer + 1


@dataclass(frozen=True, kw_only=True)
class Embedding(Node):
    scale: float = 1.0
    learned_positions: int = 0  # the rows of a table that is added


@dataclass(frozen=True, kw_only=True)
class Head(Node):
    tied: bool
    has_bias: bool = False
    scale: float = 1.0  # of its input
    cap: float | None = None  # logits = cap * tanh(logits / cap)


@dataclass(frozen=True, kw_only=True)
class Model(Node):
    hidden: int
    embedding: Embedding
    stacks: Mapping[str, Stack]  # "decoder", with or without an "encoder" before it
    head: Head | None
    context: int | None = None
    dropout: float = field(default=0.0, compare=False)

    @property
    def kind(self) -> Kind:
        if "encoder" not in self.stacks:
            return "decoder"
        return "encoder-decoder" if "decoder" in self.stacks else "encoder"

    def blocks(self) -> Iterator[tuple[Owner, Block]]:
        for name, stack in self.stacks.items():
            for block in stack.blocks:
                yield Owner(name, block.layer, block.op.kind), block

    def ops[AnOp: Op](self, kind: type[AnOp]) -> list[AnOp]:
        return [block.op for _, block in self.blocks() if isinstance(block.op, kind)]

    def with_blocks(self, change: Callable[[Block], Block]) -> Model:
        stacks = {
            n: replace(s, blocks=tuple(map(change, s.blocks))) for n, s in self.stacks.items()
        }
        return replace(self, stacks=stacks)

    def with_ops[AnOp: Op](self, kind: type[AnOp], change: Callable[[AnOp, int], Op]) -> Model:
        """`change` gets each op of that kind, and its layer."""

        def changed(block: Block) -> Block:
            op = block.op
            return replace(block, op=change(op, block.layer)) if isinstance(op, kind) else block

        return self.with_blocks(changed)

    def label(self, owner: Owner) -> str:
        """A block's name in messages."""
        stack = "" if self.kind == "decoder" else f"{owner.stack} "
        return f"{stack}layer {owner.layer} {owner.block}"

    def encoder_only(self) -> Model:
        return replace(self, stacks={"encoder": self.stacks["encoder"]}, head=None)
