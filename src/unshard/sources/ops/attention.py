"""Attention with grouped queries, and T5's attention to the encoder."""

from dataclasses import dataclass
from typing import ClassVar, Self

from unshard.sources.findings import Findings
from unshard.sources.model import Node, Norm
from unshard.sources.ops import mup, rope
from unshard.sources.ops.base import Basics, MegatronOp, Module, Packing, is_on_in_layer
from unshard.sources.ops.rope import Rope
from unshard.sources.roles import NORM_AFTER, NORM_BEFORE, OUTPUT, Arrangement, Part
from unshard.sources.settings import Settings, show

QUERY, KEY, VALUE = Part("query"), Part("key"), Part("value")
QUERY_NORM, KEY_NORM, VALUE_NORM = Part("query_norm"), Part("key_norm"), Part("value_norm")
OUTPUT_GATE, SINKS = Part("output_gate"), Part("sinks")
POSITION_BIAS = Part("position_bias")  # [buckets, heads]

_SOFTMAX_TYPES = {"vanilla": False, "learnable": True}


@dataclass(frozen=True, kw_only=True)
class PositionBias(Node):
    """T5's learned addition to the scores, by bucket of distance."""

    buckets: int
    max_distance: int
    shared: bool = True  # by the layers of a stack
    factor: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Attention(MegatronOp):
    kind: ClassVar[str] = "attention"
    letter: ClassVar[str] = "*"

    heads: int
    groups: int  # key and value heads
    head_dim: int
    score_scale: float
    score_cap: float | None = None  # scores = cap * tanh(scores / cap)
    window: int | None = None  # the keys in view, with the query's own
    rope: Rope | None = None
    position_bias: PositionBias | None = None
    query_norm: Norm | None = None  # over each head, before rope
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # those two act on all heads at once
    value_norm: Norm | None = None  # over each head
    keys_are_values: bool = False  # as they are before their norm and rope
    has_sinks: bool = False  # one more score in each head's softmax, which is then dropped
    has_output_gate: bool = False  # a sigmoid on each channel of the heads' results
    qkv_bias: bool = False
    output_bias: bool = False

    @classmethod
    def read(cls, settings: Settings, basics: Basics, layer: int) -> Self:
        found = Findings(settings)
        found.take(basics, "heads", "groups", "qkv_bias", "rope", output_bias="linear_bias")
        head_dim = settings.integer("kv_channels", max(1, basics.hidden // basics.heads))
        found["head_dim"] = head_dim
        found["score_scale"] = settings.number("softmax_scale", mup.score_scale(settings, head_dim))
        found["score_cap"] = settings.optional_number("attn_logit_softcapping")
        found["window"] = read_window(settings, basics, layer)
        norm = basics.norm if settings.flag("qk_layernorm") else None
        found.put(settings.take_origin(), query_norm=norm, key_norm=norm)
        found["has_sinks"] = settings.choice("softmax_type", "vanilla", _SOFTMAX_TYPES)
        found["has_output_gate"] = settings.flag("attention_output_gate")
        if lacks_rope(settings, basics, layer):
            found["rope"] = None
        if basics.rope:
            rope.require_pairs(settings, basics.rope, head_dim)
        if basics.heads % basics.groups:
            settings.refuse(f"{basics.heads} heads cannot form {basics.groups} query groups.")
        return found.build(cls)

    def modules(self, packing: Packing) -> dict[str, Module]:
        gate = (OUTPUT_GATE,) if self.has_output_gate else ()
        qkv = self._fused(packing, QUERY, *gate, KEY, VALUE)
        if self.keys_are_values:
            qkv = qkv._replace(parts=qkv.parts[:-1])
        output = Module((OUTPUT,), Arrangement.COLUMNS)
        return {
            "input_layernorm.": Module((NORM_BEFORE,)),
            "self_attention.linear_qkv.layer_norm_": Module((NORM_BEFORE,)),
            "self_attention.linear_qkv.": qkv,
            "self_attention.query_key_value.": qkv,
            "self_attention.q_layernorm.": self._norm(QUERY_NORM, self.heads),
            "self_attention.k_layernorm.": self._norm(KEY_NORM, self.groups),
            "self_attention.core_attention.softmax_offset": Module((SINKS,), Arrangement.ROWS),
            "self_attention.linear_proj.": output,
            "self_attention.dense.": output,
            "self_attention.linear_proj.post_layernorm.": Module((NORM_AFTER,)),
            "post_self_attn_layernorm.": Module((NORM_AFTER,)),
        }

    def _norm(self, part: Part, heads: int) -> Module:
        if not self.norms_span_heads:
            return Module((part,))
        return Module((part,), Arrangement.ROWS, (heads * self.head_dim,), may_be_copied=True)

    def _fused(self, packing: Packing, *parts: Part) -> Module:
        sizes = tuple(
            (self.groups if p in (KEY, VALUE) else self.heads) * self.head_dim for p in parts
        )
        groups = {
            "group, role, channel": self.groups,
            "role, head, channel": None,
            "head, channel, role": self.groups * self.head_dim,
        }
        return Module(parts, Arrangement.ROWS, sizes, groups[packing.row_order])


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Attention):
    kind: ClassVar[str] = "cross-attention"

    def modules(self, packing: Packing) -> dict[str, Module]:
        query, output = Module((QUERY,), Arrangement.ROWS), Module((OUTPUT,), Arrangement.COLUMNS)
        return {
            "pre_cross_attn_layernorm.": Module((NORM_BEFORE,)),
            "post_attention_layernorm.": Module((NORM_BEFORE,)),
            "cross_attention.linear_q.": query,
            "inter_attention.query.": query,
            "cross_attention.linear_kv.": self._fused(packing, KEY, VALUE),
            "inter_attention.key_value.": self._fused(packing, KEY, VALUE),
            "cross_attention.linear_proj.": output,
            "inter_attention.dense.": output,
        }


def lacks_rope(settings: Settings, basics: Basics, layer: int) -> bool:
    return bool(is_on_in_layer(settings, "no_rope_freq", basics.layers, layer, "last"))


def read_window(settings: Settings, basics: Basics, layer: int) -> int | None:
    match window := settings.get("window_size"):
        case None | [-1, 0] | [-1, -1]:
            return None
        case [int(earlier), 0] if earlier >= 0:
            key = "window_attn_skip_freq"
            has_window = is_on_in_layer(settings, key, basics.layers, layer, "not last")
            return None if has_window is False else earlier + 1
    settings.refuse(
        f"window_size is {show(window)}. Only [n, 0] converts: n earlier tokens, no later one."
    )
    return None
