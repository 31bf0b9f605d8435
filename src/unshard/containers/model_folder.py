"""The tensors of a Transformers folder: safetensors or pytorch_model.bin, whole or in shards."""

import json

from unshard.containers import dtypes, torch_zip
from unshard.containers.blob import Blob
from unshard.containers.place import Place
from unshard.containers.storage import Storage
from unshard.containers.tensor import Tensor
from unshard.errors import Refusal, damage, parsing

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in Transformers' order of preference
_DTYPES = {code: name for name, code in dtypes.SAFETENSORS_NAMES.items()} | {"F64": "float64"}
_DTYPES |= {"I64": "int64", "I32": "int32", "U8": "uint8", "BOOL": "bool"}


def open_weights(folder: Place) -> dict[str, Tensor]:
    for name, read in zip(WEIGHT_FILES, (open_safetensors, _open_bin), strict=True):
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return read((folder / name).blob())
        if index.is_file():
            with parsing(index):
                files = sorted(set(json.loads(index.blob().read())["weight_map"].values()))
                return {k: t for file in files for k, t in read((folder / file).blob()).items()}
    raise Refusal(f"{folder} holds neither {' nor '.join(WEIGHT_FILES)}, nor an index of shards.")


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
