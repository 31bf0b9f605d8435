"""A Transformers or PEFT folder, opened as the gate and the evaluation run it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from unshard.containers import model_folder
from unshard.containers.documents import read_typed_json
from unshard.containers.place import Place
from unshard.containers.tensor import Tensor
from unshard.errors import Refusal
from unshard.pipeline import base_folder
from unshard.pipeline.planning import Planned
from unshard.tokenizer import carried, transformers_folder


class Weights(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    adapter_config: dict[str, Any] | None = None  # `tensors` are then the base's and the adapter's


def is_adapter(folder: Place) -> bool:
    """Refuses a folder that is neither an adapter nor a model."""
    if (folder / "config.json").is_file():
        return False
    if (folder / model_folder.ADAPTER_CONFIG).is_file():
        return True
    raise Refusal(f"{folder} has no config.json, so it is not a Transformers folder.")


def has_tokenizer(folder: Place) -> bool:
    return bool({carried.CONFIG, *transformers_folder.VOCABULARY_FILES} & set(folder.names()))


def weights(folder: Place, base: Weights | None = None) -> Weights:
    """With a `base`, the folder is an adapter."""
    if base:
        adapter_config = read_typed_json(folder / model_folder.ADAPTER_CONFIG)
        tensors = base.tensors | model_folder.open_adapter(folder)
        return Weights(base.config, tensors, adapter_config)
    config = read_typed_json(folder / "config.json")
    return Weights(config, model_folder.open_weights(folder, config))


def base_of(planned: Planned) -> Weights | None:
    """What a user loads an adapter over: the given folder, or the checkpoint's conversion."""
    if not (peft := planned.target.peft):
        return None
    if planned.base and planned.base.format == base_folder.FORMAT and (place := planned.base.place):
        return weights(place)
    return Weights(planned.target.config, {o.rule.target: o.unrounded() for o in peft.base.outputs})


@contextmanager
def tokenizer_on_disk(folder: Place) -> Iterator[Path]:
    """A copy, since the folder may be remote or have a name that tokenizers cannot open."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in folder.read_present(transformers_folder.FILES).items():
            Path(scratch, name).write_bytes(data)
        more = folder / carried.MORE_TEMPLATES
        for name, data in more.read_present(more.names()).items():
            Path(scratch, more.name).mkdir(exist_ok=True)
            Path(scratch, more.name, name).write_bytes(data)
        yield Path(scratch)
