"""The math of a checkpoint, in words that belong to no framework.

Tensors go by these roles. Weights are [out, in], except in the `t5x` layout.

Decoder: `embedding`, `positions`, `head`, and a `.weight` and perhaps a `.bias` for `final_norm`
and, under `layers.N.`: `attention_norm`, `qkv`, `q_norm`, `k_norm`, `out`, `mlp_norm`, `fc1`, `up`
(where not fused into `fc1`), `fc2`, `router`, `experts.E.fc1`, `experts.E.fc2`.

T5: `embedding`, `head`, and under `encoder.` and `decoder.`: `position_bias`, `final_norm`,
`layers.N.self.{norm, qkv or query key value, out, position_bias}`,
`layers.N.cross.{norm, query, kv or key value, out}`, `layers.N.mlp.{norm, fc1, up, fc2}`.
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu", "relu", "relu2"]
# The axes of fused attention rows, within one rank.
RowOrder = Literal["group, role, channel", "role, head, channel", "head, channel, role"]


@dataclass(frozen=True, kw_only=True)
class Cited:
    value: object
    origin: str


@dataclass(frozen=True, kw_only=True)
class Spec:
    hidden: int
    heads: int
    head_dim: int
    ffn: int
    activation: Activation
    gated: bool
    fused_gate: bool
    row_order: RowOrder
    epsilon: float
    norm_adds_one: bool
    tied: bool
    origins: dict[str, str]

    def cite(self, field: str, value: object = ...) -> Cited:
        """A config value with the origin of `field`. It is the field itself unless given."""
        return Cited(
            value=getattr(self, field) if value is ... else value, origin=self.origins[field]
        )


@dataclass(frozen=True)
class Llama3Rope:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(Spec):
    layers: int
    groups: int  # key and value heads
    context: int
    norm: Literal["RMSNorm", "LayerNorm"]
    norm_bias: bool
    qkv_bias: bool
    linear_bias: bool  # on every other linear layer but the head
    qk_norm: bool
    scaled_embedding: bool  # by sqrt(hidden)
    window: int | None  # earlier tokens in view; the current one is not counted
    rope: bool  # or a learned table
    rope_base: float
    rope_share: float
    rope_interleaved: bool
    rope_scaling: float | Llama3Rope | None  # a number divides the positions
    experts: int  # 0 for a dense model; `ffn` is then the width of one expert
    top_k: int
    softmax_first: bool  # over all experts, so the chosen ones do not sum to 1

    @property
    def rope_dim(self) -> int:
        return int(self.head_dim * self.rope_share)


@dataclass(frozen=True, kw_only=True)
class T5Spec(Spec):
    layout: Literal["nemo", "t5x"]
    encoder_layers: int
    decoder_layers: int
    buckets: int
    max_distance: int
    bias_per_layer: bool  # stored so, not merely scaled so
    scaled_scores: bool  # by 1 / sqrt(head_dim)
    layer_scaling: bool  # NeMo's: layer n sees n times the bias, and n times unscaled scores
    scaled_output: bool  # by 1 / sqrt(hidden), before the head
    unit_norms: frozenset[str]  # roles of norms that have no weight
    dropout: float

    def layers(self, stack: str) -> int:
        return self.encoder_layers if stack == "encoder" else self.decoder_layers
