"""The commands that need Prefect or MLflow."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from unshard.cli import display
from unshard.cli.failures import exit_code, explain
from unshard.containers.place import open_place
from unshard.errors import FailedSteps, Refusal, UnshardError, UsageError
from unshard.flows import children
from unshard.flows.server import prefect_api
from unshard.pipeline import progress, proof
from unshard.pipeline.params import FILE, Model, Params
from unshard.privacy import printable
from unshard.registry.address import require_name, tracking_uri
from unshard.registry.relocation import follow_move
from unshard.watching import status
lazy from unshard.flows import events, log, serving, watch
lazy from unshard.flows.batch import attempt, convert_ahead

MLFLOW_PORT = 5000


def run(source: str | None, name: str | None, out: str | None, flags: dict[str, Any]) -> int:
    params = Params()
    models = (
        [Model(name or "", source, params.listed_options(name))]
        if source
        else _listed(params, name)
    )
    if out and len(models) > 1:
        raise UsageError("--out is for one model. Give a SOURCE, or choose one with --name.")
    # Whatever can be told at once should not wait for a server.
    models = [replace(model, options=params.layered(model.options, flags)) for model in models]
    needed = [module for m in models for module in proof.modules(params.options(m.options))]
    for model in models:
        if model.name:
            require_name(model.name)
    if source and not open_place(source).exists():
        raise Refusal(f"{source} does not exist.")

    with display.showing_progress(), _quiet_prefect(needed=needed):
        convert_ahead(models, params)
        outcomes = [(model, attempt(model, params, out)) for model in models]
    codes = [0]
    for model, outcome in outcomes:
        if isinstance(outcome, Exception):
            codes.append(explain(outcome, model.name))
        else:
            display.show_result(outcome, model.source)
    return max(codes)


def _listed(params: Params, name: str | None) -> list[Model]:
    models = [model for model in params.models.values() if name in (None, model.name)]
    if not models:
        wanted = f"a model called {name!r}" if name else "models"
        raise UsageError(f"Give a SOURCE, or list {wanted} in {FILE}. `unshard init` writes one.")
    return models


def serve() -> None:
    params = Params()
    watched = params.watched
    deployments = serving.deployments(params)
    os.environ[log.SERVING] = "1"
    with suppress(KeyboardInterrupt), _quiet_prefect(lasting=True) as api:
        _say(f"Watching: {', '.join(watched) or f'nothing; list runs in {FILE}'}")
        _say(f"Prefect:  {api.removesuffix('/api')}")
        _say(f"Events:   send {events.SAVED} with PREFECT_API_URL={api}")
        serving.serve(deployments)


def look_once() -> int:
    params = Params()
    if not params.watched:
        raise UsageError(
            f"There is nothing to watch. List runs in {FILE}; `unshard init` writes one."
        )
    code = 0
    with _quiet_prefect():
        os.environ[log.SERVING] = "1"
        try:
            watch.watch_runs(str(params.folder))
        except FailedSteps as failed:
            code = max(map(exit_code, failed.errors.values()))
        except (UnshardError, OSError) as error:
            return exit_code(error)  # the log has it
    display.show_statuses(status.of_all_models(params, only_watched=True))
    return code


@contextmanager
def _quiet_prefect(lasting: bool = False, needed: Sequence[str] = ()) -> Iterator[str]:
    """Each outcome is told once, in our own words. Prefect's page keeps its whole log."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with ExitStack() as stack:
        with progress.step("prefect"):
            api = stack.enter_context(prefect_api(lasting, needed))
        yield api


def show_pages() -> None:
    folder = Params().folder
    follow_move(folder)
    uri = tracking_uri(folder)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        mlflow = None
        if not uri.startswith("http"):
            environment = {
                "MLFLOW_BACKEND_STORE_URI": uri,
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            }
            mlflow = children.Server(
                "mlflow", ["server", "--workers", "1"], children.free_port(MLFLOW_PORT), environment
            )
            stack.callback(mlflow.stop)
        api = stack.enter_context(prefect_api(lasting=True))
        if mlflow:
            mlflow.wait_until_up("/health")
        _say(f"MLflow:  {(mlflow.url if mlflow else uri).rstrip('/')}/#/models")
        _say(f"Prefect: {api.removesuffix('/api')}")
        print("Press Ctrl-C to stop.", file=sys.stderr)
        signal.pause()


def _say(text: str) -> None:
    print(printable(text), flush=True)
