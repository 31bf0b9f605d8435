"""The `.metadata` of torch's distributed checkpoint, as plain rows and without what is skipped.

A large one is read by this module as a program. Python's fast unpickler cannot be held to limits
from inside, and keeps every object until the end, so it gets a process with limits of its own.
"""

import gc
import marshal
import os
import pickle
import re
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from unshard.containers import limits
from unshard.containers.blob import Blob
from unshard.containers.unpickle import Frozen, stand_in, unpickle
from unshard.errors import Refusal, damage, parsing

LARGE = 1 << 20  # bytes, or about 7,000 chunks
BYTES_PER_SECOND, MEMORY_PER_BYTE = 2 << 20, 40  # allowed. Real files need a tenth at the most.
Shape = tuple[int, ...]
Item = tuple[str, int, int]  # a file, an offset and a length
Row = tuple[Shape, Shape, Item | None]  # a chunk's origin and sizes, and where it lies


class Index(NamedTuple):
    tensors: dict[str, tuple[str, Shape, list[Row]]]  # with the dtype. A skipped one has no rows.
    objects: dict[str, Item]


def read(blob: Blob, skipped: str) -> Index:
    """`skipped` is a pattern for the start of a key."""
    limits.enforce(blob.name, "header size in bytes", blob.size, limits.HEADER_BYTES)
    if blob.size < LARGE:
        with parsing(blob.name):
            return _rows(blob.name, unpickle(blob.name, blob.read(), _KNOWN), skipped)
    command = [sys.executable, "-P", "-m", __name__, blob.name, str(blob.size), skipped]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError), child.stdin:
            for start in range(0, blob.size, 4 << 20):
                child.stdin.write(_leaner(blob.read(start, min(4 << 20, blob.size - start))))
        answer = child.stdout.read()
    if child.returncode:
        raise damage(
            blob.name, "it is past the limit on nesting, or on time or memory for its size"
        )
    found = marshal.loads(answer)
    if isinstance(found, str):
        raise Refusal(found)
    return Index(*found)


def _leaner(pickled: bytes) -> bytes:
    """pickle remembers each Size with its two tuples, a third of all that it holds. Now it
    remembers the Size three times. No number or text in an index can hold these bytes."""
    return pickled.replace(b"t\x94\x85\x94R\x94", b"t\x85R\x94\x94\x94")


class _Chunk(metaclass=Frozen):
    __slots__ = ("origin", "sizes")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.origin, self.sizes = state["offsets"], state["sizes"]
        state.clear()  # the unpickler keeps it


class _Key(metaclass=Frozen):
    __slots__ = ("name", "origin")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.name, self.origin = state["fqn"], state.get("offset")
        state.clear()


class _Item(metaclass=Frozen):
    __slots__ = ("file", "length", "offset")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file, self.offset, self.length = (
            state["relative_path"],
            state["offset"],
            state["length"],
        )
        state.clear()


_KNOWN: dict[str, Callable[..., Any]] = {
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata": _Chunk,
    "torch.distributed.checkpoint.metadata.MetadataIndex": _Key,
    "torch.distributed.checkpoint.filesystem._StorageInfo": _Item,
}


def _rows(name: str, metadata: Any, skipped: str) -> Index:
    stored, is_skipped = metadata.state["storage_data"], cache(re.compile(skipped).match)
    limits.enforce(name, "chunks", len(stored), limits.ENTRIES)
    items = {
        (key.name, key.origin): (str(item.file), int(item.offset), int(item.length))
        for key, item in stored.items()
        if not is_skipped(key.name)
    }
    index, chunks = Index({}, {key: item for (key, at), item in items.items() if at is None}), 0
    for key, entry in metadata.state["state_dict_metadata"].items():
        if state := entry.state:
            properties = state["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            own = () if is_skipped(key) else state["chunks"]
            limits.enforce(name, "chunks", chunks := chunks + len(own), limits.ENTRIES)
            rows = [(c.origin, c.sizes, items.get((key, c.origin))) for c in own if all(c.sizes)]
            shape = tuple(map(int, state["size"]))
            index.tensors[str(key)] = dtype.pickled_name.removeprefix("torch."), shape, rows
    return index


class _FastUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return cache(lambda sizes: tuple(map(int, sizes)))  # few differ
        return stand_in(f"{module}.{name}", _KNOWN)


def _main(name: str, size: int, skipped: str) -> None:
    gc.disable()
    for limit, most in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, 3 + size // BYTES_PER_SECOND),
        (resource.RLIMIT_DATA, (128 << 20) + MEMORY_PER_BYTE * size),
    ]:
        with suppress(ValueError):  # a lower one is set already
            resource.setrlimit(limit, (most, most))
    try:
        with parsing(name), open(0, "rb", 1 << 20) as pickled:
            metadata = _FastUnpickler(pickled, encoding="latin-1").load()
            answer = marshal.dumps(tuple(_rows(name, metadata, skipped)))
    except Refusal as refusal:
        answer = marshal.dumps(str(refusal))
    sys.stdout.buffer.write(answer)
    sys.stdout.flush()
    os._exit(0)  # freeing it all would take longer than reading it


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
