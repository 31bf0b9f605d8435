"""Reaches every expert, however rarely the router picks it."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from unshard.parity.measure import relative_error
from unshard.parity.reference.gpt import Gpt
from unshard.parity.reference.model import Block
from unshard.parity.trial import Trial


class ExpertProbe:
    """Adds tokens routed by force to the candidate's call of its experts, and takes them off."""

    def __init__(self, trial: Trial, reference: Gpt, handles: list[RemovableHandle]) -> None:
        self._trial = trial
        self._reference = reference
        for block in reference.blocks(""):
            if block.kind == "MLP":
                mixture = trial.candidate.anatomy.parts(block)[1]
                handles.append(mixture.gate.register_forward_hook(self._after_router))
                handles.append(mixture.experts.register_forward_pre_hook(self._add_tokens))
                handles.append(mixture.experts.register_forward_hook(self._remove_tokens))

    def check(self, block: Block) -> torch.Tensor:
        """Returns the experts that the candidate chose, under the reference's numbers."""
        wanted = self._reference.router_logits(block.layer, self._router_input)
        # Adding one number to all of a token's logits changes nothing.
        found = self._router_logits + (wanted - self._router_logits).mean(-1, keepdim=True)
        numbers = self._match_experts(found, wanted)
        self._trial.compare(block, "the router", found, wanted[:, numbers])
        tokens = zip(numbers.tolist(), self._tokens, self._results, strict=True)
        errors = torch.tensor(
            [relative_error(out, self._reference.expert(block.layer, e, x)) for e, x, out in tokens]
        )
        worst = int(errors.argmax())
        self._trial.record(
            block, f"every expert, of which {worst} differs most", float(errors[worst])
        )
        return numbers[self._chosen]

    def _match_experts(self, found: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """Experts may be stored in another order, if the router's rows moved with them."""
        in_order = torch.arange(found.shape[1], device=found.device)
        if relative_error(found, wanted) <= self._trial.tolerance:
            return in_order
        nearest = torch.cdist(found.T, wanted.T).argmin(-1)
        return nearest if len(nearest.unique()) == len(nearest) else in_order

    def _after_router(self, _: Any, arguments: tuple[torch.Tensor], output: Any) -> None:
        self._router_input, self._router_logits = arguments[0], output[0]

    def _add_tokens(self, _: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        x, self._chosen, shares = arguments
        experts, slots = self._reference.spec.experts, shares.shape[1]
        # A token and its opposite, since one of them wakes any given unit.
        noise = self._trial.noise(experts, x.shape[1]) * x.square().mean().sqrt()
        self._tokens = torch.stack([noise, -noise], 1)
        forced = (
            torch.arange(experts).to(self._chosen).repeat_interleave(2)[:, None].expand(-1, slots)
        )
        whole = torch.zeros(2 * experts, slots, device=x.device)
        whole[:, 0] = 1
        added = (self._tokens.flatten(0, 1), forced, whole)
        return tuple(torch.cat(pair) for pair in zip(arguments, added, strict=True))

    def _remove_tokens(self, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        self._results = output[len(self._chosen) :].unflatten(0, (-1, 2))
        return output[: len(self._chosen)]
