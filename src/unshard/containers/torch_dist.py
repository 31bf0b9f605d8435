"""torch's distributed checkpoint: an index, and files of `torch.save` items laid end to end."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any

from unshard.containers import distant, torch_dist_index, torch_zip
from unshard.containers.blob import Blob
from unshard.containers.place import Place
from unshard.containers.quantized import refuse_if_quantized
from unshard.containers.storage import Storage
from unshard.containers.tensor import Chunk, Shape, Tensor
from unshard.containers.torch_dist_index import Item
from unshard.containers.torch_zip import SavedTensor
from unshard.errors import damage, parsing
from unshard.workers import each

Box = tuple[Shape, Shape]  # origin, sizes


class TorchDist:
    def __init__(self, folder: Place, skipped: str) -> None:
        """Of keys that start with the pattern `skipped`, only the names and shapes are kept."""
        self._name = (index := (folder / ".metadata").blob()).name
        self._tensors, self._objects = torch_dist_index.read(index, skipped)
        self._file: Callable[[str], Blob] = cache(lambda name: (folder / name).blob())

    def tensor_keys(self) -> list[str]:
        return list(self._tensors)

    def has_object(self, key: str) -> bool:
        return key in self._objects

    def saved_object(self, key: str) -> Any:
        return torch_zip.load(self._item(key, self._objects[key])) if self.has_object(key) else None

    def shape(self, key: str) -> Shape:
        return self._tensors[key][1]

    def tensor(self, key: str) -> Tensor:
        dtype, shape, rows = self._tensors[key]
        with parsing(self._name):
            boxes = [(origin, sizes) for origin, sizes, _ in rows]
            if not (_is_a_grid(boxes, shape) or _tiles(boxes, shape)):
                raise damage(self._name, f"the chunks of {key} overlap or leave a hole")
        items = [self._item(key, item) for _, _, item in rows]

        def find() -> Iterator[Chunk]:
            read, pairs = _ItemReader(key, dtype).chunk, list(zip(items, boxes, strict=True))
            first = [read(*pair) for pair in pairs[:1]]  # the others then need less
            are_requests = any(distant.is_distant(item) for item in items[1:2])
            return iter(first + each(lambda pair: read(*pair), pairs[1:], are_requests))

        return Tensor(key, dtype, shape, find, items)

    def _item(self, key: str, item: Item | None) -> Blob:
        if item is None:
            raise damage(self._name, f"it does not say where a chunk of {key} lies")
        return self._file(item[0]).part(item[1], item[2])


class _ItemReader:
    """Items of one shape start with the same bytes, so only the first needs its zip parsed."""

    def __init__(self, key: str, dtype: str) -> None:
        self._key = key
        self._dtype = dtype
        self._known: dict[tuple[int, Shape], tuple[bytes, Chunk]] = {}

    def chunk(self, item: Blob, box: Box) -> Chunk:
        origin, sizes = box
        if known := self._known.get((item.size, sizes)):
            head, model = known
            if item.head(len(head)) == head:
                data = item.part(len(head), model.storage.size)
                if checksum := torch_zip.checksum_after(item, data):
                    return Chunk(
                        origin, sizes, Storage(data, checksum), model.offset, model.strides
                    )

        saved = torch_zip.load(item)
        refuse_if_quantized(saved, self._key)
        if not isinstance(saved, SavedTensor) or (saved.dtype, saved.shape) != (self._dtype, sizes):
            raise damage(item.name, f"a chunk of {self._key} is not what .metadata describes")
        chunk = saved.open(self._key).chunks[0]._replace(origin=origin)
        if not known:
            self._known[item.size, sizes] = item.head(chunk.storage.blob.start - item.start), chunk
        return chunk


def _is_a_grid(boxes: list[Box], shape: Shape) -> bool:
    """The usual case, which is quick to see: equal boxes, and one at each step of each axis."""
    origins, sizes = {origin for origin, _ in boxes}, {size for _, size in boxes}
    if len(sizes) != 1 or len(origins) != len(boxes) or {*map(len, origins)} != {len(shape)}:
        return False
    axes = [(n // step, step, n % step) for n, step in zip(shape, *sizes, strict=True) if step > 0]
    if len(axes) != len(shape) or math.prod(count for count, _, _ in axes) != len(boxes):
        return False
    return all(
        not rest and set(starts) == set(range(0, count * step, step))
        for (count, step, rest), starts in zip(axes, zip(*origins, strict=True), strict=True)
    )


def _tiles(boxes: list[Box], shape: Shape) -> bool:
    """Boxes cover a shape exactly once if and only if all signed corners cancel but its own."""
    if not all(shape):
        return not boxes
    if len(shape) > 8 or any(size < 0 for _, sizes in boxes for size in sizes):
        return False
    signs = [math.prod(choice) for choice in product((1, -1), repeat=len(shape))]
    corners: Counter[Shape] = Counter()
    for weight, (origin, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, b) for b in boxes)]:
        ends = [(start, start + size) for start, size in zip(origin, sizes, strict=True)]
        for corner, sign in zip(product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())
