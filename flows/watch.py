"""The scheduled flow: converts each finished step of the watched runs, once."""

import logging
import time
from dataclasses import replace

from filelock import FileLock, Timeout

from unshard.containers.place import open_place
from unshard.errors import FailedSteps, Refusal, UnshardError, outcome_of
from unshard.evaluation.text import Text
from unshard.flows.batch import attempt, convert_ahead
from unshard.flows.discreet import flow
from unshard.flows.log import say
from unshard.pipeline.params import Model, Params
from unshard.pipeline.release import Result
from unshard.privacy import without_credentials
from unshard.registry import open_store
from unshard.registry.address import require_name
from unshard.tasks.common import show_table
from unshard.watching.contents import Watched
from unshard.watching.due import MOST_ATTEMPTS, due
from unshard.watching.memory import Entry, Memory, is_unchanged


@flow("unshard-watch")
def watch_runs(folder: str = ".", wait: bool = True) -> list[dict[str, str]]:
    """Looks at the run folders in params.yaml. Each conversion is a flow run of its own.

    Without `wait`, it does nothing while another look goes on. The next one sees the same steps.
    """
    try:
        params = Params(folder)
        with FileLock(params.folder / ".unshard" / "watched.lock", blocking=wait):
            look = _Look(params)
            look.take()
    except Timeout:
        return []
    except Exception as error:
        say(f"This look failed: {error}", logging.ERROR)
        raise
    if look.rows:
        show_table("watched-steps", "Steps handled in this look", look.rows)
    if look.errors:
        raise FailedSteps(look.errors)
    return look.rows


class _Look:
    def __init__(self, params: Params) -> None:
        self._params, self._memory, self._store = params, Memory.of(params), open_store(params)
        self._texts: dict[str, Text | None] = {}  # of the models that can be handled now
        self.rows: list[dict[str, str]] = []
        self.errors: dict[str, Exception] = {}

    def take(self) -> None:
        params = self._params
        self._store.require_usable()
        found = [pair for model in params.watched.values() for pair in self._due_steps(model)]
        time.sleep(params.watch.settle if found else 0)
        # Not every writer marks its saves: a step that changed meanwhile waits for the next look.
        ready = [(step, entry) for step, entry in found if is_unchanged(step, entry, params)]
        for step, _ in (pair for pair in found if pair not in ready):
            say(f"{step.name}, {open_place(step.source).name}: unfinished, its files still change")
        convert_ahead([step for step, _ in ready], params)
        for step, entry in ready:
            if entry.fingerprint and not self._store.history(step.name).holds(entry.fingerprint):
                self._memory[step] = entry  # registry.keep has just removed it
            else:
                self._remember(step, attempt(step, params), replace(entry, fingerprint=None))
        for name, text in self._texts.items():
            self._promote(params.watched[name], text)

    def _due_steps(self, model: Model) -> list[tuple[Model, Entry]]:
        try:
            require_name(model.name)
            text, watched = self._params.text(model.name), Watched.read(model)
        except (UnshardError, OSError) as error:
            self._report(model, error)
            say(f"{model.name}: {outcome_of(error)}: {error}", logging.ERROR)
            return []
        self._texts[model.name] = text
        if emptiness := watched.emptiness():
            say(f"{model.name}: {emptiness}", logging.WARNING)
        for save in watched.unfinished:
            say(f"{model.name}, {save.place.name}: unfinished, so it waits")
        history = self._store.history(model.name)
        steps = map(watched.request, watched.chosen(self._params.watch.steps))
        found = ((s, due(s, text, self._params, self._memory, self._store, history)) for s in steps)
        return [(step, entry) for step, entry in found if entry]

    def _remember(self, step: Model, outcome: Result | Exception, entry: Entry) -> None:
        if isinstance(outcome, Result) and (version := outcome.version):
            entry = entry if entry.has_all_inputs else replace(entry, stamp="")  # survey it again
            created = self._store.model_created(step.name)
            self._memory[step] = replace(
                entry, fingerprint=version.fingerprint, model_created=created
            )
            self._report(step, f"registered as {version.uri}")
        elif not open_place(step.source).exists():
            self._memory[step] = replace(entry, attempts=0)
            self._report(step, "deleted before it could be converted")
        elif isinstance(outcome, Exception):
            attempts = MOST_ATTEMPTS if isinstance(outcome, UnshardError) else entry.attempts + 1
            self._memory[step] = replace(entry, attempts=attempts)
            self._report(step, outcome)

    def _promote(self, model: Model, text: Text | None) -> None:
        try:
            watched = Watched.read(model)  # anew, since training has gone on meanwhile
        except Refusal, OSError:
            return  # the next look will say so
        if watched.is_run:
            self._memory.expire_all_but(model.name, map(watched.request, watched.finished))
        device = self._params.options(model.options).device
        result = self._store.promote(model.name, watched.run, text, device)
        for line in (*result.moves.values(), *result.removals, *result.unscored):
            say(f"{model.name}: {line}", logging.ERROR if result.is_stuck else logging.INFO)
        if result.is_stuck:
            self._report(model, Refusal(*result.unscored))

    def _report(self, step: Model, outcome: str | Exception) -> None:
        source = without_credentials(step.source)
        if isinstance(outcome, Exception):
            self.errors[f"{step.name}, {open_place(step.source).name}"] = outcome
            outcome = f"{outcome_of(outcome)}: {outcome}"
        self.rows.append(
            {"model": step.name, "step": source, "outcome": without_credentials(outcome)}
        )
