"""OLMoE: norms on q and k that span all heads, and experts in every layer."""

from unshard.families import decoder
from unshard.families.family import Config, Family, first, require_even_heads
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.experts import Experts, Router


def config(model: Model) -> Config:
    mixture = first(model, Experts)
    return decoder.config(model) | {
        "num_experts": mixture.cite("count"),
        "num_experts_per_tok": mixture.router.cite("top_k"),
        "norm_topk_prob": mixture.router.cite("renormalises"),
    }


def computes(config: Config) -> Model:
    require_even_heads(config)
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    heads = attention.computed(
        config, decoder.rms_norm(config), head_dim=head_dim, norms_span_heads=True
    )
    router = Router(top_k=config["num_experts_per_tok"], renormalises=config["norm_topk_prob"])
    mixture = Experts(count=config["num_experts"], expert=mlp.computed(config), router=router)
    return decoder.computed(config, heads, mixture)


OLMOE = Family(
    architecture="OlmoeForCausalLM",
    model_type="olmoe",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
