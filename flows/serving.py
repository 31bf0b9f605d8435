"""The deployments that `unshard serve` runs. prefect.yaml states the same two for a work pool."""

import re
from typing import Any

import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.events import DeploymentEventTrigger
from prefect.types.entrypoint import EntrypointType

from unshard.errors import UsageError
from unshard.flows.conversion import convert_and_register
from unshard.flows.watch import watch_runs
from unshard.pipeline.params import FILE, Params

EVENT = "unshard.checkpoint.saved"


def deployments(params: Params) -> list[Any]:
    watch, folder = params.watch, str(params.folder)
    common: dict[str, Any] = {
        "name": re.sub(r"[/%&<>]", "-", params.folder.name or "unshard"),
        "entrypoint_type": EntrypointType.MODULE_PATH,
    }
    schedule: dict[str, Any] = {"cron": watch.cron} if watch.cron else {"interval": watch.interval}
    # A look that falls due during a long conversion is dropped; the next one sees the same steps.
    one_at_a_time = ConcurrencyLimitConfig(
        limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
    )
    event = DeploymentEventTrigger(
        expect={EVENT},
        parameters={
            "source": "{{ event.resource.id }}",
            "name": "{{ event.payload.get('name', '') }}",
            "folder": folder,
        },
    )
    try:
        watcher = watch_runs.to_deployment(
            parameters={"folder": folder}, concurrency_limit=one_at_a_time, **schedule, **common
        )
    except ValueError as error:
        raise UsageError(
            f"{FILE}: watch.cron or watch.interval is not a schedule: {error}"
        ) from None
    return [
        watcher,
        convert_and_register.to_deployment(
            parameters={"folder": folder}, triggers=[event], **common
        ),
    ]


def serve(served: list[Any]) -> None:
    prefect.serve(*served, print_starting_message=False, limit=2)
