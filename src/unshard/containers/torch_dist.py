"""torch's distributed checkpoint: an index, and files of `torch.save` items laid end to end."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any

from unshard.containers import limits, torch_zip
from unshard.containers.blob import Blob
from unshard.containers.place import Place
from unshard.containers.tensor import Chunk, Shape, Tensor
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

    def saved_object(self, key: str) -> Any:
        return torch_zip.load(self._item(key, None)) if (key, None) in self._items else None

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
            for (origin, sizes), item in zip(boxes, items, strict=True):
                yield _chunk(key, item, dtype, origin, sizes)

        return Tensor(key, dtype, shape, find)

    def _item(self, key: str, origin: Shape | None) -> Blob:
        with parsing(self._index.name):
            item = self._items.get((key, origin))
            if item is None:
                raise damage(self._index.name, f"it does not say where a chunk of {key} lies")
            return self._file(item["relative_path"]).part(item["offset"], item["length"])


def _chunk(key: str, item: Blob, dtype: str, origin: Shape, sizes: Shape) -> Chunk:
    saved = torch_zip.load(item)
    if not isinstance(saved, torch_zip.SavedTensor) or (saved.dtype, saved.shape) != (dtype, sizes):
        raise damage(item.name, f"a chunk of {key} is not what .metadata describes")
    return saved.open(key).chunks[0]._replace(origin=origin)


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
