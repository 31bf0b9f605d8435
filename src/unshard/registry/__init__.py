"""MLflow. Nothing else imports it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from unshard.errors import UnshardError
from unshard.pipeline.params import Params
from unshard.privacy import telemetry_off
from unshard.registry.caller import Caller
lazy from unshard.registry.store import Store


def open_store(params: Params, caller: Caller | None = None) -> Store:
    """Imports MLflow, which is slow, only when it is needed."""
    with telemetry_off():
        return Store(params, caller or Caller())


@contextmanager
def logging_failure(params: Params, name: str, source: str, caller: Caller) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError, UnshardError):  # the cause must not be lost behind the registry's
            open_store(params, caller).log_failure(name, source, error)
        raise
