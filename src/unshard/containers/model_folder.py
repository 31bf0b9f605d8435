"""The tensors of a Transformers folder: safetensors or pytorch_model.bin, whole or in shards."""

import json
from collections.abc import Mapping
from typing import Any

from unshard.containers import dtypes, torch_zip
from unshard.containers.blob import Blob
from unshard.containers.place import Place, stays_inside
from unshard.containers.storage import Storage
from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, damage, parsing

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in Transformers' order of preference
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_INDEX = ".index.json"
_DTYPES = {code: name for name, code in dtypes.SAFETENSORS_NAMES.items()} | {"F64": "float64"}
_DTYPES |= {"I64": "int64", "I32": "int32", "U8": "uint8", "BOOL": "bool"}


def open_weights(folder: Place, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that from_pretrained would load, given the folder's config.json."""
    if (folder / ADAPTER_CONFIG).exists():
        raise Refusal(f"{folder} holds an adapter, which Transformers would apply to its weights.")
    names = [name + end for name in WEIGHT_FILES for end in ("", _INDEX)]
    if (chosen := config.get("transformers_weights")) is not None:
        if not (isinstance(chosen, str) and stays_inside(chosen)):
            raise Refusal("transformers_weights in config.json names no file of the folder.")
        names = [chosen]
    if not (file := next((folder / name for name in names if (folder / name).is_file()), None)):
        raise Refusal(f"{folder} holds no weights: it has no {' and no '.join(names)}.")
    read = open_safetensors if ".safetensors" in file.name else _open_bin
    if not file.name.endswith(_INDEX):
        return read(file.blob())
    with parsing(file):
        shards = sorted(set(json.loads(file.blob().read())["weight_map"].values()))
        return {k: t for shard in shards for k, t in read((folder / shard).blob()).items()}


def open_adapter(folder: Place) -> dict[str, Tensor]:
    if (file := folder / ADAPTER_WEIGHTS).is_file():
        return open_safetensors(file.blob())
    if (file := folder / "adapter_model.bin").is_file():
        return _open_bin(file.blob())
    raise Refusal(f"{folder} holds no adapter: it has no {ADAPTER_WEIGHTS}.")


def open_safetensors(blob: Blob) -> dict[str, Tensor]:
    """The safetensors library maps the file, and mapped pages count as resident memory."""
    with parsing(blob.name):
        length = int.from_bytes(blob.read(0, 8), "little")
        header = json.loads(blob.read(8, length))
        header.pop("__metadata__", None)
        tensors, position = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = entry["data_offsets"]
            storage = Storage(blob.part(8 + length + start, stop - start))
            dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
            tensor = tensors[name] = Tensor.over(name, dtype, tuple(entry["shape"]), storage)
            if start != position or (dtype in dtypes.CARRIERS and tensor.nbytes != storage.size):
                raise damage(blob.name, f"{name} does not lie where its header says")
            position = stop
        if 8 + length + position != blob.size:
            raise damage(blob.name, "it is longer than its header says")
    return tensors


def _open_bin(blob: Blob) -> dict[str, Tensor]:
    with parsing(blob.name):
        return {name: saved.open(name) for name, saved in torch_zip.load(blob).items()}
