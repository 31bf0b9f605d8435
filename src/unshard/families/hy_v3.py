"""Hy V3: Qwen3's attention, and in any layers sigmoid experts beside a shared one."""

from dataclasses import replace

from unshard.families import decoder, deepseek_experts, qwen3
from unshard.families.family import Config, Family, absent_from_version_4, first
from unshard.families.ops import experts, mlp
from unshard.sources.model import Model
from unshard.sources.ops.experts import CHOICE_BIAS, ROUTER, Experts, Router

_PARTS = {ROUTER: "router.gate", CHOICE_BIAS: "expert_bias", experts.SHARED_EXPERT: "shared_mlp"}


def config(model: Model) -> Config:
    first(model, Experts)
    usual = deepseek_experts.config(model)
    return (
        decoder.config(model)
        | qwen3.bias_config(model)
        | {
            "num_experts": usual["n_routed_experts"],
            "num_experts_per_tok": usual["num_experts_per_tok"],
            "moe_intermediate_size": usual["moe_intermediate_size"],
            "num_shared_experts": usual["n_shared_experts"],
            "router_scaling_factor": usual["routed_scaling_factor"],
            "mlp_layer_types": deepseek_experts.layer_types(model),
            # Serving engines read these.
            "first_k_dense_replace": usual["first_k_dense_replace"],
            "expert_hidden_dim": usual["moe_intermediate_size"],
            "route_norm": True,
            "qk_norm": True,
        }
    )


def computes(config: Config) -> Model:
    expert = mlp.computed(config, width=config["moe_intermediate_size"])
    router = Router(top_k=config["num_experts_per_tok"], scoring="sigmoid", has_choice_bias=True)
    mixture = Experts(
        count=config["num_experts"],
        expert=expert,
        router=replace(router, factor=config["router_scaling_factor"]),
        shared_expert=replace(expert, width=expert.width * config["num_shared_experts"]),
    )
    mlps = [
        mixture if kind == "sparse" else mlp.computed(config) for kind in config["mlp_layer_types"]
    ]
    return decoder.computed(config, qwen3.full_attention(config), mlps)


HY_V3 = Family(
    architecture="HYV3ForCausalLM",
    model_type="hy_v3",
    other_names="hyv?3",
    config=config,
    computes=computes,
    names=decoder.NAMES.but(Experts.kind, parts=_PARTS).with_peft(
        renamed={".router.gate.": ".gate.", ".shared_mlp.": ".shared_experts."}
    ),
    folds=(*decoder.FOLDS, experts.idle_parts, experts.wider_shared_expert),
    fault_in_version_4=absent_from_version_4,
)
