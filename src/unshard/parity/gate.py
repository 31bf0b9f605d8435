"""Puts a Transformers folder to every test against its source, and gives the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from unshard.errors import UsageError
from unshard.parity import anatomy, blockwise, measure, probes, streaming, text
from unshard.parity.candidate import Candidate
from unshard.parity.recorded import RECORDED, Recording
from unshard.parity.reference.choice import reference_for
from unshard.parity.reference.model import Block, Inputs, Reference, stack_inputs
from unshard.parity.reference.weights import Rounding, Weights
from unshard.parity.trial import Trial
from unshard.parity.verdict import END_TO_END, Check, Verdict
from unshard.sources.spec import DecoderSpec, T5Spec

if TYPE_CHECKING:
    from unshard.containers.tensor import Tensor

DEPTH_ALLOWANCE = 10  # times the tolerance, for results that went through every block
FLOAT_NOISE = 1e-6  # about what one block's float32 sums lose
SMALL_MODEL = 100_000_000  # parameters; up to here, longer prompts and generated text are cheap
STRUCTURE = "the model's structure"


@dataclass(frozen=True)
class Source:
    spec: DecoderSpec | T5Spec
    parameters: Mapping[str, list[Tensor]]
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
    device = choose_device(device_name)
    with _full_precision(), torch.no_grad():
        candidate = Candidate(folder.config, folder.tensors, device)
        weights = Weights(source.parameters, device, candidate.rounding())
        reference = reference_for(source.spec, weights, candidate.encoder_only)
        trial = Trial(reference, candidate, tolerance, progress)
        recording = source.recorded and Recording(source.recorded, reference.stacks, device)
        verdict = Verdict(
            "recorded" if recording else "reference", tolerance, device.type, notes=candidate.notes
        )
        if faults := _structural_faults(trial, source) or candidate.faults:
            return replace(verdict, checks=faults)

        is_small = sum(math.prod(t.shape) for t in folder.tensors.values()) <= SMALL_MODEL
        probes.run_all(trial)
        inputs = blockwise.make_inputs(trial, min(48 if is_small else 16, _longest(source.spec)))
        found, wanted = blockwise.BlockwisePass(trial, inputs).run()
        prompt = {key: rows[:1] for key, rows in inputs.items()}
        allowed = _check_end_to_end(trial, prompt, found, wanted)

        model: Callable[[Inputs], torch.Tensor] = candidate
        if weights.lost_precision:
            # The candidate is proven equal to the rounded reference. What it lost is set apart.
            model = reference_for(
                source.spec, Weights(source.parameters, device, Rounding()), candidate.encoder_only
            )
            loss = measure.rounding_loss(found, _on_prompt(trial, model, prompt))
            loss = loss if reference.has_head else {"relative_error": loss["relative_error"]}
            verdict = replace(
                verdict, rounding_loss=loss if all(map(math.isfinite, loss.values())) else None
            )
        if recording:
            pair = recording.run(model, trial.rows, found.shape[-1], _longest(source.spec))
            trial.checks.append(
                Check.measured(RECORDED, "--expect", measure.relative_error(*pair), allowed)
            )

        text.check_special_ids(trial, source.facts, folder.generation_config)
        tokenizer = folder.tokenizer and text.check_tokenizer(trial, source.facts, folder.tokenizer)
        can_write = reference.has_head and not any(
            check.fault for check in trial.checks if check.block == text.TOKENIZER
        )
        if tokenizer and is_small and can_write:
            verdict = replace(
                verdict, generations=text.generate_on_both_sides(trial, source.facts, tokenizer)
            )
        return replace(verdict, checks=_in_order(trial, source))


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 off, and Transformers' advice to its own users silenced."""
    precision, verbosity = (
        torch.get_float32_matmul_precision(),
        transformers.logging.get_verbosity(),
    )
    torch.set_float32_matmul_precision("highest")
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        transformers.logging.set_verbosity(verbosity)


def _longest(spec: DecoderSpec | T5Spec) -> int:
    return spec.context if isinstance(spec, DecoderSpec) and not spec.rope else 1 << 30


def _structural_faults(trial: Trial, source: Source) -> list[Check]:
    """Differences so large that the two sides cannot even be lined up."""
    spec, candidate = source.spec, trial.candidate
    config = candidate.config
    if candidate.is_t5 != isinstance(spec, T5Spec):
        return [
            Check(STRUCTURE, "config.json", fault=f"the source is no {config.model_type} model")
        ]
    sizes = [("the hidden size", config.hidden_size, spec.hidden)]
    for stack in trial.reference.stacks:
        layers = trial.reference.blocks(stack)[-1].layer + 1
        sizes.append(
            (
                f"the number of {stack} layers".replace("  ", " "),
                len(candidate.anatomy.layers(stack)),
                layers,
            )
        )
    if isinstance(spec, DecoderSpec):
        sizes.append(
            (
                "the number of learned positions",
                getattr(config, "n_positions", 0),
                0 if spec.rope else spec.context,
            )
        )
        for block in trial.reference.blocks("")[1::2] if sizes[1][1] == spec.layers else []:
            experts = getattr(candidate.anatomy.parts(block)[1], "experts", None)
            sizes.append(
                ("the number of experts", experts.num_experts if experts else 0, spec.experts)
            )
    else:
        sizes.append(("the number of heads", config.num_heads, spec.heads))
    faults = [
        f"{what} is {mine}, where the source has {theirs}"
        for what, mine, theirs in sizes
        if mine != theirs
    ]
    if getattr(config, "use_parallel_residual", False):
        faults.append("attention and MLP run in parallel, where the source runs them in turn")
    stored = sum(rank.shape[0] for rank in source.parameters["embedding"])
    if not (source.facts.vocabulary_size or 1) <= trial.rows <= stored:
        used = f"uses {source.facts.vocabulary_size} and " if source.facts.vocabulary_size else ""
        faults.append(
            f"the vocabulary has {trial.rows} rows, where the source {used}stores {stored}"
        )
    return [Check(STRUCTURE, "config.json", fault=fault) for fault in dict.fromkeys(faults)]


def _on_prompt(
    trial: Trial, model: Callable[[Inputs], torch.Tensor], prompt: Inputs
) -> torch.Tensor:
    real = stack_inputs(prompt, trial.reference.stacks[-1])[1]
    result = model(prompt)[real]
    return result[:, : trial.rows] if trial.reference.has_head else result


def _check_end_to_end(
    trial: Trial, prompt: Inputs, found: torch.Tensor, wanted: torch.Tensor
) -> float:
    """Returns the tolerance that applied."""
    error, allowed = measure.relative_error(found, wanted), DEPTH_ALLOWANCE * trial.tolerance
    probe = "a padded prompt"
    if error > allowed and not any(check.fault for check in trial.checks):
        # Every block agrees on the same input. Some models blow up rounding; see if this one does.
        disturbed = _on_prompt(trial, partial(trial.reference, disturb=FLOAT_NOISE), prompt)
        drift = measure.relative_error(disturbed, wanted)
        allowed = max(allowed, DEPTH_ALLOWANCE * drift)
        probe += f", on which the source itself turns float32 rounding into {drift:.0e}"
    trial.checks.append(Check.measured(END_TO_END, probe, error, allowed))
    return allowed


def _in_order(trial: Trial, source: Source) -> list[Check]:
    """Sorted as the model computes, so that the first fault is the cause of the others."""
    reference: Reference[Any] = trial.reference
    places: list[Block | str] = [anatomy.EMBEDDING, anatomy.POSITIONS]
    for stack in reference.stacks:
        places += [
            *reference.blocks(stack),
            anatomy.ENCODER_END if stack == "encoder" else anatomy.HEAD,
        ]
    rank = {str(place): index for index, place in enumerate(places)}
    checks = sorted(trial.checks, key=lambda check: rank.get(check.block, len(rank)))
    if any("not finite" in check.fault for check in checks):
        in_source = (rank for ranks in source.parameters.values() for rank in ranks)
        if name := streaming.first_non_finite(trial.candidate.stored.values()):
            checks.insert(
                0,
                Check(
                    anatomy.block_of(name),
                    "the stored values",
                    fault=f"{name} holds NaN or infinity",
                ),
            )
        elif name := streaming.first_non_finite(in_source):
            checks.insert(
                0, Check("the source", "the stored values", fault=f"{name} holds NaN or infinity")
            )
    return checks
