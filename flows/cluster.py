"""Spreads the work over a Dask cluster, if params.yaml names one."""

from contextvars import copy_context
from dataclasses import asdict
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.futures import wait

from unshard.errors import UsageError
from unshard.pipeline.build import Elsewhere
from unshard.pipeline.conversion import Conversion
from unshard.pipeline.params import Params
from unshard.tasks.remap import write_shard

P = ParamSpec("P")
R = TypeVar("R")


def placed(flow: Flow[P, R], params: Params) -> Flow[P, R]:
    """The flow, on the cluster if there is one."""
    address = params.cluster.scheduler
    if not address:
        return flow
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise UsageError(
            'cluster.scheduler needs Dask. From the unshard folder: pip install ".[dask]"'
        ) from None
    runner: Any = DaskTaskRunner(address=address)
    return flow.with_options(task_runner=runner)


def shard_spreader(conversion: Conversion) -> Elsewhere | None:
    """In a flow that runs on a cluster: a way to have the workers write the shards."""
    flow_run = FlowRunContext.get()
    if flow_run is None or type(flow_run.task_runner).__name__ != "DaskTaskRunner":
        return None
    # Submitted from within a task, a shard would carry that task's arguments along.
    in_flow = copy_context()

    def spread(files: list[str], key: str) -> dict[str, int]:
        job = conversion.job
        request = str(job.source), asdict(job.options), str(conversion.workspace.root)
        futures = [write_shard.submit(*request, file, key) for file in files]
        wait(futures)  # no worker may still be writing when a failure clears the folder
        return {file: future.result() for file, future in zip(files, futures, strict=True)}

    return lambda files, key: in_flow.run(spread, files, key)
