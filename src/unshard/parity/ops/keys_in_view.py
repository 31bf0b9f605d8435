"""How many keys each attention sees at the end of a long text.

One key more or less among thousands would hardly move the output, but the mask shows it exactly.
"""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import DynamicCache

from unshard.parity.blockwise import FARTHEST
from unshard.parity.branch import Branch
from unshard.parity.comparison import Comparison
from unshard.sources.roles import Owner


def check_keys_in_view(comparison: Comparison, kind: type[Branch[Any]]) -> None:
    reference, device = comparison.reference, comparison.device
    windows = {b.owner: b.op.window for b in reference.branches if isinstance(b, kind)}
    last = max((reference.model.context or 1) - 1, *(window or 1 for window in windows.values()))
    last = min(last, FARTHEST)
    cache = _cache_after(comparison, last, [owner.layer or 0 for owner in windows])

    def attention(owner: Owner, hidden_states: torch.Tensor, attention_mask: Any, **_: Any) -> Any:
        in_mask = last + 1 if attention_mask is None else int((attention_mask == 0).sum())
        in_cache = getattr(cache.layers[owner.layer or 0], "sliding_window", None) or last + 1
        found, wanted = min(in_mask, in_cache), min(windows[owner] or last + 1, last + 1)
        fault = f"it sees {found:,} keys, where the source sees {wanted:,}"
        comparison.state(
            owner, f"the keys in view of position {last:,}", fault if found != wanted else ""
        )
        return hidden_states, None

    model = comparison.candidate.model.base_model
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    with ExitStack() as stand_ins, comparison.candidate.muted_but_for([]):
        for owner in windows:
            module = comparison.anatomy.op(owner)
            stand_ins.enter_context(patch.object(module, "forward", partial(attention, owner)))
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), **{keyword: cache})


def _cache_after(comparison: Comparison, tokens: int, layers: list[int]) -> Any:
    """The one that generate() makes. A mask goes by the first layer of its kind."""
    cache = DynamicCache(config=comparison.candidate.config)
    earlier = torch.zeros(1, 1, tokens, 1, device=comparison.device)
    for index in {type(cache.layers[i]): i for i in reversed(layers)}.values():
        cache.update(earlier, earlier, index)
    return cache
