"""T5 as NeMo and as T5X compute it."""

import math
from abc import abstractmethod

import torch

from unshard.parity.reference.model import (
    Block,
    BlockKind,
    Context,
    Reference,
    attend,
    rms_normalize,
    unfuse,
)
from unshard.parity.reference.weights import Kind, Weights
from unshard.parity.streaming import unchanged
from unshard.sources.spec import T5Spec

Heads = list[torch.Tensor]  # q, k and v, each [batch, tokens, heads, head_dim]
_ROLES: dict[BlockKind, str] = {"attention": "self", "cross-attention": "cross", "MLP": "mlp"}


class T5(Reference[T5Spec]):
    def __init__(self, spec: T5Spec, weights: Weights, encoder_only: bool) -> None:
        super().__init__(spec, weights)
        self.stacks = ("encoder",) if encoder_only else ("encoder", "decoder")

    def blocks(self, stack: str) -> list[Block]:
        kinds = [kind for kind in _ROLES if stack == "decoder" or kind != "cross-attention"]
        return [Block(stack, i, kind) for i in range(self.spec.layers(stack)) for kind in kinds]

    def branch(self, block: Block, x: torch.Tensor, context: Context) -> torch.Tensor:
        module = f"{block.stack}.layers.{block.layer}.{_ROLES[block.kind]}"
        x = self._norm(f"{module}.norm", x)
        if block.kind == "MLP":
            return self._mlp(module, x)

        is_cross = block.kind == "cross-attention"
        memory, mask = (context.memory, context.memory_mask) if is_cross else (x, context.mask)
        assert memory is not None and mask is not None
        factor = self._score_factor(block.layer)
        q, k, v = self._project(module, x, memory, factor)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * factor
        visible = mask[:, None].expand(-1, x.shape[1], -1)
        if not is_cross:
            ahead = context.positions - context.positions[:, None]
            scores = scores + self.position_bias(block, ahead).permute(2, 0, 1)
            visible = visible & (ahead <= 0) if block.stack == "decoder" else visible
        return self._output(f"{module}.out", attend(scores, visible, v), "matrix")

    def final_norm(self, stack: str, x: torch.Tensor) -> torch.Tensor:
        if stack == "encoder":
            return self._norm("encoder.final_norm", x)
        # A candidate that differs from us in dividing by sqrt(hidden) has that in this norm.
        power = int(self.weights.rounding.divides_output) - int(self.spec.scaled_output)
        x = self._norm("decoder.final_norm", x, "last norm", self.spec.hidden ** (power / 2))
        return x / math.sqrt(self.spec.hidden) if self.spec.scaled_output else x

    def position_bias(self, block: Block, ahead: torch.Tensor) -> torch.Tensor:
        """[..., heads], for keys that lie `ahead` of their queries."""
        count, bucket = self.spec.buckets, torch.zeros_like(ahead)
        distance = (-ahead).clamp(min=0)
        if block.stack == "encoder":  # half of the buckets for each direction
            count //= 2
            bucket, distance = (ahead > 0) * count, ahead.abs()
        exact = count // 2
        growth = (distance.clamp(min=exact) / exact).log() / math.log(
            self.spec.max_distance / exact
        )
        far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
        return self._bias_table(block)[bucket + torch.where(distance < exact, distance, far)]

    def _score_factor(self, layer: int) -> float:
        if self.spec.scaled_scores:
            return float(self.spec.head_dim**-0.5)
        return layer + 1 if self.spec.layer_scaling else 1

    def _norm(
        self, role: str, x: torch.Tensor, kind: Kind = "norm", factor: float = 1
    ) -> torch.Tensor:
        x = rms_normalize(x, self.spec.epsilon)
        if role in self.spec.unit_norms:
            return x
        return x * self.weights.norm_scale(role, self.spec.norm_adds_one, kind, factor)

    def _mlp(self, module: str, x: torch.Tensor) -> torch.Tensor:
        separate = self.spec.gated and not self.spec.fused_gate
        up = self._input(f"{module}.up", x) if separate else None
        inner = self.feed_forward(self._input(f"{module}.fc1", x), up)
        return self._output(f"{module}.fc2", inner, "mlp out")

    @abstractmethod
    def _project(self, module: str, x: torch.Tensor, memory: torch.Tensor, factor: float) -> Heads:
        """`factor` is not applied here. It tells how the candidate's queries were rounded."""

    @abstractmethod
    def _input(self, role: str, x: torch.Tensor) -> list[torch.Tensor]: ...

    @abstractmethod
    def _output(self, role: str, x: torch.Tensor, kind: Kind) -> torch.Tensor: ...

    @abstractmethod
    def _bias_table(self, block: Block) -> torch.Tensor:
        """[buckets, heads]"""


class NemoT5(T5):
    def _project(self, module: str, x: torch.Tensor, memory: torch.Tensor, factor: float) -> Heads:
        spec, project = self.spec, self.weights.column_parallel

        def split(ranks: list[torch.Tensor], parts: int) -> Heads:
            return unfuse(ranks, spec.row_order, (spec.heads,) * parts, spec.head_dim)

        if module.endswith("cross"):
            queries = project(f"{module}.query", x, "query", factor)
            return split(queries, 1) + split(project(f"{module}.kv", memory), 2)
        heads = split(project(f"{module}.qkv", x), 3)
        stored, rounder = self.weights.parameters[f"{module}.qkv"][0], self.weights.rounder
        if {rounder(stored, "query", factor), rounder(stored, "matrix")} != {unchanged}:
            # The queries among these rows were rounded in their own way.
            heads[0] = split(project(f"{module}.qkv", x, "query", factor), 3)[0]
        return heads

    def _input(self, role: str, x: torch.Tensor) -> list[torch.Tensor]:
        return self.weights.column_parallel(role, x)

    def _output(self, role: str, x: torch.Tensor, kind: Kind) -> torch.Tensor:
        return self.weights.row_parallel(role, x, kind)

    def _bias_table(self, block: Block) -> torch.Tensor:
        factor = block.layer + 1 if self.spec.layer_scaling else 1
        ranks = self.weights.parameters[f"{block.stack}.position_bias"]
        tables = [self.weights.whole(stored, "position bias", factor) for stored in ranks]
        # Each rank has a column for every head, and looks at those of its own.
        own = [table.chunk(len(ranks), 1)[rank] for rank, table in enumerate(tables)]
        return torch.cat(own, 1) * factor


class T5X(T5):
    def head(self, x: torch.Tensor) -> torch.Tensor:
        return super().head(x) if self.spec.tied else self.weights.kernel("head", x)

    def _project(self, module: str, x: torch.Tensor, memory: torch.Tensor, factor: float) -> Heads:
        kernel = self.weights.kernel
        flat = [kernel(f"{module}.query", x, "query", factor)]
        flat += [kernel(f"{module}.{name}", memory) for name in ("key", "value")]
        return [part.unflatten(-1, (self.spec.heads, self.spec.head_dim)) for part in flat]

    def _input(self, role: str, x: torch.Tensor) -> list[torch.Tensor]:
        return [self.weights.kernel(role, x)]

    def _output(self, role: str, x: torch.Tensor, kind: Kind) -> torch.Tensor:
        return self.weights.kernel(role, x, kind)

    def _bias_table(self, block: Block) -> torch.Tensor:
        owner = (
            f"{block.stack}.layers.{block.layer}.self" if self.spec.bias_per_layer else block.stack
        )
        return self.weights.whole(
            self.weights.parameters[f"{owner}.position_bias"][0], "position bias"
        ).T
