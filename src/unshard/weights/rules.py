"""What a family says about each tensor that it needs."""

from dataclasses import dataclass

from unshard.containers.tensor import Shape
from unshard.weights.layouts import REPLICATED, Layout


@dataclass(frozen=True, slots=True)
class Rule:
    """target = (layout(source) + shift) * scale. Without a source, it starts from zeros."""

    target: str
    shape: Shape  # as the config implies
    source: str | None
    layout: Layout = REPLICATED
    scale: float = 1.0
    shift: float = 0.0

    def __str__(self) -> str:
        if self.source is None:
            return f"filled with {self.shift:g}"
        shift = f", plus {self.shift:g}" if self.shift else ""
        scale = f", times {self.scale:.6g}" if self.scale != 1 else ""
        return f"{self.layout}{shift}{scale}"
