"""The two sides, lined up, and the checks that have been made on them."""

from dataclasses import dataclass, field

import torch

from unshard.parity.anatomy import Anatomy
from unshard.parity.candidate import Candidate
from unshard.parity.measure import relative_error
from unshard.parity.reference import Reference
from unshard.parity.verdict import NEEDS_VERSION_5, Check, Verdict
from unshard.sources.roles import Owner

Where = Owner | str  # a block, or the name of another part


@dataclass
class Comparison:
    reference: Reference
    candidate: Candidate
    anatomy: Anatomy
    unpadded_rows: int
    tolerance: float
    # By block and probe. A probe that is repeated more precisely replaces its earlier result.
    checks: dict[tuple[str, str], Check] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # differences that are no faults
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
        return self.reference.model.embedding.learned_positions or 1 << 30

    @property
    def has_faults(self) -> bool:
        return any(check.fault for check in self.checks.values())

    def compare(self, where: Where, probe: str, found: torch.Tensor, wanted: torch.Tensor) -> bool:
        """Returns whether they agree."""
        if found.shape == wanted.shape:
            self.record(where, probe, relative_error(found, wanted))
        else:
            shapes = list(found.shape), list(wanted.shape)
            self.state(where, probe, "it gives {}, where the source gives {}".format(*shapes))
        return not self.checks[self.label(where), probe].fault

    def record(self, where: Where, probe: str, error: float, allowed: float | None = None) -> None:
        self.add(Check.measured(self.label(where), probe, error, allowed or self.tolerance))

    def state(self, where: Where, probe: str, fault: str) -> None:
        self.add(Check(self.label(where), probe, fault=fault))

    def note_fault_in_version_4(self, fault: str) -> None:
        if (note := f"This folder {NEEDS_VERSION_5}: in 4.57, {fault}.") not in self.notes:
            self.notes.append(note)

    def add(self, check: Check) -> None:
        self.checks[check.block, check.probe] = check

    def take_over(self, share: Verdict) -> None:
        """What a worker found. No fault that is known here is replaced."""
        for check in share.checks:
            known = self.checks.get((check.block, check.probe))
            if not known or (check.fault and not known.fault):
                self.add(check)
        self.notes += [note for note in share.notes if note not in self.notes]

    def label(self, where: Where) -> str:
        return where if isinstance(where, str) else self.reference.model.label(where)

    # Drawn on the CPU, so that every device sees the same probes.
    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random).to(self.device)

    def token_ids(self, *shape: int) -> torch.Tensor:
        return torch.randint(self.rows, shape, generator=self._random).to(self.device)
