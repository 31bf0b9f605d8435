"""Random flag mixes: the recipe of a Transformers class, some changes, and a parallel split.

Left out are the flags that local layers get wrong (see the README), and those that make the
logits random: token dropping, router jitter and forced balancing.
"""

import shlex
from collections.abc import Callable
from random import Random
from typing import Any

from oracle.megatron_lm.case import Case

MOST_RANKS = 4
# Most mixes stay near a recipe. Far from all of them, there is little to see but a refusal.
_NUMBERS_OF_CHANGES = (0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 6)


class Mix:
    """A case in the making. Flags are spelt as in `args`. False and None leave a flag out."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.flags: dict[str, Any] = {}
        self.config: dict[str, Any] = {}

    def __getitem__(self, flag: str) -> Any:
        return self.flags.get(flag)

    def set(self, **flags: Any) -> None:
        self.flags |= flags

    def pick[T](self, *values: T) -> T:
        return self.random.choice(values)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def layer_pattern(self) -> int | str:
        """A period, or a list with 0 or 1 for each layer."""
        layers = self["num_layers"]
        if self.chance(0.4):
            return self.pick(*_divisors(layers), 2)
        return str([self.pick(0, 1) for _ in range(layers)]).replace(" ", "")

    def command_line(self) -> str:
        words = []
        for flag, value in self.flags.items():
            if value is not None and value is not False:
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += ["--" + flag.replace("_", "-"), *map(str, values)]
        return shlex.join(words)


def draw(seed: int, number: int, attempt: int = 0) -> Case:
    """Depends on its arguments alone. All attempts at one number share a recipe and a name."""
    name, recipe = list(_RECIPES.items())[number % len(_RECIPES)]
    mix = Mix(Random(f"{seed} {number} {attempt}"))
    _basics(mix)
    recipe(mix)
    for _ in range(mix.pick(*_NUMBERS_OF_CHANGES)):
        changes = _CHANGES | (_LATENT_CHANGES if mix["multi_latent_attention"] else _PLAIN_CHANGES)
        changes |= _EXPERT_CHANGES if mix["num_experts"] else {_experts: 1}
        mix.random.choices(list(changes), list(changes.values()))[0](mix)
    if number % 5 == 0:
        _IN_TURN[number // 5 % len(_IN_TURN)](mix)
    _reconcile(mix)
    tp, pp, ep = _split(mix)
    latent_without_rank = mix["multi_latent_attention"] and not mix["q_lora_rank"]
    is_local = not mix["transformer_impl"]
    return Case(
        f"mix-{seed}-{number:03}-{name}",
        mix.command_line(),
        tp=tp,
        pp=pp,
        ep=ep,
        seed=mix.random.randrange(1000),
        no_tokenizer=mix.chance(0.15),
        te_names=mix["ckpt_format"] == "torch_dist" and is_local and mix.chance(0.5),
        no_query_norm=bool(latent_without_rank and mix["qk_layernorm"]),
        config=mix.config,
        outcome="either",
    )


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _basics(mix: Mix) -> None:
    """What every class takes in its stride."""
    heads, dtype = mix.pick(2, 4, 4, 4, 6, 8), mix.pick("bf16", "bf16", "bf16", "fp16", "fp32")
    mix.set(
        num_layers=mix.pick(1, 2, 2, 3, 4, 4),
        num_attention_heads=heads,
        hidden_size=heads * mix.pick(8, 8, 12, 16),
        ffn_hidden_size=mix.pick(24, 40, 48, 64),
        max_position_embeddings=mix.pick(40, 64, 128, 4096),
        make_vocab_size_divisible_by=mix.pick(1, 8, 64, 128),
        norm_epsilon=mix.pick(None, 1e-6, 1e-6, 1e-3, 0.05),
        untie_embeddings_and_output_weights=mix.chance(0.7),
        bf16=dtype == "bf16",
        fp16=dtype == "fp16",
        ckpt_format=mix.pick("torch_dist", "torch_dist", "torch"),
    )


# Parts of a model. Recipes are built of them, and changes draw them anew.


def _query_groups(mix: Mix) -> None:
    groups = mix.pick(*_divisors(mix["num_attention_heads"]))
    mix.set(group_query_attention=True, num_query_groups=groups)


def _head_size(mix: Mix) -> None:
    mix.set(kv_channels=mix.pick(4, 8, 12, 16, 20, 32))


def _rope(mix: Mix) -> None:
    mix.set(position_embedding_type="rope", rotary_base=mix.pick(None, 100, 500_000, 1_000_000))


def _partial_rope(mix: Mix) -> None:
    mix.set(rotary_percent=mix.pick(0.25, 0.5, 0.5, 0.75, 0.3))


def _yarn_scales(mix: Mix) -> None:
    mix.set(
        rotary_scaling_factor=mix.pick(None, 2, 4, 8.5, 40),
        mscale=mix.pick(None, 0.707, 1.0, 1.2),
        mscale_all_dim=mix.pick(None, None, 0.707, 1.0),
    )


def _yarn(mix: Mix) -> None:
    _yarn_scales(mix)
    rounding = mix.pick(None, True, False)
    mix.set(
        position_embedding_type="yarn",
        yarn_original_max_position_embeddings=mix.pick(None, 16, 32, 256),
        yarn_beta_fast=mix.pick(None, None, 4, 16),
        yarn_beta_slow=mix.pick(None, None, 0.5, 2),
        yarn_correction_range_round_to_int=rounding is True,
        no_yarn_correction_range_round_to_int=rounding is False,
    )


def _window(mix: Mix) -> None:
    mix.set(window_size=f"{mix.pick(1, 5, 7, 16, 38, 500)},0")


def _layer_windows(mix: Mix) -> None:
    _window(mix)
    mix.set(window_attn_skip_freq=mix.layer_pattern())


def _latent_rope(mix: Mix) -> None:
    _yarn_scales(mix)
    mix.set(
        rope_type=mix.pick(None, "yarn", "rope"),
        original_max_position_embeddings=mix.pick(None, 16, 32, 256),
    )


def _latent_attention(mix: Mix) -> None:
    _latent_rope(mix)
    mix.set(
        multi_latent_attention=True,
        qk_layernorm=True,
        q_lora_rank=mix.pick(None, 8, 24),
        kv_lora_rank=mix.pick(8, 16, 20),
        qk_head_dim=mix.pick(4, 8, 12),
        qk_pos_emb_head_dim=mix.pick(4, 8, 16),
        v_head_dim=mix.pick(6, 8, 12),
    )


def _experts(mix: Mix) -> None:
    experts = mix.pick(2, 4, 4, 6, 8, 8, 12)
    mix.set(
        num_experts=experts,
        moe_router_topk=min(experts, mix.pick(1, 2, 2, 2, 3, 4)),
        moe_ffn_hidden_size=mix.pick(None, 8, 12, 24),
    )


def _expert_groups(mix: Mix, best: int | None = None) -> None:
    """Megatron scores a group by its `best` experts, where that is top-k // the groups kept."""
    best = best or mix.pick(1, 2, 3)
    groups = mix.pick(2, 3, 4)
    size, kept = mix.pick(best + 1, 4), mix.pick(1, 2, 2)
    mix.set(
        num_experts=groups * size,
        moe_router_num_groups=groups,
        moe_router_group_topk=kept,
        moe_router_topk=best * kept + mix.pick(0, kept - 1),
    )


def _shared_expert(mix: Mix, gate: bool | None = None) -> None:
    width = mix["moe_ffn_hidden_size"] or mix["ffn_hidden_size"]
    mix.set(
        moe_shared_expert_intermediate_size=mix.pick(width, width, 2 * width, 2 * width, 20),
        moe_shared_expert_gate=mix.chance(0.5) if gate is None else gate,
    )


def _routing_factor(mix: Mix) -> None:
    mix.set(moe_router_topk_scaling_factor=mix.pick(0.5, 1.0, 2.5, 2.827))


def _sigmoid(mix: Mix) -> None:
    mix.set(moe_router_score_function="sigmoid", moe_router_enable_expert_bias=mix.chance(0.8))


def _prediction_layers(mix: Mix) -> None:
    mix.set(mtp_num_layers=mix.pick(1, 1, 2))


def _te_layers(mix: Mix) -> None:
    mix.set(transformer_impl="transformer_engine")


def _dense_layers_first(mix: Mix) -> None:
    dense = mix.random.randrange(mix["num_layers"])
    mix.set(moe_layer_freq=f"[0]*{dense}+[1]*{mix['num_layers'] - dense}")


def _delta_net(mix: Mix) -> None:
    _te_layers(mix)
    key_heads = mix.pick(1, 2, 2, 4)
    mix.set(
        gdn_kernel_backend="torch",
        linear_num_key_heads=key_heads,
        linear_num_value_heads=key_heads * mix.pick(1, 2, 3),
        linear_key_head_dim=mix.pick(8, 12, 16),
        linear_value_head_dim=mix.pick(8, 10, 16),
        linear_conv_kernel_dim=mix.pick(2, 3, 4),
    )


def _hybrid_pattern(mix: Mix, letters: list[str]) -> None:
    mix.set(hybrid_layer_pattern="".join(letters), num_layers=len(letters))


# Recipes


def _swiglu_and_rope(mix: Mix) -> None:
    mix.set(normalization="RMSNorm", swiglu=True, disable_bias_linear=True)
    _rope(mix)


def _llama(mix: Mix) -> None:
    _swiglu_and_rope(mix)
    if mix.chance(0.75):
        _query_groups(mix)
    if mix.chance(0.3):
        _head_size(mix)


def _mistral(mix: Mix) -> None:
    _llama(mix)
    _window(mix)


def _qwen2(mix: Mix) -> None:
    _llama(mix)
    mix.set(add_qkv_bias=True)


def _qwen3(mix: Mix) -> None:
    _llama(mix)
    mix.set(qk_layernorm=True)


def _mixtral(mix: Mix) -> None:
    _llama(mix)
    _experts(mix)


def _qwen2_moe(mix: Mix) -> None:
    _qwen2(mix)
    _experts(mix)
    _shared_expert(mix, gate=True)
    mix.set(moe_router_pre_softmax=mix.chance(0.7))


def _qwen3_moe(mix: Mix) -> None:
    _qwen3(mix)
    _experts(mix)
    mix.set(moe_router_pre_softmax=mix.chance(0.3))


def _nemotron(mix: Mix) -> None:
    _rope(mix)
    _partial_rope(mix)
    _query_groups(mix)
    mix.set(apply_layernorm_1p=True, squared_relu=True, disable_bias_linear=True)


def _stablelm(mix: Mix) -> None:
    _swiglu_and_rope(mix)
    _partial_rope(mix)
    _query_groups(mix)
    mix.set(normalization="LayerNorm", add_qkv_bias=mix.chance(0.5))


def _gpt2(mix: Mix) -> None:
    mix.set(max_position_embeddings=mix.pick(40, 64), no_bias_gelu_fusion=mix.chance(0.5))


def _deepseek(mix: Mix, best_of_group: int) -> None:
    _swiglu_and_rope(mix)
    _latent_attention(mix)
    _experts(mix)
    if mix.chance(0.5):
        _expert_groups(mix, best_of_group)
    if mix.chance(0.8):
        _shared_expert(mix, gate=False)
    if mix.chance(0.7):
        _routing_factor(mix)
    _dense_layers_first(mix)


def _deepseek_v2(mix: Mix) -> None:
    _deepseek(mix, best_of_group=1)
    mix.set(moe_router_pre_softmax=True)


def _deepseek_v3(mix: Mix) -> None:
    _deepseek(mix, best_of_group=2)
    _sigmoid(mix)
    if mix.chance(0.3):
        _prediction_layers(mix)


def _ministral(mix: Mix) -> None:
    _llama(mix)
    _layer_windows(mix)


def _smollm3(mix: Mix) -> None:
    _llama(mix)
    mix.set(no_rope_freq=mix.layer_pattern())
    if mix.chance(0.3):
        _layer_windows(mix)


def _arcee(mix: Mix) -> None:
    _llama(mix)
    _other_activation(mix, "squared_relu")


def _granite(mix: Mix) -> None:
    _llama(mix)
    mix.set(
        use_mup=True,
        mup_base_hidden_size=mix.pick(None, 16, 24),
        mup_base_head_dim=mix.pick(None, 4, 8),
        mup_attn_scale_power=mix.pick(None, 0.5, 0.75),
        mup_embedding_mult=mix.pick(None, 0.5, 3),
        mup_output_mult=mix.pick(None, None, 0.25, 1.5),
    )


def _phi3(mix: Mix) -> None:
    _llama(mix)
    _partial_rope(mix)
    if mix.chance(0.5):
        _window(mix)


def _glm4_moe(mix: Mix) -> None:
    _llama(mix)
    _partial_rope(mix)
    _experts(mix)
    _sigmoid(mix)
    if mix.chance(0.4):
        _expert_groups(mix, best=2)
    _shared_expert(mix, gate=False)
    _routing_factor(mix)
    _dense_layers_first(mix)
    mix.set(add_qkv_bias=mix.chance(0.7), qk_layernorm=mix.chance(0.5))


def _gpt_oss(mix: Mix) -> None:
    _llama(mix)
    _experts(mix)
    _layer_windows(mix)
    _other_activation(mix, "quick_geglu")
    if mix.chance(0.6):
        _yarn(mix)
    if mix.chance(0.6):
        _te_layers(mix)
    mix.set(
        disable_bias_linear=False,
        moe_router_topk=max(2, mix["moe_router_topk"]),  # for one, Megatron takes softmax first
        softmax_type="learnable",
        glu_linear_offset=1,
        activation_func_clamp_value=mix.pick(0.5, 1.5, 7),
        no_bias_gelu_fusion=mix.chance(0.5),
        no_bias_dropout_fusion=True,
    )


def _gated_qwen(mix: Mix, has_experts: bool) -> None:
    _qwen3(mix)
    _partial_rope(mix)
    _delta_net(mix)
    mix.set(apply_layernorm_1p=True, attention_output_gate=True)
    if has_experts:
        _experts(mix)
        _shared_expert(mix, gate=True)


def _qwen3_next(mix: Mix) -> None:
    _gated_qwen(mix, has_experts=mix.chance(0.8))
    mix.set(num_layers=mix.pick(2, 3, 4), experimental_attention_variant="gdn")
    mix.set(linear_attention_freq=mix.layer_pattern())


def _qwen3_5(mix: Mix) -> None:
    _gated_qwen(mix, has_experts=mix.chance(0.5))
    mixers = ["G", "*", mix.pick("G", "*")][: mix.pick(2, 3)]
    mix.random.shuffle(mixers)
    mlp = "E" if mix["num_experts"] else "-"
    _hybrid_pattern(mix, [letter for mixer in mixers for letter in (mixer, mlp)])


def _nemotron_h(mix: Mix) -> None:
    _arcee(mix)
    _te_layers(mix)
    groups = mix.pick(1, 2, 2, 4)
    mix.set(
        position_embedding_type="none",
        norm_epsilon=mix.pick(None, None, mix["norm_epsilon"]),
        mamba_num_groups=groups,
        mamba_num_heads=groups * mix.pick(1, 2, 3),
        mamba_head_dim=mix.pick(4, 6, 8),
        mamba_state_dim=mix.pick(4, 6, 16),
    )
    letters = ["*", *(mix.pick("M", "-") for _ in range(mix.pick(0, 1, 2)))]
    if mix.chance(0.5):
        _experts(mix)
        _sigmoid(mix)
        _shared_expert(mix, gate=False)
        mix.set(moe_latent_size=mix.pick(None, 8, 12))
        letters.append("E")
    mix.random.shuffle(letters)
    _hybrid_pattern(mix, ["M", *letters])


Step = Callable[[Mix], None]

_RECIPES: dict[str, Step] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "mixtral": _mixtral,
    "qwen2-moe": _qwen2_moe,
    "qwen3-moe": _qwen3_moe,
    "nemotron": _nemotron,
    "stablelm": _stablelm,
    "gpt2": _gpt2,
    "deepseek-v2": _deepseek_v2,
    "deepseek-v3": _deepseek_v3,
    "ministral": _ministral,
    "smollm3": _smollm3,
    "arcee": _arcee,
    "granite": _granite,
    "phi3": _phi3,
    "glm4-moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "qwen3-next": _qwen3_next,
    "qwen3-5": _qwen3_5,
    "nemotron-h": _nemotron_h,
}


# Changes


def _toggle(flag: str) -> Step:
    return lambda mix: mix.set(**{flag: not mix[flag]})


def _one_of(flag: str, *values: Any) -> Step:
    return lambda mix: mix.set(**{flag: mix.pick(*values)})


def _by_layer(flag: str) -> Step:
    return lambda mix: mix.set(**{flag: mix.layer_pattern()})


def _in_config(field: str, *values: Any) -> Step:
    """As a training script would, so that `args` is stale."""
    return lambda mix: mix.config.update({field: mix.pick(*values)})


def _other_norm(mix: Mix) -> None:
    mix.set(normalization="LayerNorm" if mix["normalization"] == "RMSNorm" else "RMSNorm")


def _other_activation(mix: Mix, chosen: str | None = None) -> None:
    flags = ("swiglu", "squared_relu", "openai_gelu", "quick_geglu")
    chosen = chosen or mix.pick(*flags, "gelu", "geglu", "geglu")
    if mix["gdn_kernel_backend"]:
        return  # the delta net asserts SiLU only once it runs
    mix.set(**{flag: flag == chosen for flag in flags})
    mix.config.pop("gated_linear_unit", None)
    if chosen == "geglu":
        mix.config["gated_linear_unit"] = True  # it has no flag


def _fusions(mix: Mix) -> None:
    for name in ("gelu", "swiglu", "dropout"):
        mix.set(**{f"no_bias_{name}_fusion": mix.chance(0.5)})


def _llama3_rope(mix: Mix) -> None:
    mix.set(use_rope_scaling=True, rope_scaling_factor=mix.pick(None, 4, 32))


def _rarity(mix: Mix) -> None:
    """Math that few classes have, or none."""
    choices = (
        {"softmax_type": "off-by-one"},
        {"softmax_type": "learnable"},
        {"attn_logit_softcapping": 2},
        {"activation_func_clamp_value": 0.5},
        {"glu_linear_offset": 1, "no_bias_swiglu_fusion": True},
        {"use_mup": True, "mup_base_hidden_size": 16, "mup_embedding_mult": 3},
    )
    mix.set(**mix.pick(*choices))


def _bystander(mix: Mix) -> None:
    """Flags that look as if they mattered, and mostly do not."""
    choices = (
        {"fp32_residual_connection": bool(mix["bf16"] or mix["fp16"])},
        {"attention_softmax_in_fp32": True},
        {"apply_query_key_layer_scaling": True},
        {"rope_scaling_factor": 16},
        {"rotary_scaling_factor": 4, "mscale_all_dim": 1.0},
        {"original_max_position_embeddings": 16},
        {"window_attn_skip_freq": 2},
        {"padded_vocab_size": 512},
    )
    mix.set(**mix.pick(*choices))


# Each change with its weight in the draw.
_CHANGES: dict[Step, int] = {
    _other_norm: 1,
    _toggle("apply_layernorm_1p"): 3,
    _other_activation: 3,
    _fusions: 2,
    _toggle("disable_bias_linear"): 2,
    _toggle("qk_layernorm"): 2,
    _prediction_layers: 2,
    _in_config("softmax_scale", 0.1, 0.25, 0.5): 3,
    _in_config("layernorm_epsilon", 1e-6, 1e-2): 2,
    _in_config("rotary_base", 50, 20_000): 2,
    _in_config("layernorm_zero_centered_gamma", True, False): 1,
    _in_config("bias_activation_fusion", False): 1,
    _rarity: 2,
    _bystander: 3,
}
_PLAIN_CHANGES: dict[Step, int] = {
    _query_groups: 1,
    _head_size: 2,
    _toggle("add_qkv_bias"): 2,
    _partial_rope: 2,
    _toggle("rotary_interleaved"): 4,
    _one_of("rotary_seq_len_interpolation_factor", 1, 2, 4): 3,
    _llama3_rope: 3,
    _yarn: 7,
    _one_of("position_embedding_type", "rope", "learned_absolute", "none"): 2,
    _one_of("position_embedding_type", "mrope"): 2,
    _window: 2,
    _layer_windows: 5,
    _by_layer("no_rope_freq"): 3,
    _in_config("window_size", [3, 0], [11, 0]): 1,
    _in_config("seq_len_interpolation_factor", 1.5, 3): 1,
    _in_config("rotary_percent", 0.5): 1,
    _latent_attention: 1,
    _toggle("attention_output_gate"): 1,
    _te_layers: 4,
}
_LATENT_CHANGES: dict[Step, int] = {
    _latent_rope: 3,
    _one_of("attention_latent_norm_epsilon", 1e-6, 1e-2): 4,
    _in_config("beta_fast", 2.0, 8.0): 3,
    _in_config("beta_slow", 0.25, 2.0): 2,
    _in_config("mscale_all_dim", 0.0, 0.5): 2,
    _one_of("rotary_seq_len_interpolation_factor", 2): 1,
    _llama3_rope: 1,
    _window: 1,
    _one_of("num_experts", None): 3,
}
_EXPERT_CHANGES: dict[Step, int] = {
    _one_of("moe_router_topk", 1): 3,
    _toggle("moe_router_pre_softmax"): 3,
    _sigmoid: 3,
    _expert_groups: 3,
    _routing_factor: 4,
    _shared_expert: 4,
    _by_layer("moe_layer_freq"): 6,
    _one_of("moe_router_load_balancing_type", "sinkhorn"): 3,
    _one_of("moe_router_load_balancing_type", "seq_aux_loss", "none"): 1,
    _one_of("moe_router_dtype", "fp32", "fp64"): 1,
    _one_of("moe_token_dispatcher_type", "alltoall", "allgather"): 1,
    _in_config("moe_router_topk_scaling_factor", 1.5): 1,
    _in_config("moe_grouped_gemm", False): 1,
}
# Every fifth mix also gets one of these, which chance alone can leave out of 200.
_IN_TURN: tuple[Step, ...] = (
    _one_of("rotary_interleaved", True),
    _one_of("position_embedding_type", "none"),
    lambda mix: _other_activation(mix, "geglu"),
    _one_of("rotary_interleaved", True),
    _one_of("position_embedding_type", "learned_absolute"),
    lambda mix: _other_activation(mix, "openai_gelu"),
    _llama3_rope,
)


def _reconcile(mix: Mix) -> None:
    """Mends the commonest combinations that Megatron rejects."""
    if mix["multi_latent_attention"]:
        mix.set(position_embedding_type="rope", group_query_attention=None, num_query_groups=None)
        mix.set(rotary_interleaved=None)
    if not mix["num_experts"]:
        mix.flags = {flag: value for flag, value in mix.flags.items() if "moe_" not in flag}
    elif mix["moe_router_topk"] == 1:
        if mix["moe_router_score_function"] != "sigmoid":
            mix.set(moe_router_pre_softmax=True)
        if mix["moe_router_group_topk"]:
            mix.set(moe_router_group_topk=1)
    if mix["position_embedding_type"] == "mrope":
        size = mix["kv_channels"] or mix["hidden_size"] // mix["num_attention_heads"]
        share = mix.config.get("rotary_percent") or mix["rotary_percent"] or 1
        pairs = (int(size * share) + 1) // 2
        mix.set(mrope_section=[pairs - 2 * (pairs // 3), pairs // 3, pairs // 3])


def _split(mix: Mix) -> tuple[int, int, int]:
    """Draws TP, PP and EP, and sets the flags that go with them."""
    layers, experts = mix["num_layers"], mix["num_experts"] or 1
    groups = mix["num_query_groups"] or mix["num_attention_heads"]
    splits = [
        (tp, pp, ep)
        for tp in (1, 2, 4)
        for pp in range(1, layers + 1)
        for ep in _divisors(experts)
        if tp * pp * ep <= MOST_RANKS
        and mix["num_attention_heads"] % tp == 0
        and (groups % tp == 0 or tp % groups == 0)
        and (mix["linear_num_key_heads"] or mix["mamba_num_groups"] or tp) % tp == 0
        and (layers % pp == 0 or pp == 2)
    ]
    # Each rank costs time, so wide splits are the rarer ones.
    tp, pp, ep = mix.random.choices(splits, [1 / (t * p * e) for t, p, e in splits])[0]
    if tp > 1:
        mix.set(sequence_parallel=experts > 1 or mix.chance(0.5))
        # Whole experts on the tensor ranks. Megatron splits none that has a bias.
        if experts % (tp * ep) == 0 and (mix.chance(0.4) or not mix["disable_bias_linear"]):
            mix.set(expert_tensor_parallel_size=1, expert_model_parallel_size=tp * ep)
    if layers % pp:
        mix.set(**{f"decoder_{mix.pick('first', 'last')}_pipeline_num_layers": 1})
    elif (layers, pp) == (4, 2) and mix.chance(0.5):
        mix.set(num_layers_per_virtual_pipeline_stage=1)
    return tp, pp, ep
