"""The MLP in Transformers: separate gate and up projections."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from unshard.families.family import Config, Folded, activation_named
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.model import Block
from unshard.sources.ops.mlp import GATE, UP, Mlp
from unshard.sources.roles import OUTPUT, Part

UNGATED_UP = Part("ungated_up")  # for a family that has another name for `up` without a gate


@weights.register
def _(op: Mlp, scope: Scope) -> Iterator[Weight]:
    if op.gated:
        yield from scope.linear(GATE, "gate_proj", (op.width, scope.hidden), op.has_bias)
    elif UNGATED_UP in scope.renamed:
        scope = replace(scope, renamed={**scope.renamed, UP: scope.renamed[UNGATED_UP]})
    yield from scope.linear(UP, "up_proj", (op.width, scope.hidden), op.has_bias)
    yield from scope.linear(OUTPUT, "down_proj", (scope.hidden, op.width), op.has_bias)


def computed(config: Config, **departures: Any) -> Mlp:
    activation = activation_named(config.get("hidden_activation") or config["hidden_act"])
    return replace(Mlp(width=config["intermediate_size"], activation=activation), **departures)


def zero_biases(block: Block, wanted: Block) -> Folded | None:
    if isinstance(block.op, Mlp) and isinstance(wanted.op, Mlp) and wanted.op.has_bias:
        return Folded(replace(block, op=replace(block.op, has_bias=True)))
    return None
