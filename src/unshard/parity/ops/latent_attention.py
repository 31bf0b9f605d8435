"""Latent attention, with its keys and values spelled out for every head."""

from typing import Any

import torch

from unshard.parity.branch import Branch, Context, capped
from unshard.parity.comparison import Comparison
from unshard.parity.ops.attention import attend, in_view
from unshard.parity.ops.keys_in_view import check_keys_in_view
from unshard.parity.ops.rope import Rotation
from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Block
from unshard.sources.ops.attention import QUERY
from unshard.sources.ops.latent_attention import (
    KEY_VALUE,
    LATENT,
    LATENT_NORM,
    QUERY_LATENT,
    QUERY_LATENT_NORM,
    ROPE_KEY,
    LatentAttention,
)
from unshard.sources.roles import OUTPUT, Owner


class LatentAttentionBranch(Branch[LatentAttention], op=LatentAttention):
    keeps_a_cache = True

    def __init__(self, owner: Owner, block: Block, weights: SourceWeights) -> None:
        super().__init__(owner, block, weights)
        self._turn = Rotation(self.op.rope, self.op.rope_dim, weights.device)
        self.farthest_position = self._turn.farthest_position

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        op, linear = self.op, self.weights.linear
        asking = linear(self.owner, x, QUERY_LATENT) if op.query_rank else x
        asking = self.norm(QUERY_LATENT_NORM, op.query_latent_norm, asking, context)
        queries = linear(self.owner, asking, QUERY).unflatten(-1, (op.heads, -1))
        plain_q, rope_q = queries.split([op.plain_dim, op.rope_dim], -1)
        latent, rope_k = self.weights.project(self.owner, x, LATENT, ROPE_KEY)
        latent = self.norm(LATENT_NORM, op.latent_norm, latent, context)
        expanded = linear(self.owner, latent, KEY_VALUE).unflatten(-1, (op.heads, -1))
        plain_k, values = expanded.split([op.plain_dim, op.value_dim], -1)

        rope_q, rope_k = (self._turn(y, context.positions) for y in (rope_q, rope_k[:, :, None]))
        scores = torch.einsum("bqhd,bkhd->bhqk", plain_q, plain_k)
        scores = scores + torch.einsum("bqhd,bkd->bhqk", rope_q, rope_k[:, :, 0])
        order = torch.arange(x.shape[1], device=x.device)
        visible = context.mask[:, None] & in_view(order, order, op.window)
        mixed = attend(capped(scores * op.score_scale, op.score_cap), visible, values)
        return linear(self.owner, mixed, OUTPUT)

    @classmethod
    def probe(cls, comparison: Comparison, branches: list[Any]) -> None:
        check_keys_in_view(comparison, cls)
