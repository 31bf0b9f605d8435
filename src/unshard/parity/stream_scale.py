"""A class with a fixed epsilon can compute the source with its residual stream times a constant.

Here each block is handed the stream in that size and gives its result back in the source's. That
changes nothing in what the candidate computes, and the probes need not know of it.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from unshard.parity.comparison import Comparison


def undo(comparison: Comparison) -> None:
    parts = comparison.anatomy
    parts.stream_scale = scale = _find(comparison)
    if scale == 1:
        return
    for first in (*(modules[0] for modules in parts.blocks.values()), *parts.final_norms.values()):
        _wrap(first, lambda forward, x: forward(x * scale))
    tables = {table for own in parts.tables.values() for table in own}
    for last in (*(modules[-1] for modules in parts.blocks.values()), *tables):
        _wrap(last, lambda forward, *args, **kwargs: _divided(forward(*args, **kwargs), scale))


def _find(comparison: Comparison) -> float:
    """Only the two epsilons can give the constant. The embedding shows whether it was applied."""
    stack, norm = next(iter(comparison.anatomy.final_norms.items()))
    epsilon = comparison.reference.model.stacks[stack].final_norm.epsilon
    if not isinstance(norm, nn.LayerNorm) or norm.eps <= 0 or math.isclose(norm.eps, epsilon):
        return 1.0
    ids = torch.arange(min(64, comparison.rows), device=comparison.device)
    found = comparison.anatomy.tables[stack][0](ids)
    wanted = comparison.reference.token_vectors(ids)
    scales = (1.0, math.sqrt(norm.eps / epsilon))
    return min(scales, key=lambda scale: float((found - scale * wanted).norm()))


def _wrap(module: Any, around: Any) -> None:
    """Not a hook, since the probes' hooks have to run outside it."""
    module.forward = partial(around, module.forward)


def _divided(output: Any, scale: float) -> Any:
    return (output[0] / scale, *output[1:]) if isinstance(output, tuple) else output / scale
