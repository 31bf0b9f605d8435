"""How a folder holds a source tensor. Rounding the reference alike keeps the verdict tight."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Rounding:
    """The folder has (values + shift) * scale, in `dtype`."""

    dtype: str
    shift: float = 0.0
    scale: float = 1.0

    def is_exact_for(self, source_dtype: str) -> bool:
        """A power of two only moves the exponent, for which float16 has too little room."""
        is_power_of_two = math.frexp(self.scale)[0] == 0.5
        scales_exactly = self.scale == 1 or (is_power_of_two and self.dtype == "bfloat16")
        return self.dtype == source_dtype and self.shift == 0 and scales_exactly
