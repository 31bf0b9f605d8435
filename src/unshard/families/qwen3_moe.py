"""Qwen3-MoE: Qwen3's attention, and experts in any of its layers, renormalised or not."""

from dataclasses import replace

from unshard.families import decoder, qwen3
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model, Op
from unshard.sources.ops.experts import Experts, Router
from unshard.sources.ops.mlp import Mlp


def config(model: Model) -> Config:
    values = decoder.config(model) | experts_config(model) | qwen3.bias_config(model)
    window = attention.window(model)
    return values | ({"sliding_window": window, "use_sliding_window": True} if window.value else {})


def experts_config(model: Model) -> Config:
    mixture = first(model, Experts)
    dense = [block.layer for _, block in model.blocks() if isinstance(block.op, Mlp)]
    return {
        "num_experts": mixture.cite("count"),
        "num_experts_per_tok": mixture.router.cite("top_k"),
        "moe_intermediate_size": mixture.expert.cite("width"),
        "norm_topk_prob": mixture.router.cite("renormalises"),
        **({"mlp_only_layers": dense} if dense else {}),
    }


def mlps(config: Config, shared_expert: Mlp | None = None) -> list[Op]:
    mixture = Experts(
        count=config["num_experts"],
        expert=mlp.computed(config, width=config["moe_intermediate_size"]),
        router=Router(top_k=config["num_experts_per_tok"], renormalises=config["norm_topk_prob"]),
        shared_expert=shared_expert,
        shared_gate=shared_expert is not None,
    )
    dense, layers = config.get("mlp_only_layers", []), range(config["num_hidden_layers"])
    return [mlp.computed(config) if layer in dense else mixture for layer in layers]


def computes(config: Config) -> Model:
    heads = replace(qwen3.full_attention(config), window=config.get("sliding_window"))
    return decoder.computed(config, heads, mlps(config))


QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM",
    model_type="qwen3_moe",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
