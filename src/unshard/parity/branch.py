"""What a block adds to the residual stream, in plain torch. `parity/ops/` has one for each op."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch

from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Block, Norm, Op
from unshard.sources.roles import NORM_AFTER, NORM_BEFORE, STREAM_SCALE, Owner, Part, Role

if TYPE_CHECKING:
    from contextlib import ExitStack

    from unshard.parity.comparison import Comparison


@dataclass
class Context:
    """What a block sees besides its input. Each of the first three is [rows, tokens]."""

    mask: torch.Tensor  # false on padding
    positions: torch.Tensor
    dimming: torch.Tensor | None = None  # of the inputs of the norms after the first
    memory: torch.Tensor | None = None  # the encoder's output
    memory_mask: torch.Tensor | None = None
    # For each row, the candidate's row that has its input, or that it follows through the layers.
    candidate_rows: list[int] | None = None


class Branch[AnOp: Op](ABC):
    by_op: ClassVar[dict[type[Op], type[Branch[Any]]]] = {}
    keeps_a_cache: ClassVar[bool] = False
    loudness = 1.0  # noise is made this many times louder after the first norm, to reach a cap
    farthest_position = 0  # if it depends on positions: how far the noise has to reach, at least

    def __init_subclass__(cls, op: type[Op] | None = None) -> None:
        super().__init_subclass__()
        if op:
            Branch.by_op[op] = cls

    def __init__(self, owner: Owner, block: Block, weights: SourceWeights) -> None:
        self.owner, self.block, self.weights = owner, block, weights
        self.op = cast(AnOp, block.op)

    def __call__(
        self, x: torch.Tensor, context: Context, gain: torch.Tensor | float = 1.0
    ) -> torch.Tensor:
        x = normalize(x, self.block.norm_before, Role(self.owner, NORM_BEFORE), self.weights)
        return self.norm(
            NORM_AFTER, self.block.norm_after, self.compute(x * gain, context), context
        )

    def onto(self, stream: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        """The residual stream after this block."""
        if self.block.scales_stream:
            return (stream + result) * self.weights.whole(Role(self.owner, STREAM_SCALE))
        return stream + result

    @abstractmethod
    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        """The op itself, on [rows, tokens, hidden]."""

    @classmethod  # noqa: B027
    def probe(cls, comparison: Comparison, branches: list[Any]) -> None:
        """Checks what a short prompt would miss, in all the blocks that have this op."""

    def watch(self, comparison: Comparison, hooks: ExitStack) -> None:  # noqa: B027
        """Hooks into the candidate's module, for the pass in which both sides take turns."""

    def norm(
        self, part: Part, norm: Norm | None, x: torch.Tensor, context: Context
    ) -> torch.Tensor:
        if norm and context.dimming is not None:
            x = x * context.dimming.view(*x.shape[:2], *[1] * (x.dim() - 2))
        return normalize(x, norm, Role(self.owner, part), self.weights)


def normalize(
    x: torch.Tensor, norm: Norm | None, role: Role, weights: SourceWeights
) -> torch.Tensor:
    if norm is None:
        return x
    if norm.kind == "LayerNorm":
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + norm.epsilon).sqrt()
    if norm.has_weight:
        x = x * (weights.whole(role) + float(norm.adds_one))
    return x + weights.whole(role._replace(is_bias=True)) if norm.has_bias else x


def capped(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
