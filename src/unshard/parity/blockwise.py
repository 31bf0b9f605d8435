"""One pass through the candidate, with the reference taking its turn after each block.

The candidate runs a batch of two rows: a padded prompt, and a row in which each block's input is
replaced by noise of many sizes. Noise reaches units that no prompt wakes, and faint noise shows
a norm's epsilon. The reference gets both of these inputs, so a difference belongs to that block
alone. In a third row it carries the prompt forward by itself, for the end-to-end comparison.
"""

import math
from functools import partial
from typing import Any

import torch

from unshard.parity import anatomy
from unshard.parity.experts import ExpertProbe
from unshard.parity.reference.gpt import Gpt
from unshard.parity.reference.model import Block, Context, Inputs, stack_inputs
from unshard.parity.trial import Trial, hooks

PADDING = 3
_PROMPT, _NOISE, _ALONE = range(3)
_ROWS = [0, 1, 0]  # the candidate's row behind each of the reference's


def make_inputs(trial: Trial, tokens: int) -> Inputs:
    mask = torch.ones(2, tokens, dtype=torch.long, device=trial.device)
    padding = min(PADDING, tokens - 1)
    inputs = {"input_ids": trial.token_ids(2, tokens), "attention_mask": mask}
    if trial.reference.stacks == ("",):
        mask[_PROMPT, :padding] = 0  # as in batched generation
    else:
        mask[_PROMPT, tokens - padding :] = 0
    if "decoder" in trial.reference.stacks:
        inputs["decoder_input_ids"] = trial.token_ids(2, tokens - 1)
    return inputs


class BlockwisePass:
    def __init__(self, trial: Trial, inputs: Inputs) -> None:
        self._trial = trial
        self._inputs = inputs
        self._reference = trial.reference
        self._blocks = [
            b for stack in self._reference.stacks for b in self._reference.blocks(stack)
        ]
        self._experts: ExpertProbe | None = None
        self._memory: torch.Tensor | None = None
        self._stack: str | None = None

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompt's result from the candidate and from the reference, each on its own."""
        trial, parts = self._trial, self._trial.candidate.anatomy
        with hooks() as handles:
            if isinstance(self._reference, Gpt) and self._reference.spec.experts:
                self._experts = ExpertProbe(trial, self._reference, handles)
            for block in self._blocks:
                norm, module = parts.parts(block)
                handles.append(norm.register_forward_pre_hook(partial(self._before, block.stack)))
                handles.append(module.register_forward_hook(partial(self._after, block)))
            for stack in self._reference.stacks:
                norm = parts.final_norm(stack)
                handles.append(norm.register_forward_pre_hook(partial(self._before, stack)))
                if stack == "encoder":
                    handles.append(norm.register_forward_hook(self._after_encoder))
            found = trial.candidate(self._inputs)

        wanted = self._memory
        if self._reference.has_head:
            last = self._reference.final_norm(self._reference.stacks[-1], self._given)
            found, wanted = found[..., : trial.rows], self._reference.head(last)[..., : trial.rows]
            self._compare(anatomy.HEAD, found, wanted)
        assert wanted is not None
        return found[_PROMPT, self._real], wanted[_ALONE, self._real]

    def _begin(self, stack: str) -> None:
        ids, mask = stack_inputs(self._inputs, stack)
        memory_mask = stack_inputs(self._inputs, "encoder")[1][_ROWS]
        positions = torch.arange(ids.shape[1], device=ids.device)
        self._context = Context(mask[_ROWS], positions, self._memory, memory_mask)
        self._stack, self._real = stack, mask[_PROMPT]
        self._alone = self._due = self._reference.embed(ids[:1])[0]
        self._last: object = anatomy.EMBEDDING

    def _before(self, stack: str, _: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        if stack != self._stack:
            self._begin(stack)
        stream = arguments[0][_PROMPT]
        self._trial.compare(
            self._last, "the residual stream", stream[self._real], self._due[self._real]
        )
        faintest = math.log10(self._reference.spec.epsilon) / 2
        sizes = torch.logspace(faintest, 1, len(stream), device=stream.device)[:, None]
        self._given = torch.stack([stream, self._trial.noise(*stream.shape) * sizes, self._alone])
        return self._given[:_ALONE]

    def _after(self, block: Block, _: Any, __: Any, output: Any) -> None:
        found = output[0] if isinstance(output, tuple) else output
        if self._experts and block.kind == "MLP":
            chosen = self._experts.check(block)
            self._context.preferred_experts = chosen.unflatten(0, found.shape[:2])[_ROWS]
        wanted = self._reference.branch(block, self._given, self._context)
        self._compare(block, found, wanted)
        self._due = self._given[_PROMPT] + found[_PROMPT]
        self._alone = self._alone + wanted[_ALONE]
        self._last = block
        self._trial.progress((self._blocks.index(block) + 1) / (len(self._blocks) + 1))

    def _after_encoder(self, _: Any, __: Any, found: torch.Tensor) -> None:
        self._memory = self._reference.final_norm("encoder", self._given)
        self._compare(anatomy.ENCODER_END, found, self._memory)

    def _compare(self, block: object, found: torch.Tensor, wanted: torch.Tensor) -> None:
        real = self._real
        self._trial.compare(block, "a padded prompt", found[_PROMPT, real], wanted[_PROMPT, real])
        self._trial.compare(block, "noise, faint to loud", found[_NOISE], wanted[_NOISE])
