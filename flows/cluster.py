"""Spreads the work over a Dask cluster, if params.yaml names one."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect import Flow, Task
from prefect.context import FlowRunContext
from prefect.futures import wait

from unshard.containers import distant
from unshard.containers.blob import Scratch
from unshard.errors import UsageError
from unshard.flows import handover
from unshard.parity.verdict import Verdict
from unshard.pipeline import proof, slow_imports
from unshard.pipeline.files import sync
from unshard.pipeline.params import Params
from unshard.pipeline.planning import Planned
from unshard.pipeline.workspace import Workspace
from unshard.privacy import telemetry_off
from unshard.tasks.common import step
from unshard.weights import writer
from unshard.weights.plan import Shard, storages_of
from unshard.workers import without_blas_threads

if TYPE_CHECKING:
    from unshard.parity.gate import Trial


def placed[**P, R](flow: Flow[P, R], params: Params) -> Flow[P, R]:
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


class Workers:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        # Submitted from within a task, a job would carry that task's arguments along.
        self._in_flow: Callable[..., Any] = copy_context().run

    @staticmethod
    def of_this_flow() -> Workers | None:
        runner = (flow_run := FlowRunContext.get()) and flow_run.task_runner
        return Workers(runner) if type(runner).__name__ == "DaskTaskRunner" else None

    def write_shards(
        self, planned: Planned, shards: list[Shard], workspace: Workspace
    ) -> dict[str, int]:
        writer.unpack_source(shards)  # once, and not by each worker
        jobs = ((handover.put(shard, workspace.shared), str(workspace.model)) for shard in shards)
        with slow_imports.meanwhile(*proof.modules(planned.options)):
            checksums = self._in_flow(_all, write_shard, jobs)
        return {shard.file: checksum for shard, checksum in zip(shards, checksums, strict=True)}

    def check_layers(self, workspace: Workspace, trial: Trial) -> list[Verdict]:
        count = max(1, len(self._runner.client.nthreads()))
        file = handover.put(trial, workspace.shared)
        jobs = ((file, index, count) for index in range(count))
        verdicts: list[Verdict] = self._in_flow(_all, check_share, jobs)
        return verdicts


def _all[R](task: Task[..., R], jobs: Iterable[tuple[Any, ...]]) -> list[R]:
    futures = [task.submit(*job) for job in list(jobs)]
    wait(futures)  # no worker may still be at it when a failure clears the folder
    return [future.result() for future in futures]


@step("write shard")
def write_shard(file: str, folder: str) -> int:
    shard, checksums = handover.take(file), dict[str, int]()
    _download((storage.blob for storage in storages_of([shard])), file, shard.size)
    writer.write_shards([shard], Path(folder), checksums.__setitem__, lambda _: None)
    sync(Path(folder, shard.file))  # only this machine can write out its cache
    return checksums[shard.file]


@step("check layers")
def check_share(file: str, index: int, count: int) -> Verdict:
    with telemetry_off(), without_blas_threads():
        from unshard.parity import gate

        trial = handover.take(file)
        owners = gate.share_of(trial.source.model, index, count)
        _download(gate.extents_of(trial.source, owners), file, 0)
        return gate.judge_share(trial, owners)


def _download(blobs: Iterable[Any], near: str, spare: int) -> None:
    distant.download(blobs, Scratch(Path(near).parent), spare, lambda _: None)
