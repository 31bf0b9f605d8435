"""A model's history, as plain data. Importing this does not import MLflow."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepStatus:
    model: str
    step: int | None
    source: str | None  # 0.1.0 did not note it
    outcome: str
    cause: str | None = None
    version: int | None = None
    aliases: list[str] = field(default_factory=list)
    pinned: list[str] = field(default_factory=list)  # those of unshard's that a person has moved
    loss: float | None = None
    fingerprint: str | None = None
    is_proven: bool = False


@dataclass(frozen=True)
class History:
    steps: list[StepStatus] = field(default_factory=list)
    deleted: list[StepStatus] = field(default_factory=list)  # every version that is gone
    created: int | None = None  # when the registered model was. It tells one registry from another.

    def holds(self, fingerprint: str | None) -> bool:
        return any(step.version and step.fingerprint == fingerprint for step in self.steps)
