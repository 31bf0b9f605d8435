"""Writes T5X's layouts with the real TensorStore and msgpack, from (dotted path, array) pairs."""

import json

import msgpack
import numpy as np
import tensorstore

CHUNK_BYTES = 64 << 20


def chunk_shape(array, limit):
    """As T5X does it: the largest axis is cut until a chunk is small enough."""
    shape = list(array.shape)
    while np.prod(shape) * array.itemsize > limit:
        largest = int(np.argmax(shape))
        shape[largest] = -(-shape[largest] // 2)
    return shape


def _write_array(kvstore, array, codec, limit):
    metadata = {
        "shape": array.shape,
        "chunks": chunk_shape(array, limit),
        "compressor": {"id": codec, "level": 1},
    }
    spec = {"driver": "zarr", "kvstore": kvstore, "metadata": metadata, "dtype": array.dtype.name}
    tensorstore.open(spec, create=True).result().write(array).result()
    return metadata


def inline(array):
    return msgpack.ExtType(1, msgpack.packb([array.shape, array.dtype.name, array.tobytes()]))


def nest(flat):
    tree = {}
    for path, leaf in flat.items():
        *parents, last = path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return tree


def write_step(run, arrays, layout="gzip", step=1000, limit=CHUNK_BYTES, leaf=inline):
    """`layout` is gzip, zstd, inline or ocdbt."""
    folder = run / f"checkpoint_{step}"
    folder.mkdir(parents=True)
    leaves = {}
    for path, array in arrays:
        name = f"target.{path}"
        if layout == "inline":
            leaves[path] = leaf(array)
        elif layout == "ocdbt":
            base = {"driver": "file", "path": f"{folder}/state/"}
            store = {
                "driver": "ocdbt",
                "base": base,
                "path": f"{name}/",
                "config": {"max_decoded_node_bytes": 1000},
            }
            _write_array(store, array, "zstd", limit)
            leaves[name] = {"key_metadata": [{"key": key} for key in name.split(".")]}
        else:
            metadata = _write_array(
                {"driver": "file", "path": str(folder / name)}, array, layout, limit
            )
            leaves[path] = {
                "driver": "zarr",
                "kvstore": {"driver": "file", "path": f"{name}/"},
                "metadata": metadata,
            }
    if layout == "ocdbt":
        (folder / "state" / "_METADATA").write_text(json.dumps({"tree_metadata": leaves}))
    else:
        state = {"target": nest(leaves), "state": {"step": inline(np.array(step, np.int32))}}
        (folder / "checkpoint").write_bytes(msgpack.packb({"version": 3, "optimizer": state}))
    return folder
