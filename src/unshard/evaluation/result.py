"""What an evaluation found, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Evaluation:
    loss: float  # in nats for each predicted token
    tokens: int  # those that were predicted
    text_digest: str
    notes: list[str] = field(default_factory=list)
