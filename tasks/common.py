"""What the tasks share: their retry rule, and how they show things on Prefect's page."""

import errno
import html
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import islice
from typing import Any, cast
from uuid import UUID

from prefect import Task, task
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.utilities.annotations import opaque

from unshard.pipeline import progress

RETRY_SECONDS = [2.0, 10.0, 30.0]
SECONDS_BETWEEN_UPDATES = 3  # an update blocks for a moment
MOST_ROWS = 1000
STARTED: list[UUID] = []  # the task runs of this process, whose records may still be on their way
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENAMETOOLONG)


def step[**P, R](name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    def as_task(function: Callable[P, R]) -> Task[P, R]:
        @wraps(function)
        def noted(*arguments: P.args, **keywords: P.kwargs) -> R:
            STARTED.append(UUID(task_run.id))
            return function(*arguments, **keywords)

        # Prefect's cache keys see only a path's text, so they would serve stale results.
        return task(
            name=name,
            task_run_name=name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_SECONDS),
            retry_delay_seconds=RETRY_SECONDS,
            retry_condition_fn=lambda task, run, state: is_passing_fault(state.data),
        )(noted)

    return as_task


def chained[R](task: Task[..., R]) -> Callable[..., R]:
    """Prefect links a task to the one that made its argument. It need not walk through it."""
    return lambda *values, **more: task(*map(opaque, values), **more)


def is_passing_fault(error: object) -> bool:
    wrong_place = PermissionError | FileExistsError | NotADirectoryError | IsADirectoryError
    return (
        isinstance(error, OSError)
        and not isinstance(error, wrong_place)
        and error.errno not in _LASTING
    )


@contextmanager
def progress_bar(step_name: str) -> Iterator[None]:
    artifact = cast(
        UUID, create_progress_artifact(0, key=f"{step_name}-progress", description=step_name)
    )
    last_update = time.monotonic()

    def update(name: str, done: float) -> None:
        nonlocal last_update
        if name == step_name and time.monotonic() - last_update > SECONDS_BETWEEN_UPDATES:
            update_progress_artifact(artifact, 100 * done)
            last_update = time.monotonic()

    with progress.listening(update):
        yield
    update_progress_artifact(artifact, 100)


def show_table(key: str, title: str, rows: Iterable[dict[str, Any]]) -> None:
    first = islice(rows, MOST_ROWS + 1)
    cells = [{column: str(value) for column, value in row.items()} for row in first]
    cut = f" (the first {MOST_ROWS})" if len(cells) > MOST_ROWS else ""
    create_table_artifact(cells[:MOST_ROWS], key=key, description=title + cut)


def show_text(key: str, heading: str, text: str) -> None:
    plain = re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape(text, quote=False))
    create_markdown_artifact(f"### {heading}\n\n{plain}", key=key, description=heading)
