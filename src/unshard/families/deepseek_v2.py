"""DeepSeek-V2: latent attention, dense layers first, then experts by softmax and a shared one.

Transformers 4.57 leaves YaRN's gain out of this class's scores, so it goes into the queries.
"""

import math
from dataclasses import replace

from unshard.families import decoder, deepseek_experts
from unshard.families.family import Config, Family, first, require_even_heads
from unshard.families.ops import experts, latent_attention, rope
from unshard.sources.model import Model
from unshard.sources.ops.experts import Router
from unshard.sources.ops.latent_attention import LatentAttention
from unshard.sources.ops.rope import Rope

FOLDS = (
    latent_attention.epsilon_into_latents,
    latent_attention.score_scale_into_queries,
    experts.idle_parts,
    experts.wider_shared_expert,
)


def shared_config(model: Model) -> Config:
    heads = first(model, LatentAttention)
    values = decoder.layers_config(model, latent_attention.config(heads), rope.config(heads.rope))
    return values | deepseek_experts.config(model)


def config(model: Model) -> Config:
    values = shared_config(model)
    method = "group_limited_greedy" if values["n_group"].value > 1 else "greedy"
    turned = first(model, LatentAttention).rope
    return values | {
        "rope_scaling": turned.cite("scaling", _rope_scaling(turned)),
        "norm_topk_prob": False,
        "topk_method": replace(values["n_group"], value=method),
    }


def _rope_scaling(turned: Rope) -> Config | None:
    """vLLM ignores attention_factor, and takes the same from mscale."""
    stated = rope.scaling(turned)
    if not (stated and "attention_factor" in stated and stated["factor"] > 1):
        return stated
    return stated | {"mscale": (turned.amplitude - 1) / (0.1 * math.log(stated["factor"]))}


def computes(config: Config) -> Model:
    require_even_heads(config)
    router = Router(top_k=config["num_experts_per_tok"], renormalises=False)
    mlps = deepseek_experts.mlps(config, deepseek_experts.routed(config, router, scored_by=1))
    return decoder.computed(config, latent_attention.computed(config), mlps)


DEEPSEEK_V2 = Family(
    architecture="DeepseekV2ForCausalLM",
    model_type="deepseek_v2",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=FOLDS,
)
