"""GLM-4.5: plain attention with partial rope, and DeepSeek-V3's experts."""

from unshard.families import decoder, deepseek_experts
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, experts
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.experts import Experts


def config(model: Model) -> Config:
    heads = first(model, Attention)
    first(model, Experts)
    values = decoder.config(model) | decoder.partial_rope(model) | deepseek_experts.config(model)
    return values | {
        "attention_bias": heads.cite("qkv_bias"),
        "use_qk_norm": heads.cite("query_norm", heads.query_norm is not None),
        "num_nextn_predict_layers": 0,
    }


def computes(config: Config) -> Model:
    norm = decoder.rms_norm(config) if config["use_qk_norm"] else None
    heads = attention.computed(config, norm, qkv_bias=config["attention_bias"])
    mlps = deepseek_experts.mlps(config, deepseek_experts.sigmoid_router(config))
    return decoder.computed(config, heads, mlps)


GLM4_MOE = Family(
    architecture="Glm4MoeForCausalLM",
    model_type="glm4_moe",
    other_names="glm",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=(
        *decoder.FOLDS,
        experts.idle_parts,
        experts.wider_shared_expert,
        experts.choice_bias_above_zero,
    ),
)
