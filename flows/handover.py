"""Hands a part of the plan to a worker, as a file in the work folder that both can see."""

import pickle
import threading
import uuid
from pathlib import Path
from typing import Any

import cloudpickle

import unshard
from unshard.containers.blob import Scratch
from unshard.containers.tensor import Tensor
from unshard.errors import Refusal

_LOCK = type(threading.Lock())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    folder: Path

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):  # or it would drag along all that it was cut from
            return Tensor, (value.name, value.dtype, value.shape, value.chunks.__iter__)
        if isinstance(value, Scratch):
            return Scratch.reading, (value.copied_to(self.folder / "unpacked"),)
        if isinstance(value, _LOCK):
            return _new_lock, ()
        return super().reducer_override(value)


def _new_lock() -> Any:
    return threading.Lock()


def put(value: Any, folder: Path) -> str:
    folder.mkdir(mode=0o700, exist_ok=True)  # an address in it may hold a password
    with (path := folder / uuid.uuid4().hex).open("wb") as file:
        pickle.dump(unshard.__version__, file)
        pickler = _Pickler(file)
        pickler.folder = folder
        pickler.dump(value)
    return str(path)


def take(path: str) -> Any:
    if not Path(path).is_file():
        raise Refusal(f"A worker cannot read {path}. Workers need the work folder, as its owner.")
    with Path(path).open("rb") as file:
        if (version := pickle.load(file)) != unshard.__version__:
            raise Refusal(f"A worker runs unshard {unshard.__version__}, and the flow {version}.")
        return pickle.load(file)
