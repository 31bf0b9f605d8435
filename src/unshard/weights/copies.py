"""Ranks hold copies of some tensors. If those differ, the ranks are not from one save."""

from functools import partial

lazy import numpy as np

from unshard.containers.tensor import Tensor
from unshard.errors import Refusal
from unshard.workers import run_all

BLOCK_ELEMENTS = 1 << 20


def require_equal(copies: list[tuple[Tensor, Tensor]]) -> None:
    run_all(partial(_compare, kept, copy) for kept, copy in copies)


def _compare(kept: Tensor, copy: Tensor) -> None:
    if (kept.shape, kept.dtype) == (copy.shape, copy.dtype) and (
        _same_by_checksum(kept, copy) or _same_bytes(kept, copy)
    ):
        return
    raise Refusal(
        f"{kept.name} and {copy.name} should be copies of each other, and differ. The ranks may "
        "be from different steps, a file may be damaged, or the config may tie them wrongly."
    )


def _same_by_checksum(kept: Tensor, copy: Tensor) -> bool:
    def describe(tensor: Tensor) -> list[tuple[object, ...]]:
        return [
            (c.storage.stored_checksum(), c.origin, c.shape, c.offset, c.strides)
            for c in tensor.chunks
        ]

    return (described := describe(kept)) == describe(copy) and all(d[0] for d in described)


def _same_bytes(kept: Tensor, copy: Tensor) -> bool:
    pairs = zip(kept.blocks(BLOCK_ELEMENTS), copy.blocks(BLOCK_ELEMENTS), strict=True)
    return all(
        np.array_equal(one.read().view(np.uint8), other.read().view(np.uint8))
        for (_, one), (_, other) in pairs
    )
