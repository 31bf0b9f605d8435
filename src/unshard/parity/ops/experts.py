"""Experts, with probes that reach every one of them, however rarely the router picks it."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from unshard.parity import read_ahead
from unshard.parity.anatomy import unwrapped
from unshard.parity.branch import Branch, Context, normalize
from unshard.parity.comparison import Comparison
from unshard.parity.hooks import Enough
from unshard.parity.measure import relative_error
from unshard.parity.ops.mlp import check_curve, feed_forward
from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Block
from unshard.sources.ops.experts import (
    CHOICE_BIAS,
    FROM_LATENT,
    ROUTER,
    SHARED,
    SHARED_GATE,
    TO_LATENT,
    Experts,
)
from unshard.sources.roles import NORM_BEFORE, Owner, Role

NEAR_TIE = 1e-5  # of the largest score, or of 1
ROUTED_TOKENS = 8  # for each expert, in the probe of the router


class ExpertsBranch(Branch[Experts], op=Experts):
    # Experts may be stored in another order, if the router's rows moved with them. These are the
    # source's numbers for the candidate's experts, once it has as many.
    _numbers: torch.Tensor | None = None
    _factor = 1.0  # by which the candidate's experts are larger, and its shares smaller
    _candidates_choice: torch.Tensor | None = None

    def __init__(self, owner: Owner, block: Block, weights: SourceWeights) -> None:
        super().__init__(owner, block, weights)
        self.loudness = self.op.expert.clamp or 1.0

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        logits, chosen = self.weights.linear(self.owner, x, ROUTER), None
        if self._candidates_choice is not None and (rows := context.candidate_rows):
            preferred = self._candidates_choice.unflatten(0, (-1, x.shape[1]))[rows]
            chosen = self._choose(logits, preferred)
            # A row that runs by itself drifts, and must not be parted from the candidate by that.
            chosen[max(rows) + 1 :] = preferred[max(rows) + 1 :]
        shares = self._shares(logits, self._choose(logits) if chosen is None else chosen)
        inner = self.weights.linear(self.owner, x, TO_LATENT) if self.op.latent_width else x
        total = torch.zeros_like(inner)
        for expert in shares.flatten(0, 1).any(0).nonzero().flatten().tolist():
            routed = shares[..., expert] != 0
            total[routed] += shares[routed][:, [expert]] * self._expert(expert, inner[routed])
        if self.op.latent_width:
            total = self.weights.linear(self.owner, total, FROM_LATENT)
        return total + self._shared(x) if self.op.shared_expert else total

    def _choose(self, logits: torch.Tensor, preferred: torch.Tensor | None = None) -> torch.Tensor:
        """`preferred` settles a near-tie, and nothing else."""
        router = self.op.router
        goes_by_logits = router.scoring == "softmax" and not router.has_choice_bias
        scores = logits if goes_by_logits else self._scores(logits)
        if router.has_choice_bias:
            scores = scores + self.weights.whole(Role(self.owner, CHOICE_BIAS))
        if preferred is not None:
            margin = NEAR_TIE * scores.abs().amax(-1, keepdim=True).clamp(min=1)
            scores = scores.scatter_add(-1, preferred, margin.expand_as(preferred))
        if not (groups := router.groups):
            return scores.topk(router.top_k).indices
        ranked = scores.softmax(-1) if goes_by_logits else scores
        worth = ranked.unflatten(-1, (groups.count, -1)).topk(groups.scored_by).values.sum(-1)
        last_kept, first_dropped = worth.topk(groups.kept + 1).values[..., -2:].split(1, -1)
        is_open = (worth >= last_kept).repeat_interleave(self.op.count // groups.count, -1)
        chosen = scores.masked_fill(~is_open, -torch.inf).topk(router.top_k).indices
        if preferred is None:
            return chosen
        is_tie = last_kept - first_dropped <= NEAR_TIE * last_kept.abs()
        return torch.where(is_tie, preferred, chosen)

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid() if self.op.router.scoring == "sigmoid" else logits.softmax(-1)

    def _shares(self, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """[..., experts], with zeros for those that were not chosen."""
        router, scores = self.op.router, self._scores(logits)
        shares = scores.gather(-1, chosen)
        if router.renormalises:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return torch.zeros_like(scores).scatter(-1, chosen, shares * router.factor)

    def _expert(self, number: int, x: torch.Tensor) -> torch.Tensor:
        return feed_forward(self.op.expert, self.owner._replace(expert=number), self.weights, x)

    def _shared(self, x: torch.Tensor) -> torch.Tensor:
        assert self.op.shared_expert is not None
        owner = self.owner._replace(expert=SHARED)
        result = feed_forward(self.op.shared_expert, owner, self.weights, x)
        if self.op.shared_gate:
            return result * self.weights.linear(self.owner, x, SHARED_GATE).sigmoid()
        return result

    @classmethod
    def probe(cls, comparison: Comparison, branches: list[Any]) -> None:
        for branch in branches:
            check_curve(comparison, branch.owner, branch.op.expert.activation)
            branch._check_router(comparison)

    def _check_router(self, comparison: Comparison) -> None:
        mixture = comparison.anatomy.op(self.owner)
        router: Any = next((m for m in mixture.children() if hasattr(unwrapped(m), "top_k")), None)
        sizes = (unwrapped(router).weight.shape[0], unwrapped(router).top_k) if router else (0, 0)
        if sizes != (own := (self.op.count, self.op.router.top_k)):
            fault = "it takes {1} of {0} experts, where the source takes {3} of {2}"
            comparison.state(self.owner, "the router", fault.format(*sizes, *own))
            return
        noise = comparison.noise(
            max(256, ROUTED_TOKENS * self.op.count), comparison.reference.model.hidden
        )
        x = normalize(noise, self.block.norm_before, Role(self.owner, NORM_BEFORE), self.weights)
        found, shares, chosen = _routing(comparison, mixture, router, x)
        wanted = self.weights.linear(self.owner, x, ROUTER)
        if self.op.router.scoring == "softmax":  # which ignores a number added to all logits
            found = found + (wanted - found).mean(-1, keepdim=True)
        self._numbers = numbers = _match(found, wanted, comparison.tolerance)
        comparison.compare(self.owner, "the router", found, wanted[:, numbers])

        # A factor on the shares may have moved into the experts, so each side's is taken out.
        chosen = numbers[chosen]
        found = torch.zeros_like(wanted).scatter(-1, chosen, shares)
        wanted = self._shares(wanted, self._choose(wanted, chosen))
        self._factor = float((wanted.amax(-1) / found.amax(-1)).median())
        comparison.compare(self.owner, "the routing of many tokens", found * self._factor, wanted)
        if self.op.router.has_choice_bias:
            self._check_choice_bias(comparison, numbers)

    def _check_choice_bias(self, comparison: Comparison, numbers: torch.Tensor) -> None:
        """A small error here would sway too few choices to be seen."""
        wanted = self.weights.whole(Role(self.owner, CHOICE_BIAS))[numbers]
        stored = comparison.anatomy.op(self.owner).state_dict(keep_vars=True).values()
        found = next((t.flatten() + 0 for t in stored if t.numel() == len(wanted)), 0 * wanted)
        if self.op.router.groups and found.min() < 0:
            comparison.note_fault_in_version_4("a negative choice bias can let dropped groups in")
        difference = found - wanted  # only the bias's differences count, against scores up to 1
        comparison.record(self.owner, "the choice bias", float(difference.max() - difference.min()))

    def watch(self, comparison: Comparison, hooks: ExitStack) -> None:
        """Adds tokens, routed by force, to the candidate's call of its experts."""
        if (numbers := self._numbers) is None:
            return
        count, added = self.op.count, {}

        def add_tokens(_: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            x, chosen, shares = arguments
            self._candidates_choice, slots = numbers[chosen], shares.shape[1]
            # A token and its opposite, since one of them wakes any given unit.
            noise = comparison.noise(count, x.shape[1]) * x.square().mean().sqrt()
            added["tokens"] = tokens = torch.stack([noise, -noise], 1)
            forced = torch.arange(count).to(chosen).repeat_interleave(2)[:, None].expand(-1, slots)
            whole = torch.zeros(2 * count, slots, device=x.device)
            whole[:, 0] = 1 / self._factor
            more = tokens.flatten(0, 1), forced, whole
            return tuple(torch.cat(pair) for pair in zip(arguments, more, strict=True))

        def error_of_one(expert: tuple[int, torch.Tensor, torch.Tensor]) -> float:
            number, tokens, found = expert
            return relative_error(found, self._expert(number, tokens))

        def take_them_off(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            results = output[-2 * count :].unflatten(0, (-1, 2))
            each = zip(numbers.tolist(), added["tokens"], results, strict=True)
            errors = torch.tensor(list(read_ahead.in_order(error_of_one, each)))
            worst = int(errors.argmax())
            probe = f"every expert, of which {worst} differs most"
            comparison.record(self.owner, probe, float(errors[worst]))
            return output[: -2 * count]

        experts = _experts_of(comparison.anatomy.op(self.owner))
        hooks.enter_context(experts.register_forward_pre_hook(add_tokens))
        hooks.enter_context(experts.register_forward_hook(take_them_off))


def _experts_of(mixture: nn.Module) -> Any:
    """The module that holds stacks of matrices."""
    return next(m for m in mixture.modules() if any(p.dim() == 3 for p in m.parameters(False)))


def _routing(comparison: Comparison, mixture: nn.Module, router: nn.Module, x: torch.Tensor) -> Any:
    """The router's logits, shares and choices. Only the mixture knows how to call it."""
    results = []

    def keep(_: Any, __: Any, output: Any) -> None:
        results.append(output)
        raise Enough

    with (
        router.register_forward_hook(keep),
        comparison.candidate.muted_but_for([router]),
        suppress(Enough),
    ):
        mixture(x[None])
    return results[0]


def _match(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> torch.Tensor:
    in_order = torch.arange(found.shape[1], device=found.device)
    if relative_error(found, wanted) <= tolerance:
        return in_order
    nearest = torch.cdist(found.T, wanted.T).argmin(-1)
    return nearest if len(nearest.unique()) == len(nearest) else in_order
