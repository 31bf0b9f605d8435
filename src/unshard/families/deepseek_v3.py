"""DeepSeek-V3, Kimi K2 and Moonlight: DeepSeek-V2 with sigmoid scores and a bias on the choice."""

import math

from unshard.families import decoder, deepseek_experts, deepseek_v2
from unshard.families.family import Config, Family, first
from unshard.families.ops import experts, latent_attention, rope
from unshard.sources.model import Model
from unshard.sources.ops.latent_attention import LatentAttention
from unshard.sources.ops.rope import YarnScaling


def config(model: Model) -> Config:
    heads = first(model, LatentAttention)
    return deepseek_v2.shared_config(model) | {
        "rope_scaling": heads.rope.cite("scaling", _rope_scaling(heads)),
        "rope_interleave": True,
        # Serving engines read these. The prediction layers are not converted.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
    }


def _rope_scaling(op: LatentAttention) -> Config | None:
    """With DeepSeek's own two keys where they can say it, so that the queries stay as they are."""
    stated = rope.scaling(op.rope)
    if not (stated and isinstance(yarn := op.rope.scaling, YarnScaling) and yarn.factor > 1):
        return stated
    gain = (op.score_scale * (op.plain_dim + op.rope_dim) ** 0.5) ** 0.5
    gains = {"mscale": gain * op.rope.amplitude, "mscale_all_dim": gain}
    keys = {key: round((g - 1) / (0.1 * math.log(yarn.factor)), 10) for key, g in gains.items()}
    if min(keys.values()) <= 0:
        return stated
    return {key: value for key, value in stated.items() if key != "attention_factor"} | keys


def computes(config: Config) -> Model:
    mlps = deepseek_experts.mlps(config, deepseek_experts.sigmoid_router(config))
    return decoder.computed(config, latent_attention.computed(config), mlps)


DEEPSEEK_V3 = Family(
    architecture="DeepseekV3ForCausalLM",
    model_type="deepseek_v3",
    other_names="deepseekv3|kimi|moonlight",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=(*deepseek_v2.FOLDS, experts.choice_bias_above_zero),
)
