"""One pair of factors for each matrix of the class, whatever parts and folds that matrix has."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from unshard.containers.tensor import Shape
from unshard.families.differences import are_close
from unshard.families.scope import Weight
from unshard.families.tensors import Tensors
from unshard.sources.checkpoint import Inventory
from unshard.weights.merge import factors_of
from unshard.weights.rules import (
    Alternated,
    Among,
    Change,
    Expression,
    Joined,
    Padded,
    Scaled,
    Zeros,
)


class Module(NamedTuple):
    rank: int
    a: Expression
    b: Expression
    magnitude: Expression | None = None
    shape_of_b: Shape | None = None


class _Parts(NamedTuple):
    """Of one matrix. Each A has its own columns of every B."""

    a: list[Expression]
    b: list[Expression]
    magnitudes: list[Expression]


class Factors:
    def __init__(self, tensors: Tensors, inventory: Inventory) -> None:
        self._tensors, self._parameters = tensors, inventory.parameters
        self._low_ranks = inventory.adapter.low_ranks
        # Other scales go into B, since engines such as vLLM read only one.
        self.scale = Counter(own.scale for own in self._low_ranks.values()).most_common(1)[0][0]

    def of_a_matrix(self, weights: list[Weight]) -> Module | None:
        if not (rank := self._rank(weights)):
            return None
        a, b, magnitudes = self._parts(weights, rank)
        join = weights[0].join
        magnitude = join(tuple(magnitudes)) if len(magnitudes) == len(weights) else None
        return Module(rank, Joined(tuple(a)), join(tuple(b)), magnitude)

    def of_experts(self, weights: list[Weight]) -> Module | None:
        """A is [experts x rank, in], and B is [out, rank x experts]."""
        experts = defaultdict(list)
        for weight in weights:
            experts[weight.role.owner.expert].append(weight)
        if not (rank := max(map(self._rank, experts.values()))):
            return None
        each = [self._parts(own, rank) for own in experts.values()]
        stacks = tuple(map(Alternated, zip(*(parts.b for parts in each), strict=True)))
        alternates = self._tensors.names.in_peft.alternates_gate_and_up
        return Module(
            rank,
            Joined(tuple(a for parts in each for a in parts.a)),
            Alternated(stacks, axis=1) if alternates else Joined(stacks),
            shape_of_b=(len(stacks) * weights[0].shape[0], rank * len(each)),
        )

    def _rank(self, weights: list[Weight]) -> int:
        roles = (weight.role for weight in weights if weight.role in self._low_ranks)
        return sum({self._parameters[r.of("A")]: self._low_ranks[r].rank for r in roles}.values())

    def _parts(self, weights: list[Weight], rank: int) -> _Parts:
        parts, columns, used = _Parts([], [], []), {}, 0
        for weight in weights:
            if not (low_rank := self._low_ranks.get(weight.role)):
                parts.b.append(Zeros((weight.shape[0], rank)))
                continue
            take = self._tensors.take(weight.role)
            edited = self._tensors.edited(weight.role, take)
            a, b, *magnitude = _edited_alike(edited, list(factors_of(take, low_rank)))
            if (shared := self._parameters[weight.role.of("A")]) not in columns:
                columns[shared], used = used, used + low_rank.rank
                parts.a.append(a)
            if not are_close(low_rank.scale, self.scale):
                b = Scaled(b, low_rank.scale / self.scale)
            parts.b.append(b if low_rank.rank == rank else Among(b, columns[shared], rank))
            parts.magnitudes.extend(magnitude)
        if used < rank:
            parts.a.append(Zeros((rank - used, weights[0].shape[1])))
        return parts


def _edited_alike(weight: Expression, factors: list[Expression]) -> list[Expression]:
    """A fold of a weight's columns goes to A, and one of its rows to the other factors."""
    if not isinstance(weight, Change):
        return factors
    a, *others = _edited_alike(weight.inner, factors)
    if not isinstance(weight, Padded):
        return [a, *(replace(weight, inner=factor) for factor in others)]
    if weight.axis == 1:
        return [replace(weight, inner=a), *others]
    return [a, replace(weight, inner=others[0])]  # DoRA would divide by the new rows' norms
