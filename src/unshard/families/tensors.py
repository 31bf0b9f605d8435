"""The rules for a fit: every tensor that the class holds, as an expression over the source's."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from unshard.containers.tensor import Shape
from unshard.discovery import import_all
from unshard.families.family import Names
from unshard.families.fit import Fit
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.model import Block, Model
from unshard.sources.roles import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    HEAD_BIAS,
    NORM_AFTER,
    NORM_BEFORE,
    POSITIONS,
    STREAM_SCALE,
    Owner,
    Role,
)
from unshard.weights.rules import Expression, FirstRows, Rule, Take, Transposed, Zeros


def rules_for(fit: Fit, stored_rows: int, kept_rows: int) -> list[Rule]:
    """The rows are the vocabulary's. A weight that only the class has starts as zeros."""
    import_all("unshard.families.ops")
    names = fit.family.names
    shapes: dict[Shape, Shape] = {}  # few differ, so the rules share them
    in_source = {
        weight.role: shapes.setdefault(weight.shape, weight.shape)
        for weight in _weights(fit.source, names, stored_rows)
    }

    def expression(role: Role, shape: Shape) -> Expression:
        found: Expression = Take(role, in_source[role]) if role in in_source else Zeros(shape)
        for edit in fit.edits.get(role.owner._replace(expert=None), ()):
            found = edit(role, found)
        is_padded = role in (EMBEDDING, HEAD, HEAD_BIAS) and kept_rows != stored_rows
        return FirstRows(found, kept_rows) if is_padded else found

    rules = []
    for target, group in groupby(_weights(fit.computed, names, stored_rows), attrgetter("target")):
        own = list(group)
        parts, first = tuple(expression(weight.role, weight.shape) for weight in own), own[0]
        whole = parts[0] if len(parts) == 1 and not first.target_shape else first.join(parts)
        if names.transposed and first.role.owner.block and len(first.shape) == 2:
            whole = Transposed(whole)
        shape = (1, kept_rows) if first.role == HEAD_BIAS else first.target_shape
        rules.append(Rule(target, whole, first.may_be_cast, shape))
    return sorted(rules, key=lambda rule: names.zeros_last and not rule.expression.roles)


def _weights(model: Model, names: Names, rows: int) -> Iterator[Weight]:
    yield Weight(EMBEDDING, f"{names.embedding}.weight", (rows, model.hidden))
    for name, stack in model.stacks.items():
        yield from _tables(name, model, names, rows)
        for _, blocks in groupby(stack.blocks, key=lambda block: block.layer):
            layer = (
                weight
                for position, block in enumerate(blocks)
                for weight in _in_block(name, position, block, names, model.hidden)
            )
            yield from _in_order(layer, names)
        scope = Scope(Owner(name), "", model.hidden, {})
        target = names.final_norm.format(stack=name)
        yield from scope.norm(FINAL_NORM, target, stack.final_norm, model.hidden)
    if model.head and not model.head.tied:
        yield Weight(HEAD, f"{names.head}.weight", (rows, model.hidden))
    if model.head and model.head.has_bias:
        yield Weight(HEAD_BIAS, names.head_bias, (rows,))


def _tables(stack: str, model: Model, names: Names, rows: int) -> Iterator[Weight]:
    if names.untied_embedding and model.head and not model.head.tied:
        target = f"{names.untied_embedding.format(stack=stack)}.weight"
        yield Weight(EMBEDDING, target, (rows, model.hidden))
    if positions := model.embedding.learned_positions:
        target = f"{names.positions.format(stack=stack)}.weight"
        yield Weight(POSITIONS, target, (positions, model.hidden))


def _in_order(layer: Iterable[Weight], names: Names) -> list[Weight]:
    """Weights with the same target become neighbours."""
    places: dict[str, int] = {}

    def place(weight: Weight) -> tuple[bool, int]:
        is_late = weight.role.part not in names.first_in_layer
        return is_late, places.setdefault(weight.target, len(places))

    return sorted(layer, key=place)


def _in_block(
    stack: str, position: int, block: Block, names: Names, hidden: int
) -> Iterator[Weight]:
    owner, own = Owner(stack, block.layer, block.op.kind), names.blocks[block.op.kind]
    path = names.layer.format(stack=stack, layer=block.layer, position=position)
    layer = Scope(owner, path, hidden, {})
    yield from layer.norm(NORM_BEFORE, own.norm_before, block.norm_before, hidden)
    yield from (own.weights or weights)(
        block.op, Scope(owner, f"{path}.{own.module}".rstrip("."), hidden, own.parts)
    )
    yield from layer.norm(NORM_AFTER, own.norm_after, block.norm_after, hidden)
    if block.scales_stream:
        yield layer.vector(STREAM_SCALE, "layer_scalar", 1)
