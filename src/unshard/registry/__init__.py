"""MLflow. Nothing else imports it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from unshard.errors import UnshardError
from unshard.privacy import telemetry_off
from unshard.registry.caller import Caller

if TYPE_CHECKING:
    from unshard.pipeline.params import Params
    from unshard.registry.store import Store


def open_store(params: Params, caller: Caller | None = None) -> Store:
    """Imports MLflow, which is slow, only when it is needed."""
    with telemetry_off():
        from unshard.registry.store import Store

    return Store(params, caller or Caller())


@contextmanager
def logging_failure(params: Params, name: str, source: str, caller: Caller) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError, UnshardError):  # the cause must not be lost behind the registry's
            open_store(params, caller).log_failure(name, source, error)
        raise
