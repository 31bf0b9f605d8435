"""An adapter as training ran it: on a path beside the weight, which stays as it is."""

from collections.abc import Mapping

import torch

from unshard.parity.rounding import Rounding
from unshard.parity.source_weights import SourceWeights, own_share, product
from unshard.sources.adapters.adapter import Adapter
from unshard.sources.roles import Parameter, Role


class AdaptedWeights(SourceWeights):
    def __init__(
        self,
        parameters: Mapping[Role, Parameter],
        device: torch.device,
        roundings: Mapping[Role, Rounding],
        adapter: Adapter,
    ) -> None:
        super().__init__(parameters, device, roundings)
        self._low_ranks = adapter.low_ranks
        self._rescalings: dict[tuple[Role, torch.dtype], torch.Tensor] = {}

    def finish(self, role: Role, x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        if not (low_rank := self._low_ranks.get(role)):
            return super().finish(role, x, result)
        inner = self._times(x, role.of("A"))
        result = result + low_rank.scale * self._times(inner, role.of("B"))
        if not low_rank.has_magnitude:
            return super().finish(role, x, result)
        if (key := (role, x.dtype)) not in self._rescalings:
            self._rescalings[key] = self._rescaling(role, low_rank.scale)
        if low_rank.rescales_bias:
            return self._rescalings[key] * super().finish(role, x, result)
        return super().finish(role, x, self._rescalings[key] * result)

    def _rescaling(self, role: Role, scale: float) -> torch.Tensor:
        """DoRA's. For each row, |W + B A|² = |W|² + 2 W·(B A) + |B A|²."""
        a, b, weight = (
            self.whole(role.of("A")),
            scale * self.whole(role.of("B")),
            self.parameters[role],
        )
        own = own_share(product(torch.ones_like(a[0]), weight, torch.square), weight)
        across = (self._times(a, role).T * b).sum(1)
        norms = (own + 2 * across + (b @ (a @ a.T) * b).sum(1)).sqrt()
        return torch.where(norms == 0, 0, self.whole(role.of("magnitude")) / norms)

    def _times(self, x: torch.Tensor, role: Role) -> torch.Tensor:
        return own_share(product(x, self.parameters[role]), self.parameters[role])
