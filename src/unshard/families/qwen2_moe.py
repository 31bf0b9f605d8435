"""Qwen2-MoE: experts, renormalised or not, beside a shared expert with a gate of its own."""

from dataclasses import replace

from unshard.families import decoder, qwen3_moe
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, experts, mlp
from unshard.sources.model import Model, Op
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.experts import Experts

IDLE_WIDTH = 64  # of a shared expert of zeros: small, and still divisible among a server's GPUs


def experts_config(model: Model) -> Config:
    shared = first(model, Experts).shared_expert
    width = shared.cite("width") if shared else IDLE_WIDTH
    return qwen3_moe.experts_config(model) | {"shared_expert_intermediate_size": width}


def mlps(config: Config) -> list[Op]:
    return qwen3_moe.mlps(
        config, mlp.computed(config, width=config["shared_expert_intermediate_size"])
    )


def config(model: Model) -> Config:
    values = decoder.config(model) | qwen3_moe.experts_config(model)
    values |= {"qkv_bias": first(model, Attention).cite("qkv_bias")} | experts_config(model)
    if (window := attention.window(model)).value:
        values |= {"sliding_window": window, "use_sliding_window": True}
        values["layer_types"] = attention.layer_types(model)
    return values


def computes(config: Config) -> Model:
    full = attention.computed(config, qkv_bias=config["qkv_bias"])
    heads = attention.by_layer_type(config, full) if "layer_types" in config else full
    return decoder.computed(config, heads, mlps(config))


def fault_in_version_4(config: Config) -> str | None:
    if config["head_dim"] * config["num_attention_heads"] != config["hidden_size"]:
        return "this class ignores head_dim"
    return "this class generates wrongly past its window" if "layer_types" in config else None


QWEN2_MOE = Family(
    architecture="Qwen2MoeForCausalLM",
    model_type="qwen2_moe",
    config=config,
    computes=computes,
    names=replace(
        decoder.NAMES.but(Experts.kind, parts={experts.SHARED_EXPERT: "shared_expert"}),
        zeros_last=True,
    ),
    folds=(*decoder.FOLDS, experts.shared_gate_held_open, experts.idle_parts),
    fault_in_version_4=fault_in_version_4,
)
