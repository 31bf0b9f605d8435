"""Final results compared: end to end, against recorded logits, and before and after a cast."""

import math
from collections.abc import Callable
from functools import partial

import torch

from unshard.parity import measure
from unshard.parity.recorded import RECORDED, Recording
from unshard.parity.reference.model import Inputs, stack_inputs
from unshard.parity.trial import Trial
from unshard.parity.verdict import END_TO_END, Check

Model = Callable[[Inputs], torch.Tensor]
DEPTH_ALLOWANCE = 10  # times the tolerance, for results that went through every block
FLOAT_NOISE = 1e-6  # about what one block's float32 sums lose


def check_end_to_end(
    trial: Trial, prompt: Inputs, found: torch.Tensor, wanted: torch.Tensor
) -> None:
    error, allowed = measure.relative_error(found, wanted), DEPTH_ALLOWANCE * trial.tolerance
    probe = "a padded prompt"
    if error > allowed and not any(check.fault for check in trial.checks):
        # Every block agrees on the same input. Some models blow up rounding; see if this one does.
        disturbed = _result(trial, partial(trial.reference, disturb=FLOAT_NOISE), prompt)
        drift = measure.relative_error(disturbed, wanted)
        allowed = max(allowed, DEPTH_ALLOWANCE * drift)
        probe += f", on which the source itself turns float32 rounding into {drift:.0e}"
    trial.checks.append(Check.measured(END_TO_END, probe, error, allowed))


def check_recording(trial: Trial, model: Model, recording: Recording) -> None:
    width = trial.rows if trial.reference.has_head else trial.reference.spec.hidden
    error = measure.relative_error(*recording.run(model, trial.rows, width, trial.longest))
    trial.checks.append(
        Check.measured(RECORDED, "--expect", error, DEPTH_ALLOWANCE * trial.tolerance)
    )


def rounding_loss(
    trial: Trial, exact: Model, prompt: Inputs, found: torch.Tensor
) -> dict[str, float] | None:
    wanted = _result(trial, exact, prompt)
    loss = {"relative_error": measure.relative_error(found, wanted)}
    if trial.reference.has_head:
        loss |= measure.agreement(found, wanted)
    return loss if all(map(math.isfinite, loss.values())) else None


def _result(trial: Trial, model: Model, prompt: Inputs) -> torch.Tensor:
    result = model(prompt)[stack_inputs(prompt, trial.reference.stacks[-1])[1]]
    return result[:, : trial.rows] if trial.reference.has_head else result
