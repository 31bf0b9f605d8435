"""What a family is, and the traits of a decoder by which one is chosen."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

from unshard.sources.spec import Activation, DecoderSpec, Spec
from unshard.weights.layouts import Blocks, Interleaved, Layout, VocabularyRows
from unshard.weights.rules import Rule

S = TypeVar("S", bound=Spec)
Config = dict[str, object]  # a value that comes from the checkpoint is `Cited`

ACTIVATIONS: dict[Activation, str] = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_new",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "relu": "relu",
    "relu2": "relu2",
}


class Trait(Enum):
    """A way in which a decoder departs from RMSNorm, a gated MLP, full rope and no biases."""

    LAYER_NORM = "LayerNorm"
    UNGATED = "an ungated MLP"
    LEARNED_POSITIONS = "learned positions"
    PARTIAL_ROPE = "partial rope"
    ROPE_SCALING = "rope scaling"
    WINDOW = "a sliding window"
    QKV_BIAS = "a bias on q, k and v alone"
    ALL_BIASES = "biases on all linear layers"
    QK_NORM = "q and k norms"
    EXPERTS = "experts"
    SOFTMAX_FIRST = "expert weights that are not renormalised"
    SCALED_EMBEDDING = "a scaled embedding"
    GROUPED_QUERIES = "grouped queries"
    OWN_HEAD_SIZE = "a head size other than hidden / heads"
    UNEVEN_HEADS = "a hidden size that the heads do not divide"


def traits(spec: DecoderSpec) -> set[Trait]:
    present = {
        Trait.LAYER_NORM: spec.norm == "LayerNorm",
        Trait.UNGATED: not spec.gated,
        Trait.LEARNED_POSITIONS: not spec.rope,
        Trait.PARTIAL_ROPE: spec.rope_dim != spec.head_dim,
        Trait.ROPE_SCALING: spec.rope_scaling is not None,
        Trait.WINDOW: spec.window is not None,
        Trait.QKV_BIAS: spec.qkv_bias and not spec.linear_bias,
        Trait.ALL_BIASES: spec.linear_bias,
        Trait.QK_NORM: spec.qk_norm,
        Trait.EXPERTS: spec.experts > 0,
        Trait.SOFTMAX_FIRST: spec.experts > 0 and spec.softmax_first,
        Trait.SCALED_EMBEDDING: spec.scaled_embedding,
        Trait.GROUPED_QUERIES: spec.groups != spec.heads,
        Trait.OWN_HEAD_SIZE: spec.head_dim * spec.heads != spec.hidden,
        Trait.UNEVEN_HEADS: spec.hidden % spec.heads != 0,
    }
    return {trait for trait, holds in present.items() if holds}


@dataclass(frozen=True)
class Family(Generic[S]):
    architecture: str
    model_type: str
    config: Callable[[S], Config]
    rules: Callable[[S, VocabularyRows], Iterable[Rule]]
    needs: frozenset[Trait] = frozenset()
    allows: frozenset[Trait] = frozenset()


def attention_part(spec: Spec, heads: tuple[int, ...], part: int) -> Layout:
    """One part of fused attention rows. `heads` gives each part's number of heads."""
    if spec.row_order == "role, head, channel":
        return Blocks(len(heads), part)
    groups = min(heads)
    if spec.row_order == "head, channel, role":
        return Interleaved(groups * spec.head_dim, (1,) * len(heads), part)
    return Interleaved(groups, tuple(count // groups * spec.head_dim for count in heads), part)
