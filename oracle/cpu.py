"""The parts of CUDA's stand-in that both recorders use."""

from collections.abc import Callable
from typing import Any

import torch

_TORCHS_LOADER = torch.storage._load_from_bytes


class Idle:
    """A CUDA stream or event. On a CPU there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Idle]:
        if name.startswith("__"):
            raise AttributeError(name)
        return Idle


def is_cuda(device: object) -> bool:
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return named or type(device) is int


def let_ranks_send_tensors() -> None:
    """Importing Megatron puts in a loader for pickled tensors that fails with torch 2.16."""
    torch.storage._load_from_bytes = _TORCHS_LOADER


def returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
