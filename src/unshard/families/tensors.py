"""The rules for a fit: every tensor that the class holds, as an expression over the source's."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from unshard.containers.tensor import Shape
from unshard.discovery import import_all
from unshard.families.family import Names
from unshard.families.fit import Fit
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.adapters.adapter import NO_ADAPTER, Adapter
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
from unshard.weights.merge import Merged, RescaledBias
from unshard.weights.rules import Expression, FirstRows, Rule, Take, Transposed, Zeros


class Tensors:
    """The rows are the vocabulary's."""

    def __init__(
        self, fit: Fit, stored_rows: int, kept_rows: int, adapter: Adapter = NO_ADAPTER
    ) -> None:
        import_all("unshard.families.ops")
        self.names = fit.family.names
        self._fit, self._adapter = fit, adapter
        self._stored_rows, self._kept_rows = stored_rows, kept_rows
        shapes: dict[Shape, Shape] = {}  # few differ, so the rules share them
        self._in_source = {
            weight.role: shapes.setdefault(weight.shape, weight.shape)
            for weight in _weights(fit.source, self.names, stored_rows)
        }

    def rules(self) -> list[Rule]:
        rules = []
        for target, own in self.by_target():
            parts, first = tuple(self.edited(w.role, self._unedited(w)) for w in own), own[0]
            whole = parts[0] if len(parts) == 1 and not first.target_shape else first.join(parts)
            if self.names.transposed and first.role.owner.block and len(first.shape) == 2:
                whole = Transposed(whole)
            shape = (1, self._kept_rows) if first.role == HEAD_BIAS else first.target_shape
            rules.append(Rule(target, whole, first.may_be_cast, shape))
        return sorted(rules, key=lambda rule: self.names.zeros_last and not rule.expression.roles)

    def by_target(self) -> Iterator[tuple[str, list[Weight]]]:
        held = _weights(self._fit.computed, self.names, self._stored_rows)
        return ((target, list(own)) for target, own in groupby(held, attrgetter("target")))

    def is_in_source(self, role: Role) -> bool:
        return role in self._in_source

    def take(self, role: Role) -> Take:
        return Take(role, self._in_source[role])

    def edited(self, role: Role, weight: Expression) -> Expression:
        for edit in self._fit.edits.get(role.owner._replace(expert=None), ()):
            weight = edit(role, weight)
        is_padded = role in (EMBEDDING, HEAD, HEAD_BIAS) and self._kept_rows != self._stored_rows
        return FirstRows(weight, self._kept_rows) if is_padded else weight

    def _unedited(self, weight: Weight) -> Expression:
        """A weight that only the class has starts as zeros."""
        if not self.is_in_source(role := weight.role):
            return Zeros(weight.shape)
        if low_rank := self._adapter.low_ranks.get(role):
            return Merged(self.take(role), low_rank)
        if role.is_bias and (low_rank := self._adapter.of_bias(role)):
            matrix = self.take(role._replace(is_bias=False))
            return RescaledBias(self.take(role), Merged(matrix, low_rank))
        return self.take(role)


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
