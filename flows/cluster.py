"""Spreads the work over a Dask cluster, if params.yaml names one."""

from typing import Any, ParamSpec, TypeVar

from prefect import Flow
from prefect.context import FlowRunContext

from unshard.errors import UsageError
from unshard.pipeline.params import Params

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


def is_in_use() -> bool:
    context = FlowRunContext.get()
    return context is not None and type(context.task_runner).__name__ == "DaskTaskRunner"
