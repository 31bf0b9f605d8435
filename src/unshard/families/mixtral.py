"""Mixtral: Mistral with experts, whose chosen shares sum to one."""

from unshard.families import decoder, mistral
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.experts import Experts, Router
from unshard.sources.ops.mlp import GATE, UP
from unshard.sources.roles import OUTPUT


def config(model: Model) -> Config:
    mixture = first(model, Experts)
    return mistral.config(model) | {
        "num_local_experts": mixture.cite("count"),
        "num_experts_per_tok": mixture.router.cite("top_k"),
    }


def computes(config: Config) -> Model:
    mixture = Experts(
        count=config["num_local_experts"],
        expert=mlp.computed(config),
        router=Router(top_k=config["num_experts_per_tok"]),
    )
    heads = attention.computed(config, window=config["sliding_window"])
    return decoder.computed(config, heads, mixture)


MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    model_type="mixtral",
    config=config,
    computes=computes,
    names=decoder.NAMES.but(
        Experts.kind, module="block_sparse_moe", parts={GATE: "w1", UP: "w3", OUTPUT: "w2"}
    ).with_peft(renamed={".block_sparse_moe.": ".mlp."}),
    folds=decoder.FOLDS,
)
