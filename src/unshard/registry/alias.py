"""An alias that unshard sets, until a person moves it."""

from typing import Any

from unshard.registry import queries
from unshard.registry.furthest import STANDING

_BY_HAND = "nothing: moved by hand"


class Alias:
    """MLflow does not tell who set an alias, so a tag of the model says where unshard put it."""

    def __init__(self, client: Any, model: Any, name: str, versions: list[Any]) -> None:
        self._client, self._model, self.name = client, model.name, name
        self._tag = f"unshard_put_{name}_on".replace("-", "_")
        self._put_on = model.tags.get(self._tag)
        self.holder = int(model.aliases[name]) if name in model.aliases else None
        ours = self._put_on.split() if self._put_on else _set_by_0_1_0(client, versions)
        self.is_pinned = self.holder is not None and str(self.holder) not in ours

    @property
    def own_choice(self) -> list[int]:
        return [] if self.is_pinned or self.holder is None else [self.holder]

    def move(self, number: int | None) -> bool:
        """Returns whether it has moved."""
        if self.is_pinned or number is None:
            self._note(_BY_HAND if self.is_pinned else self._put_on)
            return False
        if moves := number != self.holder:
            self._note(f"{self.holder} {number}")  # so that a crash now does not look like a person
            self._client.set_registered_model_alias(self._model, self.name, str(number))
            self.holder = number
        self._note(str(number))
        return moves

    def _note(self, put_on: str | None) -> None:
        if put_on != self._put_on:
            self._client.set_registered_model_tag(self._model, self._tag, put_on)
            self._put_on = put_on


def _set_by_0_1_0(client: Any, versions: list[Any]) -> list[str]:
    """It left no tag, and chose the highest step of its proven versions."""

    def seniority(version: Any) -> tuple[int, int]:
        step = queries.step_of(version.tags)
        return -1 if step is None else step, int(version.version)

    proven = (v for v in versions if queries.is_ours(v) and v.tags.get("proof") != "none")
    for version in sorted(proven, key=seniority, reverse=True):
        if not ((run := queries.run_of(client, version)) and STANDING in run.data.tags):
            return [str(version.version)]
    return []
