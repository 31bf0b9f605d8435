"""Which of a model's proven versions is furthest in training."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from mlflow.exceptions import MlflowException

from unshard.pipeline.record import Record
from unshard.registry import queries
from unshard.sources.standing import Run, Standing
from unshard.sources.steps import Position

ABANDONED = "abandoned"  # a version's tag, after its run was rolled back past it
STANDING = "unshard.standing"  # a tag of the version's MLflow run


class Arrival(NamedTuple):
    """A version that has just been registered, or found again."""

    version: Any
    standing: Standing


@dataclass(frozen=True)
class Contender:
    """A version, as it stands towards one run."""

    version: Any
    position: Position
    save: str | None
    is_fit: bool  # proven, whole and not marked as abandoned
    is_of_run: bool
    is_past_run: bool  # its save has gone, and the run's latest lies before it

    @property
    def number(self) -> int:
        return int(self.version.version)


def run_tags(standing: Standing) -> dict[str, str]:
    facts = {"run": standing.run.address, "save": standing.save, "position": standing.position}
    return {STANDING: json.dumps(facts)}


class Furthest:
    def __init__(
        self,
        client: Any,
        versions: list[Any],
        run: Run,
        arrival: Arrival | None,
        record_of: Callable[[Any], Record | None],
    ) -> None:
        self._client = client
        self._versions = {int(version.version): version for version in versions}
        self._run = run
        self._record_of = record_of
        self._arriving = self._welcome(*arrival) if arrival else None

    def among(self, holders: list[int], with_tokenizer: bool) -> int | None:
        """Of these and the arriving version. Without any that is still fit, the others contend."""
        arriving = [self._arriving] if self._arriving and self._arriving.is_fit else []
        contenders = [self._contender(self._versions[n]) for n in holders]
        if not all(c.is_fit and not c.is_past_run for c in contenders):
            contenders = [replace(c, is_fit=c.is_fit and not c.is_past_run) for c in contenders]
            contenders += [c for c in self._fit() if c.is_of_run]
        contenders = contenders or self._fit()
        contenders = arriving + [c for c in contenders if not (arriving and self._is_replaced(c))]
        if not any(c.position.is_numbered for c in contenders) and not all(
            c.is_of_run for c in contenders
        ):
            # Without steps, a place in one run says nothing about another.
            contenders = [replace(c, position=Position()) for c in contenders]
        ranked = sorted(contenders, key=lambda c: (c.is_fit, c.position, c.number), reverse=True)
        if with_tokenizer:
            ranked = [*islice(filter(self._has_tokenizer, ranked), 1), *ranked]
        return ranked[0].number if ranked else None

    def _welcome(self, version: Any, standing: Standing) -> Contender:
        if ABANDONED in version.tags:  # its save is back
            self._client.delete_model_version_tag(version.name, version.version, ABANDONED)
        known = self._as_stored(version)
        if known.position < standing.position:
            # Such as a final archive with the bytes of the last step, which may be tidied away.
            with suppress(MlflowException):  # its run may have been deleted
                self._client.set_tag(version.run_id, STANDING, run_tags(standing)[STANDING])
        return Contender(
            version, standing.position, standing.save, queries.is_proven(version), True, False
        )

    def _is_replaced(self, other: Contender) -> bool:
        """Whether the arriving version is what the same save gives now, as after an undone edit."""
        arriving = self._arriving
        assert arriving is not None
        return (
            other.is_of_run
            and other.save == arriving.save
            and other.number > arriving.number
            and other.version.tags.get("fingerprint") != arriving.version.tags["fingerprint"]
            and self._has_tokenizer(arriving)
        )

    def _fit(self) -> list[Contender]:
        """Those that the run has abandoned are marked, and left out."""
        proven = map(self._contender, filter(queries.is_proven, self._versions.values()))
        fit = [contender for contender in proven if contender.is_fit]
        for version in (contender.version for contender in fit if contender.is_past_run):
            self._client.set_model_version_tag(version.name, version.version, ABANDONED, "true")
        return [contender for contender in fit if not contender.is_past_run]

    def _has_tokenizer(self, contender: Contender) -> bool:
        return bool((record := self._record_of(contender.version)) and record.has_tokenizer)

    def _contender(self, version: Any) -> Contender:
        is_arriving = self._arriving and self._arriving.number == int(version.version)
        return self._arriving if self._arriving and is_arriving else self._as_stored(version)

    def _as_stored(self, version: Any) -> Contender:
        run, logged = self._run, queries.run_of(self._client, version)
        if stored := logged and logged.data.tags.get(STANDING):
            facts = json.loads(stored)
            position, save = Position(*facts["position"]), facts["save"]
            is_of_run = facts["run"] == run.address
            if is_of_run and not position.is_numbered:  # it moves up when earlier saves go
                position = run.positions.get(save, position)
        else:  # 0.1.0 did not note the run
            step = queries.step_of(version.tags)
            position, save, is_of_run = Position(-1 if step is None else step), None, run.is_named
        return Contender(
            version,
            position,
            save,
            is_fit=queries.is_proven(version) and ABANDONED not in version.tags,
            is_of_run=is_of_run,
            is_past_run=is_of_run and position > max(run.positions.values(), default=position),
        )
