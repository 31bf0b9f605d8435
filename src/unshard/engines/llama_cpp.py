"""llama.cpp at f5e6915c2, with its converter. `make llama-cpp-table` holds this to both.

It has one fixed graph for each class, and its converter drops the keys that the graph lacks.
"""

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
from unshard.engines.engine import Config, Engine, ignores, rejects

_GEMMAS = "Gemma Gemma2 Gemma3 Gemma4"
_TANH_GELU = "gelu_new", "gelu_pytorch_tanh"
_PLAIN_ROPE = "Gemma Gemma2 StableLm"  # their converters pass on neither a base nor a scaling
_LLAMAS = "Arcee Exaone4 Granite Llama Mistral Mixtral SmolLM3"


def _is_not_hidden_by_heads(head_dim: int, config: Config) -> object:
    return head_dim * config["num_attention_heads"] != config["hidden_size"]


def _is_not_ernies(shared: int, config: Config) -> object:
    """The converter guesses the shared expert's width by a rule that holds for the 21B model."""
    guess = config["intermediate_size"] // config["num_key_value_heads"]
    return shared and shared * config["moe_intermediate_size"] != guess


def _is_not_gemmas(scalar: int, config: Config) -> object:
    """It tells the 27B models, which scale otherwise, by their depth."""
    is_27b = config["num_hidden_layers"] == (62 if "rope_local_base_freq" in config else 46)
    by_heads = config["hidden_size"] // config["num_attention_heads"]
    return scalar != (by_heads if is_27b else config["head_dim"])


def _is_not_exaones(window: int | None, config: Config) -> object:
    """It has windows only at the depth of the 32B model."""
    return window and config["num_hidden_layers"] != 64


def _is_not_smollms(has_rope: list[int], config: Config) -> object:
    return has_rope != [layer % 4 != 3 for layer in range(len(has_rope))]


def _is_not_deepseeks(query_rank: int | None, config: Config) -> object:
    """It tells the models whose queries have no latent by their sizes."""
    layers = config["num_hidden_layers"]
    is_lite = layers in (26, 27) or (layers, config.get("vocab_size")) == (48, 128256)
    return is_lite != (query_rank is None)


def _has_no_single_mscale(scaling: Config | None, config: Config) -> object:
    """Any factor scales the scores, and only two equal mscales say by how much."""
    stated = scaling or {}
    is_scaled = stated.get("rope_type") in ("linear", "yarn")
    return is_scaled and stated.get("mscale", 1) != stated.get("mscale_all_dim")


def _is_off_but_not_as_released(truncate: bool, config: Config) -> object:
    """GPT-OSS as it was released gets no note, since this is how llama.cpp runs that too."""
    yarn = config["rope_scaling"]
    released = (yarn["factor"], yarn["original_max_position_embeddings"]) == (32, 4096)
    return not truncate and not (released and "swiglu_limit" in config)


LLAMA_CPP = Engine(
    name="llama.cpp",
    serves=f"""{LATENT} {_GEMMAS} {_LLAMAS} Ernie4_5_Moe GPT2 Glm4Moe GptOss HYV3 MiniMaxM2 Nemotron
        NemotronH Olmoe Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe {QWEN_HYBRIDS} StableLm
        Starcoder2 T5 T5EncoderModel UMT5""",
    lacks="Blenderbot Ministral UMT5EncoderModel",
    limits=(
        # Activations
        ignores("hidden_act", is_not("silu"), but=f"Arcee Nemotron Starcoder2 {_GEMMAS}"),
        ignores("hidden_act", is_not("relu2"), "Arcee Nemotron"),
        ignores("hidden_act", is_not(*_TANH_GELU), "Gemma Starcoder2"),
        ignores("hidden_activation", is_not(*_TANH_GELU)),
        ignores("activation_function", is_not(*_TANH_GELU)),
        ignores("mlp_hidden_act", is_not("relu2")),
        ignores("feed_forward_proj", is_not("gated-gelu", "relu")),
        ignores("swiglu_limit", is_not(7.0)),
        # Shapes
        rejects("head_dim", _is_not_hidden_by_heads, "Exaone4 Granite Phi3 Qwen2 Qwen2Moe"),
        rejects("n_inner", lambda width, config: width != 4 * config["n_embd"]),
        rejects(
            "num_decoder_layers", lambda depth, config: depth > config["num_layers"], "T5 UMT5"
        ),
        rejects("q_lora_rank", _is_not_deepseeks),
        rejects("moe_num_shared_experts", _is_not_ernies),
        rejects(
            "linear_value_head_dim", lambda size, config: size != config["linear_key_head_dim"]
        ),
        rejects("head_dim", lambda size, config: size < 32, "Qwen3_5 Qwen3_5Moe"),
        rejects("global_head_dim", lambda size, config: size == config["head_dim"]),
        rejects("mamba_head_dim", lambda size, config: size * config["mamba_num_heads"] % 64),
        rejects("mlp_only_layers", is_set),
        # Transformers 5 fills in the experts' keys, so the converter expects no plain MLP.
        rejects("hybrid_override_pattern", lambda pattern, config: "-" in pattern),
        # Weights that it has no place for, or cannot do without
        rejects("attention_bias", is_set, "Arcee Gemma2 Gemma3 Gemma4 SmolLM3"),
        rejects("use_bias", is_off, "Starcoder2"),
        rejects("mlp_bias", is_set, "Arcee SmolLM3"),
        rejects("tie_word_embeddings", is_set, "GptOss MiniMaxM2 Nemotron Olmoe Qwen2Moe StableLm"),
        ignores("tie_word_embeddings", is_off, "Gemma Gemma2"),
        # Windows
        ignores("sliding_window", is_reached, but="Exaone4 Gemma2 Gemma3 Gemma4 GptOss"),
        ignores("sliding_window", _is_not_exaones, "Exaone4"),
        ignores("layer_types", windows_are_not(lambda layer: layer % 2 == 0), "Gemma2 GptOss"),
        ignores("layer_types", windows_are_not(lambda layer: layer % 6 != 5), "Gemma3"),
        rejects("layer_types", lambda types, config: "sliding_attention" not in types, "Gemma4"),
        # Positions
        ignores("rope_theta", is_not(10000), _PLAIN_ROPE),
        ignores("rope_scaling.rope_type", is_one_of("linear", "yarn"), _PLAIN_ROPE),
        ignores("rope_scaling.rope_type", is_one_of("yarn"), "Nemotron"),
        ignores("rope_scaling.rope_type", is_one_of("llama3"), but=_LLAMAS),
        rejects("rope_scaling.rope_type", is_one_of("llama3"), "Granite SmolLM3"),
        ignores("rope_scaling", _has_no_single_mscale, LATENT),
        ignores("rope_scaling.attention_factor", is_set, but=LATENT),
        ignores("rope_scaling.beta_fast", is_not(32)),
        ignores("rope_scaling.beta_slow", is_not(1)),
        ignores("rope_scaling.truncate", _is_off_but_not_as_released, but="Gemma3"),
        ignores("no_rope_layers", _is_not_smollms),
        ignores("relative_attention_max_distance", is_not(128)),
        # Scales
        ignores("query_pre_attn_scalar", _is_not_gemmas),
        ignores("tie_word_embeddings", is_set, "T5 UMT5"),  # it leaves the logits unscaled
        rejects("attn_logit_softcapping", is_off, "Gemma2"),
        rejects("final_logit_softcapping", is_off, "Gemma2"),
        ignores("rms_norm_eps", is_not(1e-5), "Olmoe"),
        # It takes this for the latents and the delta net too, where Transformers fixes their own.
        ignores("rms_norm_eps", is_not(1e-6), f"{LATENT} {QWEN_HYBRIDS}"),
        # Routing
        ignores("norm_topk_prob", is_set, "Olmoe Qwen2Moe"),
        ignores("norm_topk_prob", is_off, "Qwen3Moe Qwen3Next"),
        ignores("topk_method", is_one_of("group_limited_greedy")),
    ),
)
