"""For each class, a config that the table has least against, and each single change to it."""

from contextlib import suppress

from tests.support import sources
from tests.support.cases import Case
from unshard import Refusal
from unshard.engines.llama_cpp import LLAMA_CPP
from unshard.families.choice import families
from unshard.families.family import Unfit
from unshard.families.fit import attempt
from unshard.sources.model import Cited

ROWS, LENGTH = 320, 96
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
SWITCHES = """attention_bias mlp_bias qkv_bias use_qkv_bias use_qk_norm norm_topk_prob
    tie_word_embeddings""".split()  # noqa: SIM905
# The keys to which a family always gives the same value.
FIXED = {
    "deepseek_v2": {"norm_topk_prob"},
    "gpt_oss": {"attention_bias", "hidden_act"},
    "olmoe": {"head_dim"},
    "stablelm": {"head_dim"},
    "phi3": {"rope_scaling"},
    "qwen3_next": {"hidden_act"},
    "qwen3_5_text": {"hidden_act"},
    "qwen3_5_moe_text": {"hidden_act"},
}
# Without these, one fault would hide all others.
STARTS = {
    "gpt_oss": {"rope_scaling": YARN},
}
# The epsilon of 0.5 is far from any real one, so that its effect is larger than the noise.
VALUES = {
    **dict.fromkeys(SWITCHES, (False, True)),
    **dict.fromkeys(("hidden_act", "mlp_hidden_act"), ("silu", "relu2", "gelu_new")),
    **dict.fromkeys(("hidden_activation", "activation_function"), ("gelu_new", "relu")),
    **dict.fromkeys(("rms_norm_eps", "norm_eps", "layer_norm_eps"), (0.5,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (2.0, None)),
    **dict.fromkeys(("routed_scaling_factor", "router_scaling_factor"), (1.0, 2.5)),
    **dict.fromkeys(("attention_multiplier", "logits_scaling", "embedding_multiplier"), (0.6,)),
    "layer_norm_epsilon": (0.5,),
    "rope_theta": (300.0,),
    "rope_local_base_freq": (300.0,),
    "q_lora_rank": (24, None),
    "swiglu_limit": (7.0, 0.5),
    "relative_attention_max_distance": (128, 40),
    "moe_num_shared_experts": (0, 1, 2),
    "n_shared_experts": (2,),
    "rope_scaling": (
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        LLAMA3,
        YARN,
        YARN | {"attention_factor": 1.5},
        YARN | {"beta_fast": 1.1},
        YARN | {"beta_slow": 24.0},
        YARN | {"truncate": False},
    ),
}


def models_in(folder):
    for fixture in map(Case, sorted(path.parent for path in folder.glob("*/case.json"))):
        with suppress(Refusal):
            yield sources.planned(fixture.source, **fixture.options).checkpoint.model


def nearest_configs(models):
    """Each family's config for the model that it comes nearest to."""
    for family in families():
        fits = []
        for model in models:
            with suppress(Unfit):
                fits.append(attempt(family, model, encoder_only=False))
        # A class that cannot take a model's head size would fail with it.
        if fits := [fit for fit in fits if "head_dim" not in str(fit.objections)]:
            config = min(fits, key=lambda fit: fit.distance).config
            plain = {key: v.value if isinstance(v, Cited) else v for key, v in config.items()}
            ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
            ids |= {"decoder_start_token_id": 0} if plain.get("is_encoder_decoder") else {}
            names = {"architectures": [family.architecture], "model_type": family.model_type}
            yield names | plain | ids | {"vocab_size": ROWS}


def expected(config):
    rejected, ignored = LLAMA_CPP.faults(config["architectures"][0], config)
    return ["rejected"] * len(rejected) + ["other"] * len(ignored)


def variants(config):
    """The cleanest config first, as no change."""
    usual = {"n_positions": LENGTH, "max_position_embeddings": 2048, "rope_theta": 10000.0}
    config = config | {key: value for key, value in usual.items() if key in config}
    config |= STARTS.get(config["model_type"], {})
    for change in changes(config):
        if len(expected(config | change)) < len(expected(config)):
            config = config | change
    yield {}, config
    for change in changes(config):
        if config | change != config:
            yield change, config | change


def changes(config):
    keys = config.keys() - FIXED.get(config["model_type"], set())
    yield from ({key: v} for key, values in VALUES.items() if key in keys for v in values)
    layers = range(config.get("num_hidden_layers", 0))
    if "head_dim" in keys:
        even = config["hidden_size"] // config["num_attention_heads"]
        yield from ({"head_dim": size} | _rotary(config, size) for size in (even, 32))
    if "partial_rotary_factor" in config and "rotary_dim" not in config:
        yield from ({"partial_rotary_factor": share} for share in (0.5, 1.0))
    if "query_pre_attn_scalar" in config:
        yield from ({"query_pre_attn_scalar": scalar} for scalar in (config["head_dim"], 3))
    if size := config.get("linear_key_head_dim"):
        yield from ({"linear_value_head_dim": times * size} for times in (1, 2))
    if "n_inner" in config:
        yield from ({"n_inner": times * config["n_embd"]} for times in (4, 2))
    if "sliding_window" in config:
        yield from _windows(config, layers)
    if "no_rope_layers" in config:
        yield from ({"no_rope_layers": [int(i % n < n - 1) for i in layers]} for n in (4, 2))
    if "mamba_head_dim" in config:
        yield from ({"mamba_num_heads": 8, "mamba_head_dim": size} for size in (8, 6))
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5}
        experts |= {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24}
        for pattern, more in [("MEM*E", {}), ("MEM*E", {"moe_latent_size": 8}), ("MEM*-", {})]:
            yield {"hybrid_override_pattern": pattern} | experts | more
    if config["model_type"] in ("qwen2_moe", "qwen3_moe", "qwen3_next"):
        yield {"mlp_only_layers": [0]}
    if config["model_type"] == "hy_v3":
        yield {"mlp_layer_types": ["dense" if layer % 2 else "sparse" for layer in layers]}
    if "n_group" in config:
        method = {"topk_method": "group_limited_greedy"} if "v2" in config["model_type"] else {}
        yield {"n_routed_experts": 12, "n_group": 4, "topk_group": 2} | method
    if "mscale" in (config.get("rope_scaling") or {}):
        yield {"rope_scaling": YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}}
        yield {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}}
    if "feed_forward_proj" in config:
        for depth in (config["num_layers"] + more for more in (0, 1, -1)):
            yield {"num_decoder_layers": depth, "decoder_layers": depth}
        for name, activation in [("gated-gelu", "gelu_new"), ("relu",) * 2, ("gated-silu", "silu")]:
            gated = {"dense_act_fn": activation, "is_gated_act": "gated" in name}
            yield {"feed_forward_proj": name} | gated


def _rotary(config, head_dim):
    share = config.get("partial_rotary_factor")
    return {"rotary_dim": int(share * head_dim)} if "rotary_dim" in config else {}


def _windows(config, layers):
    def window(size, has_window):
        types = [SLIDING if size and has_window(layer) else FULL for layer in layers]
        values = {"sliding_window": size, "use_sliding_window": bool(size), "layer_types": types}
        return {key: value for key, value in values.items() if key in config}

    if not config["model_type"].startswith(("gemma", "gpt_oss", "ministral")):
        yield window(None, bool)
    yield window(8, lambda layer: layer % 2 == 0)
    yield window(8, lambda layer: layer % 2 == 1)
