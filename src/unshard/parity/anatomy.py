"""Finds the source's blocks in the candidate, by the order in which its modules run."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from unshard.parity.candidate import Candidate
from unshard.parity.reference import Reference
from unshard.sources.model import Block
from unshard.sources.roles import Owner

EMBEDDING, POSITIONS = "the embedding", "the position table"
ENCODER_END, HEAD = "the encoder's final norm", "the final norm and output head"


class OtherStructure(Exception):
    """The two sides differ so much that they cannot be lined up."""


class Step(NamedTuple):
    """A module that runs as one: a table, a norm or an op."""

    module: nn.Module
    layer: nn.Module | None

    @property
    def letter(self) -> str:
        return (
            "T" if isinstance(self.module, nn.Embedding) else "N" if is_norm(self.module) else "O"
        )


@dataclass
class Anatomy:
    """Which of the candidate's modules does the work of each part of the source."""

    tables: dict[str, list[Any]] = field(default_factory=dict)  # of tokens, of positions
    blocks: dict[Owner, list[nn.Module]] = field(default_factory=dict)  # as they run
    layers: dict[Owner, Any] = field(default_factory=dict)  # the module around each block
    final_norms: dict[str, nn.Module] = field(default_factory=dict)
    labels: dict[nn.Module, str] = field(default_factory=dict)
    stream_scale: float = 1.0  # see stream_scale.py

    def op(self, owner: Owner) -> Any:
        return next(module for module in self.blocks[owner] if not is_norm(module))

    def label_of(self, candidate: Candidate, parameter: str) -> str:
        module = candidate.model.get_submodule(parameter.rpartition(".")[0])
        return self.labels.get(module, EMBEDDING if isinstance(module, nn.Embedding) else HEAD)


def is_norm(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    is_vectors = bool(own) and all(p.dim() == 1 for p in own) and not any(module.children())
    return is_vectors and not type(module).__module__.startswith("peft.")  # DoRA's magnitudes


def unwrapped(module: Any) -> Any:
    """What an adapter has been put around."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def trace(candidate: Candidate, reference: Reference) -> Anatomy:
    anatomy, model = Anatomy(), reference.model
    steps = _run_order(candidate, reference)
    letters = "".join("." if step.layer else step.letter for step in steps)
    stack = r"(TT)(\.+)(N)" if model.embedding.learned_positions else r"(T)(\.+)(N)"
    if not (match := re.fullmatch(stack * len(model.stacks) + "O?", letters)):
        raise OtherStructure("its tables, stacks and final norms are not those of the source")
    for index, name in enumerate(model.stacks):
        tables, inside, (norm,) = (steps[slice(*match.span(3 * index + i))] for i in (1, 2, 3))
        anatomy.tables[name] = [step.module for step in tables]
        anatomy.final_norms[name] = norm.module
        anatomy.labels |= dict(zip(anatomy.tables[name], (EMBEDDING, POSITIONS), strict=False))
        anatomy.labels[norm.module] = ENCODER_END if name == "encoder" else HEAD
        layers = [list(own) for _, own in groupby(inside, key=lambda step: step.layer)]
        if len(layers) != (wanted := model.stacks[name].layers):
            raise OtherStructure(
                f"the number of {name} layers is {len(layers)}, where the source has {wanted}"
            )
        for layer, blocks in groupby(model.stacks[name].blocks, key=lambda block: block.layer):
            anatomy.blocks |= (lined_up := _line_up(name, list(blocks), layers[layer]))
            anatomy.layers |= dict.fromkeys(lined_up, layers[layer][0].layer)
    for owner, modules in anatomy.blocks.items():
        anatomy.labels |= {inner: model.label(owner) for m in modules for inner in m.modules()}
    return anatomy


def _line_up(stack: str, blocks: list[Block], steps: list[Step]) -> dict[Owner, list[nn.Module]]:
    wanted = ["N" * bool(b.norm_before) + "O+" + "N" * bool(b.norm_after) for b in blocks]
    letters = "".join(step.letter for step in steps)
    if not (match := re.fullmatch("".join(f"({block})" for block in wanted), letters)):
        words = {"N": "a norm", "O": "an op", "T": "a table"}
        mine, theirs = (
            ", ".join(filter(None, map(words.get, s))) for s in (letters, "".join(wanted))
        )
        raise OtherStructure(f"layer {blocks[0].layer} runs {mine}, where the source runs {theirs}")
    return {
        Owner(stack, block.layer, block.op.kind): [s.module for s in steps[slice(*match.span(i))]]
        for i, block in enumerate(blocks, 1)
    }


def _run_order(candidate: Candidate, reference: Reference) -> list[Step]:
    if candidate.config.is_encoder_decoder != (len(reference.model.stacks) > 1):
        raise OtherStructure(f"the source is no {candidate.config.model_type} model")
    order: list[Step] = []
    ids = torch.zeros(1, 1, dtype=torch.long, device=candidate.device)
    inputs = {f"{reference.input_prefix(s)}input_ids": ids for s in reference.model.stacks}
    with ExitStack() as hooks, candidate.muted_but_for([]):
        for step in _steps(candidate.model, None):
            note = partial(lambda step, *_: order.append(step), step)
            hooks.enter_context(step.module.register_forward_pre_hook(note))
        try:
            candidate(inputs)
        except Exception as error:  # whatever Transformers makes of sizes that do not go together
            raise OtherStructure(
                f"it does not run ({type(error).__name__}: {error})"[:300]
            ) from None
    return order


def _steps(parent: nn.Module, layer: nn.Module | None) -> Iterator[Step]:
    for module in parent.children():
        if isinstance(module, GradientCheckpointingLayer):
            yield from _steps(module, module)
        elif _has_own_weights(module) or (layer and any(map(_is_matrix, module.children()))):
            yield Step(module, layer)
        else:
            yield from _steps(module, layer)


def _has_own_weights(module: nn.Module) -> bool:
    return any(True for _ in unwrapped(module).parameters(recurse=False))


def _is_matrix(module: nn.Module) -> bool:
    return _has_own_weights(module) and not is_norm(module)
