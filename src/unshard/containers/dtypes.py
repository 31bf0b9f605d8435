"""Element types, by their numpy and torch names. bfloat16 travels as its bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

SAFETENSORS_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
FLOATS = tuple(SAFETENSORS_NAMES)
_OTHERS = ("float64", "int64", "int32", "int16", "int8", "uint8", "bool")
CARRIERS = {name: np.dtype(name) for name in ("float32", "float16", *_OTHERS)}
CARRIERS["bfloat16"] = np.dtype("uint16")


def itemsize(dtype: str) -> int:
    """Types that we never read, such as float8, count as one byte."""
    return CARRIERS[dtype].itemsize if dtype in CARRIERS else 1


def to_float32(values: Array, dtype: str) -> NDArray[np.float32]:
    if dtype == "bfloat16":
        bits = values.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)
