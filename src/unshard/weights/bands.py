"""What a rule evaluates to: runs of rows, each with the arithmetic that it still needs."""

from typing import NamedTuple

lazy import numpy as np

from unshard.containers.computed import computed
from unshard.containers.dtypes import Array
from unshard.containers.tensor import Tensor, concatenate
from unshard.sources.roles import Role


class Band(NamedTuple):
    """Rows of an output, whose values are (tensor + shift) * scale."""

    tensor: Tensor
    roles: tuple[Role, ...]
    shift: float = 0.0
    scale: float = 1.0
    rounds_to: str | None = None  # the base's dtype, if an adapter was merged into the tensor


def folded(exact: Array, shift: float, scale: float) -> Array:
    with np.errstate(all="ignore"):
        if shift:
            exact = exact + np.float32(shift)
        return exact if scale == 1 else exact * np.float32(scale)


def in_float32(band: Band) -> Band:
    """With its arithmetic done as it is read."""
    tensor, _, shift, scale, _ = band
    if (tensor.dtype, shift, scale) == ("float32", 0, 1):
        return band

    def fill(start: int, stop: int, rows: Array) -> None:
        rows[...] = folded(tensor.slice(0, start, stop).floats(), shift, scale)

    exact = computed(tensor.shape, fill, [tensor], shift, scale)
    return band._replace(tensor=exact, shift=0.0, scale=1.0)


def of_one_dtype(bands: list[Band]) -> list[Band]:
    is_mixed = len({band.tensor.dtype for band in bands}) > 1
    return list(map(in_float32, bands)) if is_mixed else bands


def without_arithmetic(bands: list[Band]) -> list[Band]:
    return of_one_dtype([in_float32(b) if (b.shift, b.scale) != (0, 1) else b for b in bands])


def joined(bands: list[Band], axis: int = 0) -> Band:
    """They have one dtype, and need the same arithmetic."""
    return bands[0]._replace(
        tensor=concatenate([band.tensor for band in bands], axis),
        roles=tuple(dict.fromkeys(role for band in bands for role in band.roles)),
        rounds_to=next(filter(None, (band.rounds_to for band in bands)), None),
    )
