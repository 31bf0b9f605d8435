"""The deployments that `unshard serve` runs. prefect.yaml states the same two for a work pool."""

import asyncio
import re
from contextlib import suppress
from typing import Any, cast
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import TerminationSignal
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from unshard.errors import UsageError
from unshard.flows import events
from unshard.flows.conversion import convert_and_register
from unshard.flows.watch import watch_runs
from unshard.pipeline.params import FILE, Params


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
        expect={events.SAVED},
        parameters={
            "source": "{{ event.resource.id }}",
            "name": "{{ event.payload.get('name', '') }}",
            "training_run": "{{ event.payload.get('training_run', '') }}",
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
    """The first look does not wait for the schedule."""
    runner = Runner(limit=2, pause_on_shutdown=True)
    watcher, _ = (cast(UUID, runner.add_deployment(deployment)) for deployment in served)
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(watcher)
    with suppress(TerminationSignal):
        asyncio.run(runner.start())
