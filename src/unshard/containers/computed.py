"""Tensors whose float32 rows are worked out from other tensors whenever they are read."""

import json
import math
from collections.abc import Callable, Iterator, Sequence

from isal import isal_zlib
lazy import numpy as np

from unshard.containers.blob import Blob
from unshard.containers.dtypes import Array
from unshard.containers.storage import Storage
from unshard.containers.tensor import Shape, Tensor

BLOCK_ELEMENTS = 1 << 18  # so that intermediate results stay in the cache
Fill = Callable[[int, int, Array], object]  # puts the rows from a start to a stop into an array


def computed(shape: Shape, fill: Fill, inputs: Sequence[Tensor], *formula: str | float) -> Tensor:
    """`formula` tells it from other tensors that have the same inputs."""
    storage = _Computed(shape, fill, inputs, formula)
    return Tensor.over(inputs[0].name, "float32", shape, storage)


def flattened(tensor: Tensor, shape: Shape) -> Tensor:
    """The same float32 values, in the same order, with other axes."""
    if shape == tensor.shape:
        return tensor

    def fill(start: int, stop: int, rows: Array) -> None:
        rows[...] = tensor.slice(0, start, stop).floats()

    return Tensor.over(tensor.name, "float32", shape, _Computed(tensor.shape, fill, [tensor], ()))


class _Computed(Storage):
    def __init__(
        self, shape: Shape, fill: Fill, inputs: Sequence[Tensor], formula: Sequence[str | float]
    ) -> None:
        super().__init__(Blob.of(inputs[0].name, b""))
        self.size = 4 * math.prod(shape)
        self._shape, self._fill, self._inputs, self._formula = shape, fill, inputs, formula

    def read_into(self, offset: int, buffer: memoryview) -> None:
        wanted, width = np.frombuffer(buffer, np.float32), math.prod(self._shape[1:])
        (first, skipped), last = (
            divmod(offset // 4, width),
            (offset + len(buffer) - 4) // 4 // width,
        )
        is_whole = len(wanted) == (last + 1 - first) * width
        rows = wanted if is_whole else np.empty((last + 1 - first) * width, np.float32)
        rows, step = rows.reshape(-1, *self._shape[1:]), max(1, BLOCK_ELEMENTS // width)
        with np.errstate(all="ignore"):
            for start in range(0, len(rows), step):
                block = rows[start : start + step]
                self._fill(first + start, first + start + len(block), block)
        if not is_whole:
            wanted[...] = rows.reshape(-1)[skipped : skipped + len(wanted)]

    def in_files(self) -> Iterator[Storage]:
        return (storage for tensor in self._inputs for storage in tensor.storages())

    def checksum(self) -> int:
        inputs = [(t.dtype, [chunk.describe() for chunk in t.chunks]) for t in self._inputs]
        return isal_zlib.crc32(json.dumps([self._formula, inputs]).encode())
