"""Ops and families are found by their files, so that no list has to name them."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType


@cache
def import_all(package: str) -> list[ModuleType]:
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{file.name}") for file in files]
