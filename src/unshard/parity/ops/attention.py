"""Attention, and the probe of which keys it has in view."""

import inspect
import math
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import DynamicCache

from unshard.parity.blockwise import FARTHEST
from unshard.parity.branch import Branch, Context, capped
from unshard.parity.comparison import Comparison
from unshard.parity.ops import position_bias
from unshard.parity.ops.rope import Rotation
from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Block
from unshard.sources.ops.attention import (
    KEY,
    KEY_NORM,
    QUERY,
    QUERY_NORM,
    VALUE,
    Attention,
    CrossAttention,
)
from unshard.sources.roles import OUTPUT, Owner


class SelfAttentionBranch(Branch[Attention], op=Attention):
    keeps_a_cache = True

    def __init__(self, owner: Owner, block: Block, weights: SourceWeights) -> None:
        super().__init__(owner, block, weights)
        self._turn = self.op.rope and Rotation(self.op.rope, self.op.head_dim, weights.device)
        self.farthest_position = self._turn.farthest_position if self._turn else 0
        self.loudness = (self.op.score_cap or 1) ** 0.5

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        op = self.op
        projected = self.weights.project(self.owner, x, QUERY, KEY, VALUE)
        q, k, v = (part.unflatten(-1, (-1, op.head_dim)) for part in projected)
        q = self.norm(QUERY_NORM, op.query_norm, q, context)
        k = self.norm(KEY_NORM, op.key_norm, k, context)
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
        return self.weights.linear(self.owner, attend(scores, visible, v), OUTPUT)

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
            check_keys_in_view(comparison, {b.owner: b.op.window for b in branches})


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


def attend(scores: torch.Tensor, visible: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`scores` are [rows, heads, queries, keys], and `visible` is [rows, queries, keys]."""
    hidden = torch.finfo(scores.dtype).min
    shares = scores.masked_fill(~visible[:, None], hidden).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", shares, values).flatten(-2)


def check_keys_in_view(comparison: Comparison, windows: dict[Owner, int | None]) -> None:
    """Takes the mask that the model builds for one query at the end of a long text. One key more
    or less among thousands would hardly move the output, but the mask shows it exactly."""
    context = comparison.reference.model.context or 1
    last = min(max(context - 1, *(window or 1 for window in windows.values())), FARTHEST)
    keys = torch.arange(last + 1, device=comparison.device)

    # The cache that generate() makes may drop keys that the mask would let in.
    layers = DynamicCache(config=comparison.candidate.config).layers
    kept = [getattr(layer, "sliding_window", None) for layer in layers]

    def attention(owner: Owner, hidden_states: torch.Tensor, attention_mask: Any, **_: Any) -> Any:
        wanted = in_view(keys[-1:], keys, windows[owner])[0]
        found = torch.ones_like(wanted) if attention_mask is None else attention_mask.flatten() == 0
        if owner.layer is not None and owner.layer < len(kept) and kept[owner.layer]:
            found = found & in_view(keys[-1:], keys, kept[owner.layer])[0]
        fault = f"it sees {int(found.sum()):,} keys, where the source sees {int(wanted.sum()):,}"
        probe = f"the keys in view of position {last:,}"
        comparison.state(owner, probe, "" if torch.equal(found, wanted) else fault)
        return hidden_states, None

    cache, earlier = DynamicCache(), torch.zeros(1, 1, last, 1, device=comparison.device)
    cache.update(earlier, earlier, 0)
    model = comparison.candidate.model.base_model
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    with ExitStack() as stand_ins, comparison.candidate.muted_but_for([]):
        for owner in windows:
            module = comparison.anatomy.op(owner)
            stand_ins.enter_context(patch.object(module, "forward", partial(attention, owner)))
        model(input_ids=keys[None, :1], **{keyword: cache})
