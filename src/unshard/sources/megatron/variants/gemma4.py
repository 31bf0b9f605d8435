"""Gemma 4's dense text model: norms on q, k and v, and other heads in its layers without window."""

from dataclasses import replace

from unshard.sources.findings import Findings
from unshard.sources.megatron.variants.variant import ReadPlain, Variant
from unshard.sources.model import Block, Cited, Model, Norm
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.mlp import Mlp
from unshard.sources.ops.rope import Rope
from unshard.sources.settings import Settings

_BUILDER = "megatron.bridge.models.gemma.gemma4_builder.Gemma4DenseModelBuilder"
_VALUE_NORM = Cited(Norm(epsilon=1e-6, has_weight=False), "fixed in Gemma 4's layers")
_ONLY_IN_SMALL_MODELS = {
    "per_layer_embed_dim": "inputs for each layer",
    "num_kv_shared_layers": "keys and values that layers share",
}
# These layers give them a meaning, or ignore them.
_NOT_FOR_PLAIN_LAYERS = (
    *("_builder_", "attention_k_eq_v", "final_logit_softcapping", "global_kv_channels"),
    *("full_attention_rope_base", "full_attention_rope_partial_factor", "num_global_query_groups"),
    *("rope_scaling", "rotary_percent", "scale_embeddings_by_hidden_size", "use_double_wide_mlp"),
    *("seq_len_interpolation_factor", "sliding_window_rope_base", *_ONLY_IN_SMALL_MODELS),
)


def _read(settings: Settings, read_plain: ReadPlain) -> Model:
    _refuse_other_math(settings)
    unread = dict.fromkeys(_NOT_FOR_PLAIN_LAYERS)
    with settings.replaced(**unread, qk_layernorm=True, rotary_base=1):
        model = read_plain()
    settings.take_origin()
    windowed_rope, full = _rope(settings, "sliding_window_rope_base"), _full_layers(settings)
    scale = settings.cited(settings.number("softmax_scale", 1))
    is_scaled = settings.flag("scale_embeddings_by_hidden_size", True)
    embedding = model.embedding.but(scale=settings.cited(model.hidden**0.5 if is_scaled else 1.0))
    cap = settings.cited(settings.optional_number("final_logit_softcapping"))

    def change(op: Attention, layer: int) -> Attention:
        own = {"rope": windowed_rope} if op.window else full
        return op.but(score_scale=scale, value_norm=_VALUE_NORM, **own)

    model = model.with_ops(Attention, change).with_blocks(_with_norm_after)
    return replace(model, embedding=embedding, head=model.head and model.head.but(cap=cap))


def _refuse_other_math(settings: Settings) -> None:
    for key, what in _ONLY_IN_SMALL_MODELS.items():
        settings.require_off(key, why=f"Gemma 4 with {what}, as in E2B and E4B, does not convert.")
    settings.require_off("_builder_", _BUILDER)
    settings.require_off("position_embedding_type", "rope")
    # Only some of the norms would follow these two.
    settings.require_off("normalization", "RMSNorm")
    settings.require_off("layernorm_zero_centered_gamma")
    for key in ("add_bias_linear", "no_rope_freq", "num_moe_experts", "use_mup"):
        settings.require_off(key)


def _full_layers(settings: Settings) -> dict[str, object]:
    share = settings.cited(settings.number("full_attention_rope_partial_factor"))
    changes: dict[str, object] = {
        "rope": _rope(settings, "full_attention_rope_base").but(turning_share=share),
        "keys_are_values": settings.cited(settings.flag("attention_k_eq_v")),
    }
    for field, key in (("head_dim", "global_kv_channels"), ("groups", "num_global_query_groups")):
        if settings.peek(key):
            changes[field] = settings.cited(settings.integer(key))
    return changes


def _rope(settings: Settings, base_key: str) -> Rope:
    found = Findings(settings)
    found["base"] = settings.number(base_key)
    found["interleaved"] = settings.flag("rotary_interleaved")
    return found.build(Rope)


def _with_norm_after(block: Block) -> Block:
    return replace(block, norm_after=block.norm_before, scales_stream=isinstance(block.op, Mlp))


# Both build their own layers, whatever the spec says.
GEMMA4 = Variant("Gemma4DenseModelConfig", None, _read)
GEMMA4_PROVIDER = Variant("Gemma4DenseProvider", "default_layer_spec", _read)
