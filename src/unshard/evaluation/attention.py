"""A class's own plain attention, a few queries at a time. All at once, it grows with the square."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

NAME = "unshard"
SCORES, FEWEST_QUERIES = 1 << 22, 64


def use_in(model: Any) -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, lambda **settings: partial(eager_mask, **settings))
    model.set_attn_implementation(NAME)


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Callable[..., torch.Tensor | None] | None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    plain = sys.modules[type(module).__module__].eager_attention_forward
    batch, heads, length, _ = query.shape
    result = query.new_empty(batch, length, heads, value.shape[-1])
    step = max(FEWEST_QUERIES, SCORES // (batch * heads * key.shape[2]))
    for start in range(0, length, step):
        rows, keys = slice(start, min(start + step, length)), slice(None)
        mask = attention_mask and attention_mask(q_offset=start, q_length=rows.stop - start)
        if mask is not None and step < length:
            in_view = (mask == 0).flatten(0, -2).any(0).nonzero()
            keys = slice(int(in_view[0]), int(in_view[-1]) + 1)
            mask = mask[..., keys]
        own = dict(settings)
        if own.get("position_bias") is not None:
            own["position_bias"] = own["position_bias"][..., rows, keys]
        inputs = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        result[:, rows] = plain(module, *inputs, mask, **own)[0]
    return result, None
