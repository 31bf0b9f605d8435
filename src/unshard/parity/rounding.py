"""How a folder holds a source tensor. Rounding the reference alike keeps the verdict tight."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rounding:
    """The folder has (values + shift) * scale, in `dtype`."""

    dtype: str
    shift: float = 0.0
    scale: float = 1.0
