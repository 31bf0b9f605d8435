"""ERNIE 4.5 MoE: interleaved rope, and softmax experts that are chosen with a bias."""

from collections.abc import Iterator
from dataclasses import replace

from unshard.families import decoder, deepseek_experts
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, experts, mlp, rope
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.model import Model, Op
from unshard.sources.ops.experts import CHOICE_BIAS, Experts, Router


def config(model: Model) -> Config:
    mixture, usual = first(model, Experts), deepseek_experts.config(model)
    return decoder.config(model) | {
        "moe_num_experts": usual["n_routed_experts"],
        "moe_k": usual["num_experts_per_tok"],
        "moe_intermediate_size": usual["moe_intermediate_size"],
        "moe_num_shared_experts": usual["n_shared_experts"] if mixture.shared_expert else 0,
        "moe_layer_start_index": usual["first_k_dense_replace"],
        "moe_layer_end_index": model.stacks["decoder"].layers - 1,
    }


def computes(config: Config) -> Model:
    expert, shared = (
        mlp.computed(config, width=config["moe_intermediate_size"]),
        config["moe_num_shared_experts"],
    )
    mixture = Experts(
        count=config["moe_num_experts"],
        expert=expert,
        router=Router(top_k=config["moe_k"], has_choice_bias=True),
        shared_expert=replace(expert, width=expert.width * shared) if shared else None,
    )
    dense, layers = config["moe_layer_start_index"], range(config["num_hidden_layers"])
    mlps = [mlp.computed(config) if layer < dense else mixture for layer in layers]
    heads = attention.computed(config, rope=replace(rope.computed(config), interleaved=True))
    return decoder.computed(config, heads, mlps)


def _with_the_bias_as_a_row(op: Op, scope: Scope) -> Iterator[Weight]:
    for weight in weights(op, scope):
        is_bias = weight.role.part == CHOICE_BIAS
        yield weight._replace(target_shape=(1, *weight.shape)) if is_bias else weight


ERNIE4_5_MOE = Family(
    architecture="Ernie4_5_MoeForCausalLM",
    model_type="ernie4_5_moe",
    other_names="ernie",
    config=config,
    computes=computes,
    names=decoder.NAMES.but(
        Experts.kind,
        parts={CHOICE_BIAS: "moe_statics.e_score_correction_bias"},
        weights=_with_the_bias_as_a_row,
    ),
    folds=(*decoder.FOLDS, experts.idle_parts, experts.wider_shared_expert),
    is_last_resort=True,
)
