"""Tensors that an adapter went into, and that were then rounded.

The reference never forms a merged weight, so it cannot round alike. The candidate gets the values
from before the rounding instead, and each stored value has to be the nearest to its own.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from unshard.parity import streaming
from unshard.parity.comparison import Comparison

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

PROBE = "every stored value"
SLACK = 1e-6  # of a row's largest value: float32 sums differ with their order


def check(
    comparison: Comparison, stored: Mapping[str, Tensor], exact: Mapping[str, Tensor]
) -> bool:
    """Returns whether the rounding changed anything."""
    candidate, is_lossy, faults = comparison.candidate, False, dict[str, str]()
    for key in filter(exact.__contains__, candidate.loading.homes):
        block = comparison.anatomy.label_of(candidate, candidate.loading.homes[key])
        faults.setdefault(block, "")
        pairs = (t.blocks(streaming.BLOCK_ELEMENTS) for t in (stored[key], exact[key]))
        for (_, one), (_, other) in zip(*pairs, strict=True):
            found, wanted = (streaming.load(t, comparison.device) for t in (one, other))
            is_lossy = is_lossy or not torch.equal(found, wanted)
            if not _is_nearest(found, wanted, getattr(torch, one.dtype)):
                fault = f"{key} is not what base and adapter give, rounded to {one.dtype}"
                faults[block] = faults[block] or fault
                break
    for block, fault in faults.items():
        comparison.state(block, PROBE, fault)
    return is_lossy


def _is_nearest(found: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype) -> bool:
    nearest = wanted.to(dtype).float()
    if torch.equal(found, nearest):
        return True
    allowed = (nearest - wanted).abs() + SLACK * wanted.abs().amax(-1, keepdim=True)
    return bool(((found - wanted).abs() <= allowed).all())
