"""Zarr version 2 arrays: a folder with `.zarray` and one file for each chunk."""

import json
import math
from collections.abc import Mapping
from itertools import product

from unshard.containers import dtypes, limits
from unshard.containers.place import Place
from unshard.containers.storage import PackedStorage, Storage
from unshard.containers.tensor import Tensor, checked_chunk, row_major
from unshard.errors import Refusal, damage, parsing
from unshard.workers import each

_DTYPES = {"<f4": "float32", "<f2": "float16", "<f8": "float64", "<u2": "uint16"}


def open_arrays(folders: Mapping[str, Place]) -> dict[str, Tensor]:
    """By their names."""
    are_requests = any(folder.is_distant for folder in folders.values())
    arrays = each(lambda name: open_array(folders[name], name), folders, are_requests)
    return dict(zip(folders, arrays, strict=True))


def open_array(folder: Place, name: str) -> Tensor:
    if not folder.is_dir():  # one listing also spares an object store a request for each chunk
        raise Refusal(f"{folder} is missing. Copy the checkpoint again, or use another step.")
    header = (folder / ".zarray").blob()
    with parsing(header.name):
        about = json.loads(header.read())
        shape, grain = tuple(map(int, about["shape"])), tuple(map(int, about["chunks"]))
        dtype = _DTYPES.get(about["dtype"], str(about["dtype"]))
        codec = (about["compressor"] or {}).get("id")
        separator = about.get("dimension_separator", ".")
        if codec not in (None, "gzip", "zstd") or about["filters"] or about["order"] != "C":
            raise Refusal(f"{folder} is not a row-major zarr array that is plain, gzip or zstd.")
        if min((*shape, *grain), default=1) < 1:
            raise damage(header.name, "it gives an impossible size")
        grid = [range(0, length, step) for length, step in zip(shape, grain, strict=True)]
        limits.enforce(folder, "chunks", math.prod(map(len, grid)), limits.ENTRIES)
        size = math.prod(grain) * dtypes.itemsize(dtype)
        limits.enforce(folder, "the bytes of one chunk", size, limits.UNPACKED_CHUNK_BYTES)

        scratch = folder.inputs.scratch
        chunks, strides = [], row_major(grain)
        for origin in product(*grid):
            # A missing file is damage: zarr's own readers would fill in zeros.
            index = (str(at // step) for at, step in zip(origin, grain, strict=True))
            blob = (folder / (separator.join(index) or "0")).blob()
            if not codec and blob.size != size and dtype in dtypes.CARRIERS:
                raise damage(blob.name, f"it holds {blob.size:,} bytes, not {size:,}")
            storage = PackedStorage(blob, codec, size, scratch) if codec else Storage(blob)
            # Chunks at the edge are stored at full size.
            sizes = tuple(min(g, n - at) for g, n, at in zip(grain, shape, origin, strict=True))
            chunks.append(checked_chunk(dtype, origin, sizes, storage, 0, strides))
    return Tensor(name, dtype, shape, lambda: iter(chunks))
