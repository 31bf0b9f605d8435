"""The deployments that `unshard serve` runs. prefect.yaml states the same two for a work pool."""

import asyncio
import logging
import re
from contextlib import suppress
from typing import Any, cast
from uuid import UUID

from prefect import get_client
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
    event = DeploymentEventTrigger(
        expect={events.SAVED},
        parameters={
            "source": "{{ event.resource.id }}",
            "name": "{{ event.payload.get('name', '') }}",
            "training_run": "{{ event.payload.get('training_run', '') }}",
            "folder": folder,
        },
    )
    try:  # with no concurrency limit, whose slot a look that was stopped would go on holding
        watcher = watch_runs.to_deployment(
            parameters={"folder": folder, "wait": False}, **schedule, **common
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
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # it takes Ctrl-C for a fault
    logging.getLogger("prefect.runner").setLevel(logging.WARNING)
    runner = Runner(limit=2, pause_on_shutdown=True)
    watcher, _ = (cast(UUID, runner.add_deployment(deployment)) for deployment in served)
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(watcher)
    with suppress(TerminationSignal):
        asyncio.run(runner.start())
