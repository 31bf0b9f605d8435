"""MLflow. Nothing else imports it."""

from typing import TYPE_CHECKING

from unshard.privacy import telemetry_off

if TYPE_CHECKING:
    from unshard.pipeline.params import Params
    from unshard.registry.store import Store


def open_store(params: "Params") -> "Store":
    """Imports MLflow, which is slow, only when it is needed."""
    with telemetry_off():
        from unshard.registry.store import Store

    return Store(params)
