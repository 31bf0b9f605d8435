"""Copies of strided views, in bounded memory and without reading far more than is wanted."""

import math
from collections.abc import Sequence

lazy import numpy as np
lazy from numpy.typing import DTypeLike

from unshard.containers.dtypes import Array
from unshard.containers.storage import PackedStorage, Storage

WORTH_ONE_READ = 32 << 10
LARGEST_SPAN = 4 << 20
LARGEST_MAP = 16 << 20
NEAREST_CACHE = 32 << 10


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def view(
    data: memoryview, dtype: DTypeLike, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Array:
    size = np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, data, offset * size, [stride * size for stride in strides])


def lies_by_column(strides: Sequence[int]) -> bool:
    return len(strides) > 1 and strides[1] > strides[0]


def copy(source: Array, target: Array) -> None:
    """A transposed matrix goes in bands of as many stored rows as keep their cache lines hot."""
    if source.size <= 1 << 14 or not lies_by_column(source.strides):
        target[...] = source
        return
    # Rows that are a large power of two apart compete for the same few lines.
    width = NEAREST_CACHE // max(128, math.gcd(source.strides[1], 2048))
    for start in range(0, source.shape[1], width):
        # numpy would make a short last axis its inner loop.
        for last in np.ndindex(source.shape[2:]):
            band = (slice(None), slice(start, start + width), *last)
            target[band] = source[band]


def fill(target: Array, storage: Storage, offset: int, strides: Sequence[int]) -> None:
    """Reads the view that starts at element `offset` of the storage."""
    size = target.itemsize
    axes = [axis for axis, length in enumerate(target.shape) if length > 1]
    if target.flags.c_contiguous and all(strides[a] * size == target.strides[a] for a in axes):
        storage.read_into(offset * size, target.reshape(-1).view(np.uint8).data)
        return
    spanned = span(target.shape, strides) * size
    if isinstance(storage, PackedStorage) and spanned <= LARGEST_MAP:
        # One layer of a scanned array is thousands of short runs, too many to read one by one.
        copy(
            view(storage.map(offset * size, spanned), target.dtype, 0, target.shape, strides),
            target,
        )
        return
    if spanned <= max(WORTH_ONE_READ, min(2 * target.nbytes, LARGEST_SPAN)):
        buffer = np.empty(spanned, np.uint8).data
        storage.read_into(offset * size, buffer)
        copy(view(buffer, target.dtype, 0, target.shape, strides), target)
        return
    outer = max(axes, key=lambda axis: strides[axis])
    half = target.shape[outer] // 2
    before = (slice(None),) * outer
    fill(target[(*before, slice(half))], storage, offset, strides)
    fill(target[(*before, slice(half, None))], storage, offset + half * strides[outer], strides)
