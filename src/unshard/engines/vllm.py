"""vLLM 0.36, as its source reads.

It runs many classes with Transformers' own code, Llama among them. Those follow their whole
config, but for the experts' activation.
"""

import math

from unshard.engines.conditions import (
    LATENT,
    QWEN_HYBRIDS,
    is_not,
    is_off,
    is_one_of,
    is_reached,
    is_set,
    windows_are_not,
)
from unshard.engines.engine import Config, Engine, Test, ignores, rejects

_ONLY_SILU = f"{LATENT} Exaone4 Glm4Moe Granite HYV3 Mistral Qwen3"
_NEVER_TIED = f"{LATENT} Glm4Moe GptOss MiniMaxM2 NemotronH Qwen3Next"


def _is_not_silu(has_plain_mlp: bool) -> Test:
    """A plain MLP checks the activation, and experts do not."""
    keys = ("mlp_only_layers", "moe_layer_start_index", "moe_num_shared_experts")
    return lambda name, config: name != "silu" and any(map(config.get, keys)) == has_plain_mlp


def _is_not_for_experts(name: str, config: Config) -> bool:
    return "n_routed_experts" in config and name not in ("relu2", "gelu", "silu")


def _is_in_some_layers(window: int | None, config: Config) -> bool:
    return is_reached(window, config) and len(set(config.get("layer_types", ()))) > 1


def _is_not_from_mscale(amplitude: float, config: Config) -> bool:
    yarn = config["rope_scaling"]
    return not math.isclose(amplitude, 1 + 0.1 * yarn.get("mscale", 1) * math.log(yarn["factor"]))


VLLM = Engine(
    name="vLLM",
    serves=f"""{LATENT} {QWEN_HYBRIDS} Arcee Ernie4_5_Moe Exaone4 GPT2 Gemma Gemma2 Gemma3 Gemma4
        Glm4Moe GptOss Granite HYV3 Llama MiniMaxM2 Ministral Mistral Mixtral Nemotron NemotronH
        Olmoe Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe SmolLM3 StableLm Starcoder2""",
    lacks="Blenderbot T5 T5EncoderModel UMT5 UMT5EncoderModel",
    limits=(
        # Activations
        rejects("hidden_act", is_not("silu"), _ONLY_SILU),
        ignores("hidden_act", is_not("silu"), "MiniMaxM2 Mixtral Olmoe Qwen2Moe"),
        rejects("hidden_act", _is_not_silu(has_plain_mlp=True), "Ernie4_5_Moe Qwen3Moe"),
        ignores("hidden_act", _is_not_silu(has_plain_mlp=False), "Ernie4_5_Moe Qwen3Moe"),
        rejects("hidden_activation", is_not("gelu_pytorch_tanh"), "Gemma2"),
        rejects("hidden_activation", is_not("gelu_pytorch_tanh", "gelu", "silu"), "Gemma3 Gemma4"),
        rejects("mlp_hidden_act", _is_not_for_experts),
        ignores("swiglu_limit", is_not(7.0)),
        # Weights that it has no place for, or leaves unfilled
        ignores("attention_bias", is_set, f"{QWEN_HYBRIDS} HYV3"),
        ignores("attention_bias", lambda _, config: config["has_output_bias"], "Qwen3 Qwen3Moe"),
        ignores("tie_word_embeddings", is_set, _NEVER_TIED),
        rejects("tie_word_embeddings", is_off, "Gemma2"),
        rejects("mlp_layer_types", lambda types, _: types != sorted(types), "HYV3"),  # dense first
        # Windows
        ignores("sliding_window", _is_in_some_layers, "Qwen3"),
        ignores("layer_types", windows_are_not(lambda layer: layer % 2 == 0), "GptOss"),
        # Rope
        rejects("rope_scaling.rope_type", is_not("yarn"), "GptOss"),
        ignores("rope_scaling.attention_factor", is_set, "GptOss"),
        rejects("rope_scaling.rope_type", is_one_of("linear"), LATENT),
        ignores("rope_scaling.rope_type", is_one_of("llama3"), LATENT),
        ignores("rope_scaling.truncate", is_off, LATENT),
        ignores("rope_scaling.attention_factor", _is_not_from_mscale, LATENT),
        # Norms. Transformers fixes the latents' epsilon, and vLLM takes the config's.
        ignores("rms_norm_eps", is_not(1e-5), "GptOss"),
        ignores("rms_norm_eps", is_not(1e-6), LATENT),
    ),
)
