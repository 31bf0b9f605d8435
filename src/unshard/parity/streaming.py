"""Stored tensors as torch tensors, a few megabytes at a time. Both sides read this way."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import torch

from unshard.parity import read_ahead

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

BLOCK_ELEMENTS = 1 << 20
WORTH_ONE_DNN = 1 << 17  # elements of a matrix; it has a cost for each new shape
MANY_TOKENS = 256  # from here on the arithmetic counts, and it wants larger blocks
Adjust = Callable[[torch.Tensor], torch.Tensor]


def unchanged(values: torch.Tensor) -> torch.Tensor:
    return values


def load(stored: Tensor, device: torch.device) -> torch.Tensor:
    return _as_stored(stored, device).to(torch.get_default_dtype())


def _as_stored(stored: Tensor, device: torch.device) -> torch.Tensor:
    values = _uploaded(stored, device) if device.type == "cuda" else torch.from_numpy(stored.read())
    with torch._C.DisableTorchFunction():  # or `in_float64` would take float32's bits for float64's
        return values.view(getattr(torch, stored.dtype)).view(stored.shape)


def _uploaded(stored: Tensor, device: torch.device) -> torch.Tensor:
    """Its bytes. From pinned memory and on a stream of its own, this runs beside the arithmetic."""
    pinned = torch.empty(stored.nbytes, dtype=torch.uint8, pin_memory=True)
    stored.read(into=pinned.numpy())
    with torch.cuda.stream(copying := torch.cuda.Stream(device)):
        values = pinned.to(device, non_blocking=True)
    torch.cuda.current_stream(device).wait_stream(copying)
    values.record_stream(torch.cuda.current_stream(device))
    return values


def rows_at(stored: Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`indices` are distinct and ascending."""
    wanted = indices.tolist()
    if wanted[-1] - wanted[0] + 1 == len(wanted):
        return load(stored.slice(0, wanted[0], wanted[-1] + 1), indices.device)
    return torch.cat([load(stored.slice(0, row, row + 1), indices.device) for row in wanted])


def times_transposed(x: torch.Tensor, stored: Tensor, adjust: Adjust = unchanged) -> torch.Tensor:
    """x Wᵀ, for a matrix stored as [out, in]."""
    tokens = x.reshape(-1, x.shape[-1]).contiguous()
    result = x.new_empty(len(tokens), stored.shape[0])

    def fill(rows: slice, weights: torch.Tensor) -> None:
        result[:, rows] = _linear(tokens, adjust(weights))

    list(_each_block(fill, stored, tokens))
    return result.view(*x.shape[:-1], stored.shape[0])


def times(x: torch.Tensor, stored: Tensor, adjust: Adjust = unchanged) -> torch.Tensor:
    """x W, for a kernel stored as [in, out]. Either side may be two axes, (heads, channels)."""
    if len(stored.shape) == 2 and stored.shape[1] > (widest := BLOCK_ELEMENTS >> 6):
        edges = [*range(0, stored.shape[1], widest), stored.shape[1]]
        strips = (stored.slice(1, start, stop) for start, stop in pairwise(edges))
        return torch.cat([times(x, strip, adjust) for strip in strips], -1)
    inputs = x.reshape(-1, stored.shape[0], x.shape[-1] // stored.shape[0])
    result = x.new_zeros(len(inputs), math.prod(stored.shape) // x.shape[-1])

    def part(rows: slice, weights: torch.Tensor) -> torch.Tensor:
        return _linear(inputs[:, rows].flatten(1), adjust(weights).reshape(-1, result.shape[1]).T)

    for addend in _each_block(part, stored, inputs):
        result.add_(addend)
    return result.reshape(*x.shape[:-1], -1)


def _linear(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """x Wᵀ. On AMD's processors, oneDNN is twice as fast as torch's default."""
    is_suited = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not (is_suited and len(x) and weights.numel() >= WORTH_ONE_DNN):
        return x @ weights.T
    # It repacks its second matrix, so that should be the smaller one.
    is_swapped = weights.is_contiguous() and len(x) < MANY_TOKENS
    pair = (weights, x) if is_swapped else (x, weights)
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(*pair, None, "none", [], "")
    return result.T if is_swapped else result


def _each_block[T](
    use: Callable[[slice, torch.Tensor], T], stored: Tensor, tokens: torch.Tensor
) -> Iterator[T]:
    """With few tokens, all the work is done on the pool. With many, it only reads ahead."""
    device = tokens.device
    if len(tokens) >= MANY_TOKENS:
        blocks, ahead = stored.blocks(8 * BLOCK_ELEMENTS), 0 if tokens.is_cuda else 2
        read = read_ahead.in_order(lambda b: (b[0], _as_stored(b[1], device)), blocks, ahead)
        return (use(rows, values.to(torch.get_default_dtype())) for rows, values in read)
    largest = BLOCK_ELEMENTS * (4 if tokens.is_cuda else 1)
    share = math.prod(stored.shape) // read_ahead.threads() + stored.shape[-1]
    blocks = stored.blocks(min(largest, max(share, largest // 4)))
    return read_ahead.in_order(lambda block: use(block[0], load(block[1], device)), blocks)


def first_non_finite(tensors: Iterable[Tensor]) -> str | None:
    cpu = torch.device("cpu")
    for stored in tensors:
        if not all(load(block, cpu).isfinite().all() for _, block in stored.blocks(BLOCK_ELEMENTS)):
            return stored.name
    return None
