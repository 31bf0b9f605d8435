"""Final results compared: end to end, against recorded logits, and before and after a cast."""

import math
from collections.abc import Callable
from functools import partial

import torch

from unshard.parity import measure
from unshard.parity.comparison import Comparison
from unshard.parity.recorded import RECORDED, Recording
from unshard.parity.reference import Inputs
from unshard.parity.torch_state import in_float64
from unshard.parity.verdict import END_TO_END

Forward = Callable[[Inputs], torch.Tensor]
DEPTH_ALLOWANCE = 10  # times the tolerance, for results that went through every block


def check_end_to_end(
    comparison: Comparison, prompt: Inputs, found: torch.Tensor, wanted: torch.Tensor
) -> None:
    by_source = partial(result, comparison, comparison.reference, prompt)
    probe, error = "a padded prompt", measure.relative_error(found, wanted)
    if error > DEPTH_ALLOWANCE * comparison.tolerance and not comparison.has_faults:
        with in_float64():  # a class may round more than the source, as in a chunked scan
            found = result(comparison, comparison.candidate, prompt)
            error = min(error, measure.relative_error(found, by_source()))
        probe += ", repeated in float64"
    _judge(comparison, END_TO_END, probe, error, by_source)


def check_recording(comparison: Comparison, forward: Forward, recording: Recording) -> None:
    model = comparison.reference.model
    width = comparison.rows if model.head else model.hidden
    run = partial(recording.run, rows=comparison.rows, width=width, longest=comparison.longest)
    error = measure.relative_error(*run(forward))
    _judge(comparison, RECORDED, "--expect", error, lambda: run(comparison.reference)[0])


def _judge(
    comparison: Comparison,
    name: str,
    probe: str,
    error: float,
    by_source: Callable[[], torch.Tensor],
) -> None:
    allowed = DEPTH_ALLOWANCE * comparison.tolerance
    if error > allowed and not comparison.has_faults:
        # Every block agrees on the same input. Some models blow up rounding; see if this one does.
        rounded = by_source()
        with in_float64():
            drift = measure.relative_error(rounded, by_source())
        allowed = max(allowed, DEPTH_ALLOWANCE * drift)
        probe += f", on which the source itself turns float32 rounding into {drift:.0e}"
    comparison.record(name, probe, error, allowed)


def rounding_loss(
    comparison: Comparison, found: torch.Tensor, wanted: torch.Tensor
) -> dict[str, float] | None:
    loss = {"relative_error": measure.relative_error(found, wanted)}
    if comparison.reference.model.head:
        loss |= measure.agreement(found, wanted)
    return loss if all(map(math.isfinite, loss.values())) else None


def result(comparison: Comparison, forward: Forward, prompt: Inputs) -> torch.Tensor:
    reference = comparison.reference
    real = forward(prompt)[reference.inputs_of(reference.last_stack, prompt)[1]]
    return real[:, : comparison.rows] if reference.model.head else real
