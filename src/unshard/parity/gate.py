"""Puts a Transformers folder to every test against its source, and gives the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from unshard.errors import UsageError
from unshard.parity import (
    anatomy,
    blockwise,
    cache,
    chat,
    defaults,
    stream_scale,
    streaming,
    structure,
    tables,
    text,
    whole_model,
)
from unshard.parity.candidate import Candidate
from unshard.parity.comparison import Comparison
from unshard.parity.generation import generate_on_both_sides
from unshard.parity.recorded import Recording
from unshard.parity.reference import Reference
from unshard.parity.rounding import Rounding
from unshard.parity.source_weights import SourceWeights
from unshard.parity.torch_state import plain_float32
from unshard.parity.verdict import NOT_FINITE, Check, Proof, Verdict
from unshard.sources.model import Model
from unshard.sources.roles import Parameter, Role

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

SMALL_MODEL = 100_000_000  # parameters; up to here, longer prompts and generated text are cheap
TOKENS_IF_SMALL, TOKENS_IF_LARGE = 48, 16


@dataclass(frozen=True)
class Source:
    model: Model
    parameters: Mapping[Role, Parameter]
    unpadded_rows: int
    text: text.SourceText
    recorded: Mapping[str, Tensor] | None = None


@dataclass(frozen=True)
class Folder:
    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    tensors: Mapping[str, Tensor]
    roundings: Mapping[Role, Rounding]
    tokenizer: Path | None


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"There is no device {name} here. Pass --device cpu.")
    return device


def judge(
    source: Source,
    folder: Folder,
    tolerance: float,
    device_name: str = "auto",
    progress: Callable[[float], None] = lambda _: None,
) -> Verdict:
    device = choose_device(device_name)
    with plain_float32(device):
        candidate = Candidate(folder.config, folder.tensors, device)
        model = source.model
        if candidate.encoder_only and "encoder" in model.stacks:
            model = model.encoder_only()
        reference = Reference(model, SourceWeights(source.parameters, device, folder.roundings))
        recording = None if source.recorded is None else Recording(source.recorded, reference)
        proof: Proof = "recorded" if recording else "reference"
        verdict = Verdict(proof, tolerance, device.type, notes=candidate.loading.notes)
        try:
            parts = anatomy.trace(candidate, reference)
        except anatomy.OtherStructure as difference:
            fault = Check(structure.STRUCTURE, "config.json", fault=str(difference))
            return replace(verdict, checks=[fault])
        comparison = Comparison(reference, candidate, parts, source.unpadded_rows, tolerance)
        structure.check(comparison, source.text.vocabulary_size)
        if comparison.has_faults:
            return replace(verdict, checks=_in_order(comparison))

        is_small = sum(math.prod(t.shape) for t in folder.tensors.values()) <= SMALL_MODEL
        loss = _compare_numbers(comparison, is_small, recording, progress)
        defaults.check(comparison, source.text, folder.generation_config)
        tokenizer = folder.tokenizer and text.check_tokenizer(
            comparison, source.text, folder.tokenizer
        )
        if tokenizer:
            chat.check(comparison, source.text.chat_templates, tokenizer)
        if tokenizer and is_small and model.head and not comparison.has_faults:
            generations = generate_on_both_sides(comparison, source.text, tokenizer)
            verdict = replace(verdict, generations=generations)
        checks, notes = (
            _not_finite(comparison) + _in_order(comparison),
            verdict.notes + comparison.notes,
        )
        return replace(verdict, checks=checks, rounding_loss=loss, notes=notes)


def _compare_numbers(
    comparison: Comparison,
    is_small: bool,
    recording: Recording | None,
    progress: Callable[[float], None],
) -> dict[str, float] | None:
    """Returns what a cast has cost, if there was one."""
    reference = comparison.reference
    stream_scale.undo(comparison)
    tables.check(comparison)
    for kind in dict.fromkeys(type(branch) for branch in reference.branches):
        kind.probe(comparison, [branch for branch in reference.branches if type(branch) is kind])
    tokens = min(TOKENS_IF_SMALL if is_small else TOKENS_IF_LARGE, comparison.longest)
    inputs = blockwise.make_inputs(comparison, tokens)
    found, wanted = blockwise.BlockwisePass(comparison, inputs).run(progress)
    cache.check(comparison, tokens, steps=2 if is_small else 1, every_block=is_small)
    prompt = {key: rows[:1] for key, rows in inputs.items()}
    whole_model.check_end_to_end(comparison, prompt, found, wanted)

    forward: whole_model.Forward = comparison.candidate
    loss, weights = None, reference.weights
    if weights.lost_precision:
        # The candidate was held to the rounded reference. The unrounded one now stands in for it.
        forward = exact = Reference(
            reference.model, SourceWeights(weights.parameters, weights.device, {})
        )
        loss = whole_model.rounding_loss(comparison, exact, prompt, found)
    if recording:
        whole_model.check_recording(comparison, forward, recording)
    return loss


def _in_order(comparison: Comparison) -> list[Check]:
    """Sorted as the model computes, so that the first fault is the cause of the others."""
    model = comparison.reference.model
    places = [structure.STRUCTURE, anatomy.EMBEDDING, anatomy.POSITIONS]
    for stack in model.stacks:
        places += (model.label(owner) for owner, _ in model.blocks() if owner.stack == stack)
        places.append(anatomy.ENCODER_END if stack == "encoder" else anatomy.HEAD)
    rank = {place: index for index, place in enumerate(places)}
    return sorted(comparison.checks.values(), key=lambda check: rank.get(check.block, len(rank)))


def _not_finite(comparison: Comparison) -> list[Check]:
    """If a result was not finite, the tensor that is to blame."""
    if not any(check.fault == NOT_FINITE for check in comparison.checks.values()):
        return []
    candidate, parameters = comparison.candidate, comparison.reference.weights.parameters
    homes = candidate.loading.homes
    if name := streaming.first_non_finite(candidate.stored[key] for key in homes):
        block = comparison.anatomy.label_of(candidate, homes[name])
    else:
        pieces = dict.fromkeys(piece for p in parameters.values() for piece in p.pieces)
        name, block = streaming.first_non_finite(pieces), "the source"
    fault = f"{name} holds NaN or infinity"
    return [Check(block, "the stored values", fault=fault)] if name else []
