"""generate() with a cache: each step has to give what the source gives for the whole text."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from unshard.parity.branch import Branch, Context
from unshard.parity.comparison import Comparison
from unshard.parity.defaults import GENERATION
from unshard.parity.hooks import first_of, replacing_input
from unshard.parity.torch_state import in_float64
from unshard.sources.roles import Owner

PROBE = "generation with a cache"


def check(comparison: Comparison, tokens: int, steps: int, every_block: bool) -> None:
    """Only blocks that keep a cache are read: all of them, or the last one of each kind."""
    reference = comparison.reference
    cached = [b for b in reference.branches if b.keeps_a_cache and b.owner.stack == "decoder"]
    branches = cached if every_block else list({branch.op: branch for branch in cached}.values())
    if not branches or tokens <= steps:
        return
    _generate_from_noise(comparison, branches, tokens, steps)
    if any(check.fault for check in comparison.checks.values() if check.probe == PROBE):
        with in_float64():  # which tells rounding from a fault
            _generate_from_noise(comparison, branches, tokens, steps)


def _generate_from_noise(
    comparison: Comparison, branches: list[Branch[Any]], tokens: int, steps: int
) -> None:
    reference, parts = comparison.reference, comparison.anatomy
    x, memory = (comparison.noise(1, tokens, reference.model.hidden) for _ in range(2))
    outputs: dict[Owner, list[torch.Tensor]] = defaultdict(list)

    def next_rows(owner: Owner, given: torch.Tensor) -> torch.Tensor:
        done = sum(output.shape[1] for output in outputs[owner])
        return x[:, done : done + given.shape[1]]

    def keep(owner: Owner, _: Any, __: Any, output: Any) -> None:
        outputs[owner].append(first_of(output))

    mask = torch.ones(1, tokens, dtype=torch.long, device=x.device)
    prompt = {"input_ids": 0 * mask[:, steps:], "attention_mask": mask[:, steps:]}
    working = [module for branch in branches for module in parts.blocks[branch.owner]]
    with ExitStack() as hooks, comparison.candidate.muted_but_for(working):
        if encoder_end := parts.final_norms.get("encoder"):
            hooks.enter_context(encoder_end.register_forward_hook(lambda *_: memory))
            prompt = {
                "input_ids": mask,
                "attention_mask": mask,
                "decoder_input_ids": prompt["input_ids"],
            }
        for owner in (branch.owner for branch in branches):
            modules = parts.blocks[owner]
            hooks.enter_context(replacing_input(modules[0], partial(next_rows, owner)))
            hooks.enter_context(modules[-1].register_forward_hook(partial(keep, owner)))
        try:
            comparison.candidate.generate(
                prompt, max_new_tokens=steps + 1, decoder_start_token_id=0
            )
        except Exception as error:  # whatever Transformers makes of this config
            fault = f"generate() fails ({type(error).__name__}: {error})"
            comparison.state(GENERATION, PROBE, fault[:300])
            return

    positions = torch.arange(tokens, device=x.device)[None]
    context = Context(mask.bool(), positions, memory=memory, memory_mask=mask.bool())
    for branch in branches:
        found = torch.cat(outputs[branch.owner], 1)
        comparison.compare(branch.owner, PROBE, found, branch(x, context))
