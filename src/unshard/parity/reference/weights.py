"""The source's tensors, rank by rank, rounded as the candidate's are where those are narrower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import torch

from unshard.parity import streaming

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

# Exports keep some of these in a wider dtype than the rest.
Kind = Literal["matrix", "query", "mlp out", "norm", "last norm", "position bias"]


@dataclass(frozen=True)
class Rounding:
    """What the candidate stores. Rounding alike keeps the verdict on the mapping tight."""

    dtypes: Mapping[Kind, str] = field(default_factory=dict)
    norm_adds_one: bool = False
    divides_output: bool = False  # by sqrt(hidden)


class Weights:
    def __init__(
        self, parameters: Mapping[str, list[Tensor]], device: torch.device, rounding: Rounding
    ) -> None:
        self.parameters = parameters
        self.device = device
        self.rounding = rounding
        self.lost_precision = False

    def rounder(
        self, stored: Tensor, kind: Kind, factor: float = 1, shift: float = 0
    ) -> streaming.Adjust:
        """For a tensor that the candidate stores as (values + shift) * factor."""
        dtype = self.rounding.dtypes.get(kind, "float32")
        if dtype in ("float32", "float64") or (dtype, factor, shift) == (stored.dtype, 1, 0):
            return streaming.unchanged

        def rounded(values: torch.Tensor) -> torch.Tensor:
            folded = (values + shift) * factor if (factor, shift) != (1, 0) else values
            narrow = folded.to(getattr(torch, dtype)).float()
            self.lost_precision = self.lost_precision or not torch.equal(narrow, folded)
            return narrow / factor - shift if (factor, shift) != (1, 0) else narrow

        return rounded

    def whole(
        self, stored: Tensor, kind: Kind = "matrix", factor: float = 1, shift: float = 0
    ) -> torch.Tensor:
        return self.rounder(stored, kind, factor, shift)(streaming.load(stored, self.device))

    def replicated(self, role: str, kind: Kind = "matrix") -> torch.Tensor | None:
        return self.whole(self.parameters[role][0], kind) if role in self.parameters else None

    def norm_scale(
        self, role: str, adds_one: bool, kind: Kind = "norm", factor: float = 1
    ) -> torch.Tensor:
        shift = float(adds_one) - float(self.rounding.norm_adds_one)
        return self.whole(self.parameters[role][0], kind, factor, shift) + float(adds_one)

    def lookup(self, role: str, ids: torch.Tensor) -> torch.Tensor:
        """Each rank answers for its own range of ids."""
        distinct, places = ids.unique(return_inverse=True)
        found, first = [], 0
        for stored in self.parameters[role]:
            own = distinct[(distinct >= first) & (distinct < first + stored.shape[0])]
            if len(own):
                found.append(self.rounder(stored, "matrix")(streaming.rows_at(stored, own - first)))
            first += stored.shape[0]
        return torch.cat(found)[places]

    def column_parallel(
        self, role: str, x: torch.Tensor, kind: Kind = "matrix", factor: float = 1
    ) -> list[torch.Tensor]:
        """Megatron's name for it: each rank computes its own share of the outputs."""
        ranks = self.parameters[role]
        outputs = [streaming.times_transposed(x, r, self.rounder(r, kind, factor)) for r in ranks]
        if biases := self.parameters.get(_bias_of(role)):
            return [output + self.whole(bias) for output, bias in zip(outputs, biases, strict=True)]
        return outputs

    def row_parallel(self, role: str, x: torch.Tensor, kind: Kind = "matrix") -> torch.Tensor:
        """Each rank takes its own share of the inputs, and the results are summed."""
        ranks = self.parameters[role]
        shares = zip(x.chunk(len(ranks), -1), ranks, strict=True)
        outputs = [
            streaming.times_transposed(share, r, self.rounder(r, kind)) for share, r in shares
        ]
        total = torch.stack(outputs).sum(0)
        bias = self.replicated(_bias_of(role))
        return total if bias is None else total + bias

    def kernel(
        self, role: str, x: torch.Tensor, kind: Kind = "matrix", factor: float = 1
    ) -> torch.Tensor:
        """Flax's dense layer."""
        (stored,) = self.parameters[role]
        return streaming.times(x, stored, self.rounder(stored, kind, factor))


def _bias_of(role: str) -> str:
    return role.removesuffix(".weight") + ".bias"
