"""The gate runs in the caller's process. It neither depends on torch's state nor changes it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from unshard.errors import UsageError

_one_at_a_time = threading.RLock()  # these settings hold for all threads of a process


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"There is no device {name} here. Pass --device cpu.")
    return device


@contextmanager
def plain_float32(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_one_at_a_time)
        stack.enter_context(_full_precision())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda":  # the one that the pool's threads use
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
        if torch.get_default_device().type != "cpu":  # this slows every call, so only if needed
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        yield


@contextmanager
def in_float64() -> Iterator[None]:
    """Also where the code asks for float32 outright, as Transformers' norms and softmax do."""
    torch.set_default_dtype(torch.float64)
    try:
        with _Widening():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


@contextmanager
def _full_precision() -> Iterator[None]:
    """torch has one switch for each backend and an older one for all. It raises when the older
    is read while they disagree, unless the backends are at full precision."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = [library.matmul for library in libraries]
    each = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, each, strict=True):
            backend.fp32_precision = "none"  # a value that was inherited stays inherited
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
