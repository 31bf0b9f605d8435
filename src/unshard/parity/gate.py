"""Puts a Transformers folder to every test against its source, and gives the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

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
    unrounded,
    whole_model,
)
from unshard.parity.adapted_weights import AdaptedWeights
from unshard.parity.candidate import Candidate
from unshard.parity.comparison import Comparison
from unshard.parity.generation import generate_on_both_sides
from unshard.parity.recorded import Recording
from unshard.parity.reference import Inputs, Reference
from unshard.parity.rounding import Rounding
from unshard.parity.source_weights import SourceWeights
from unshard.parity.torch_state import choose_device, plain_float32
from unshard.parity.verdict import NOT_FINITE, Check, Proof, Verdict
from unshard.sources.adapters.adapter import Adapter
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
    adapter: Adapter
    unpadded_rows: int
    text: text.SourceText
    recorded: Mapping[str, Tensor] | None = None

    def weights(self, device: torch.device, roundings: Mapping[Role, Rounding]) -> SourceWeights:
        return AdaptedWeights(self.parameters, device, roundings, self.adapter)


@dataclass(frozen=True)
class Folder:
    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    tensors: Mapping[str, Tensor]
    roundings: Mapping[Role, Rounding]
    tokenizer: Path | None
    unrounded: Mapping[str, Tensor]  # see unrounded.py
    adapter_config: dict[str, Any] | None  # `tensors` are then the base's and the adapter's

    def candidate(self, device: torch.device, as_stored: bool = False) -> Candidate:
        tensors = self.tensors if as_stored else {**self.tensors, **self.unrounded}
        return Candidate(self.config, tensors, device, self.adapter_config)


def judge(
    source: Source,
    folder: Folder,
    tolerance: float,
    device_name: str = "auto",
    progress: Callable[[float], None] = lambda _: None,
) -> Verdict:
    device = choose_device(device_name)
    with plain_float32(device):
        candidate = folder.candidate(device)
        model = source.model
        if candidate.encoder_only and "encoder" in model.stacks:
            model = model.encoder_only()
        reference = Reference(model, source.weights(device, folder.roundings))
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
        final = _compare_numbers(comparison, is_small, progress)
        loss = _compare_unrounded(comparison, source, folder, recording, *final)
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
    progress: Callable[[float], None],
) -> tuple[Inputs, torch.Tensor, torch.Tensor]:
    """Returns a prompt, and the candidate's and the reference's result for it."""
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
    return prompt, found, wanted


def _compare_unrounded(
    comparison: Comparison,
    source: Source,
    folder: Folder,
    recording: Recording | None,
    prompt: Inputs,
    found: torch.Tensor,
    wanted: torch.Tensor,
) -> dict[str, float] | None:
    """Returns what rounding has cost, if there was any."""
    forward: whole_model.Forward = comparison.candidate
    reference, device = comparison.reference, comparison.device
    if is_lossy := unrounded.check(comparison, folder.tensors, folder.unrounded):
        found = whole_model.result(comparison, folder.candidate(device, as_stored=True), prompt)
    if reference.weights.lost_precision:
        # The candidate was held to the rounded reference. The unrounded one now stands in for it.
        forward, is_lossy = Reference(reference.model, source.weights(device, {})), True
        wanted = whole_model.result(comparison, forward, prompt)
    if recording:
        whole_model.check_recording(comparison, forward, recording)
    return whole_model.rounding_loss(comparison, found, wanted) if is_lossy else None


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
