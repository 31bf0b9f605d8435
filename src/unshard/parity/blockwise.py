"""One pass through the candidate, with the reference taking its turn after each block.

The candidate runs a batch of two rows: a padded prompt, and a row in which each block's input is
replaced by noise of many sizes, at positions up to the end of the context. Noise reaches units
that no prompt wakes, and faint noise shows a norm's epsilon. The reference gets both of these
inputs, so a difference belongs to that block alone. In a third row it carries the prompt forward
by itself, for the end-to-end comparison.
"""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from unshard.parity import anatomy
from unshard.parity.branch import Branch, Context
from unshard.parity.comparison import Comparison, Where
from unshard.parity.hooks import Enough, first_of, replacing_input
from unshard.parity.reference import Inputs
from unshard.parity.torch_state import in_float64
from unshard.sources.roles import Owner

PADDING = 3
FARTHEST = 1 << 24  # float32 cannot tell later positions apart
_PROMPT, _NOISE, _ALONE = range(3)
_ROWS = [_PROMPT, _NOISE, _PROMPT]  # the candidate's row behind each of the reference's


def make_inputs(comparison: Comparison, tokens: int) -> Inputs:
    model, device = comparison.reference.model, comparison.device
    mask = torch.ones(2, tokens, dtype=torch.long, device=device)
    padding = min(PADDING, tokens - 1)
    inputs = {"input_ids": comparison.token_ids(2, tokens), "attention_mask": mask}
    if "encoder" in model.stacks:
        mask[_PROMPT, tokens - padding :] = 0
    else:
        mask[_PROMPT, :padding] = 0  # as in batched generation
    if len(model.stacks) > 1:
        inputs["decoder_input_ids"] = comparison.token_ids(2, tokens - 1)
    reach = max(branch.farthest_position for branch in comparison.reference.branches)
    if reach:
        last = min(max(reach, model.context or 0), FARTHEST) - 1
        near = torch.arange(tokens)
        far = torch.maximum((torch.linspace(0, 1, tokens).double() ** 3 * last).long(), near)
        inputs["position_ids"] = torch.stack([near, far]).to(device)
    return inputs


class BlockwisePass:
    def __init__(self, comparison: Comparison, inputs: Inputs, branches: list[Branch[Any]]) -> None:
        """Blocks besides `branches` are muted. With some but not all, so is the head."""
        self._branches = branches
        self._owners = {branch.owner for branch in branches}
        self._comparison = comparison
        self._inputs = inputs
        self._reference = comparison.reference
        self._memory: torch.Tensor | None = None
        self._stack: str | None = None
        self._given: dict[Owner, torch.Tensor] = {}  # each block's input, and each final norm's
        self._is_repeat = False
        self._failed: list[Branch[Any]] = []

    def run(self, progress: Callable[[float], None]) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompt's result from the candidate and from the reference, each on its own.

        It means something only if no block is muted.
        """
        comparison, reference = self._comparison, self._reference
        self._progress = progress
        is_whole = len(self._branches) == len(reference.branches)
        has_head = reference.model.head and (is_whole or not self._branches)
        candidate, blocks = comparison.candidate, comparison.anatomy.blocks
        working = [module for owner in self._owners for module in blocks[owner]]
        working += [candidate.model.get_output_embeddings()] if has_head else []
        with nullcontext() if is_whole else candidate.muted_but_for(working):
            found = self._through_candidate(self._branches)
        wanted = self._memory if self._memory is not None else self._given[Owner("decoder")]
        if has_head:
            last = reference.final_norm("decoder", self._given[Owner("decoder")])
            found, wanted = (x[..., : comparison.rows] for x in (found, reference.head(last)))
            self._compare(anatomy.HEAD, found, wanted)
        results = (
            (found[_PROMPT, self._real], wanted[_ALONE, self._real])
            if is_whole
            else (found, wanted)
        )
        if self._failed:
            self._repeat_in_float64()
        return results

    def _repeat_in_float64(self) -> None:
        """Some blocks, such as attention with large biases, turn float32's rounding into more than
        the tolerance. In float64 that is gone, and a real difference is as large as before."""
        self._is_repeat, self._stack = True, None
        modules = self._comparison.anatomy.blocks
        working = [module for branch in self._failed for module in modules[branch.owner]]
        with in_float64(), self._comparison.candidate.muted_but_for(working), suppress(Enough):
            self._through_candidate(self._failed)

    def _through_candidate(self, branches: Collection[Branch[Any]]) -> torch.Tensor:
        parts = self._comparison.anatomy
        with ExitStack() as hooks:
            for branch in branches:
                first, *_ = modules = parts.blocks[branch.owner]
                hooks.enter_context(replacing_input(first, partial(self._before, branch.owner)))
                hooks.enter_context(modules[-1].register_forward_hook(partial(self._after, branch)))
                self._vary_loudness(branch, modules, hooks)
                branch.watch(self._comparison, hooks)
            for owner in parts.blocks.keys() - self._owners:
                hooks.enter_context(
                    replacing_input(parts.blocks[owner][0], partial(self._skip, owner))
                )
            for stack, norm in parts.final_norms.items():
                hooks.enter_context(replacing_input(norm, partial(self._before, Owner(stack))))
                if stack == "encoder":
                    hooks.enter_context(norm.register_forward_hook(self._after_encoder))
            return self._comparison.candidate(self._inputs)

    def _vary_loudness(
        self, branch: Branch[Any], modules: list[nn.Module], hooks: ExitStack
    ) -> None:
        """The first norm evens out the noise, so it is dimmed again for the later ones."""
        norms = [inner for m in modules for inner in m.modules() if anatomy.is_norm(inner)]
        if branch.block.norm_before:
            first = norms.pop(0)
            louder = first.register_forward_hook(lambda _, __, x: x * self._gain(branch)[:_ALONE])
            hooks.enter_context(louder)
        for norm in norms:
            hooks.enter_context(replacing_input(norm, self._dimmed))

    def _gain(self, branch: Branch[Any]) -> torch.Tensor:
        gain = torch.ones(3, len(self._sizes), 1, device=self._sizes.device)
        gain[_NOISE, len(self._sizes) // 2 :] = branch.loudness
        return gain

    def _dimmed(self, x: torch.Tensor) -> torch.Tensor:
        assert self._context.dimming is not None
        if x.dim() == 2:  # the rows, the tokens and the heads have been made one axis
            return self._dimmed(x.reshape(_ALONE, len(self._sizes), -1)).view_as(x)
        shape = [len(x), *[1] * (x.dim() - 1)]
        # The heads may have been moved before the tokens, which still come first in memory.
        axes = (axis for axis in range(1, x.dim() - 1) if x.shape[axis] == len(self._sizes))
        shape[max(axes, key=x.stride)] = -1
        return x * self._context.dimming[:_ALONE].view(shape)

    def _begin(self, stack: str) -> None:
        reference = self._reference
        ids, mask = reference.inputs_of(stack, self._inputs)
        tokens = torch.arange(ids.shape[1], device=ids.device)
        faintest = math.log10(reference.model.stacks[stack].final_norm.epsilon) / 2
        self._sizes = torch.logspace(faintest, 1, len(tokens), device=ids.device)
        dimming = torch.ones(3, len(tokens), device=ids.device)
        dimming[_NOISE] = self._sizes.clamp(max=1)
        self._context = Context(
            mask=mask[_ROWS],
            positions=self._inputs.get("position_ids", tokens.expand_as(ids))[_ROWS],
            dimming=dimming,
            memory_mask=reference.inputs_of("encoder", self._inputs)[1][_ROWS],
            candidate_rows=_ROWS,
        )
        self._stack, self._real = stack, mask[_PROMPT]
        self._alone = self._due = reference.embed(ids[:1])[0]
        self._last: Where | None = anatomy.EMBEDDING  # none after a muted block

    def _check_stream(self, owner: Owner, x: torch.Tensor) -> None:
        if owner.stack != self._stack:
            self._begin(str(owner.stack))
        if self._last is None:
            self._alone = x[_PROMPT]
        elif not self._is_repeat:
            found, due = x[_PROMPT, self._real], self._due[self._real]
            self._comparison.compare(self._last, "the residual stream", found, due)

    def _skip(self, owner: Owner, x: torch.Tensor) -> torch.Tensor:
        self._check_stream(owner, x)
        self._last = None
        return x

    def _before(self, owner: Owner, x: torch.Tensor) -> torch.Tensor:
        self._check_stream(owner, x)
        if not self._is_repeat:
            stream = x[_PROMPT]
            noise = self._comparison.noise(*stream.shape) * self._sizes[:, None]
            self._given[owner] = torch.stack([stream, noise, self._alone])
        self._given[owner] = self._given[owner].to(x.dtype)
        return self._given[owner][:_ALONE]

    def _after(self, branch: Branch[Any], _: Any, __: Any, output: Any) -> None:
        found, given = first_of(output), self._given[branch.owner]
        self._context.memory = self._memory
        wanted = branch(given, self._context, self._gain(branch))
        agrees = self._compare(branch.owner, found, wanted)
        if self._is_repeat and branch is self._failed[-1]:
            raise Enough
        if self._is_repeat:
            return
        if agrees:
            del self._given[branch.owner]
        else:
            self._failed.append(branch)
        self._due, self._last = branch.onto(given[_PROMPT], found[_PROMPT]), branch.owner
        self._alone = branch.onto(self._alone, wanted[_ALONE])
        self._progress((self._branches.index(branch) + 1) / (len(self._branches) + 1))

    def _after_encoder(self, _: Any, __: Any, found: torch.Tensor) -> None:
        self._memory = self._reference.final_norm("encoder", self._given[Owner("encoder")])
        self._compare(anatomy.ENCODER_END, found, self._memory)

    def _compare(self, where: Where, found: torch.Tensor, wanted: torch.Tensor) -> bool:
        noise = "noise, faint to loud"
        if "position_ids" in self._inputs:
            noise += f", at positions up to {int(self._inputs['position_ids'].max()):,}"
        compare, real = partial(self._comparison.compare, where), self._real
        agreements = [
            compare("a padded prompt", found[_PROMPT, real], wanted[_PROMPT, real]),
            compare(noise, found[_NOISE], wanted[_NOISE]),
        ]
        return all(agreements)
