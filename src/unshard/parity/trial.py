"""The two sides under test, and the checks made so far."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from unshard.parity.candidate import Candidate
from unshard.parity.measure import relative_error
from unshard.parity.reference.model import Reference
from unshard.parity.verdict import Check
from unshard.sources.spec import DecoderSpec


@dataclass
class Trial:
    reference: Reference[Any]
    candidate: Candidate
    unpadded_rows: int
    tolerance: float
    progress: Callable[[float], None]
    checks: list[Check] = field(default_factory=list)
    _random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def device(self) -> torch.device:
        return self.candidate.device

    @property
    def rows(self) -> int:
        """Of the vocabulary, those that are compared. What padding rows hold means nothing."""
        return min(int(self.candidate.config.vocab_size), self.unpadded_rows)

    @property
    def longest(self) -> int:
        """The most tokens that the model takes. Only a table of positions sets a limit."""
        spec = self.reference.spec
        return spec.context if isinstance(spec, DecoderSpec) and not spec.rope else 1 << 30

    def compare(self, block: object, probe: str, found: torch.Tensor, wanted: torch.Tensor) -> None:
        self.record(block, probe, relative_error(found, wanted))

    def record(self, block: object, probe: str, error: float) -> None:
        self.checks.append(Check.measured(str(block), probe, error, self.tolerance))

    def state(self, block: object, probe: str, fault: str) -> None:
        self.checks.append(Check(str(block), probe, fault=fault))

    # Drawn on the CPU, so that every device sees the same probes.
    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random).to(self.device)

    def token_ids(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.rows, shape, generator=self._random).to(self.device)


@contextmanager
def hooks() -> Iterator[list[RemovableHandle]]:
    handles: list[RemovableHandle] = []
    try:
        yield handles
    finally:
        for handle in handles:
            handle.remove()
