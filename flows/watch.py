"""The scheduled flow: converts each finished step of the watched runs, once."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from filelock import FileLock
from prefect import flow, get_run_logger

from unshard.containers.place import Place, open_place
from unshard.errors import ParityFailure, Refusal, UnshardError
from unshard.flows.batch import convert_each
from unshard.flows.conversion import Outcome
from unshard.pipeline.params import Model, Params
from unshard.privacy import without_credentials
from unshard.sources import steps
from unshard.tasks.common import show_table

MOST_ATTEMPTS = 3  # for faults that may pass. A refusal or a parity failure gets one.


@flow(name="unshard-watch", persist_result=False)
def watch_runs(folder: str = ".") -> list[dict[str, str]]:
    """Looks at the run folders in params.yaml. Each conversion is a flow run of its own."""
    from unshard.registry.store import Store

    params, rows = Params(folder), []
    file = params.folder / ".unshard" / "watched.json"
    with FileLock(file.with_suffix(".lock")):
        history = json.loads(file.read_text()) if file.exists() else {}
        store = Store(params)

        def is_due(step: Model, stamp: str) -> bool:
            past = history.get(_key(step), {})
            if past.get("stamp") != stamp:
                return True
            if "fingerprint" in past:
                return not store.has(step.name, past["fingerprint"])
            return bool(past["attempts"] < MOST_ATTEMPTS)

        seen = [(step, _stamp(step, params)) for step in _chosen_steps(params)]
        due = [(step, stamp) for step, stamp in seen if is_due(step, stamp)]
        time.sleep(params.watch.settle if due else 0)
        # Not every writer marks its saves: a step that changed meanwhile waits for the next look.
        stamps = {_key(step): stamp for step, stamp in due if _stamp(step, params) == stamp}
        ready = [step for step, _ in due if _key(step) in stamps]

        for step, outcome in convert_each(ready, params):
            past = history.get(_key(step), {})
            earlier = past.get("attempts", 0) if past.get("stamp") == stamps[_key(step)] else 0
            entry, status = _judge(step, outcome, earlier)
            history[_key(step)] = entry | {"stamp": stamps[_key(step)]}
            file.with_suffix(".new").write_text(json.dumps(history, indent=2))
            file.with_suffix(".new").replace(file)
            get_run_logger().info("%s: %s", without_credentials(step.source), status)
            rows.append(
                {"model": step.name, "step": without_credentials(step.source), "outcome": status}
            )
    if rows:
        show_table("watched-steps", "Steps handled in this look", rows)
    return rows


def _judge(step: Model, outcome: Outcome | Exception, attempts: int) -> tuple[dict[str, Any], str]:
    if isinstance(outcome, Outcome):
        return {
            "fingerprint": outcome.result.record.fingerprint
        }, f"registered as {outcome.version.uri}"
    if not open_place(step.source).exists():
        return {"attempts": 0}, "deleted before it could be converted"
    kind = {Refusal: "refused", ParityFailure: "parity failed"}.get(type(outcome), "failed")
    attempts = MOST_ATTEMPTS if isinstance(outcome, UnshardError) else attempts + 1
    return {"attempts": attempts}, without_credentials(f"{kind}: {outcome}")


def _chosen_steps(params: Params) -> Iterator[Model]:
    which = params.watch.steps
    for run in params.watched.values():
        place = open_place(run.source)
        try:
            finished = steps.finished_steps(place)
        except (Refusal, OSError) as error:  # such as a tracker file in mid-write
            get_run_logger().warning(
                "%s cannot be read now: %s", run.name, without_credentials(error)
            )
            continue
        if not finished:
            # A checkpoint without a step number, or a run that has saved nothing yet.
            archives = [place / name for name in place.names() if name.endswith(".nemo")]
            whole = (
                [place]
                if place.is_file() or {"context", "model_config.yaml"} & set(place.names())
                else archives
            )
            yield from (
                replace(run, source=str(save)) for save in whole if not steps.is_unfinished(save)
            )
        for step in finished[-1:] if which == "latest" else finished:
            if not which.isdecimal() or step.number % int(which) == 0:
                yield replace(run, source=str(step.place))


def _key(step: Model) -> str:
    return f"{step.name}: {without_credentials(step.source)}"


def _stamp(step: Model, params: Params) -> str:
    """Changes with the step's files, with its options and with the run's config.gin."""
    place = open_place(step.source)
    parts = [place, place.parent / "config.gin"]
    if steps.RANK_FOLDER.fullmatch(place.parent.name):
        run = place.parent.parent
        parts = [
            run / rank / place.name for rank in run.names() if steps.RANK_FOLDER.fullmatch(rank)
        ]
    listing = [entry for part in parts for entry in _files(part, depth=0)]
    return hashlib.sha256(repr([listing, params.options(step.options)]).encode()).hexdigest()


def _files(place: Place, depth: int) -> Iterator[tuple[str, str]]:
    if blob := place.store.blob(place.path):
        yield place.path, blob.file.stamp
    elif depth < 6:
        for name in place.names():
            yield from _files(place / name, depth + 1)
