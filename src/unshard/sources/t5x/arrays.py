"""The arrays under `target`, from T5X's own layout or from Orbax's, by their dotted paths."""

from collections.abc import Iterator
from typing import Any

from unshard.containers import flax_msgpack, ocdbt, zarr
from unshard.containers.documents import read_json
from unshard.containers.flax_msgpack import InlineArray
from unshard.containers.place import Place
from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, damage, parsing
from unshard.workers import each

_PLACEHOLDER = "PLACEHOLDER://"


def from_msgpack(file: Place) -> tuple[dict[str, Tensor], int | None]:
    """Also gives the step, where the file holds it."""
    tree = flax_msgpack.load(file.blob())
    with parsing(file):
        if tree.get("version", 3) != 3:
            raise Refusal(f"{file} has version {tree['version']}. Like T5X, unshard reads only 3.")
        state = tree.get("optimizer", tree)
        if "target" not in state:
            raise Refusal(f"{file} holds no `target` tree, so it is not a T5X checkpoint.")
        leaves = dict(_leaves(state["target"], "target"))
        opened = each(lambda n: _open_leaf(n, leaves[n], file.parent), leaves, file.is_distant)
        arrays = dict(zip(leaves, opened, strict=True))
        step = state.get("state", {}).get("step")
        if isinstance(step, InlineArray):
            step = int.from_bytes(step.pieces[0].read(), "little") if "int" in step.dtype else None
    return arrays, step if isinstance(step, int) else None


def from_ocdbt(state: Place) -> dict[str, Tensor]:
    metadata = read_json((state / "_METADATA").unnoted())  # it lists the optimizer's state too
    if metadata.get("use_zarr3"):
        raise Refusal(f"{state} holds zarr version 3 arrays. Only version 2 converts.")
    with parsing(state / "_METADATA"):
        paths = [entry["key_metadata"] for entry in metadata["tree_metadata"].values()]
        names = [".".join(str(part["key"]) for part in path) for path in paths]
    has_database = any(name.startswith(("ocdbt.", ocdbt.MANIFEST)) for name in state.names())
    folder = ocdbt.open_database(state, "target.") if has_database else state
    return zarr.open_arrays({n: folder / n for n in names if n.startswith("target.")})


def _leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict) and "driver" not in tree:
        for key, child in tree.items():
            yield from _leaves(child, f"{path}.{key}")
    else:
        yield path, tree


def _open_leaf(name: str, leaf: Any, folder: Place) -> Tensor:
    if isinstance(leaf, InlineArray):
        return leaf.open(name)
    if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
        return zarr.open_array(folder / leaf.removeprefix(_PLACEHOLDER), name)
    if not isinstance(leaf, dict):
        raise damage(folder, f"{name} is not an array")
    # Of a TensorStore spec only the relative path counts. Its driver and bucket are never used.
    path = leaf["kvstore"].get("path") or leaf["path"]
    tensor = zarr.open_array(folder / path, name)
    if tuple(leaf.get("metadata", {}).get("shape", tensor.shape)) != tensor.shape:
        raise damage(folder / path, "its shape is not the one that the checkpoint file gives")
    return tensor
