"""Which version holds the alias."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mlflow.exceptions import MlflowException

from unshard.pipeline.record import Record
from unshard.registry import queries
from unshard.sources.standing import Run, Standing
from unshard.sources.steps import Position

ABANDONED = "abandoned"  # a version's tag, after its run was rolled back past it
_STANDING = "unshard.standing"  # a tag of the version's MLflow run


@dataclass(frozen=True)
class Contender:
    """A version, as it stands towards one run."""

    number: int
    position: Position
    has_tokenizer: bool
    is_fit: bool  # proven, whole and not marked as abandoned
    is_of_run: bool
    is_past_run: bool  # its save has gone, and the run's latest lies before it

    @property
    def seniority(self) -> tuple[object, ...]:
        return self.has_tokenizer, self.is_fit, self.position, self.number


def run_tags(standing: Standing) -> dict[str, str]:
    facts = {"run": standing.run.address, "save": standing.save, "position": standing.position}
    return {_STANDING: json.dumps(facts)}


class Alias:
    def __init__(
        self, client: Any, model: str, name: str, record_of: Callable[[Any], Record | None]
    ) -> None:
        self._client = client
        self._model = model
        self._name = name
        self._record_of = record_of

    def holder(self) -> int | None:
        number = self._client.get_registered_model(self._model).aliases.get(self._name)
        return int(number) if number else None

    def offer(self, version: Any, standing: Standing) -> None:
        """For a version that has just been registered, or found again."""
        if ABANDONED in version.tags:  # its save is back
            self._client.delete_model_version_tag(self._model, version.version, ABANDONED)
        known = self._contender(version, standing.run)
        if known.position < standing.position:
            # Such as a final archive with the bytes of the last step, which may be tidied away.
            with suppress(MlflowException):  # its run may have been deleted
                self._client.set_tag(version.run_id, _STANDING, run_tags(standing)[_STANDING])
        is_proven = version.tags.get("verdict") == "passed"
        self.follow(standing.run, replace(known, position=standing.position, is_fit=is_proven))

    def follow(self, run: Run, arriving: Contender | None = None) -> None:
        number = self.holder()
        contenders = [arriving] if arriving and arriving.is_fit else []
        if number and not (arriving and arriving.number == number):
            holder = self._contender(self._client.get_model_version(self._model, number), run)
            if holder.is_past_run or not holder.is_fit:
                holder = replace(holder, is_fit=False)
                contenders += self._remaining(run, arriving)
            contenders.append(holder)
            if not holder.is_of_run and not any(c.position.is_numbered for c in contenders):
                # Without steps, a place in one run says nothing about another.
                contenders = [replace(c, position=Position()) for c in contenders]
        best = max(contenders, key=lambda contender: contender.seniority, default=None)
        if best and best.number != number:
            self._client.set_registered_model_alias(self._model, self._name, str(best.number))

    def _remaining(self, run: Run, arriving: Contender | None) -> list[Contender]:
        """The run's other versions. Those that it has abandoned are marked, and left out."""
        remaining = []
        for version in queries.versions(self._client, self._model, verdict="passed"):
            contender = self._contender(version, run)
            if not contender.is_fit or (arriving and arriving.number == contender.number):
                continue
            if contender.is_past_run:
                self._client.set_model_version_tag(self._model, version.version, ABANDONED, "true")
            elif contender.is_of_run:
                remaining.append(contender)
        return remaining

    def _contender(self, version: Any, run: Run) -> Contender:
        if stored := queries.run_tags(self._client, version).get(_STANDING):
            facts = json.loads(stored)
            position, is_of_run = Position(*facts["position"]), facts["run"] == run.address
            if is_of_run and not position.is_numbered:  # it moves up when earlier saves go
                position = run.positions.get(facts["save"], position)
        else:  # 0.1.0 did not note the run
            step = version.tags.get("training_step", "")
            position, is_of_run = (
                Position(int(step)) if step.isdecimal() else Position(),
                run.is_named,
            )
        record = self._record_of(version)
        return Contender(
            int(version.version),
            position,
            has_tokenizer=bool(record and record.has_tokenizer),
            is_fit=version.tags.get("verdict") != queries.DAMAGED and ABANDONED not in version.tags,
            is_of_run=is_of_run,
            is_past_run=is_of_run and position > max(run.positions.values(), default=position),
        )
