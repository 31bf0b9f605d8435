"""Probes for what a short prompt misses: all table rows, far positions, and activation shapes."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import DynamicCache

from unshard.parity import anatomy
from unshard.parity.measure import relative_error
from unshard.parity.reference.gpt import Gpt
from unshard.parity.reference.model import Block, Context
from unshard.parity.reference.t5 import T5
from unshard.parity.streaming import BLOCK_ELEMENTS
from unshard.parity.trial import Trial, hooks
from unshard.sources.spec import Llama3Rope

FAR_TOKENS = 24
FARTHEST = 1 << 24  # float32 cannot tell later positions apart
Table = Callable[[torch.Tensor], torch.Tensor]


def run_all(trial: Trial) -> None:
    reference, parts = trial.reference, trial.candidate.anatomy
    stack = reference.stacks[0]
    _every_row(
        trial, anatomy.EMBEDDING, parts.embedding(stack), reference.token_vectors, trial.rows
    )
    _activation(trial, Block(stack, 0, "MLP"))
    if isinstance(reference, T5):
        _every_distance(trial, reference)
    elif isinstance(reference, Gpt) and reference.spec.rope:
        _far_positions(trial, reference)
        _keys_in_view(trial, reference)
    elif isinstance(reference, Gpt):
        table = trial.candidate.model.base_model.wpe
        _every_row(
            trial, anatomy.POSITIONS, table, reference.position_vectors, reference.spec.context
        )


def _every_row(trial: Trial, block: str, found: Table, wanted: Table, rows: int) -> None:
    step = max(1, BLOCK_ELEMENTS // 4 // trial.reference.spec.hidden)
    errors = []
    for ids in torch.arange(rows, device=trial.device).split(step):
        pair = found(ids), wanted(ids)
        errors.append(
            0.0 if torch.equal(*pair) and pair[0].sum().isfinite() else relative_error(*pair)
        )
    trial.record(block, "every row", float(torch.tensor(errors).max()))


def _activation(trial: Trial, block: Block) -> None:
    # Each sign alone: the two forms of GELU differ most where their values are small.
    x = torch.linspace(0, 6, 256, device=trial.device) * torch.tensor(
        [[-1], [1]], device=trial.device
    )
    found, wanted = trial.candidate.anatomy.activation(block)(x), trial.reference.activation(x)
    trial.record(block, "the activation's curve", max(map(relative_error, found, wanted)))


def _every_distance(trial: Trial, reference: T5) -> None:
    bounds = reference.spec.max_distance, trial.candidate.config.relative_attention_max_distance
    length = min(2 * max(bounds), 1 << 16)
    distances = torch.arange(length, device=trial.device)
    for stack in reference.stacks:
        for block in reference.blocks(stack):
            module = trial.candidate.anatomy.parts(block)[1]
            if not getattr(module, "has_relative_attention_bias", False):
                continue
            found, ahead = module.compute_bias(length, 1, trial.device)[0, :, :, 0], -distances
            if stack == "encoder":
                found = torch.cat([found, module.compute_bias(1, length, trial.device)[0, :, 0]], 1)
                ahead = torch.cat([ahead, distances])
            wanted = reference.position_bias(block, ahead).T
            # Adding one number to all of a head's scores changes nothing.
            found = found + (wanted - found)[:, :1]
            trial.compare(
                block, f"the position bias, at distances up to {length - 1:,}", found, wanted
            )


class _Enough(Exception):
    """Ends a forward pass that has shown what was wanted."""


def _far_positions(trial: Trial, reference: Gpt) -> None:
    spec, block = reference.spec, Block("", 0, "attention")
    beyond = spec.rope_scaling.original_context if isinstance(spec.rope_scaling, Llama3Rope) else 0
    last = min(max(spec.context, 2 * beyond), FARTHEST) - 1
    positions = (torch.linspace(0, 1, FAR_TOKENS) ** 3 * last).long().unique().to(trial.device)
    x = trial.noise(1, len(positions), spec.hidden)
    mask = torch.ones_like(positions)[None]

    def compare(_: Any, __: Any, output: tuple[torch.Tensor, ...]) -> None:
        wanted = reference.branch(block, x, Context(mask.bool(), positions))
        trial.compare(block, f"sparse positions up to {last:,}", output[0], wanted)
        raise _Enough

    norm, attention = trial.candidate.anatomy.parts(block)
    with hooks() as handles, suppress(_Enough):
        handles += [
            norm.register_forward_pre_hook(lambda *_: x),
            attention.register_forward_hook(compare),
        ]
        trial.candidate(
            {"input_ids": mask * 0, "attention_mask": mask, "position_ids": positions[None]}
        )


def _keys_in_view(trial: Trial, reference: Gpt) -> None:
    """Takes the mask that the model builds for one query at the end of a long text. One key more
    or less among thousands would hardly move the output, but the mask shows it exactly."""
    last = min(max(reference.spec.context - 1, (reference.spec.window or 0) + 1), FARTHEST)
    keys = torch.arange(last + 1, device=trial.device)
    wanted = reference.in_view(keys[-1:], keys)[0]

    def attention(block: Block, hidden_states: torch.Tensor, attention_mask: Any, **_: Any) -> Any:
        found = attention_mask.flatten() == 0
        fault = f"it sees {int(found.sum()):,} keys, where the source sees {int(wanted.sum()):,}"
        trial.state(
            block,
            f"the keys in view of position {last:,}",
            "" if torch.equal(found, wanted) else fault,
        )
        return hidden_states, None

    cache, earlier = DynamicCache(), torch.zeros(1, 1, last, 1, device=trial.device)
    cache.update(earlier, earlier, 0)
    model = trial.candidate.model.base_model
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    with ExitStack() as stand_ins:
        for block in reference.blocks(""):
            forward = partial(attention, block) if block.kind == "attention" else torch.zeros_like
            stand_ins.enter_context(
                patch.object(trial.candidate.anatomy.parts(block)[1], "forward", forward)
            )
        model(input_ids=keys[None, :1], **{keyword: cache})
