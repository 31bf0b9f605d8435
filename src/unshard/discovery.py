"""Ops and families are found by their files, so that no list has to name them."""

import importlib
import pkgutil
from functools import cache
from types import ModuleType


@cache
def import_all(package: str) -> list[ModuleType]:
    files = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{file.name}") for file in files]


def values_of[T](package: str, kind: type[T]) -> list[T]:
    """Those of this kind that the package's files define."""
    values = (value for module in import_all(package) for value in vars(module).values())
    return list({id(value): value for value in values if isinstance(value, kind)}.values())
