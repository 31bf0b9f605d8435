"""Empty modules for the libraries that Megatron imports and a recording never uses."""

import builtins
import dis
import importlib.machinery
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

_STUBBED = (
    *("PIL", "datasets", "diffusers", "emerging_optimizers", "fla", "megatron.energon"),
    *("modelopt", "pydantic", "torchvision", "transformer_engine", "transformer_engine_torch"),
    *("triton", "webdataset"),
)
_UNLOADABLE = (
    "torch.utils.tensorboard.writer",
    "megatron.core.distributed.fsdp.src.megatron_fsdp.experimental.quantized_dbuffer",
)


class _Inert(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return inert(name)


def inert(name: str) -> type:
    """A class that can be derived from, called, used as a decorator, and asked for any name."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        decorating = len(args) == 1 and callable(args[0]) and not kwargs and "_inert" in vars(cls)
        return args[0] if decorating else object.__new__(cls)

    members = {
        "_inert": True,
        "__new__": new,
        "__bool__": lambda self: False,
        "__call__": lambda self, function=None, *_, **__: function,
    }
    return _Inert(name, (), members)


class StubModule(ModuleType):
    __version__ = "0.0.0"

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, inert(name))
        return getattr(self, name)


def publish(name: str, kind: type[ModuleType] = ModuleType, **members: Any) -> ModuleType:
    """Registers a module, and its parents, under a dotted name."""
    if name not in sys.modules:
        module = sys.modules[name] = kind(name)
        module.__path__ = []
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(publish(parent), child, module)
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


def stub_imports() -> None:
    """Satisfies the imports that Megatron needs in order to load. Optional ones still fail."""
    real, stubs = builtins.__import__, {name: StubModule(name) for name in _STUBBED}

    def importer(
        name: str,
        globals: dict[str, Any] | None = None,
        locals: dict[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        parts = name.split(".")
        stub = None if level else stubs.get(parts[0]) or stubs.get(".".join(parts[:2]))
        if not (stub and globals and globals.get("__name__", "").startswith("megatron")):
            return real(name, globals, locals, fromlist, level)
        frame = sys._getframe(1)
        try:
            return real(name, globals, locals, fromlist, level)
        except ImportError:
            if frame.f_code.co_name != "<module>" or _inside_try(frame):
                raise
            return stub

    builtins.__import__ = importer
    sys.modules.update({name: StubModule(name) for name in _UNLOADABLE})


def _inside_try(frame: FrameType) -> bool:
    table = dis.Bytecode(frame.f_code).exception_entries
    return any(entry.start <= frame.f_lasti < entry.end for entry in table)
