"""Folds and casts, on one block of values at a time."""

import numpy as np

from unshard.containers.dtypes import Array, to_float32
from unshard.errors import Refusal
from unshard.weights.plan import Output

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def changes_values(output: Output) -> bool:
    return output.dtype != output.tensor.dtype or output.rule.scale != 1 or output.rule.shift != 0


def compute(output: Output, values: Array) -> Array:
    if not changes_values(output):
        return values
    exact = to_float32(values, output.tensor.dtype)
    with np.errstate(all="ignore"):
        if output.rule.shift:
            exact = exact + np.float32(output.rule.shift)
        if output.rule.scale != 1:
            exact = exact * np.float32(output.rule.scale)
        if output.dtype == "float32":
            return exact
        bits = (
            _bfloat16_bits(exact) if output.dtype == "bfloat16" else exact.astype("f2").view("u2")
        )
    infinity = _INFINITY_BITS[output.dtype]
    magnitudes = bits & 0x7FFF
    if magnitudes.max(initial=0) >= infinity:
        too_large = exact[(magnitudes == infinity) & np.isfinite(exact)]
        if too_large.size:
            raise Refusal(
                f"{output.rule.target} holds {too_large[0]:.4g}, which overflows to infinity in "
                f"{output.dtype}. Choose a wider --dtype, or none."
            )
    return bits


def _bfloat16_bits(values: Array) -> Array:
    """Rounds to nearest, ties to even. Importing ml_dtypes for this would cost 0.7 s."""
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    result = rounded.astype(np.uint16)
    if np.isnan(values.max(initial=0)):  # the carry could turn a NaN into a number
        result[np.isnan(values)] = 0x7FC0
    return result
