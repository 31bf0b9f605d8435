"""Experts in Transformers' files: each one an MLP of its own."""

from collections.abc import Iterator
from dataclasses import replace

from unshard.families.differences import are_close
from unshard.families.family import Folded
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.model import Block
from unshard.sources.ops.experts import (
    CHOICE_BIAS,
    FROM_LATENT,
    ROUTER,
    SHARED,
    SHARED_GATE,
    TO_LATENT,
    Experts,
)
from unshard.sources.roles import OUTPUT, Part, Role
from unshard.weights.rules import Expression, Padded, RaisedToZero, Scaled

# For a family that names these modules otherwise.
ROUTED_EXPERT, SHARED_EXPERT = Part("routed_expert"), Part("shared_expert")


@weights.register
def _(op: Experts, scope: Scope) -> Iterator[Weight]:
    yield from scope.linear(ROUTER, "gate", (op.count, scope.hidden), op.router.has_bias)
    if op.router.has_choice_bias:
        yield scope.precise(CHOICE_BIAS, "gate.e_score_correction_bias", (op.count,))
    routed = replace(scope, hidden=op.latent_width or scope.hidden)
    if op.latent_width:
        yield from scope.linear(TO_LATENT, "fc1_latent_proj", (op.latent_width, scope.hidden))
        yield from scope.linear(FROM_LATENT, "fc2_latent_proj", (scope.hidden, op.latent_width))
    for number in range(op.count):
        yield from weights(op.expert, routed.of_expert(number, ROUTED_EXPERT, "experts.{expert}"))
    if op.shared_expert:
        yield from weights(
            op.shared_expert, scope.of_expert(SHARED, SHARED_EXPERT, "shared_experts")
        )
    if op.shared_gate:
        yield from scope.linear(SHARED_GATE, "shared_expert_gate", (1, scope.hidden))


def routing_factor_into_experts(block: Block, wanted: Block) -> Folded | None:
    if not (isinstance(op := block.op, Experts) and isinstance(other := wanted.op, Experts)):
        return None
    if are_close(op.router.factor, other.router.factor):
        return None

    def edit(role: Role, weight: Expression) -> Expression:
        is_routed = role.part == OUTPUT and role.owner.expert != SHARED
        return Scaled(weight, op.router.factor / other.router.factor) if is_routed else weight

    router = replace(op.router, factor=other.router.factor)
    return Folded(replace(block, op=replace(op, router=router)), edit)


def idle_parts(block: Block, wanted: Block) -> Folded | None:
    """A shared expert or a choice bias of zeros does nothing."""
    if not (isinstance(op := block.op, Experts) and isinstance(other := wanted.op, Experts)):
        return None
    if not op.shared_expert:
        op = replace(op, shared_expert=other.shared_expert, shared_gate=other.shared_gate)
    if other.router.has_choice_bias:
        op = replace(op, router=replace(op.router, has_choice_bias=True))
    return Folded(replace(block, op=op))


def wider_shared_expert(block: Block, wanted: Block) -> Folded | None:
    """For a class that counts its width in experts. The new units are zeros."""
    if not (isinstance(op := block.op, Experts) and isinstance(other := wanted.op, Experts)):
        return None
    shared, wider = op.shared_expert, other.shared_expert
    if not (shared and wider and shared.width < wider.width):
        return None

    def edit(role: Role, weight: Expression) -> Expression:
        is_output = role.part == OUTPUT
        if role.owner.expert != SHARED or (is_output and role.is_bias):
            return weight
        return Padded(weight, int(is_output), (1, shared.width), (1, wider.width))

    padded = replace(op, shared_expert=replace(shared, width=wider.width))
    return Folded(replace(block, op=padded), edit)


def shared_gate_held_open(block: Block, wanted: Block) -> Folded | None:
    """A gate of zeros lets half through, of an expert whose output is doubled."""
    if not (isinstance(op := block.op, Experts) and isinstance(other := wanted.op, Experts)):
        return None
    if op.shared_gate or not (op.shared_expert and other.shared_gate):
        return None

    def edit(role: Role, weight: Expression) -> Expression:
        return Scaled(weight, 2) if (role.part, role.owner.expert) == (OUTPUT, SHARED) else weight

    return Folded(replace(block, op=replace(op, shared_gate=True)), edit)


def choice_bias_above_zero(block: Block, wanted: Block) -> Folded | None:
    """Transformers 4.57 gives the experts of dropped groups the score 0, which would beat a
    negative one. Adding one number to the whole bias changes no choice."""
    if not (isinstance(op := block.op, Experts) and op.router.groups):
        return None
    return Folded(block, lambda role, w: RaisedToZero(w) if role.part == CHOICE_BIAS else w)
