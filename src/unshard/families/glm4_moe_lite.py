"""GLM-4.7-Flash: DeepSeek-V3's math under another name, for runs that started from it."""

from dataclasses import replace

from unshard.families import deepseek_experts
from unshard.families.deepseek_v3 import DEEPSEEK_V3
from unshard.families.family import Config, absent_from_version_4
from unshard.sources.model import Model


def config(model: Model) -> Config:
    return DEEPSEEK_V3.config(model) | {"mlp_layer_types": deepseek_experts.layer_types(model)}


GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    architecture="Glm4MoeLiteForCausalLM",
    model_type="glm4_moe_lite",
    other_names="glm",
    config=config,
    fault_in_version_4=absent_from_version_4,
)
