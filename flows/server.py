"""The Prefect server: the one that is configured, or else our own for the length of a command."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock
lazy from prefect import get_client
lazy from prefect.events.worker import EventsWorker
lazy from prefect.logging.handlers import APILogWorker
lazy from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from unshard.flows import children
from unshard.pipeline import slow_imports
from unshard.privacy import without_credentials
from unshard.registry import address
lazy from unshard.tasks.common import STARTED

USUAL_PORT = 4200
HEALTH = "/api/health"
RECORD_SECONDS = 30
# A passing server must not schedule or cancel the runs of a lasting one.
NO_SCHEDULING = {
    f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false"
    for name in ("SCHEDULER", "LATE_RUNS", "FOREMAN", "CANCELLATION_CLEANUP", "PAUSE_EXPIRATIONS")
}


@contextmanager
def prefect_api(lasting: bool = False, needed: Sequence[str] = ()) -> Iterator[str]:
    """A `lasting` server has its page, its scheduler and, if that is free, the usual port.

    The `needed` modules are imported while the server starts.
    """
    settings = get_current_settings()
    if settings.api.url:
        _require_reachable(settings.api.url)
        yield settings.api.url
        return
    with ExitStack() as stack:
        settings.home.mkdir(parents=True, exist_ok=True)
        # Two servers that start together race on the database's migrations.
        with FileLock(settings.home / "unshard.lock"):
            server, url = start(settings.home, lasting)
            stack.callback(server.stop)
            with slow_imports.meanwhile("unshard.flows.batch", *address.modules(), *needed):
                server.wait_until_up(HEALTH)
        stack.enter_context(_using(url))
        stack.callback(_wait_for_records)
        yield url


def start(home: Path, lasting: bool = False) -> tuple[children.Server, str]:
    """With the address of its API, which does not answer yet."""
    port = children.free_port(USUAL_PORT if lasting else 0)
    url = f"http://{children.HOST}:{port}/api"
    arguments = ["server", "start", *([] if lasting else ["--no-ui"])]
    environment = {"PREFECT_HOME": str(home), "PREFECT_API_URL": url}
    environment |= {} if lasting else NO_SCHEDULING
    return children.Server("prefect", arguments, port, environment), url


@contextmanager
def _using(url: str) -> Iterator[None]:
    # The environment is for the processes that Prefect starts, and for a machine with a proxy.
    no_proxy = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), children.HOST])
    )
    with (
        patch.dict(os.environ, PREFECT_API_URL=url, no_proxy=no_proxy),
        temporary_settings({PREFECT_API_URL: url}),
    ):
        yield


def _require_reachable(url: str) -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise ConnectionError(without_credentials(f"Prefect at {url} does not answer: {error}"))


def _wait_for_records() -> None:
    """Task states travel as events, and a server that stops too early loses them."""
    for worker in (EventsWorker, APILogWorker):  # at exit they would wait for ever
        worker.drain_all(timeout=RECORD_SECONDS)
    deadline = time.monotonic() + RECORD_SECONDS
    with get_client(sync_client=True) as client:
        while STARTED and time.monotonic() < deadline:
            with suppress(Exception):  # not there yet
                state = client.read_task_run(STARTED[-1]).state
                if state and state.is_final():
                    STARTED.pop()
                    continue
            time.sleep(0.05)
