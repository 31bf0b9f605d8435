"""The shape that all references share: stacks of residual blocks, a final norm and a head."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch

from unshard.parity.reference.weights import Weights
from unshard.sources.spec import Activation, RowOrder, Spec

S = TypeVar("S", bound=Spec)
Inputs = Mapping[str, torch.Tensor]  # under Transformers' names
BlockKind = Literal["attention", "cross-attention", "MLP"]

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": lambda x: x * torch.sigmoid(x),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}


@dataclass(frozen=True)
class Block:
    stack: str  # "encoder" or "decoder"; empty in a model that has only one
    layer: int
    kind: BlockKind

    def __str__(self) -> str:
        return f"{self.stack} layer {self.layer} {self.kind}".strip()


@dataclass
class Context:
    """What a block sees besides its input."""

    mask: torch.Tensor  # [batch, tokens], false on padding
    positions: torch.Tensor
    memory: torch.Tensor | None = None  # the encoder's output
    memory_mask: torch.Tensor | None = None
    # The experts that the candidate chose. They settle a near-tie, and nothing else.
    preferred_experts: torch.Tensor | None = None


class Reference(ABC, Generic[S]):
    stacks: tuple[str, ...]

    def __init__(self, spec: S, weights: Weights) -> None:
        self.spec = spec
        self.weights = weights
        self.activation = ACTIVATIONS[spec.activation]

    @property
    def has_head(self) -> bool:
        return self.stacks != ("encoder",)

    @abstractmethod
    def blocks(self, stack: str) -> list[Block]: ...

    @abstractmethod
    def branch(self, block: Block, x: torch.Tensor, context: Context) -> torch.Tensor:
        """What the block adds to the residual stream `x`."""

    @abstractmethod
    def final_norm(self, stack: str, x: torch.Tensor) -> torch.Tensor: ...

    def token_vectors(self, ids: torch.Tensor) -> torch.Tensor:
        return self.weights.lookup("embedding", ids)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self.token_vectors(ids)

    def head(self, x: torch.Tensor) -> torch.Tensor:
        role = "embedding" if self.spec.tied else "head"
        return torch.cat(self.weights.column_parallel(role, x), -1)

    def __call__(self, inputs: Inputs, disturb: float = 0) -> torch.Tensor:
        """Logits, or an encoder's output. `disturb` adds relative noise after every block."""
        memory = memory_mask = None
        noise = torch.Generator().manual_seed(0)
        for stack in self.stacks:
            ids, mask = stack_inputs(inputs, stack)
            context = Context(
                mask, torch.arange(ids.shape[1], device=ids.device), memory, memory_mask
            )
            x = self.embed(ids)
            for block in self.blocks(stack):
                x = x + self.branch(block, x, context)
                if disturb:
                    x = x * (1 + disturb * torch.randn(x.shape, generator=noise).to(x.device))
            memory, memory_mask = self.final_norm(stack, x), mask
        assert memory is not None
        return self.head(memory) if self.has_head else memory

    def feed_forward(self, fc1: list[torch.Tensor], up: list[torch.Tensor] | None) -> torch.Tensor:
        """From each rank's first projections to the input of the second."""
        if self.spec.gated and up is None:  # fused: a rank's gate half, then its up half
            halves = [share.chunk(2, -1) for share in fc1]
            fc1, up = [half[0] for half in halves], [half[1] for half in halves]
        activated = self.activation(torch.cat(fc1, -1))
        return activated if up is None else activated * torch.cat(up, -1)


def stack_inputs(inputs: Inputs, stack: str) -> tuple[torch.Tensor, torch.Tensor]:
    prefix = "decoder_" if stack == "decoder" else ""
    ids = inputs[f"{prefix}input_ids"]
    return ids, inputs.get(f"{prefix}attention_mask", torch.ones_like(ids)).bool()


def rms_normalize(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def unfuse(
    ranks: list[torch.Tensor], order: RowOrder, heads: tuple[int, ...], head_dim: int
) -> list[torch.Tensor]:
    """The ranks' fused outputs as [batch, tokens, heads, head_dim] for each of q, k and v."""
    if order == "role, head, channel":
        shares = [rank.unflatten(-1, (len(heads), -1, head_dim)) for rank in ranks]
        return list(torch.cat(shares, -2).unbind(-3))
    fused = torch.cat(ranks, -1)
    if order == "head, channel, role":
        return list(fused.unflatten(-1, (-1, head_dim, len(heads))).unbind(-1))
    groups = heads[-1]
    by_group = fused.unflatten(-1, (groups, -1, head_dim))
    return [part.flatten(-3, -2) for part in by_group.split([n // groups for n in heads], -2)]


def attend(scores: torch.Tensor, visible: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`scores` are [batch, heads, queries, keys], and `visible` is [batch, queries, keys]."""
    hidden = torch.finfo(scores.dtype).min
    weights = scores.masked_fill(~visible[:, None], hidden).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).flatten(-2)
