"""Attention, and the probe of which keys it has in view."""

import math
from typing import Any

import torch

from unshard.parity.branch import Branch, Context, capped, normalize
from unshard.parity.comparison import Comparison
from unshard.parity.ops import position_bias
from unshard.parity.ops.keys_in_view import check_keys_in_view
from unshard.parity.ops.rope import Rotation
from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Block, Norm
from unshard.sources.ops.attention import (
    KEY,
    KEY_NORM,
    OUTPUT_GATE,
    QUERY,
    QUERY_NORM,
    SINKS,
    VALUE,
    VALUE_NORM,
    Attention,
    CrossAttention,
)
from unshard.sources.roles import OUTPUT, Owner, Part, Role


class SelfAttentionBranch(Branch[Attention], op=Attention):
    keeps_a_cache = True

    def __init__(self, owner: Owner, block: Block, weights: SourceWeights) -> None:
        super().__init__(owner, block, weights)
        self._turn = self.op.rope and Rotation(self.op.rope, self.op.head_dim, weights.device)
        self.farthest_position = self._turn.farthest_position if self._turn else 0
        self.loudness = (self.op.score_cap or 1) ** 0.5

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        op = self.op
        parts = [QUERY, KEY, KEY if op.keys_are_values else VALUE]
        parts += [OUTPUT_GATE] * op.has_output_gate
        q, k, v, *gate = self.weights.project(self.owner, x, *parts)
        q = self._by_head(QUERY_NORM, op.query_norm, q, context)
        k = self._by_head(KEY_NORM, op.key_norm, k, context)
        v = v.unflatten(-1, (-1, op.head_dim))
        v = normalize(v, op.value_norm, Role(self.owner, VALUE_NORM), self.weights)
        if self._turn:
            q, k = self._turn(q, context.positions), self._turn(k, context.positions)
        k, v = (part.repeat_interleave(op.heads // op.groups, 2) for part in (k, v))
        scores = capped(torch.einsum("bqhd,bkhd->bhqk", q, k) * op.score_scale, op.score_cap)
        order = torch.arange(x.shape[1], device=x.device)
        if op.position_bias:
            bias = position_bias.at(
                op.position_bias, self.owner, self.weights, order - order[:, None]
            )
            scores = scores + bias.permute(2, 0, 1)
        visible = context.mask[:, None]
        if self.owner.stack == "decoder":
            visible = visible & in_view(order, order, op.window)
        sinks = self.weights.whole(Role(self.owner, SINKS)) if op.has_sinks else None
        mixed = attend(scores, visible, v, sinks)
        return self.weights.linear(self.owner, mixed * gate[0].sigmoid() if gate else mixed, OUTPUT)

    def _by_head(
        self, part: Part, norm: Norm | None, x: torch.Tensor, context: Context
    ) -> torch.Tensor:
        heads = (-1, self.op.head_dim)
        if self.op.norms_span_heads:
            return torch.unflatten(self.norm(part, norm, x, context), -1, heads)
        return self.norm(part, norm, x.unflatten(-1, heads), context)

    @classmethod
    def probe(cls, comparison: Comparison, branches: list[Any]) -> None:
        for branch in branches:
            if branch.op.position_bias:
                position_bias.check_every_distance(
                    comparison, branch.op.position_bias, branch.owner
                )
        is_eager = comparison.candidate.written_config.get("_attn_implementation") == "eager"
        if any(branch.op.score_cap for branch in branches) and not is_eager:
            comparison.note_fault_in_version_4(
                "the default attention ignores the cap on the scores"
            )
        model = comparison.reference.model
        if len(model.stacks) == 1 and model.head and not model.embedding.learned_positions:
            check_keys_in_view(comparison, cls)


class CrossAttentionBranch(Branch[CrossAttention], op=CrossAttention):
    keeps_a_cache = True

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        assert context.memory is not None and context.memory_mask is not None
        projected = self.weights.project(self.owner, x, QUERY)
        projected += self.weights.project(self.owner, context.memory, KEY, VALUE)
        q, k, v = (part.unflatten(-1, (-1, self.op.head_dim)) for part in projected)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * self.op.score_scale
        return self.weights.linear(
            self.owner, attend(scores, context.memory_mask[:, None], v), OUTPUT
        )


def in_view(queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> torch.Tensor:
    """[queries, keys]: each token sees itself and, within the window, those before it."""
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < (window or math.inf))


def attend(
    scores: torch.Tensor,
    visible: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`scores` are [rows, heads, queries, keys], and `visible` is [rows, queries, keys]."""
    hidden = torch.finfo(scores.dtype).min
    scores = scores.masked_fill(~visible[:, None], hidden)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    shares = scores.softmax(-1)[..., : values.shape[1]]
    return torch.einsum("bhqk,bkhd->bqhd", shares, values).flatten(-2)
