"""What the gate found, as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Proof = Literal["none", "reference", "recorded"]
PROOFS: dict[Proof, str] = {  # weakest first
    "none": "not checked",
    "reference": "matches a reference implementation of the source framework",
    "recorded": "matches a reference implementation, and logits recorded in the framework itself",
}
END_TO_END = "logits, end to end"
NEEDS_VERSION_5 = "needs Transformers 5"
NOT_FINITE = "the result is not finite"


@dataclass(frozen=True)
class Check:
    """A measured relative error, or, without one, a fact that holds unless there is a `fault`."""

    block: str
    probe: str
    error: float | None = None
    tolerance: float | None = None
    fault: str = ""

    @staticmethod
    def measured(block: str, probe: str, error: float, tolerance: float) -> Check:
        if not math.isfinite(error):
            return Check(block, probe, fault=NOT_FINITE)
        fault = f"relative error {error:.1e}, where {tolerance:.0e} is allowed"
        return Check(block, probe, error, tolerance, "" if error <= tolerance else fault)


@dataclass(frozen=True)
class Verdict:
    proof: Proof = "none"
    tolerance: float | None = None
    device: str | None = None
    expected_digest: str | None = None  # of the --expect file
    checks: list[Check] = field(default_factory=list)  # in the order of the computation
    generations: list[dict[str, str]] = field(default_factory=list)
    rounding_loss: dict[str, float] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(check.fault for check in self.checks)

    @property
    def outcome(self) -> str:
        return "unproven" if self.proof == "none" else "passed" if self.passed else "failed"

    @property
    def largest_error(self) -> float | None:
        return max((check.error for check in self.checks if check.error is not None), default=None)

    def first_difference(self) -> str:
        check = next(check for check in self.checks if check.fault)
        return f"The first difference is in {check.block} ({check.probe}): {check.fault}."

    def by_block(self, with_unmeasured: bool = False) -> list[Check]:
        """For each block, the check that comes nearest to its tolerance, or goes furthest past it.

        A fault without a size, such as a NaN, goes furthest.
        """
        worst: dict[str, tuple[float, Check]] = {}
        for check in self.checks:
            if check.error is not None and check.tolerance:
                share = check.error / check.tolerance
            elif with_unmeasured and check.fault:
                share = math.inf
            else:
                continue
            if share > worst.get(check.block, (-1, check))[0]:
                worst[check.block] = share, check
        return [check for _, check in worst.values()]

    def metrics(self) -> dict[str, float]:
        values = {"parity_passed": float(self.outcome == "passed")}
        if self.largest_error is not None:
            # Tables that round, such as DVC's, show 1e-6 as zero. They can show this one.
            digits = round(-math.log10(max(self.largest_error, 1e-12)), 2)
            values |= {"largest_error": self.largest_error, "matching_digits": digits}
        for check in self.checks:
            if check.block == END_TO_END and check.error is not None:
                values["end_to_end_error"] = check.error
        return values | {f"rounding_{key}": v for key, v in (self.rounding_loss or {}).items()}

    def to_json(self) -> dict[str, Any]:
        return {"outcome": self.outcome, "largest_error": self.largest_error} | asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> Verdict:
        stored = {key: data[key] for key in Verdict.__dataclass_fields__ if key in data}
        stored["checks"] = [Check(**check) for check in data["checks"]]
        return Verdict(**stored)
