"""Element types, by their numpy and torch names. bfloat16 travels as its bits."""

from typing import Any

lazy import numpy as np
lazy from numpy.typing import NDArray

type Array = NDArray[Any]

SAFETENSORS_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
FLOATS = tuple(SAFETENSORS_NAMES)
# numpy's code for the type that holds each, which ends in its size. Planning needs no numpy.
CARRIERS = {"float64": "f8", "float32": "f4", "float16": "f2", "bfloat16": "u2", "bool": "b1"}
CARRIERS |= {"int64": "i8", "int32": "i4", "int16": "i2", "int8": "i1", "uint8": "u1"}


def itemsize(dtype: str) -> int:
    """Types that we never read, such as float8, count as one byte."""
    return int(CARRIERS.get(dtype, "u1")[1:])


def to_float32(values: Array, dtype: str) -> NDArray[np.float32]:
    if dtype == "bfloat16":
        bits = values.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)
