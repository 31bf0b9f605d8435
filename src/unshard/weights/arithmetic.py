"""Folds and casts, on one block of values at a time."""

from functools import lru_cache

import numpy as np

from unshard.containers.dtypes import CARRIERS, Array, to_float32
from unshard.errors import Refusal
from unshard.weights.bands import Band, folded
from unshard.weights.plan import Output

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def changes_values(output: Output) -> bool:
    folds = (band.scale != 1 or band.shift != 0 for band in output.folded_bands)
    return output.dtype != output.tensor.dtype or any(folds)


def compute(output: Output, row: int, values: Array) -> Array:
    """`values` are rows of the output's tensor, from `row` on."""
    if not changes_values(output):
        return values
    results = [
        _compute_band(output, band, values[max(0, rows.start - row) : rows.stop - row])
        for rows, band in output.placed_bands()
        if rows.start < row + len(values) and row < rows.stop
    ]
    return results[0] if len(results) == 1 else np.concatenate(results)


def _compute_band(output: Output, band: Band, values: Array) -> Array:
    fold = output.tensor.dtype, band.shift, band.scale
    if output.dtype == "float32":
        return _folded(values, *fold)
    if values.itemsize == 2:  # a table of all 65,536 results beats computing them
        bits = _table(output.dtype, *fold).take(values.view(np.uint16), mode="wrap")
    else:
        bits = _narrowed(_folded(values, *fold), output.dtype)

    infinity = _INFINITY_BITS[output.dtype]
    magnitudes = bits & 0x7FFF
    if magnitudes.max(initial=0) >= infinity:
        exact = _folded(values, *fold)
        too_large = exact[(magnitudes == infinity) & np.isfinite(exact)]
        if too_large.size:
            raise Refusal(
                f"{output.rule.target} holds {too_large[0]:.4g}, which overflows to infinity in "
                f"{output.dtype}. Choose a wider --dtype, or none."
            )
    return bits


def _folded(values: Array, dtype: str, shift: float, scale: float) -> Array:
    return folded(to_float32(values, dtype), shift, scale)


@np.errstate(all="ignore")
def _narrowed(exact: Array, dtype: str) -> Array:
    return (
        _bfloat16_bits(exact) if dtype == "bfloat16" else exact.astype(np.float16).view(np.uint16)
    )


@lru_cache(maxsize=8)
def _table(target: str, source: str, shift: float, scale: float) -> Array:
    every_value = np.arange(1 << 16, dtype=np.uint16).view(CARRIERS[source])
    return _narrowed(_folded(every_value, source, shift, scale), target)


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
