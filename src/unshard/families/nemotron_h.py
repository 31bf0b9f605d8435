"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an
ungated MLP, or ungated experts.
"""

from dataclasses import replace

from unshard.families import decoder, deepseek_experts
from unshard.families.family import (
    BlockNames,
    Config,
    Family,
    Names,
    Unfit,
    absent_from_version_4,
    first,
)
from unshard.families.ops import attention, experts, mamba, mlp
from unshard.sources.model import Block, Model, Norm, Stack
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.experts import Experts
from unshard.sources.ops.mamba import Mamba2
from unshard.sources.ops.mlp import Mlp

_EXPERT_KEYS = (
    "n_routed_experts",
    "moe_intermediate_size",
    "num_experts_per_tok",
    "norm_topk_prob",
    "routed_scaling_factor",
    "n_group",
    "topk_group",
)


def config(model: Model) -> Config:
    mixer = first(model, Mamba2)
    usual = decoder.config(model, epsilon_key="layer_norm_epsilon")
    values = {
        k: v for k, v in usual.items() if k not in ("hidden_act", "rope_theta", "rope_scaling")
    }
    pattern = "".join(getattr(block.op, "letter", "") for _, block in model.blocks())
    values |= mamba.config(mixer) | {
        "mlp_hidden_act": usual["hidden_act"],
        "hybrid_override_pattern": pattern,
        "tie_word_embeddings": False,  # the class never ties
    }
    if not (mixtures := model.ops(Experts)):
        return values
    routing, shared = (
        deepseek_experts.config(model),
        mixtures[0].shared_expert or mixtures[0].expert,
    )
    return (
        values
        | {key: routing[key] for key in _EXPERT_KEYS}
        | {
            "moe_shared_expert_intermediate_size": shared.cite("width"),
            "moe_latent_size": mixtures[0].cite("latent_width"),
        }
    )


def computes(config: Config) -> Model:
    usual = config | {
        "hidden_act": config["mlp_hidden_act"],
        "rope_theta": 1.0,
        "rope_scaling": None,
    }
    norm, dense = Norm(epsilon=config["layer_norm_epsilon"]), mlp.computed(usual, gated=False)
    ops = {
        "M": mamba.computed(config, norm.epsilon),
        "*": attention.computed(usual, rope=None),
        "-": dense,
    }
    if "n_routed_experts" in config:
        ops["E"] = Experts(
            count=config["n_routed_experts"],
            expert=replace(dense, width=config["moe_intermediate_size"]),
            router=deepseek_experts.sigmoid_router(config),
            shared_expert=replace(dense, width=config["moe_shared_expert_intermediate_size"]),
            latent_width=config["moe_latent_size"],
        )
    if not set(pattern := config["hybrid_override_pattern"]) <= ops.keys():
        raise Unfit("has no delta net")
    blocks = tuple(
        Block(layer=i, op=ops[letter], norm_before=norm) for i, letter in enumerate(pattern)
    )
    plain = decoder.computed(usual, dense, dense, norm)
    return replace(plain, stacks={"decoder": Stack(blocks=blocks, final_norm=norm)})


def fault(config: Config) -> str | None:
    starts_with_mlp = config["hybrid_override_pattern"][0] in "-E"
    return "it cannot generate with a cache if layer 0 is an MLP" if starts_with_mlp else None


NEMOTRON_H = Family(
    architecture="NemotronHForCausalLM",
    model_type="nemotron_h",
    config=config,
    computes=computes,
    names=Names(
        {op.kind: BlockNames("mixer", "norm") for op in (Mamba2, Attention, Mlp)},
        layer="backbone.layers.{layer}",
        embedding="backbone.embeddings",
        final_norm="backbone.norm_f",
    ).with_peft(renamed={"backbone.": "model."}, refused=(".out_proj",)),
    folds=(attention.score_scale_into_queries, experts.idle_parts),
    fault=fault,
    fault_in_version_4=absent_from_version_4,
)
