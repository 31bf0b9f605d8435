"""A mixture of experts: a router gives each token a few MLPs, and all tokens may share one more."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from unshard.sources.findings import Findings
from unshard.sources.model import Node
from unshard.sources.ops.base import Basics, MegatronOp, Module, Packing, is_on_in_layer
from unshard.sources.ops.mlp import NORM_KEYS, Mlp
from unshard.sources.roles import NORM_BEFORE, Part
from unshard.sources.settings import Settings, show

ROUTER, CHOICE_BIAS, SHARED_GATE = Part("router"), Part("choice_bias"), Part("shared_gate")
TO_LATENT, FROM_LATENT = Part("to_latent"), Part("from_latent")
SHARED = "shared"  # stands for the shared expert's number
COUNT_KEYS = ("num_moe_experts", "num_experts")


@dataclass(frozen=True)
class Groups:
    """The experts form `count` runs. A token may choose only among the best `kept` runs."""

    count: int
    kept: int
    scored_by: int  # a run's score is the sum of this many of its best experts'


@dataclass(frozen=True, kw_only=True)
class Router(Node):
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalises: bool = True  # the chosen experts' scores, so that they sum to 1
    factor: float = 1.0  # on those shares, afterwards
    has_bias: bool = False  # on the logits
    has_choice_bias: bool = False  # which sways the choice, and not the shares
    groups: Groups | None = None


@dataclass(frozen=True, kw_only=True)
class Experts(MegatronOp):
    kind: ClassVar[str] = "MLP"
    letter: ClassVar[str] = "E"
    replaces: ClassVar[str] = "-"

    count: int
    expert: Mlp
    router: Router
    shared_expert: Mlp | None = None
    shared_gate: bool = False  # a sigmoid that multiplies the shared expert's output
    latent_width: int | None = None  # the routed experts then work between two projections

    @classmethod
    def replaces_the_usual(cls, settings: Settings, layers: int, layer: int) -> bool:
        if not settings.count(COUNT_KEYS):
            return False
        return is_on_in_layer(settings, "moe_layer_freq", layers, layer, "first") is not False

    @classmethod
    def read(cls, settings: Settings, basics: Basics, layer: int) -> Self:
        found = Findings(settings)
        found["count"] = count = settings.within_limit(COUNT_KEYS[0], settings.count(COUNT_KEYS))
        width_key = settings.first_held("moe_ffn_hidden_size", "ffn_hidden_size")
        found["expert"] = Mlp.read(settings, basics, layer, width_key)
        settings.get("moe_layer_freq", 1)
        found.origins["layers"] = settings.take_origin()  # for a config that names the dense ones
        found["router"] = _read_router(settings, count).but(has_bias=basics.cite("linear_bias"))
        found["latent_width"] = settings.count("moe_latent_size") or None
        _require_plain_row_order(settings)
        _require_bias_before_clamp(settings, found["expert"])
        if settings.peek(shared_key := "moe_shared_expert_intermediate_size"):
            shared = Mlp.read(settings, basics, layer, shared_key)
            found.put(shared.origins["width"], shared_expert=shared)
            found["shared_gate"] = settings.flag("moe_shared_expert_gate")
        if settings.peek("moe_expert_capacity_factor"):
            settings.note(
                "Training dropped tokens past moe_expert_capacity_factor. The converted model "
                "drops none."
            )
        return found.build(cls)

    def modules(self, packing: Packing) -> dict[str, Module]:
        modules = {
            **dict.fromkeys(NORM_KEYS, Module((NORM_BEFORE,))),
            "mlp.router.": Module((ROUTER,)),
            "mlp.router.expert_bias": Module((CHOICE_BIAS,)),
            "mlp.fc1_latent_proj.": Module((TO_LATENT,)),
            "mlp.fc2_latent_proj.": Module((FROM_LATENT,)),
            "mlp.shared_experts.gate_weight": Module((SHARED_GATE,)),
        }
        for number in range(self.count):
            modules |= self.expert.projections(packing, f"mlp.experts.{number}.", number)
        if self.shared_expert:
            modules |= self.shared_expert.projections(packing, "mlp.shared_experts.", SHARED)
        return modules


def _require_bias_before_clamp(settings: Settings, expert: Mlp) -> None:
    """Grouped experts have added their bias by the time they call the fused activation."""
    is_grouped = settings.peek("moe_grouped_gemm") and settings.peek("transformer_impl") != "local"
    if expert.clamp and expert.has_bias and not is_grouped:
        why = (
            "Experts that are not grouped then clamp before they add their bias, as no class does."
        )
        key = settings.first_held("bias_activation_fusion", "bias_gelu_fusion")
        settings.require_off(key, why=why)


def _require_plain_row_order(settings: Settings) -> None:
    """Gate and up rows may alternate in memory. Megatron-LM restores their order from 0.21 on."""
    saved_by_0_21 = "max_seq_length_per_sample" in settings.values and settings.is_of("Megatron-LM")
    for key in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if settings.peek(key) and not saved_by_0_21:
            why = (
                "Only Megatron-LM 0.21 and later are known to save such rows in their plain order."
            )
            settings.require_off(key, why=why)


def _read_router(settings: Settings, experts: int) -> Router:
    found = Findings(settings)
    found["top_k"] = top_k = settings.integer("moe_router_topk", 2)
    if top_k > experts:
        settings.refuse(f"moe_router_topk is {top_k}, but there are {experts} experts.")
    balancing = settings.get("moe_router_load_balancing_type")
    if "quantile" in show(balancing):
        settings.require_off("moe_router_load_balancing_type")
    if "sinkhorn" in show(balancing):  # which reads none of the other settings
        settings.require_off("moe_router_load_balancing_type", "sinkhorn", ["sinkhorn"])
        settings.note(
            "Training balanced its routing by Sinkhorn's method. The converted model routes as "
            "Megatron does in evaluation."
        )
        scoring = "sigmoid" if top_k == 1 else "softmax"
        found.put(settings.take_origin(), scoring=scoring, renormalises=False)
        return found.build(Router)

    settings.take_origin()
    scorings = {name: name for name in ("softmax", "sigmoid")}
    found["scoring"] = scoring = settings.choice("moe_router_score_function", "softmax", scorings)
    if scoring == "softmax":
        found["renormalises"] = not settings.flag("moe_router_pre_softmax")
    else:
        found.put(found.origins["top_k"], renormalises=top_k > 1)
    found["factor"] = settings.optional_number("moe_router_topk_scaling_factor") or 1.0
    found["has_choice_bias"] = settings.flag("moe_router_enable_expert_bias")
    found["groups"] = groups = _read_groups(settings, experts, top_k)
    if groups and groups.scored_by > 1 and scoring == "softmax" and found["renormalises"]:
        settings.refuse(
            "With moe_router_group_topk and without moe_router_pre_softmax, Megatron ranks groups "
            "by sums of logits. No Transformers class does."
        )
    return found.build(Router)


def _read_groups(settings: Settings, experts: int, top_k: int) -> Groups | None:
    if not (kept := settings.count("moe_router_group_topk")):
        return None
    count = settings.integer("moe_router_num_groups")
    if kept == count:
        return None
    if experts % count or kept > min(count, top_k) or kept * (experts // count) < top_k:
        settings.refuse(
            f"moe_router_group_topk is {kept} of {count} groups, from which {top_k} of {experts} "
            "experts cannot be chosen."
        )
    return Groups(count, kept, top_k // kept)
