"""A Transformers config.json, in the Megatron settings that a trainer makes of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.megatron.stock_settings import refuse_unknown
from unshard.sources.settings import REQUIRED, Settings
from unshard.sources.trainers import config_rope, model_types
from unshard.sources.trainers.config_rope import Builder
from unshard.sources.trainers.model_types import ModelType
from unshard.sources.trainers.trainer import CONFIG

SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
}
_LATENT_SIZES = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}
_EXPERT_COUNT = ("num_experts", "num_local_experts", "n_routed_experts")


class Restated(NamedTuple):
    kind: ModelType
    values: dict[str, Any]  # under the names of Megatron-Bridge's providers
    unknown: list[str]


def base_folder(settings: Settings) -> Place | None:
    base = settings.supplied.base
    if base and not base.exists():
        raise Refusal(f"--base {base} does not exist.")
    return base.parent if base and base.name == CONFIG else base


def find(settings: Settings, saved: Place) -> Settings | None:
    """The one that the trainer saved in that folder, or else the one in --base."""
    if (saved / CONFIG).is_file():
        return settings.beside(read_json(saved / CONFIG), CONFIG)
    base = base_folder(settings)
    if base and (base / CONFIG).is_file():
        return settings.beside(read_json(base / CONFIG), f"the base's {CONFIG}")
    return None


def missing(settings: Settings, trainer: str, named: str | None) -> Refusal:
    advice = "Pass --base with the Transformers folder that the run started from"
    if base := settings.supplied.base:
        advice = f"--base {base} has no {CONFIG} either. {advice}"
    return Refusal(
        f"{trainer} took the model's settings from a Transformers config, and this step has no "
        f"copy of it. {advice}{f'; the run calls it {named!r}' if named else ''}. Its weights are "
        "not needed for that."
    )


def model_type(config: Settings, by_config_alone: bool = True) -> ModelType:
    kind = model_types.named(config.text("model_type"), config.file, by_config_alone)
    if kind.activation == "silu":
        config.require_off("hidden_act", "silu", "swish", why="Only some trainers apply it.")
    return kind


def restate(config: Settings, builder: Builder, has_layers: bool = True) -> Restated:
    """Without `has_layers`, only what Megatron's TransformerConfig has no field for."""
    kind = model_type(config)
    context = config.as_stored().integer("max_position_embeddings")
    values = {
        "activation_func": kind.activation,
        "position_embedding_type": "rope",
        "seq_length": context,
        "vocab_size": config.integer("vocab_size"),
        "share_embeddings_and_output_weights": config.flag("tie_word_embeddings"),
    }
    if has_layers or not kind.is_latent:
        values |= config_rope.read(config, kind, builder, context)
    if has_layers:
        values |= _layers(config, kind, builder)
    unknown = refuse_unknown(config, "transformers", config_rope.SECTIONS)
    config.causes.refuse_if_any()  # placeholders would only lead to false causes
    return Restated(kind, values, unknown)


def _integers(config: Settings, names: Mapping[str, str]) -> dict[str, Any]:
    return {ours: config.integer(theirs) for ours, theirs in names.items()}


def _require_keys(config: Settings, *keys: str) -> None:
    """Null is off. For an absent key, the trainer got the default of a Transformers release."""
    for key in keys:
        if key not in config.values:
            config.get(key, REQUIRED)


def _layers(config: Settings, kind: ModelType, builder: Builder) -> dict[str, Any]:
    values = _integers(config, SIZES | {"ffn_hidden_size": "intermediate_size"}) | {
        "num_query_groups": config.count("num_key_value_heads") or None,
        "kv_channels": config.count("head_dim") or None,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.number("rms_norm_eps"),
        "gated_linear_unit": True,
        # Megatron has no bias for the attention's output alone, so that one never ran.
        "add_qkv_bias": config.flag(("attention_bias", "qkv_bias")),
        "add_bias_linear": config.flag("mlp_bias"),
        "qk_layernorm": config.flag("use_qk_norm"),
        "window_size": _window(config, kind),
        **(kind.implies or {}),
    }
    if kind.is_latent:
        values |= _integers(config, _LATENT_SIZES)
        values["q_lora_rank"] = config.count("q_lora_rank") or None
        config.require_off("rope_interleave", True, why="Megatron's latent attention always does.")
    else:
        config.require_off("rope_interleave", why="Only some trainers apply it.")
    if config.count(_EXPERT_COUNT):
        values |= _experts(config, values, builder)
    config.require_off("swiglu_limit", values.get("activation_func_clamp_value"))
    config.require_off("swiglu_alpha", 1.702)
    return values


def _window(config: Settings, kind: ModelType) -> Any:
    if kind.name == "mistral":
        _require_keys(config, "sliding_window")
    window = config.count("sliding_window")
    if kind.name == "gpt_oss":
        types = config.peek("layer_types")
        count = len(types) if isinstance(types, list) else 0
        config.require_off(
            "layer_types",
            (["sliding_attention", "full_attention"] * count)[:count],
            why="Some trainers alternate GPT-OSS's layers, whatever it says.",
        )
        return [config.integer("sliding_window") - 1, 0]
    if window and kind.name == "mistral":
        if (stated := config.peek("window_size")) is None:
            config.refuse(
                f"sliding_window is {window}. Trainers run it as it is, one token wider or not at "
                f"all. Pass --set window_size=[{window - 1},0], [{window},0] or [-1,0] for those."
            )
        return stated
    if window and config.flag("use_sliding_window", kind.name == "mixtral"):
        config.note(
            f"Training ignored sliding_window in {config.file}, so the converted model has none."
        )
    return None


def _experts(config: Settings, layers: dict[str, Any], builder: Builder) -> dict[str, Any]:
    width = config.count("moe_intermediate_size") or layers["ffn_hidden_size"]
    shared = config.count("shared_expert_intermediate_size")
    dense = config.count("first_k_dense_replace")
    count = config.within_limit("num_hidden_layers", layers["num_layers"])
    scoring = layers.get("moe_router_score_function", "softmax")
    why = "Only some trainers apply it."
    config.require_off("scoring_func", scoring, why=why)
    config.require_off("mlp_only_layers", why=why)
    for period in ("decoder_sparse_step", "moe_layer_freq"):
        config.require_off(period, 1, why=why)
    if config.count("n_routed_experts"):
        _require_keys(config, "routed_scaling_factor", "n_group", "topk_group")
    values = {
        "num_moe_experts": config.count(_EXPERT_COUNT),
        "moe_router_topk": config.integer("num_experts_per_tok"),
        "moe_ffn_hidden_size": width,
        "moe_shared_expert_intermediate_size": shared or width * config.count("n_shared_experts"),
        "moe_layer_freq": [int(layer >= dense) for layer in range(count)],
        "moe_router_num_groups": config.count("n_group") or None,
        "moe_router_group_topk": config.count("topk_group") or None,
        "moe_router_topk_scaling_factor": config.optional_number("routed_scaling_factor"),
    }
    if scoring == "softmax":
        usual = layers.get("moe_router_pre_softmax", False)
        values["moe_router_pre_softmax"] = _is_pre_softmax(config, usual, builder)
    return values


def _is_pre_softmax(config: Settings, usual: bool, builder: Builder) -> bool:
    model_type = config.text("model_type")
    if model_type in ("mixtral", "gpt_oss"):  # their configs have no say
        if usual:
            config.note("Unlike Mixtral's class, training did not renormalise the experts' shares.")
        return usual
    stated, key = not config.flag("norm_topk_prob"), "moe_router_pre_softmax"
    if stated == usual or builder is Builder.MCORE_BRIDGE:
        return stated
    if config.peek(key) is None:
        config.refuse(
            f"Some releases of {builder.value} ignore norm_topk_prob for {model_type}. Pass --set "
            f"{key}=false if the chosen experts' shares were renormalised, or else {key}=true."
        )
    return config.flag(key, stated)
