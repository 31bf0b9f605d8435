"""The math of an adapter. Its tensors have the roles of the weights that they adapt."""

from collections.abc import Mapping
from dataclasses import dataclass

from unshard.sources.roles import Role


@dataclass(frozen=True, slots=True)
class LowRank:
    """y = W x + scale B A x. DoRA then multiplies by magnitude / the row norms of W + scale B A."""

    rank: int
    scale: float
    has_magnitude: bool = False
    rescales_bias: bool = False  # DoRA's factor, where the layer has added its bias by then


@dataclass(frozen=True)
class Adapter:
    name: str  # such as "LoRA of rank 32"
    low_ranks: Mapping[Role, LowRank]  # by the weight that each one adapts
    trained_on: str  # the base's path on the training machine; suggested, never followed

    def of_bias(self, bias: Role) -> LowRank | None:
        low_rank = self.low_ranks.get(bias._replace(is_bias=False))
        return low_rank if low_rank and low_rank.rescales_bias else None


NO_ADAPTER = Adapter("", {}, "")
