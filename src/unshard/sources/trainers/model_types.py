"""How the trainers set up Megatron for each type of Transformers model, beyond its config's keys.

That is not always what the Transformers class computes, so `families/` cannot answer for it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from unshard.errors import Refusal, some


@dataclass(frozen=True)
class ModelType:
    name: str
    architecture: str
    # Megatron's settings that the type implies. Without them, a config alone does not convert.
    implies: Mapping[str, Any] | None = field(default_factory=dict)
    # Megatron-Bridge's class and functions, which a dump as JSON loses.
    provider: str = "GPTModelProvider"
    activation: str = "silu"
    layer_spec: str | None = None

    @property
    def is_latent(self) -> bool:
        return bool(self.implies and self.implies.get("multi_latent_attention"))


_QKV_BIAS, _HEAD_NORMS = {"add_qkv_bias": True}, {"qk_layernorm": True}
_LATENT = {"multi_latent_attention": True, **_HEAD_NORMS}
_SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_PRE_SOFTMAX = {"moe_router_pre_softmax": True}
_GPT_OSS = {
    "add_bias_linear": True,
    "softmax_type": "learnable",
    "activation_func_clamp_value": 7.0,
    "glu_linear_offset": 1.0,
    "window_attn_skip_freq": 2,
}
_TYPES = (
    ModelType("llama", "LlamaForCausalLM"),
    ModelType("mistral", "MistralForCausalLM"),
    # verl does not renormalise the chosen experts' shares, though Mixtral's class does.
    ModelType("mixtral", "MixtralForCausalLM", _PRE_SOFTMAX),
    ModelType("qwen2", "Qwen2ForCausalLM", _QKV_BIAS),
    ModelType("qwen3", "Qwen3ForCausalLM", _HEAD_NORMS),
    ModelType(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        _QKV_BIAS | _PRE_SOFTMAX | {"moe_shared_expert_gate": True},
    ),
    ModelType("qwen3_moe", "Qwen3MoeForCausalLM", _HEAD_NORMS),
    ModelType("deepseek_v2", "DeepseekV2ForCausalLM", _LATENT | _PRE_SOFTMAX),
    ModelType("deepseek_v3", "DeepseekV3ForCausalLM", _LATENT | _SIGMOID),
    ModelType("kimi_k2", "KimiK2ForCausalLM", _LATENT | _SIGMOID),
    ModelType("glm4_moe", "Glm4MoeForCausalLM", _SIGMOID),
    ModelType("glm4_moe_lite", "Glm4MoeLiteForCausalLM", _LATENT | _SIGMOID),
    ModelType("gpt_oss", "GptOssForCausalLM", _GPT_OSS, activation="quick_gelu"),
    ModelType("qwen3_next", "Qwen3NextForCausalLM", None),
    ModelType("hy_v3", "HYV3ForCausalLM", None),
    ModelType("olmoe", "OlmoeForCausalLM", None, layer_spec="olmoe_layer_spec"),
    ModelType("exaone4", "Exaone4ForCausalLM", None, layer_spec="exaone4_layer_spec"),
    ModelType("minimax_m2", "MiniMaxM2ForCausalLM", None, layer_spec="minimax_m2_layer_spec"),
    ModelType(
        "ernie4_5_moe", "Ernie4_5_MoeForCausalLM", None, layer_spec="ernie45_decoder_block_spec"
    ),
    ModelType("nemotron_h", "NemotronHForCausalLM", None, "HybridModelProvider", "squared_relu"),
    ModelType(
        "gemma2", "Gemma2ForCausalLM", None, "Gemma2ModelProvider", "fast_gelu", "gemma2_layer_spec"
    ),
    ModelType(
        "gemma3_text",
        "Gemma3ForCausalLM",
        None,
        "Gemma3ModelProvider",
        "fast_gelu",
        "gemma3_layer_spec",
    ),
)


def named(name: object, where: str, by_config_alone: bool = True) -> ModelType:
    """By its `model_type` or its class."""
    known = [kind for kind in _TYPES if kind.implies is not None or not by_config_alone]
    for kind in known:
        if name in (kind.name, kind.architecture):
            return kind
    raise Refusal(
        f"{where} gives the model type {str(name)[:80]!r}. What the trainer builds in Megatron is "
        f"known only for {some([kind.name for kind in known], len(known))}."
    )
