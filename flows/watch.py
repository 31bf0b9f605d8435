"""The scheduled flow: converts each finished step of the watched runs, once."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from filelock import FileLock
from prefect import get_run_logger

from unshard.containers.place import open_place
from unshard.errors import ParityFailure, Refusal, UnshardError
from unshard.flows.batch import convert_each
from unshard.flows.discreet import flow
from unshard.flows.earlier_release import registered_as
from unshard.flows.memory import Entry, Memory, stamp, survey
from unshard.pipeline.params import Model, Params
from unshard.pipeline.release import Result
from unshard.privacy import without_credentials
from unshard.registry import open_store
from unshard.sources import steps
from unshard.sources.standing import named_run
from unshard.sources.unfinished import is_unfinished
from unshard.tasks.common import show_table

if TYPE_CHECKING:
    from unshard.registry.store import Store

MOST_ATTEMPTS = 3  # for faults that may pass. A refusal or a parity failure gets one.


@flow("unshard-watch")
def watch_runs(folder: str = ".") -> list[dict[str, str]]:
    """Looks at the run folders in params.yaml. Each conversion is a flow run of its own."""
    params, rows = Params(folder), []

    def report(model: Model, status: str) -> None:
        source, status = without_credentials(model.source), without_credentials(status)
        get_run_logger().info("%s: %s", source, status)
        rows.append({"model": model.name, "step": source, "outcome": status})

    file = params.folder / ".unshard" / "watched.json"
    with FileLock(file.with_suffix(".lock")):
        memory, store = Memory(file), open_store(params)
        due = list(_due_steps(params, memory, store))
        time.sleep(params.watch.settle if due else 0)
        # Not every writer marks its saves: a step that changed meanwhile waits for the next look.
        ready = [(step, new) for step, new in due if _is_unchanged(step, new, params)]
        outcomes = convert_each([step for step, _ in ready], params)
        for (step, outcome), (_, entry) in zip(outcomes, ready, strict=True):
            memory[step], status = _judge(step, outcome, entry)
            report(step, status)
        for run in params.watched.values():
            if finished := _finished(run):
                present = (replace(run, source=step.place.address) for step in finished)
                memory.expire_all_but(run.name, present)
                if number := store.follow(run.name, named_run(finished)):
                    report(run, f"rolled back, so the alias went to version {number}")
    if rows:
        show_table("watched-steps", "Steps handled in this look", rows)
    return rows


def _due_steps(params: Params, memory: Memory, store: "Store") -> Iterator[tuple[Model, Entry]]:
    for step in _chosen_steps(params):
        past = memory[step]
        if _is_unchanged(step, past, params):
            if past.fingerprint and not store.has(step.name, past.fingerprint):
                yield step, replace(past, fingerprint=None, attempts=0)
            elif not past.fingerprint and past.attempts < MOST_ATTEMPTS:
                yield step, past
            continue
        found = survey(step, params)
        entry = Entry(
            stamp(step, found.inputs, params), found.inputs, has_all_inputs=bool(found.planned)
        )
        scratch = params.folder / ".unshard"
        if fingerprint := found.planned and registered_as(
            step, found.planned, memory, store, scratch
        ):
            memory[step] = replace(entry, fingerprint=fingerprint)
        else:
            yield step, entry


def _is_unchanged(step: Model, entry: Entry, params: Params) -> bool:
    return entry.inputs is not None and entry.stamp == stamp(step, entry.inputs, params)


def _judge(step: Model, outcome: Result | Exception, entry: Entry) -> tuple[Entry, str]:
    if isinstance(outcome, Result):
        version = outcome.version
        assert version is not None
        entry = entry if entry.has_all_inputs else replace(entry, stamp="")  # so, survey it again
        return replace(entry, fingerprint=version.fingerprint), f"registered as {version.uri}"
    if not open_place(step.source).exists():
        return replace(entry, attempts=0), "deleted before it could be converted"
    kinds = {Refusal: "refused", ParityFailure: "parity failed", Exception: "failed"}
    kind = next(label for error, label in kinds.items() if isinstance(outcome, error))
    attempts = MOST_ATTEMPTS if isinstance(outcome, UnshardError) else entry.attempts + 1
    return replace(entry, attempts=attempts), f"{kind}: {outcome}"


def _chosen_steps(params: Params) -> Iterator[Model]:
    which = params.watch.steps
    for run in params.watched.values():
        finished = _finished(run)
        if finished == []:
            yield from _saves_without_steps(run)
        for step in (finished or [])[-1 if which == "latest" else 0 :]:
            if not which.isdecimal() or (step.number or 0) % int(which) == 0:
                yield replace(run, source=step.place.address)


def _finished(run: Model) -> list[steps.Step] | None:
    try:
        return steps.finished_steps(open_place(run.source))
    except (Refusal, OSError) as error:  # such as a tracker file in mid-write
        get_run_logger().warning("%s cannot be read now: %s", run.name, error)
        return None


def _saves_without_steps(run: Model) -> Iterator[Model]:
    """The source is one checkpoint, a folder of archives, or a run that has saved nothing yet."""
    place = open_place(run.source)
    archives = [place / name for name in place.names() if name.endswith(".nemo")]
    for save in archives if steps.is_run_folder(place) else [place]:
        if save.exists() and not is_unfinished(save):
            yield replace(run, source=save.address)
