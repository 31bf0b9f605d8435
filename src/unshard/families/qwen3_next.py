"""Qwen3-Next and Qwen3.5-MoE: Qwen3.5's attention with Qwen2-MoE's experts."""

from dataclasses import replace

from unshard.families import qwen2_moe, qwen3_5
from unshard.families.family import Config, Family
from unshard.families.ops import delta_net, experts
from unshard.sources.model import Model
from unshard.sources.ops.delta_net import DeltaNet
from unshard.sources.ops.experts import Experts

_NAMES = qwen3_5.NAMES.but(Experts.kind, parts={experts.SHARED_EXPERT: "shared_expert"})


def config(model: Model) -> Config:
    return qwen3_5.config(model) | qwen2_moe.experts_config(model)


def computes(config: Config) -> Model:
    return qwen3_5.with_mlps(config, qwen2_moe.mlps(config))


def _always_sparse_and_renormalised(model: Model) -> Config:
    return {
        key: v
        for key, v in config(model).items()
        if key not in ("mlp_only_layers", "norm_topk_prob")
    }


QWEN3_NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    model_type="qwen3_next",
    config=config,
    computes=computes,
    names=_NAMES.but(DeltaNet.kind, weights=delta_net.fused_by_key_head),
    folds=qwen2_moe.QWEN2_MOE.folds,
)
QWEN3_5_MOE = replace(
    qwen3_5.QWEN3_5,
    architecture="Qwen3_5MoeForCausalLM",
    model_type="qwen3_5_moe_text",
    config=_always_sparse_and_renormalised,
    computes=lambda config: computes(config | {"norm_topk_prob": True}),
    names=_NAMES,
    folds=QWEN3_NEXT.folds,
    forced_words=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
)
