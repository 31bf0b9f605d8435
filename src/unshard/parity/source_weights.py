"""The source's tensors, used rank by rank as its framework does. None is ever rearranged."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch.nn import functional

from unshard.parity import streaming
from unshard.parity.rounding import Rounding
from unshard.sources.roles import Arrangement, Owner, Parameter, Part, Role

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

_KERNELS = (Arrangement.KERNEL, Arrangement.KERNEL_FROM_HEADS)


class SourceWeights:
    def __init__(
        self,
        parameters: Mapping[Role, Parameter],
        device: torch.device,
        roundings: Mapping[Role, Rounding],
    ) -> None:
        self.parameters = parameters
        self.device = device
        self.roundings = roundings
        self.lost_precision = False

    def whole(self, role: Role, rounded_like: Role | None = None) -> torch.Tensor:
        """For a vector or a small table."""
        parameter = self.parameters[role]
        pieces = [streaming.load(piece, self.device) for piece in parameter.pieces]
        match parameter.arrangement:
            case Arrangement.ROWS:
                values = torch.cat(pieces)
            case Arrangement.COLUMNS:
                values = torch.cat(pieces, 1)
            case Arrangement.OWN_COLUMNS:
                values = torch.cat([p.chunk(len(pieces), 1)[i] for i, p in enumerate(pieces)], 1)
            case Arrangement.KERNEL:
                values = pieces[0].T
            case _:
                values = pieces[0]
        rounding = self.roundings.get(rounded_like or role) or self.roundings.get(role)
        return self._rounder(rounding)(own_share(values.movedim(0, -1), parameter).movedim(-1, 0))

    def lookup(self, role: Role, ids: torch.Tensor) -> torch.Tensor:
        """Each rank answers for its own range of ids."""
        distinct, places = ids.unique(return_inverse=True)
        found, first = [], 0
        for piece in self.parameters[role].pieces:
            own = distinct[(distinct >= first) & (distinct < first + piece.shape[0])]
            if len(own):
                found.append(streaming.rows_at(piece, own - first))
            first += piece.shape[0]
        rows = torch.cat(found) if found[1:] else found[0]
        return functional.embedding(places, self._rounder(self.roundings.get(role))(rows))

    def project(self, owner: Owner, x: torch.Tensor, *parts: Part) -> list[torch.Tensor]:
        """The linear layers of these parts. Those that are stored as one take one product."""
        products: dict[tuple[Tensor, Rounding | None], torch.Tensor] = {}
        results = []
        for role in (Role(owner, part) for part in parts):
            parameter, rounding = self.parameters[role], self.roundings.get(role)
            if (key := (parameter.pieces[0], rounding)) not in products:
                products[key] = product(x, parameter, self._rounder(rounding))
            results.append(self.finish(role, x, own_share(products[key], parameter)))
        return results

    def finish(self, role: Role, x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        """What a linear layer does after its product with `x`."""
        bias = role._replace(is_bias=True)
        return result + self.whole(bias) if bias in self.parameters else result

    def linear(self, owner: Owner, x: torch.Tensor, part: Part) -> torch.Tensor:
        return self.project(owner, x, part)[0]

    def _rounder(self, rounding: Rounding | None) -> streaming.Adjust:
        if rounding is None:
            return streaming.unchanged
        shift, scale = rounding.shift, rounding.scale

        def rounded(values: torch.Tensor) -> torch.Tensor:
            folded = (values + shift) * scale if (shift, scale) != (0, 1) else values
            narrow = folded.to(getattr(torch, rounding.dtype)).to(values.dtype)
            self.lost_precision = self.lost_precision or not torch.equal(narrow, folded)
            return narrow / scale - shift if (shift, scale) != (0, 1) else narrow

        return rounded


def product(
    x: torch.Tensor, parameter: Parameter, adjust: streaming.Adjust = streaming.unchanged
) -> torch.Tensor:
    ranks = parameter.pieces
    if parameter.arrangement in _KERNELS:
        return streaming.times(x, ranks[0], adjust)
    if parameter.arrangement is Arrangement.COLUMNS:  # each rank takes its share of the inputs
        shares = zip(x.chunk(len(ranks), -1), ranks, strict=True)
        return torch.stack([streaming.times_transposed(s, r, adjust) for s, r in shares]).sum(0)
    working = ranks if parameter.arrangement is Arrangement.ROWS else ranks[:1]
    return torch.cat([streaming.times_transposed(x, rank, adjust) for rank in working], -1)


def own_share(outputs: torch.Tensor, parameter: Parameter) -> torch.Tensor:
    """Of a fused layer's outputs, which are (groups, the parts side by side)."""
    if not (fusion := parameter.fusion):
        return outputs
    by_part: list[torch.Tensor] = outputs.unflatten(-1, (fusion.groups, -1)).split(
        fusion.widths, -1
    )
    return by_part[fusion.position].flatten(-2)
