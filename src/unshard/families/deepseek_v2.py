"""DeepSeek-V2: latent attention, dense layers first, then experts by softmax and a shared one.

Transformers 4.57 leaves YaRN's gain out of this class's scores, so it goes into the queries.
"""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Family, first, require_even_heads
from unshard.families.ops import experts, latent_attention, mlp, rope
from unshard.sources.model import Model
from unshard.sources.ops.experts import Experts, Groups, Router
from unshard.sources.ops.latent_attention import LatentAttention
from unshard.sources.ops.mlp import Mlp

FOLDS = (
    latent_attention.epsilon_into_latents,
    latent_attention.score_scale_into_queries,
    experts.idle_parts,
)


def shared_config(model: Model) -> Config:
    heads = first(model, LatentAttention)
    values = decoder.layers_config(model, latent_attention.config(heads), rope.config(heads.rope))
    # These classes need the keys even where every layer is dense.
    unused = Experts(count=2, expert=decoder.first_mlp(model), router=Router(top_k=1))
    mixture = next(iter(model.ops(Experts)), unused)
    router, shared = mixture.router, mixture.shared_expert or mixture.expert
    groups = router.groups or Groups(count=1, kept=1, scored_by=1)
    return values | {
        "first_k_dense_replace": mixture.cite("layers", len(model.ops(Mlp))),
        "n_routed_experts": mixture.cite("count"),
        "moe_intermediate_size": mixture.expert.cite("width"),
        "n_shared_experts": shared.cite("width", max(1, shared.width // mixture.expert.width)),
        "num_experts_per_tok": router.cite("top_k"),
        "norm_topk_prob": router.cite("renormalises"),
        "routed_scaling_factor": router.cite("factor"),
        "n_group": router.cite("groups", groups.count),
        "topk_group": router.cite("groups", groups.kept),
    }


def with_router(config: Config, router: Router, scored_by: int) -> Model:
    """`scored_by` is how many of a group's experts the class adds up."""
    groups = Groups(config["n_group"], config["topk_group"], scored_by)
    expert = mlp.computed(config, width=config["moe_intermediate_size"])
    mixture = Experts(
        count=config["n_routed_experts"],
        expert=expert,
        shared_expert=replace(expert, width=expert.width * config["n_shared_experts"]),
        router=replace(
            router,
            factor=config["routed_scaling_factor"],
            groups=groups if groups.kept < groups.count else None,
        ),
    )
    dense, layers = config["first_k_dense_replace"], range(config["num_hidden_layers"])
    mlps = [mlp.computed(config) if layer < dense else mixture for layer in layers]
    return decoder.computed(config, latent_attention.computed(config), mlps)


def config(model: Model) -> Config:
    values = shared_config(model)
    method = "group_limited_greedy" if values["n_group"].value > 1 else "greedy"
    return values | {
        "norm_topk_prob": False,
        "topk_method": replace(values["n_group"], value=method),
    }


def computes(config: Config) -> Model:
    require_even_heads(config)
    router = Router(top_k=config["num_experts_per_tok"], renormalises=False)
    return with_router(config, router, scored_by=1)


DEEPSEEK_V2 = Family(
    architecture="DeepseekV2ForCausalLM",
    model_type="deepseek_v2",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=FOLDS,
)
