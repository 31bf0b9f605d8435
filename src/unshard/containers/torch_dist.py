"""torch's distributed checkpoint: an index, and files of `torch.save` items laid end to end."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import Any

from unshard.containers import limits, torch_zip
from unshard.containers.blob import Blob
from unshard.containers.place import Place, is_remote
from unshard.containers.quantized import refuse_if_quantized
from unshard.containers.storage import Storage
from unshard.containers.tensor import Chunk, Shape, Tensor
from unshard.containers.torch_zip import SavedTensor
from unshard.containers.unpickle import unpickle
from unshard.errors import damage, parsing

Box = tuple[Shape, Shape]  # origin, sizes


class TorchDist:
    def __init__(self, folder: Place) -> None:
        self._index = index = (folder / ".metadata").blob()
        self._file: Callable[[str], Blob] = cache(lambda name: (folder / name).blob())
        with parsing(index.name):
            metadata = unpickle(index.name, index.read()).state
            limits.enforce(index.name, "chunks", len(metadata["storage_data"]), limits.ENTRIES)
            self._entries = {
                str(key): entry.state for key, entry in metadata["state_dict_metadata"].items()
            }
            self._items = {
                (key.state["fqn"], key.state.get("offset")): item.state
                for key, item in metadata["storage_data"].items()
            }

    def tensor_keys(self) -> list[str]:
        return [key for key, entry in self._entries.items() if entry]

    def has_object(self, key: str) -> bool:
        return (key, None) in self._items

    def saved_object(self, key: str) -> Any:
        return torch_zip.load(self._item(key, None)) if self.has_object(key) else None

    def tensor(self, key: str) -> Tensor:
        with parsing(self._index.name):
            entry = self._entries[key]
            properties = entry["properties"].state
            dtype = torch_zip.torch_dtype(
                properties["dtype"] if isinstance(properties, dict) else properties[0]
            )
            shape = tuple(map(int, entry["size"]))
            boxes = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"]]
            boxes = [box for box in boxes if all(box[1])]
            if not _tiles(boxes, shape):
                raise damage(self._index.name, f"the chunks of {key} overlap or leave a hole")
            items = [self._item(key, origin) for origin, _ in boxes]

        def find() -> Iterator[Chunk]:
            read = _ItemReader(key, dtype).chunk
            if is_remote(self._index.name):  # each item costs a few round trips
                with ThreadPoolExecutor(16) as pool:
                    return iter(list(pool.map(read, items, boxes)))
            return map(read, items, boxes)

        return Tensor(key, dtype, shape, find)

    def _item(self, key: str, origin: Shape | None) -> Blob:
        with parsing(self._index.name):
            item = self._items.get((key, origin))
            if item is None:
                raise damage(self._index.name, f"it does not say where a chunk of {key} lies")
            return self._file(item["relative_path"]).part(item["offset"], item["length"])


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
