"""Stored tensors as torch tensors, a few megabytes at a time. Both sides read this way."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

BLOCK_ELEMENTS = 1 << 20
MANY_TOKENS = 256  # from here on the arithmetic counts, and it wants larger blocks
Adjust = Callable[[torch.Tensor], torch.Tensor]


def unchanged(values: torch.Tensor) -> torch.Tensor:
    return values


def load(stored: Tensor, device: torch.device) -> torch.Tensor:
    values = torch.from_numpy(stored.read())
    if stored.dtype == "bfloat16":
        values = values.view(torch.bfloat16)
    return values.to(device).to(torch.get_default_dtype())


def rows_at(stored: Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`indices` are distinct and ascending."""
    wanted = indices.tolist()
    if wanted[-1] - wanted[0] + 1 == len(wanted):
        return load(stored.slice(0, wanted[0], wanted[-1] + 1), indices.device)
    return torch.cat([load(stored.slice(0, row, row + 1), indices.device) for row in wanted])


def times_transposed(x: torch.Tensor, stored: Tensor, adjust: Adjust = unchanged) -> torch.Tensor:
    """x Wᵀ, for a matrix stored as [out, in]."""
    if len(tokens := x.reshape(-1, x.shape[-1])) >= MANY_TOKENS:
        result = x.new_empty(len(tokens), stored.shape[0])
        for rows, block in stored.blocks(8 * BLOCK_ELEMENTS):
            torch.mm(tokens, adjust(load(block, x.device)).T, out=result[:, rows])
        return result.view(*x.shape[:-1], -1)
    inputs = tokens.T.contiguous()
    result = x.new_empty(stored.shape[0], inputs.shape[1])
    for rows, block in stored.blocks(BLOCK_ELEMENTS):
        torch.mm(adjust(load(block, x.device)), inputs, out=result[rows])
    return result.T.reshape(*x.shape[:-1], -1).contiguous()


def times(x: torch.Tensor, stored: Tensor, adjust: Adjust = unchanged) -> torch.Tensor:
    """x W, for a kernel stored as [in, out]. Either side may be two axes, (heads, channels)."""
    if len(stored.shape) == 2 and stored.shape[1] > (widest := BLOCK_ELEMENTS >> 6):
        edges = [*range(0, stored.shape[1], widest), stored.shape[1]]
        strips = (stored.slice(1, start, stop) for start, stop in pairwise(edges))
        return torch.cat([times(x, strip, adjust) for strip in strips], -1)
    inputs = x.reshape(-1, stored.shape[0], x.shape[-1] // stored.shape[0])
    result = x.new_zeros(len(inputs), math.prod(stored.shape) // x.shape[-1])
    for rows, block in stored.blocks(BLOCK_ELEMENTS):
        weights = adjust(load(block, x.device)).reshape(-1, result.shape[1])
        result.addmm_(inputs[:, rows].flatten(1), weights)
    return result.reshape(*x.shape[:-1], -1)


def first_non_finite(tensors: Iterable[Tensor]) -> str | None:
    cpu = torch.device("cpu")
    for stored in tensors:
        if not all(load(block, cpu).isfinite().all() for _, block in stored.blocks(BLOCK_ELEMENTS)):
            return stored.name
    return None
