"""Every step of every model: what the registry knows, and what still lies in the run folders."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from unshard.errors import Refusal
from unshard.pipeline.params import Model, Params
from unshard.privacy import without_credentials
from unshard.registry import address, open_store
from unshard.registry.outcomes import History, StepStatus
from unshard.sources.steps import Step
from unshard.watching.contents import Watched
from unshard.watching.memory import Memory

UNFINISHED = "The trainer has not finished this save, or has gone back before it."


def of_all_models(params: Params, only_watched: bool = False) -> list[StepStatus]:
    store = open_store(params) if address.exists(params.folder) else None
    listed = params.watched if only_watched else params.models | params.watched
    names = dict.fromkeys([*listed, *(store.model_names() if store and not only_watched else ())])
    statuses = []
    for name in names:
        try:
            text = params.text(name)
        except Refusal as refusal:
            text = None
            statuses.append(StepStatus(name, None, None, "bad text", str(refusal)))
        history = store.history(name, text) if store else History()
        own = [
            *history.steps,
            *(_in_folder(listed[name], params, history) if name in listed else ()),
        ]
        statuses += sorted(own, key=lambda s: (s.step is None, s.step, s.version or 0))
    return statuses


def _in_folder(model: Model, params: Params, history: History) -> Iterator[StepStatus]:
    try:
        watched = Watched.read(model)
    except (Refusal, OSError) as error:
        yield StepStatus(
            model.name,
            None,
            without_credentials(model.source),
            "unreadable",
            without_credentials(error),
        )
        return
    if (emptiness := watched.emptiness()) and not history.steps:
        yield StepStatus(
            model.name, None, without_credentials(model.source), "no checkpoint", emptiness
        )
    memory, chosen = Memory.of(params), watched.chosen(params.watch.steps)
    fingerprints = {status.fingerprint for status in history.steps} - {None}
    for step in watched.finished:
        is_known = any(_is_about(status, step) for status in history.steps)
        if not is_known and memory[watched.request(step)].fingerprint not in fingerprints:
            outcome = ("waiting",) if step in chosen else ("skipped", "watch.steps leaves it out.")
            yield StepStatus(model.name, step.number, str(step.place), *outcome)
    for step in watched.unfinished:
        if not any(status.version and _is_about(status, step) for status in history.steps):
            yield StepStatus(model.name, step.number, str(step.place), "unfinished", UNFINISHED)


def _is_about(status: StepStatus, step: Step) -> bool:
    """By its name, since the folder above it may have moved."""
    if status.source is None:
        return status.step == step.number
    return PurePosixPath(status.source).name == step.place.name
