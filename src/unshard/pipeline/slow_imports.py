"""torch, Transformers and MLflow take seconds to import, so that is done beside other work."""

import gc
import importlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from unshard.privacy import telemetry_off
from unshard.workers import a_core_is_taken


@contextmanager
def meanwhile(*modules: str) -> Iterator[None]:
    """A failure is left for the import statement that needs the module."""
    with telemetry_off(), ThreadPoolExecutor(1) as pool:
        if missing := [module for module in modules if module not in sys.modules]:
            pool.submit(_import, missing)
        yield


def _import(modules: list[str]) -> None:
    """They make many lasting objects, among which the search for garbage is slow."""
    was_collecting = gc.isenabled()
    gc.disable()
    a_core_is_taken.set()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        a_core_is_taken.clear()
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # which leaves them in the generation that is seldom searched
        if was_collecting:
            gc.enable()
