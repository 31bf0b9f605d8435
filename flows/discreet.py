"""Prefect stores a flow's parameters, and an address among them may hold a password."""

from collections.abc import Callable
from typing import Any

from prefect import Flow

from unshard.privacy import without_credentials


class DiscreetFlow[**P, R](Flow[P, R]):
    """It runs with the parameters as given, and stores them without credentials."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        stored: dict[str, Any] = _scrubbed(super().serialize_parameters(parameters))
        return stored

    def with_options(self, **options: Any) -> DiscreetFlow[P, R]:
        changed = super().with_options(**options)
        changed.__class__ = DiscreetFlow  # Prefect always makes its own class
        assert isinstance(changed, DiscreetFlow)
        return changed


def flow[**P, R](name: str, **options: Any) -> Callable[[Callable[P, R]], Flow[P, R]]:
    return lambda function: DiscreetFlow(function, name=name, persist_result=False, **options)


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return without_credentials(value) if isinstance(value, str) else value
