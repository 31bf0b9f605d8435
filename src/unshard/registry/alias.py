"""Which version holds the alias."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from unshard.pipeline.record import Record
from unshard.registry import queries
from unshard.sources.standing import Run, Standing
from unshard.sources.steps import Position

ABANDONED = "abandoned"  # a version's tag, after its run was rolled back past it
_STANDING = "unshard.standing"  # a tag of the version's MLflow run


@dataclass(frozen=True)
class Contender:
    number: int
    run: str | None  # unknown for the versions of 0.1.0
    position: Position
    has_tokenizer: bool
    is_fit: bool  # proven, whole and not abandoned

    @property
    def seniority(self) -> tuple[object, ...]:
        return self.has_tokenizer, self.is_fit, self.position, self.number

    def belongs_to(self, run: Run) -> bool:
        return self.run == run.address or (self.run is None and run.is_named)

    def is_abandoned_by(self, run: Run) -> bool:
        return self.belongs_to(run) and run.latest is not None and self.position > run.latest


def run_tags(standing: Standing) -> dict[str, str]:
    return {_STANDING: json.dumps({"run": standing.run.address, "position": standing.position})}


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
        is_proven = version.tags.get("verdict") == "passed"
        arriving = replace(self._contender(version), position=standing.position, is_fit=is_proven)
        self.follow(standing.run, arriving)

    def follow(self, run: Run, *arriving: Contender) -> None:
        contenders, number = list(arriving), self.holder()
        holder = number and self._contender(self._client.get_model_version(self._model, number))
        if holder and holder.number not in (contender.number for contender in arriving):
            if holder.is_abandoned_by(run) or not holder.is_fit:
                contenders += self._remaining(run, arriving)
                holder = replace(holder, is_fit=False)
            contenders.append(holder)
        best = max(
            (c for c in contenders if c.is_fit or c is holder),
            key=lambda c: c.seniority,
            default=None,
        )
        if best and best.number != number:
            self._client.set_registered_model_alias(self._model, self._name, str(best.number))

    def _remaining(self, run: Run, arriving: tuple[Contender, ...]) -> list[Contender]:
        """The run's other versions. Those that it has abandoned are marked, and left out."""
        remaining = []
        for version in queries.versions(self._client, self._model, verdict="passed"):
            contender = self._contender(version)
            if contender.is_fit and contender.number not in (c.number for c in arriving):
                if contender.is_abandoned_by(run):
                    self._client.set_model_version_tag(
                        self._model, version.version, ABANDONED, "true"
                    )
                elif contender.belongs_to(run):
                    remaining.append(contender)
        return remaining

    def _contender(self, version: Any) -> Contender:
        tags = self._client.get_run(version.run_id).data.tags if version.run_id else {}
        step = version.tags.get("training_step", "")
        unknown: Any = {"run": None, "position": [int(step)] if step.isdecimal() else []}
        standing = json.loads(tags[_STANDING]) if _STANDING in tags else unknown
        record = self._record_of(version)
        is_damaged = version.tags.get("verdict") == queries.DAMAGED
        return Contender(
            int(version.version),
            standing["run"],
            Position(*standing["position"]),
            has_tokenizer=bool(record and record.has_tokenizer),
            is_fit=not is_damaged and ABANDONED not in version.tags,
        )
