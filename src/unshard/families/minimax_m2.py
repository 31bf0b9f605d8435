"""MiniMax-M2: norms on q and k that span all heads, partial rope, and sigmoid experts."""

from unshard.families import decoder
from unshard.families.family import Config, Family, absent_from_version_4, first
from unshard.families.mixtral import MIXTRAL
from unshard.families.ops import attention, experts, mlp
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.experts import CHOICE_BIAS, Experts, Router

_PARTS = {**MIXTRAL.names.blocks[Experts.kind].parts, CHOICE_BIAS: "e_score_correction_bias"}


def config(model: Model) -> Config:
    mixture, heads = first(model, Experts), first(model, Attention)
    turned = decoder.first_rope(model)
    values = decoder.config(model) | decoder.partial_rope(model)
    return values | {
        "num_local_experts": mixture.cite("count"),
        "num_experts_per_tok": mixture.router.cite("top_k"),
        # Serving engines read these.
        "rotary_dim": turned.cite("share", turned.channels(heads.head_dim)),
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    }


def computes(config: Config) -> Model:
    heads = attention.computed(config, decoder.rms_norm(config), norms_span_heads=True)
    router = Router(top_k=config["num_experts_per_tok"], scoring="sigmoid", has_choice_bias=True)
    mixture = Experts(count=config["num_local_experts"], expert=mlp.computed(config), router=router)
    return decoder.computed(config, heads, mixture)


MINIMAX_M2 = Family(
    architecture="MiniMaxM2ForCausalLM",
    model_type="minimax_m2",
    config=config,
    computes=computes,
    names=MIXTRAL.names.but(Experts.kind, parts=_PARTS),
    folds=(*decoder.FOLDS, experts.idle_parts),
    fault_in_version_4=absent_from_version_4,
)
