"""Rules that add an adapter's low-rank product to a weight, a few rows at a time."""

from dataclasses import dataclass
from functools import lru_cache, partial

lazy import numpy as np

from unshard.containers.computed import computed
from unshard.containers.dtypes import Array
from unshard.containers.tensor import Tensor
from unshard.sources.adapters.adapter import LowRank
from unshard.sources.roles import Role
from unshard.weights.bands import Band
from unshard.weights.rules import Change, Expression, Parameters, Take


def factors_of(weight: Take, low_rank: LowRank) -> list[Take]:
    """A, B and any magnitude."""
    role, (outputs, inputs), rank = weight.role, weight.shape, low_rank.rank
    factors = [Take(role.of("A"), (rank, inputs)), Take(role.of("B"), (outputs, rank))]
    return factors + [Take(role.of("magnitude"), (outputs,))] * low_rank.has_magnitude


@dataclass(frozen=True, slots=True)
class Merged(Expression):
    weight: Take
    low_rank: LowRank

    def bands(self, parameters: Parameters) -> list[Band]:
        tensors, scale = self.tensors(parameters), self.low_rank.scale
        merged = computed(self.weight.shape, partial(_merge, tensors, scale), tensors, "+", scale)
        return [Band(merged, self.roles, rounds_to=tensors[0].dtype)]

    def tensors(self, parameters: Parameters) -> list[Tensor]:
        return [take.bands(parameters)[0].tensor for take in self._takes()]

    def describe(self, parameters: Parameters) -> str:
        rescaled = ", with rows as long as the magnitudes" * self.low_rank.has_magnitude
        return f"{self.weight.describe(parameters)}, plus {self.low_rank.scale:.6g} B A{rescaled}"

    @property
    def roles(self) -> tuple[Role, ...]:
        return tuple(take.role for take in self._takes())

    def _takes(self) -> list[Take]:
        return [self.weight, *factors_of(self.weight, self.low_rank)]


@dataclass(frozen=True, slots=True)
class RescaledBias(Expression):
    bias: Take
    weight: Merged

    def bands(self, parameters: Parameters) -> list[Band]:
        bias, scale = self.bias.bands(parameters)[0].tensor, self.weight.low_rank.scale
        tensors = self.weight.tensors(parameters)

        def fill(start: int, stop: int, values: Array) -> None:
            for rows, block in tensors[0].slice(0, start, stop).blocks(1 << 18):
                unused = np.empty(block.shape, np.float32)
                values[rows] = _merge(tensors, scale, start + rows.start, start + rows.stop, unused)
            values *= bias.slice(0, start, stop).floats()

        rescaled = computed(bias.shape, fill, [bias, *tensors], "bias", scale)
        return [Band(rescaled, self.roles, rounds_to=bias.dtype)]

    def describe(self, parameters: Parameters) -> str:
        return f"{self.bias.describe(parameters)}, times the factor of its row"

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.bias.role, *self.weight.roles)


@dataclass(frozen=True, slots=True)
class Unrounded(Change):
    def apply(self, band: Band) -> Band:
        return band._replace(rounds_to=None)

    def __str__(self) -> str:
        return "in float32"


def _merge(tensors: list[Tensor], scale: float, start: int, stop: int, rows: Array) -> Array | None:
    """Returns DoRA's factor on each row."""
    weight, a, b, *magnitudes = tensors
    np.matmul(_loaded(b)[start:stop] * np.float32(scale), _loaded(a), out=rows)
    rows += weight.slice(0, start, stop).floats()
    if not magnitudes:
        return None
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    factors: Array = np.where(norms == 0, 0, _loaded(magnitudes[0])[start:stop] / norms)
    rows *= factors[:, None]
    return factors


@lru_cache(maxsize=8)  # the threads work on a few weights at a time
def _loaded(factor: Tensor) -> Array:
    return factor.floats()
