"""Puts a Transformers folder to every test against its source, and gives the verdict."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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
    read_ahead,
    stream_scale,
    streaming,
    structure,
    tables,
    text,
    unrounded,
    whole_model,
)
from unshard.parity.adapted_weights import AdaptedWeights
from unshard.parity.branch import Branch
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
from unshard.sources.roles import Owner, Parameter, Role

if TYPE_CHECKING:
    from unshard.containers.blob import Blob
    from unshard.containers.tensor import Tensor

SMALL_MODEL = 100_000_000  # parameters; up to here, longer prompts and generated text are cheap
TOKENS_IF_SMALL, TOKENS_IF_LARGE = 48, 16
IN_SHARES = (
    "A cluster's workers proved the layers and the stream between them. No pass ran end to end."
)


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


@dataclass(frozen=True)
class Trial:
    source: Source
    folder: Folder
    tolerance: float
    device: str = "auto"

    @property
    def can_be_spread(self) -> bool:
        """Recorded logits and the cost of rounding need passes through the whole model."""
        return not (self.source.recorded or self.folder.roundings or self.folder.unrounded)


Elsewhere = Callable[[Trial], list[Verdict]]  # has every share of the layers judged


def share_of(model: Model, index: int, count: int) -> list[Owner]:
    """The blocks of one of `count` runs of layers."""
    layers = list(dict.fromkeys(owner[:2] for owner, _ in model.blocks()))
    own = layers[len(layers) * index // count : len(layers) * (index + 1) // count]
    return [owner for owner, _ in model.blocks() if owner[:2] in own]


def extents_of(source: Source, owners: list[Owner]) -> Iterator[Blob]:
    layers = {owner[:2] for owner in owners}
    own = (p for role, p in source.parameters.items() if role.owner[:2] in layers)
    return (blob for parameter in own for piece in parameter.pieces for blob in piece.extents())


def judge_share(trial: Trial, owners: list[Owner]) -> Verdict:
    """Only these blocks are read."""
    with _computing(trial) as device:
        try:
            comparison = _line_up(trial, device)
        except anatomy.OtherStructure:
            return Verdict()  # `judge` finds the same, and says so
        structure.check(comparison, trial.source.text.vocabulary_size)
        if comparison.has_faults:
            return Verdict(checks=list(comparison.checks.values()))
        stream_scale.undo(comparison)
        branches = [branch for branch in comparison.reference.branches if branch.owner in owners]
        _probe(comparison, branches)
        blockwise.BlockwisePass(comparison, _inputs(comparison, False), branches).run(
            lambda _: None
        )
        return Verdict(checks=list(comparison.checks.values()), notes=comparison.notes)


@contextmanager
def _computing(trial: Trial) -> Iterator[torch.device]:
    device = choose_device(trial.device)
    with plain_float32(device), read_ahead.in_place_of_torchs_threads():
        yield device


def _line_up(trial: Trial, device: torch.device) -> Comparison:
    source, candidate = trial.source, trial.folder.candidate(device)
    model = source.model
    if candidate.encoder_only and "encoder" in model.stacks:
        model = model.encoder_only()
    reference = Reference(model, source.weights(device, trial.folder.roundings))
    parts = anatomy.trace(candidate, reference)
    return Comparison(reference, candidate, parts, source.unpadded_rows, trial.tolerance)


def judge(
    trial: Trial, progress: Callable[[float], None], elsewhere: Elsewhere | None = None
) -> Verdict:
    source, folder = trial.source, trial.folder
    proof: Proof = "reference" if source.recorded is None else "recorded"
    shares = elsewhere(trial) if elsewhere else []
    with _computing(trial) as device:
        verdict = Verdict(proof, trial.tolerance, device.type)
        try:
            comparison = _line_up(trial, device)
        except anatomy.OtherStructure as difference:
            fault = Check(structure.STRUCTURE, "config.json", fault=str(difference))
            return replace(verdict, checks=[fault])
        model, reference = comparison.reference.model, comparison.reference
        recording = None if source.recorded is None else Recording(source.recorded, reference)
        verdict = replace(verdict, notes=comparison.candidate.loading.notes)
        structure.check(comparison, source.text.vocabulary_size)
        if comparison.has_faults:
            return replace(verdict, checks=_in_order(comparison))

        is_small = sum(math.prod(t.shape) for t in folder.tensors.values()) <= SMALL_MODEL
        stream_scale.undo(comparison)
        tables.check(comparison)
        loss = None
        if shares and not is_small:
            _compare_around_the_layers(comparison)
        else:
            final = _compare_numbers(comparison, is_small, progress)
            loss = _compare_unrounded(comparison, source, folder, recording, *final)
        for share in shares:
            comparison.take_over(share)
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
    branches, inputs = comparison.reference.branches, _inputs(comparison, is_small)
    _probe(comparison, branches)
    found, wanted = blockwise.BlockwisePass(comparison, inputs, branches).run(progress)
    tokens = inputs["input_ids"].shape[1]
    cache.check(comparison, tokens, steps=2 if is_small else 1, every_block=is_small)
    prompt = {key: rows[:1] for key, rows in inputs.items()}
    whole_model.check_end_to_end(comparison, prompt, found, wanted)
    return prompt, found, wanted


def _compare_around_the_layers(comparison: Comparison) -> None:
    inputs = _inputs(comparison, is_small=False)
    blockwise.BlockwisePass(comparison, inputs, []).run(lambda _: None)
    cache.check(comparison, inputs["input_ids"].shape[1], steps=1, every_block=False)
    comparison.notes.append(IN_SHARES)


def _probe(comparison: Comparison, branches: list[Branch[Any]]) -> None:
    for kind in dict.fromkeys(type(branch) for branch in branches):
        kind.probe(comparison, [branch for branch in branches if type(branch) is kind])


def _inputs(comparison: Comparison, is_small: bool) -> Inputs:
    tokens = min(TOKENS_IF_SMALL if is_small else TOKENS_IF_LARGE, comparison.longest)
    return blockwise.make_inputs(comparison, tokens)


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
