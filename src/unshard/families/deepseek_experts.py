"""DeepSeek's keys for experts, which GLM and Nemotron-H took over: dense layers come first."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Unfit
from unshard.families.ops import mlp
from unshard.sources.model import Model, Op
from unshard.sources.ops.experts import Experts, Groups, Router
from unshard.sources.ops.mlp import Mlp


def config(model: Model) -> Config:
    # These classes need the keys even where every layer is dense.
    unused = Experts(count=2, expert=decoder.first_mlp(model), router=Router(top_k=1))
    mixture = next(iter(model.ops(Experts)), unused)
    router, shared = mixture.router, mixture.shared_expert or mixture.expert
    groups = router.groups or Groups(count=1, kept=1, scored_by=1)
    return {
        "first_k_dense_replace": mixture.cite("layers", len(model.ops(Mlp))),
        "n_routed_experts": mixture.cite("count"),
        "moe_intermediate_size": mixture.expert.cite("width"),
        "n_shared_experts": shared.cite("width", -(-shared.width // mixture.expert.width)),
        "num_experts_per_tok": router.cite("top_k"),
        "norm_topk_prob": router.cite("renormalises"),
        "routed_scaling_factor": router.cite("factor"),
        "n_group": router.cite("groups", groups.count),
        "topk_group": router.cite("groups", groups.kept),
    }


def routed(config: Config, router: Router, scored_by: int) -> Router:
    """`scored_by` is how many of a group's experts the class adds up."""
    groups = Groups(config["n_group"], config["topk_group"], scored_by)
    has_groups = groups.kept < groups.count
    return replace(
        router, factor=config["routed_scaling_factor"], groups=groups if has_groups else None
    )


def sigmoid_router(config: Config) -> Router:
    if config["n_routed_experts"] < 2 * config["n_group"]:
        raise Unfit("needs two experts in each group")
    top_k, renormalises = config["num_experts_per_tok"], config["norm_topk_prob"]
    router = Router(top_k=top_k, scoring="sigmoid", renormalises=renormalises, has_choice_bias=True)
    return routed(config, router, scored_by=2)


def mlps(config: Config, router: Router) -> list[Op]:
    expert = mlp.computed(config, width=config["moe_intermediate_size"])
    mixture = Experts(
        count=config["n_routed_experts"],
        expert=expert,
        shared_expert=replace(expert, width=expert.width * config["n_shared_experts"]),
        router=router,
    )
    dense, layers = config["first_k_dense_replace"], range(config["num_hidden_layers"])
    return [mlp.computed(config) if layer < dense else mixture for layer in layers]


def layer_types(model: Model) -> list[str]:
    """For the classes that say layer by layer which are dense."""
    ops = (block.op for _, block in model.blocks() if block.op.kind == Mlp.kind)
    return ["sparse" if isinstance(op, Experts) else "dense" for op in ops]
