"""Exact rewrites of norms. Every family has the first two."""

from dataclasses import replace
from typing import Any

from unshard.families.differences import are_close
from unshard.families.family import Edit, Edits, Folded
from unshard.sources.model import Block, Model, Norm
from unshard.sources.roles import EMBEDDING, FINAL_NORM, OUTPUT, POSITIONS, Owner, Part, Role
from unshard.weights.rules import Expression, Scaled, Shifted


def as_the_class_stores(block: Block, wanted: Block) -> Folded | None:
    """Whether a norm adds one to its weight, and whether it stores ones and zeros."""
    shifts: dict[Part, float] = {}

    def restated(node: Any, theirs: Any) -> Any:
        changes = {}
        for name, norm in vars(node).items():
            if isinstance(norm, Norm) and isinstance(other := getattr(theirs, name, None), Norm):
                changes[name], shifts[Part(name)] = _restated(norm, other)
        return replace(node, **changes)

    changed = replace(restated(block, wanted), op=restated(block.op, wanted.op))
    return None if changed == block else Folded(changed, _shifting(shifts))


def fold_final(model: Model, computed: Model, edits: Edits) -> Model:
    """The same for the final norms. The last one also takes up a factor before the head."""
    stacks, head = dict(model.stacks), model.head
    for name in stacks.keys() & computed.stacks.keys():
        norm, shift = _restated(stacks[name].final_norm, computed.stacks[name].final_norm)
        stacks[name] = replace(stacks[name], final_norm=norm)
        edits[Owner(name)].append(_shifting({FINAL_NORM: shift}))
    if head and computed.head and not are_close(head.scale, computed.head.scale):
        factor = head.scale / computed.head.scale
        edits[Owner("decoder")].append(scaling(FINAL_NORM, stacks["decoder"].final_norm, factor))
        head = replace(head, scale=computed.head.scale)
    return replace(model, stacks=stacks, head=head)


def stream_epsilon(model: Model, computed: Model, edits: Edits) -> Model:
    """Like `output_epsilon`, with all that goes into the residual stream multiplied by c."""
    mine, theirs = (m.stacks["decoder"].final_norm.epsilon for m in (model, computed))
    if are_close(mine, theirs):
        return model
    factor = (theirs / mine) ** 0.5
    edits[Owner()] += (scaling(role.part, None, factor) for role in (EMBEDDING, POSITIONS))
    for owner, _ in model.blocks():
        edits[owner].append(scaling(OUTPUT, None, factor))

    def scaled(norm: Norm) -> Norm:
        return replace(norm, epsilon=norm.epsilon * factor**2)

    model = model.with_blocks(lambda b: b.but(norm_before=b.norm_before and scaled(b.norm_before)))
    stacks = {name: s.but(final_norm=scaled(s.final_norm)) for name, s in model.stacks.items()}
    if (head := model.head) and head.tied:
        head = replace(head, scale=head.scale / factor)
    return replace(model, stacks=stacks, head=head)


def output_epsilon(block: Block, wanted: Block) -> Folded | None:
    """A norm with epsilon e gives the same for x as one with e c² gives for c x."""
    if not (block.norm_after and wanted.norm_after) or block.norm_after == wanted.norm_after:
        return None
    factor = (wanted.norm_after.epsilon / block.norm_after.epsilon) ** 0.5
    norm = replace(block.norm_after, epsilon=wanted.norm_after.epsilon)
    return Folded(replace(block, norm_after=norm), scaling(OUTPUT, None, factor))


def scaling(part: Part, norm: Norm | None, factor: float) -> Edit:
    """Multiplies what a part gives by `factor`. `norm` is that part, if it is a norm."""

    def edit(role: Role, weight: Expression) -> Expression:
        if role.part != part:
            return weight
        if norm and norm.adds_one and not role.is_bias:
            return Shifted(Scaled(Shifted(weight, 1), factor), -1)
        return Scaled(weight, factor)

    return edit


def _restated(norm: Norm, wanted: Norm) -> tuple[Norm, float]:
    """With what has to be added to its weight. An absent weight starts as zeros."""
    if not wanted.has_weight:
        return norm, 0.0
    shift = float(norm.adds_one or not norm.has_weight) - float(wanted.adds_one)
    has_bias = norm.has_bias or wanted.has_bias
    return replace(norm, adds_one=wanted.adds_one, has_weight=True, has_bias=has_bias), shift


def _shifting(shifts: dict[Part, float]) -> Edit:
    def edit(role: Role, weight: Expression) -> Expression:
        shift = 0 if role.is_bias else shifts.get(role.part, 0)
        return Shifted(weight, shift) if shift else weight

    return edit
