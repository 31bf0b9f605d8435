"""Exact rewrites of the output head. Every family has them."""

from dataclasses import replace

from unshard.families.family import Edits
from unshard.sources.model import Model
from unshard.sources.roles import EMBEDDING, HEAD, Role
from unshard.weights.rules import Expression, Take, Zeros


def fold(model: Model, computed: Model, edits: Edits) -> Model:
    """A class may always have a bias, which is then zeros, or never tie, and then gets a copy."""
    if not (model.head and computed.head):
        return model
    if model.head.tied and not computed.head.tied:
        edits[HEAD.owner].append(_copy_of_the_embedding)
    tied = model.head.tied and computed.head.tied
    has_bias = model.head.has_bias or computed.head.has_bias
    return replace(model, head=replace(model.head, tied=tied, has_bias=has_bias))


def _copy_of_the_embedding(role: Role, weight: Expression) -> Expression:
    return Take(EMBEDDING, weight.shape) if role == HEAD and isinstance(weight, Zeros) else weight
