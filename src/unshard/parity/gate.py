"""Puts a Transformers folder to every test against its source, and gives the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from unshard.errors import UsageError
from unshard.parity import anatomy, blockwise, probes, streaming, structure, text, whole_model
from unshard.parity.candidate import Candidate
from unshard.parity.generation import generate_on_both_sides
from unshard.parity.recorded import Recording
from unshard.parity.reference.choice import reference_for
from unshard.parity.reference.weights import Rounding, Weights
from unshard.parity.torch_state import plain_float32
from unshard.parity.trial import Trial
from unshard.parity.verdict import NOT_FINITE, Check, Proof, Verdict
from unshard.sources.spec import DecoderSpec, T5Spec

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

SMALL_MODEL = 100_000_000  # parameters; up to here, longer prompts and generated text are cheap
TOKENS_IF_SMALL, TOKENS_IF_LARGE = 48, 16


@dataclass(frozen=True)
class Source:
    spec: DecoderSpec | T5Spec
    parameters: Mapping[str, list[Tensor]]
    unpadded_rows: int
    facts: text.TextFacts
    recorded: Mapping[str, Tensor] | None = None


@dataclass(frozen=True)
class Folder:
    config: dict[str, Any]
    generation_config: dict[str, Any] | None
    tensors: Mapping[str, Tensor]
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
    device, facts = choose_device(device_name), source.facts
    with plain_float32(device):
        candidate = Candidate(folder.config, folder.tensors, device)
        weights = Weights(source.parameters, device, candidate.rounding())
        reference = reference_for(source.spec, weights, candidate.encoder_only)
        trial = Trial(reference, candidate, source.unpadded_rows, tolerance, progress)
        recording = (
            None
            if source.recorded is None
            else Recording(source.recorded, reference.stacks, device)
        )
        proof: Proof = "recorded" if recording else "reference"
        verdict = Verdict(proof, tolerance, device.type, notes=candidate.notes)
        if faults := structure.faults(trial, facts.vocabulary_size) or candidate.faults:
            return replace(verdict, checks=faults)

        is_small = sum(math.prod(t.shape) for t in folder.tensors.values()) <= SMALL_MODEL
        loss = _compare_numbers(trial, TOKENS_IF_SMALL if is_small else TOKENS_IF_LARGE, recording)
        text.check_special_ids(trial, facts, folder.generation_config)
        tokenizer = folder.tokenizer and text.check_tokenizer(trial, facts, folder.tokenizer)
        if tokenizer and is_small and reference.has_head:
            verdict = replace(verdict, generations=generate_on_both_sides(trial, facts, tokenizer))
        return replace(verdict, checks=_not_finite(trial) + _in_order(trial), rounding_loss=loss)


def _compare_numbers(
    trial: Trial, tokens: int, recording: Recording | None
) -> dict[str, float] | None:
    """Returns what a cast has cost, if there was one."""
    probes.run_all(trial)
    inputs = blockwise.make_inputs(trial, min(tokens, trial.longest))
    found, wanted = blockwise.BlockwisePass(trial, inputs).run()
    prompt = {key: rows[:1] for key, rows in inputs.items()}
    whole_model.check_end_to_end(trial, prompt, found, wanted)

    model: whole_model.Model = trial.candidate
    loss, weights = None, trial.reference.weights
    if weights.lost_precision:
        # The candidate was held to the rounded reference. The unrounded one now stands in for it.
        exact = Weights(weights.parameters, weights.device, Rounding())
        model = reference_for(trial.reference.spec, exact, trial.candidate.encoder_only)
        loss = whole_model.rounding_loss(trial, model, prompt, found)
    if recording:
        whole_model.check_recording(trial, model, recording)
    return loss


def _in_order(trial: Trial) -> list[Check]:
    """Sorted as the model computes, so that the first fault is the cause of the others."""
    places = [anatomy.EMBEDDING, anatomy.POSITIONS]
    for stack in trial.reference.stacks:
        places += map(str, trial.reference.blocks(stack))
        places.append(anatomy.ENCODER_END if stack == "encoder" else anatomy.HEAD)
    rank = {place: index for index, place in enumerate(places)}
    return sorted(trial.checks, key=lambda check: rank.get(check.block, len(rank)))


def _not_finite(trial: Trial) -> list[Check]:
    """If a result was not finite, the tensor that is to blame."""
    if not any(check.fault == NOT_FINITE for check in trial.checks):
        return []
    in_source = (rank for ranks in trial.reference.weights.parameters.values() for rank in ranks)
    in_candidate = streaming.first_non_finite(trial.candidate.stored.values())
    name = in_candidate or streaming.first_non_finite(in_source)
    block = anatomy.block_of(in_candidate) if in_candidate else "the source"
    return (
        [Check(block, "the stored values", fault=f"{name} holds NaN or infinity")] if name else []
    )
