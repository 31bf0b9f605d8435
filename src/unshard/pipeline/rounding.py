"""Tells the gate which of a folder's tensors may have been rounded, and from what.

That cannot hide a fault: whatever it says, it moves a source value by half a step at the most.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from unshard.containers import dtypes
from unshard.containers.tensor import Tensor
from unshard.parity.rounding import Rounding
from unshard.sources.roles import Role
from unshard.weights.bands import Band
from unshard.weights.plan import Output, Plan

_NARROW = ("bfloat16", "float16")


def by_role(plan: Plan, folder: Mapping[str, Tensor]) -> dict[Role, Rounding]:
    """A folder of another class has other names. The dtype of its largest tensor then counts."""
    usual = max(folder.values(), key=lambda tensor: tensor.nbytes, default=None)
    found: dict[Role, Rounding] = {}
    for output in plan.outputs:
        stored = folder.get(output.rule.target, usual)
        if not stored or stored.dtype not in _NARROW or _has_adapter(output):
            continue
        is_named = output.rule.target in folder and stored.shape == output.tensor.shape
        for rows, band in output.placed_bands():
            rounding = Rounding(stored.dtype)
            if is_named and _has_fold(stored.slice(0, rows.start, rows.stop), band):
                rounding = replace(rounding, shift=band.shift, scale=band.scale)
            if not rounding.is_exact_for(band.tensor.dtype):
                found |= dict.fromkeys(band.roles, rounding)
    return found


def unrounded(plan: Plan, folder: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The exact values of those that an adapter went into, and that the folder holds narrower."""
    found = {}
    for output in filter(_has_adapter, plan.outputs):
        stored, exact = folder.get(output.rule.target), output.unrounded()
        if (
            stored
            and stored.dtype in _NARROW
            and stored.dtype != exact.dtype
            and stored.shape == exact.shape
        ):
            found[output.rule.target] = exact
    return found


def _has_adapter(output: Output) -> bool:
    return any(role.factor for role in output.rule.expression.roles)


def _has_fold(stored: Tensor, band: Band) -> bool:
    """Another converter may have put the same factor into the config."""
    if (band.shift, band.scale) == (0, 1):
        return False
    theirs, plain = (_first_values(tensor) for tensor in (stored, band.tensor))
    folded = (plain + band.shift) * band.scale
    return bool(np.abs(theirs - folded).sum() <= np.abs(theirs - plain).sum())


def _first_values(tensor: Tensor) -> dtypes.Array:
    _, block = next(tensor.blocks(1 << 14))
    return block.floats()
