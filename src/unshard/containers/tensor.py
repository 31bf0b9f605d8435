"""Lazy tensors. Slicing, joining and transposing only rearrange a list of chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

lazy import numpy as np

from unshard.containers import dtypes, strided
from unshard.containers.blob import Blob
from unshard.containers.storage import Storage
from unshard.errors import damage

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """A box of a tensor, and the strided view of a storage that fills it. Units are elements."""

    origin: Shape
    shape: Shape
    storage: Storage
    offset: int
    strides: Shape

    @property
    def box(self) -> tuple[slice | EllipsisType, ...]:
        """The ellipsis makes even a scalar's box a view."""
        edges = zip(self.origin, self.shape, strict=True)
        return (*(slice(at, at + size) for at, size in edges), ...)

    def describe(self) -> tuple[Any, ...]:
        """All that its values depend on."""
        return self.origin, self.shape, self.offset, self.strides, self.storage.checksum()


class Tensor:
    """Shape and dtype are known at once. Chunks are found when first asked for."""

    __slots__ = ("_chunks", "_items", "dtype", "name", "shape")

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: Shape,
        find: Callable[[], Iterator[Chunk]],
        items: Sequence[Blob] = (),
    ) -> None:
        """`items` hold its chunks, for a container that has to read them to find those."""
        self._items = items
        self.name = name  # the key in the checkpoint
        self.dtype = dtype
        self.shape = shape
        self._chunks: list[Chunk] | Callable[[], Iterator[Chunk]] = find

    @staticmethod
    def over(
        name: str,
        dtype: str,
        shape: Shape,
        storage: Storage,
        offset: int = 0,
        strides: Shape | None = None,
    ) -> Tensor:
        chunk = checked_chunk(dtype, (0,) * len(shape), shape, storage, offset, strides)
        return Tensor(name, dtype, shape, lambda: iter([chunk]))

    @staticmethod
    def zeros(dtype: str, shape: Shape) -> Tensor:
        storage = Storage(Blob.of("zeros", bytes(dtypes.itemsize(dtype))))
        return Tensor.over("", dtype, shape, storage, strides=(0,) * len(shape))

    @property
    def chunks(self) -> list[Chunk]:
        if callable(chunks := self._chunks):
            self._chunks = chunks = list(chunks())  # which frees all that was needed to find them
            self._items = ()
        return chunks

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)

    def read(self, into: dtypes.Array | None = None) -> dtypes.Array:
        """`into` gives the bytes to use."""
        values = np.ndarray(self.shape, dtypes.CARRIERS[self.dtype], into)
        if values.size:
            for chunk in self.chunks:
                strided.fill(values[chunk.box], chunk.storage, chunk.offset, chunk.strides)
        return values

    def floats(self) -> dtypes.Array:
        return dtypes.to_float32(self.read(), self.dtype)

    def storages(self) -> Iterator[Storage]:
        return (storage for chunk in self.chunks for storage in chunk.storage.in_files())

    def extents(self) -> Sequence[Blob]:
        """The ranges of files that it takes, which costs no read."""
        return self._items or [storage.blob for storage in self.storages()]

    def blocks(self, elements: int) -> Iterator[tuple[slice, Tensor]]:
        """Runs of whole rows, of about `elements` each."""
        step = max(1, elements // max(1, math.prod(self.shape[1:])))
        for start in range(0, self.shape[0], step):
            stop = min(start + step, self.shape[0])
            yield slice(start, stop), self.slice(0, start, stop)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        count = len(range(start, stop, step))
        if count == self.shape[axis]:
            return self

        def find() -> Iterator[Chunk]:
            for origin, shape, storage, offset, strides in self.chunks:
                first = max(0, -((start - origin[axis]) // step))
                last = min(count, -((start - origin[axis] - shape[axis]) // step))
                if first < last:
                    yield Chunk(
                        _put(origin, axis, first),
                        _put(shape, axis, last - first),
                        storage,
                        offset + (start + first * step - origin[axis]) * strides[axis],
                        _put(strides, axis, strides[axis] * step),
                    )

        return Tensor(self.name, self.dtype, _put(self.shape, axis, count), find)

    def unstack(self, axis: int) -> list[Tensor]:
        """One tensor for each index of `axis`, found in a single pass over the chunks."""
        found: list[list[Chunk]] = []

        def find(index: int) -> Callable[[], Iterator[Chunk]]:
            def chunks() -> Iterator[Chunk]:
                if not found:
                    found[:] = _by_index(self.chunks, axis, self.shape[axis])
                return iter(found[index])

            return chunks

        shape = _drop(self.shape, axis)
        return [Tensor(self.name, self.dtype, shape, find(i)) for i in range(self.shape[axis])]

    def transpose(self) -> Tensor:
        def find() -> Iterator[Chunk]:
            for origin, shape, storage, offset, strides in self.chunks:
                yield Chunk(origin[::-1], shape[::-1], storage, offset, strides[::-1])

        return Tensor(self.name, self.dtype, self.shape[::-1], find)

    def with_axis(self, axis: int) -> Tensor:
        """With one more axis, of length 1."""

        def find() -> Iterator[Chunk]:
            for origin, shape, storage, offset, strides in self.chunks:
                at, sizes = _insert(origin, axis, 0), _insert(shape, axis, 1)
                yield Chunk(at, sizes, storage, offset, _insert(strides, axis, 1))

        return Tensor(self.name, self.dtype, _insert(self.shape, axis, 1), find)

    def merge_axes(self, axis: int) -> Tensor:
        """Makes one axis of `axis` and the next."""
        inner = self.shape[axis + 1]

        def find() -> Iterator[Chunk]:
            for origin, shape, storage, offset, strides in self.chunks:
                whole = shape[axis + 1] == inner and strides[axis] == inner * strides[axis + 1]
                length = shape[axis] * inner if whole else shape[axis + 1]
                for index in range(1 if whole else shape[axis]):
                    start = (origin[axis] + index) * inner + origin[axis + 1]
                    yield Chunk(
                        _put(_drop(origin, axis), axis, start),
                        _put(_drop(shape, axis), axis, length),
                        storage,
                        offset + index * strides[axis],
                        _drop(strides, axis),
                    )

        merged = _put(_drop(self.shape, axis), axis, self.shape[axis] * inner)
        return Tensor(self.name, self.dtype, merged, find)


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    first = pieces[0]
    if len(pieces) == 1:
        return first

    def find() -> Iterator[Chunk]:
        start = 0
        for piece in pieces:
            for origin, shape, storage, offset, strides in piece.chunks:
                moved = _put(origin, axis, origin[axis] + start)
                yield Chunk(moved, shape, storage, offset, strides)
            start += piece.shape[axis]

    length = sum(piece.shape[axis] for piece in pieces)
    return Tensor(first.name, first.dtype, _put(first.shape, axis, length), find)


def checked_chunk(
    dtype: str,
    origin: Shape,
    shape: Shape,
    storage: Storage,
    offset: int = 0,
    strides: Shape | None = None,
) -> Chunk:
    strides = row_major(shape) if strides is None else strides
    numbers = (offset, *shape, *strides)
    if len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in numbers):
        raise damage(storage.blob.name, "a tensor has impossible sizes")
    needed = (offset + strided.span(shape, strides)) * dtypes.itemsize(dtype)
    if all(shape) and needed > storage.size:
        raise damage(storage.blob.name, f"it holds {storage.size:,} of {needed:,} bytes")
    return Chunk(origin, shape, storage, offset, strides)


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _by_index(chunks: list[Chunk], axis: int, length: int) -> list[list[Chunk]]:
    found: list[list[Chunk]] = [[] for _ in range(length)]
    for origin, shape, storage, offset, strides in chunks:
        at, sizes, steps = _drop(origin, axis), _drop(shape, axis), _drop(strides, axis)
        for index in range(shape[axis]):
            chunk = Chunk(at, sizes, storage, offset + index * strides[axis], steps)
            found[origin[axis] + index].append(chunk)
    return found


def _put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _insert(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis:])


def _drop(values: Shape, axis: int) -> Shape:
    return values[:axis] + values[axis + 1 :]
