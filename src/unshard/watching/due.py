"""Whether a finished step has to be converted, given what is remembered and what is registered."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from unshard.containers.place import is_remote
from unshard.errors import Refusal
from unshard.evaluation.text import Text
from unshard.pipeline.params import Model, Params
from unshard.pipeline.planning import Planned
from unshard.registry.outcomes import History
from unshard.watching.earlier_release import registered_as
from unshard.watching.memory import Entry, Memory, is_unchanged, stamp, survey

if TYPE_CHECKING:
    from unshard.registry.store import Store

MOST_ATTEMPTS = 3  # for faults that may pass. A refusal or a parity failure gets one.


def due(
    step: Model, text: Text | None, params: Params, memory: Memory, store: Store, history: History
) -> Entry | None:
    """What to remember once it has been tried, or None if it is settled.

    It has a fingerprint if a version of the step exists, as after the working folder has moved.
    """
    past, digest = memory[step], text.digest if text else None
    if is_unchanged(step, past, params):
        if past.fingerprint:
            return replace(past, fingerprint=None, attempts=0) if _is_lost(past, history) else None
        if past.text != digest:
            return replace(past, attempts=0, text=digest)
        return past if past.attempts < MOST_ATTEMPTS else None
    found = survey(step, params)
    entry = Entry(
        stamp(step, found.inputs, params),
        found.inputs,
        has_all_inputs=bool(found.planned),
        outline=stamp(step, found.inputs, params, in_outline=True)
        if is_remote(step.source)
        else "",
        text=digest,
    )
    if found.planned and (
        fingerprint := registered_as(step, found.planned, memory, store, params.folder / ".unshard")
        or _deleted_as(found.planned, past, history)
    ):
        memory[step] = replace(entry, fingerprint=fingerprint, model_created=history.created)
        return None
    return replace(entry, fingerprint=_held_as(found.planned, history) if found.planned else None)


def _is_lost(past: Entry, history: History) -> bool:
    """Its version is damaged, or lies in another registry. One that was deleted is not lost."""
    own = [s.outcome for s in history.steps if s.version and s.fingerprint == past.fingerprint]
    if own:
        return set(own) == {"damaged"}
    return not _was_deleted(past, history)


def _was_deleted(past: Entry, history: History) -> bool:
    if any(gone.fingerprint == past.fingerprint for gone in history.deleted):
        return True
    # Its run may have been deleted for good.
    is_same_registry = history.created is not None and history.created == past.model_created
    return is_same_registry and not history.holds(past.fingerprint)


def _deleted_as(planned: Planned, past: Entry, history: History) -> str | None:
    """The step's fingerprint, if it would give a version again that has been deleted."""
    step, is_unproven = planned.checkpoint.step, planned.options.no_parity
    gone = [s for s in history.deleted if s.step == step and (s.is_proven or is_unproven)]
    known = {s.fingerprint for s in gone}
    if past.fingerprint not in {s.fingerprint for s in history.deleted} and _was_deleted(
        past, history
    ):
        known.add(past.fingerprint)
    held = {s.fingerprint for s in history.steps if s.version and s.is_proven}
    return _among(planned, known - held)


def _held_as(planned: Planned, history: History) -> str | None:
    own = (s for s in history.steps if s.version and s.step == planned.checkpoint.step)
    return _among(planned, {s.fingerprint for s in own if s.is_proven})


def _among(planned: Planned, fingerprints: set[str | None]) -> str | None:
    with suppress(Refusal, OSError):  # the conversion will report it
        if fingerprints and planned.fingerprint in fingerprints:  # which may cost a read
            return planned.fingerprint
    return None
