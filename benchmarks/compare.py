"""As a program: fails unless OUT holds exactly the baseline's tensors.

The baseline is the lean script's folder. For a model too large for that script, it is the
torch_dist source itself, remapped by the lean script's code one layer at a time.
"""

import io
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks import lean
from benchmarks.cases import BY_KEY, Case


def files_by_key(folder: Path) -> dict[str, Path]:
    keys = {file: safe_open(file, "pt").keys() for file in folder.glob("*.safetensors")}
    return {key: file for file, own in keys.items() for key in own}


def from_lean_folder(folder: Path):
    with safe_open(folder / "model.safetensors", "pt") as file:
        yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118


def layer_by_layer(case: Case, source: Path):
    index = pickle.loads((source / "model_weights" / ".metadata").read_bytes())
    state = {}
    with (source / "model_weights" / "__0_0.distcp").open("rb") as file:
        for layer in range(case.sizes["layers"]):
            for chunk, item in index.storage_data.items():
                stacked = ".layers." in chunk.fqn
                if (chunk.offset[0] if stacked else 0) != layer:
                    continue
                file.seek(item.offset)
                piece = torch.load(io.BytesIO(file.read(item.length)))
                size, origin = index.state_dict_metadata[chunk.fqn].size, chunk.offset
                size, origin = ((1, *size[1:]), (0, *origin[1:])) if stacked else (size, origin)
                whole = state.setdefault(chunk.fqn, torch.empty(size, dtype=piece.dtype))
                whole[tuple(slice(a, a + n) for a, n in zip(origin, piece.shape, strict=True))] = (
                    piece
                )
            for name, tensor in lean.remap_gpt(
                state, replace(case, sizes=case.sizes | {"layers": 1})
            ).items():
                if layer == 0 or ".layers." in name:
                    yield f"{name.replace('.layers.0.', f'.layers.{layer}.')}.weight", tensor


def main(case: Case, baseline: Path, out: Path) -> None:
    files = files_by_key(out)
    opened = None, None
    for key, wanted in from_lean_folder(baseline) if case.lean else layer_by_layer(case, baseline):
        path = files.pop(key)
        opened = opened if opened[0] == path else (path, safe_open(path, "pt"))
        found = opened[1].get_tensor(key)
        if found.dtype != wanted.dtype or not torch.equal(found, wanted):
            sys.exit(f"{key} differs from the baseline")
    if files:
        sys.exit(f"The baseline has no {next(iter(files))}")


if __name__ == "__main__":
    main(BY_KEY[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3]))
