"""A rule read backwards: from a tensor of a Transformers folder to the weights that it holds."""

from collections.abc import Iterator

from unshard.containers.tensor import Shape, Tensor, row_major
from unshard.errors import Refusal
from unshard.sources.roles import Fusion, Role
from unshard.weights import layouts
from unshard.weights.rules import Alternated, Expression, Joined, Rule, Take, Transposed


def weights_in(stored: Tensor, rule: Rule) -> Iterator[tuple[Role, Tensor]]:
    """For a rule that only rearranges."""
    shape, (_, _, storage, offset, strides) = _shape(rule.expression), stored.chunks[0]
    if stored.shape != (rule.shape or shape) or (rule.shape and strides != row_major(rule.shape)):
        raise Refusal(
            f"{stored.name} in the base has the shape {list(stored.shape)}, where the adapter's "
            f"settings imply {list(rule.shape or shape)}. It was trained on another base."
        )
    if rule.shape:
        stored = Tensor.over(stored.name, stored.dtype, shape, storage, offset)
    return _taken_apart(stored, rule.expression)


def _taken_apart(tensor: Tensor, expression: Expression) -> Iterator[tuple[Role, Tensor]]:
    match expression:
        case Alternated(parts):
            for part, own in zip(parts, tensor.unstack(len(tensor.shape) - 1), strict=True):
                yield from _taken_apart(own, part)
        case Joined(parts, groups):
            sizes = tuple(_shape(part)[0] for part in parts)
            for at, part in enumerate(parts):
                yield from _taken_apart(layouts.unfuse(tensor, Fusion(sizes, groups, at)), part)
        case Transposed(inner):
            yield from _taken_apart(tensor.transpose(), inner)
        case _:
            yield expression.roles[0], tensor


def _shape(expression: Expression) -> Shape:
    match expression:
        case Alternated(parts):
            return (*_shape(parts[0]), len(parts))
        case Joined(parts):
            return (sum(_shape(part)[0] for part in parts), *_shape(parts[0])[1:])
        case Transposed(inner):
            return _shape(inner)[::-1]
    assert isinstance(expression, Take)
    return expression.shape
