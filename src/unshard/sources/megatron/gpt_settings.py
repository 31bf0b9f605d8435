"""The GPT settings that all four frameworks take from Megatron Core, and those that we refuse."""

from unshard.sources.settings import Findings, Settings, show
from unshard.sources.spec import Activation, DecoderSpec, Llama3Rope

_CHANGE_THE_MATH = [
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "attn_logit_softcapping",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "final_logit_softcapping",
    "glu_linear_offset",
    "heterogeneous_block_specs",
    "heterogeneous_layers_config_path",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "is_hybrid_model",
    "mtp_num_layers",
    "multi_latent_attention",
    "qk_l2_norm",
    "quick_geglu",
    "use_grouped_gemm_for_dense_mlp",
    "use_mup",
    "wide_residual",
    "wide_residual_num_streams",
]
_CHANGE_THE_ROUTING = [
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_enable_expert_bias",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_group_topk",
    "moe_router_topk_limited_devices",
    "moe_shared_expert_intermediate_size",
    "moe_shortcut_connection",
]


def read_shared(settings: Settings) -> Findings:
    found = Findings(settings)
    found["layers"] = settings.integer("num_layers")
    found["hidden"] = settings.integer("hidden_size")
    found["heads"] = settings.integer("num_attention_heads")
    found["head_dim"] = settings.integer("kv_channels", max(1, found["hidden"] // found["heads"]))
    found["epsilon"] = settings.number(("layernorm_epsilon", "norm_epsilon"), 1e-5)
    found["rope"] = settings.choice(
        "position_embedding_type", "learned_absolute", {"rope": True, "learned_absolute": False}
    )
    found["rope_base"] = settings.number("rotary_base", 10000)
    found["rope_share"] = settings.number(("rotary_percent", "rotary_percentage"), 1)
    found["rope_interleaved"] = settings.flag("rotary_interleaved")
    found["qk_norm"] = settings.flag("qk_layernorm")
    found["window"] = _window(settings)
    found["experts"] = experts = settings.count(("num_moe_experts", "num_experts"))
    if experts and settings.peek("moe_ffn_hidden_size"):
        found["ffn"] = settings.integer("moe_ffn_hidden_size")
    else:
        found["ffn"] = settings.integer("ffn_hidden_size", 4 * found["hidden"])
    found["top_k"] = settings.integer("moe_router_topk", 2)
    found["softmax_first"] = settings.flag("moe_router_pre_softmax")
    found.put("fixed in Megatron Core", fused_gate=True, row_order="group, role, channel")

    _refuse_other_math(settings, found["head_dim"])
    if experts:
        _refuse_other_routing(settings)
    return found


def build(settings: Settings, found: Findings) -> DecoderSpec:
    found.setdefault("norm_bias", found["norm"] == "LayerNorm")
    if not found["rope"]:
        found.put("no rope", rope_scaling=None, rope_share=1.0, rope_interleaved=False)
    spec = DecoderSpec(**found, origins=found.origins)
    if spec.heads % spec.groups:
        settings.refuse(f"{spec.heads} heads cannot form {spec.groups} query groups.")
    if spec.rope and (spec.rope_share > 1 or spec.rope_dim % 2 or not spec.rope_dim):
        settings.refuse(f"Rope cannot turn {spec.rope_dim} of a head's {spec.head_dim} channels.")
    if spec.experts and spec.top_k > spec.experts:
        settings.refuse(f"moe_router_topk is {spec.top_k}, but there are {spec.experts} experts.")
    return spec


def as_computed(activation: Activation, fused: bool) -> Activation:
    """The fused kernels compute GELU in its tanh form."""
    return "gelu_tanh" if activation == "gelu" and fused else activation


def llama3_rope(settings: Settings, factor: float) -> Llama3Rope:
    return Llama3Rope(
        factor,
        settings.number("low_freq_factor", 1),
        settings.number("high_freq_factor", 4),
        settings.integer("old_context_len", 8192),
    )


def rope_scaling(
    settings: Settings, llama3: Llama3Rope | None, linear_key: str = "seq_len_interpolation_factor"
) -> float | Llama3Rope | None:
    linear = settings.number(linear_key, 1)
    if llama3 and linear != 1:
        settings.refuse(f"Llama 3 rope scaling and {linear_key} are both on. Transformers has one.")
    return llama3 or (None if linear == 1 else linear)


def _window(settings: Settings) -> int | None:
    window = settings.get("window_size")
    match window:
        case None | [-1, 0] | [-1, -1]:
            return None
        case [int(back), 0] if back >= 0:
            settings.require_off("window_attn_skip_freq")
            return back
    settings.refuse(
        f"window_size is {show(window)}. Only [n, 0] converts: Transformers never looks ahead."
    )
    return None


def _refuse_other_math(settings: Settings, head_dim: int) -> None:
    for key in _CHANGE_THE_MATH:
        settings.require_off(key)
    settings.require_off("softmax_type", "vanilla")
    settings.require_off("softmax_scale", head_dim**-0.5, 1 / head_dim**0.5)
    settings.require_off("query_pre_attn_scalar", head_dim)
    if _any_layer(settings.peek("no_rope_freq"), usual=0):
        settings.require_off("no_rope_freq")


def _refuse_other_routing(settings: Settings) -> None:
    for key in _CHANGE_THE_ROUTING:
        settings.require_off(key)
    settings.require_off("moe_router_score_function", "softmax")
    settings.require_off("moe_router_topk_scaling_factor", 0, 1)
    if _any_layer(settings.peek("moe_layer_freq"), usual=1):
        settings.require_off("moe_layer_freq", 1, why="Only experts in every layer convert.")
    balancing = show(settings.peek("moe_router_load_balancing_type"))
    if "sinkhorn" in balancing or "quantile" in balancing:
        settings.require_off("moe_router_load_balancing_type")
    if settings.peek("moe_expert_capacity_factor"):
        settings.notes.append(
            "Training dropped tokens past moe_expert_capacity_factor. The converted model drops "
            "none."
        )


def _any_layer(frequency: object, usual: int) -> bool:
    """Whether a setting that is one number, or one for each layer, departs from the usual."""
    return any(
        value != usual for value in (frequency if isinstance(frequency, list) else [frequency])
    )
