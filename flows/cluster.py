"""Spreads the work over a Dask cluster, if params.yaml names one."""

from contextvars import copy_context
from dataclasses import asdict
from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.futures import wait

from unshard.errors import Refusal, UsageError
from unshard.pipeline import identity
from unshard.pipeline.build import ShardWriter, write_shards
from unshard.pipeline.params import Params
from unshard.pipeline.planning import Planned
from unshard.pipeline.workspace import Workspace
from unshard.tasks.remap import write_shard
from unshard.weights.plan import Shard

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


def shard_writer() -> ShardWriter:
    """In a flow that runs on a cluster, the workers write the shards."""
    flow_run = FlowRunContext.get()
    if flow_run is None or type(flow_run.task_runner).__name__ != "DaskTaskRunner":
        return write_shards
    # Submitted from within a task, a shard would carry that task's arguments along.
    in_flow = copy_context()
    return lambda planned, shards, workspace: in_flow.run(_spread, planned, shards, workspace)


def _spread(planned: Planned, shards: list[Shard], workspace: Workspace) -> dict[str, int]:
    save = planned.checkpoint.place or planned.source  # the run may have a later one by now
    request = save.address, asdict(planned.options), str(workspace.root)
    futures = [write_shard.submit(*request, shard.file) for shard in shards]
    wait(futures)  # no worker may still be writing when a failure clears the folder
    checksums = {}
    for shard, future in zip(shards, futures, strict=True):
        recipe, checksums[shard.file] = future.result()
        if recipe != identity.recipe([shard]):
            raise Refusal("A worker sees another checkpoint, or runs another version of unshard.")
    return checksums
