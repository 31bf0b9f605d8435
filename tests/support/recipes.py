"""The least settings that give each class, and how each of Megatron's sources spells them."""

from unshard.sources.megatron import arguments, nemo1_gpt, nemo1_t5, provider
from unshard.sources.settings import Settings, Supplied

# Under Megatron Core's names. `class` and `spec` are what only a dumped config can state.
LLAMA = {
    **{"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "ffn_hidden_size": 48},
    **{"normalization": "RMSNorm", "layernorm_epsilon": 1e-5, "add_bias_linear": False},
    **{"activation_func": "silu", "gated_linear_unit": True, "max_position_embeddings": 64},
    **{"position_embedding_type": "rope", "rotary_base": 10000, "seq_length": 64},
}
WINDOW, HEAD_NORMS = {"window_size": [7, 0]}, {"qk_layernorm": True}
SOME_WINDOWS = WINDOW | {"window_attn_skip_freq": 2}
EXPERTS = {"num_moe_experts": 4}
SIGMOID = EXPERTS | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SHARED = {"moe_shared_expert_intermediate_size": 48}
RELU2 = {"activation_func": "squared_relu", "gated_linear_unit": False}
CLASSIC = {"normalization": "LayerNorm", "activation_func": "gelu", "gated_linear_unit": False}
CLASSIC |= {"position_embedding_type": "learned_absolute", "add_bias_linear": True}
LATENT = HEAD_NORMS | {"multi_latent_attention": True, "kv_lora_rank": 8, "qk_head_dim": 8}
LATENT |= {"qk_pos_emb_head_dim": 4, "v_head_dim": 8, "rope_type": "rope"}
LATENT |= {"rotary_scaling_factor": 1}
DELTA_NET = HEAD_NORMS | {"experimental_attention_variant": "gdn", "linear_attention_freq": 2}
DELTA_NET |= {f"linear_{key}_head_dim": 8 for key in ("key", "value")}
DELTA_NET |= {f"linear_num_{key}_heads": 2 for key in ("key", "value")}
DELTA_NET |= {"linear_conv_kernel_dim": 4, "attention_output_gate": True}
GATED_SHARED = EXPERTS | SHARED | {"moe_shared_expert_gate": True}
RECIPES = {
    "LlamaForCausalLM": {},
    "MistralForCausalLM": WINDOW,
    "MinistralForCausalLM": SOME_WINDOWS,
    "Qwen2ForCausalLM": {"add_qkv_bias": True},
    "Qwen3ForCausalLM": HEAD_NORMS,
    "SmolLM3ForCausalLM": {"no_rope_freq": 2},
    "Phi3ForCausalLM": {"rotary_percent": 0.5},
    "ArceeForCausalLM": RELU2,
    "GraniteForCausalLM": {"use_mup": True, "mup_embedding_mult": 3},
    "NemotronForCausalLM": RELU2 | {"normalization": "LayerNorm"},
    "Starcoder2ForCausalLM": RELU2 | WINDOW | {"normalization": "LayerNorm"},
    "StableLmForCausalLM": {"normalization": "LayerNorm"},
    "GPT2LMHeadModel": CLASSIC,
    "GemmaForCausalLM": {"class": "GemmaConfig", "apply_embedding_scaling": True}
    | {"activation_func": "gelu"},
    "Gemma2ForCausalLM": WINDOW
    | {"class": "Gemma2Config", "spec": "gemma2_layer_spec", "query_pre_attn_scalar": 8},
    "Gemma3ForCausalLM": {"class": "Gemma3Config", "spec": "gemma3_layer_spec", "window_size": 8}
    | {"rotary_base": [100, 1000], "interleaved_attn_pattern": [1, 1], "rope_scaling_factor": 1},
    "Gemma4ForCausalLM": SOME_WINDOWS
    | {"class": "Gemma4DenseModelConfig", "full_attention_rope_partial_factor": 0.5}
    | {"sliding_window_rope_base": 100, "full_attention_rope_base": 1000}
    | {"layernorm_epsilon": 1e-6},
    "Exaone4ForCausalLM": HEAD_NORMS | {"spec": "exaone4_layer_spec"},
    "MixtralForCausalLM": EXPERTS,
    "Qwen2MoeForCausalLM": GATED_SHARED,
    "Qwen3MoeForCausalLM": EXPERTS | HEAD_NORMS,
    "OlmoeForCausalLM": EXPERTS | HEAD_NORMS | {"spec": "olmoe_layer_spec"},
    "MiniMaxM2ForCausalLM": SIGMOID | HEAD_NORMS | {"spec": "minimax_m2_layer_spec"},
    "Glm4MoeForCausalLM": SIGMOID | SHARED,
    "HYV3ForCausalLM": SIGMOID | SHARED | HEAD_NORMS | {"moe_layer_freq": [1, 0]},
    "Ernie4_5_MoeForCausalLM": SIGMOID
    | SHARED
    | {"spec": "ernie45_decoder_block_spec", "rotary_interleaved": True},
    "GptOssForCausalLM": EXPERTS
    | {"softmax_type": "learnable", "activation_func": "quick_gelu", "add_bias_linear": True}
    | {"activation_func_clamp_value": 7, "glu_linear_offset": 1},
    "DeepseekV2ForCausalLM": LATENT | EXPERTS | SHARED | {"moe_router_pre_softmax": True},
    "DeepseekV3ForCausalLM": LATENT | SIGMOID | SHARED,
    "Glm4MoeLiteForCausalLM": LATENT | SIGMOID | SHARED | {"hf_model_id": "zai-org/GLM-4.7-Flash"},
    "Qwen3NextForCausalLM": DELTA_NET | GATED_SHARED,
    "Qwen3_5ForCausalLM": DELTA_NET,
    "Qwen3_5MoeForCausalLM": DELTA_NET | GATED_SHARED | {"class": "Qwen35HybridModelConfig"},
    "NemotronHForCausalLM": RELU2
    | {"num_layers": 3, "hybrid_layer_pattern": "M*-", "position_embedding_type": "none"}
    | {"mamba_head_dim": 8, "mamba_num_groups": 2, "mamba_state_dim": 8},
    "T5ForConditionalGeneration": {"class": "T5Config", "position_embedding_type": "relative"},
    "UMT5ForConditionalGeneration": {"class": "T5Config", "position_embedding_type": "relative"}
    | {"apply_query_key_layer_scaling": True},
    "BlenderbotForConditionalGeneration": CLASSIC | {"class": "T5Config"},
}


def settings_of(values, framework):
    return Settings(values, "the recipe", framework, Supplied())


def as_nemo_1(values):
    names = {"silu": "swiglu", "squared_relu": "squared-relu", "quick_gelu": "approx-gelu"}
    names["gelu"] = "geglu" if values["gated_linear_unit"] else "gelu"
    activation = values.pop("activation_func")
    values |= {"activation": names.get(activation, activation), "mcore_gpt": True}
    values |= {"bias": values["add_bias_linear"], "qkv_bias": values.get("add_qkv_bias")}
    settings = settings_of({"apply_query_key_layer_scaling": False} | values, "NeMo")
    reader = nemo1_t5 if values.get("class") == "T5Config" else nemo1_gpt
    return settings, reader.read_model(settings)[0], ""


def as_megatron_lm(values):
    flags = {"silu": "swiglu", "squared_relu": "squared_relu", "quick_gelu": "quick_geglu"}
    values |= {flags.get(values["activation_func"]): True}
    settings = settings_of(values | {"untie_embeddings_and_output_weights": True}, "Megatron-LM")
    release, is_t5 = arguments.Release(True, True), values.get("class") == "T5Config"
    return settings, arguments.read_model(settings, release, is_t5), ""


def as_a_dumped_config(values):
    values |= {"transformer_layer_spec": values.get("spec")}
    settings = settings_of(values | {"share_embeddings_and_output_weights": False}, "NeMo")
    name = values.get("class", "GPTModelProvider")
    return settings, provider.read_model(settings, [name]), provider.named_class(settings, [name])
