"""TensorStore's OCDBT database as a folder. TensorStore decodes the index; we read the values."""

from collections.abc import Callable
from functools import cache
from typing import Any

lazy import tensorstore

from unshard.containers import limits
from unshard.containers.blob import Blob
from unshard.containers.place import Place
from unshard.errors import parsing

MANIFEST = "manifest.ocdbt"


def open_database(folder: Place, prefix: str) -> Place:
    """The keys that start with `prefix`."""
    # TensorStore sees only this store in memory, so no entry can send it anywhere else.
    index = tensorstore.KvStore.open({"driver": "memory"}).result()
    file: Callable[[str], Blob] = cache(lambda name: (folder / name).blob())
    blobs: dict[str, Blob] = {}
    visited = 0

    def locate(reference: str, name: str | None = None) -> Blob:
        _, base, path, offset, size = reference.split(":")
        blob = file(base + path)
        return blob.part(int(offset), int(size), name and f"{blob.name} (key {name})")

    def decode(reference: str) -> Any:
        node = locate(reference)
        kind, base, path, _, size = reference.split(":")
        index[base + path] = node.read()
        return tensorstore.ocdbt.dump(index, f"{kind}:{base}:{path}:0:{size}").result()

    def walk(reference: str, shared: bytes, depth: int) -> None:
        nonlocal visited
        limits.enforce(folder, "nesting", depth, limits.NESTING)
        for entry in decode(reference)["entries"]:
            visited += 1
            limits.enforce(folder, "entries", visited, limits.ENTRIES)
            if "location" in entry:
                walk(entry["location"], shared + entry["subtree_common_prefix"], depth + 1)
            elif (key := (shared + entry["key"]).decode()).startswith(prefix):
                if "inline_value" in entry:
                    blobs[key] = Blob.of(f"{folder}/{key}", entry["inline_value"])
                else:
                    blobs[key] = locate(entry["indirect_value"], key)

    with parsing(folder / MANIFEST):
        index[MANIFEST] = file(MANIFEST).read()
        walk(tensorstore.ocdbt.dump(index).result()["versions"][-1]["root"]["location"], b"", 0)
    return folder.holding(blobs)
