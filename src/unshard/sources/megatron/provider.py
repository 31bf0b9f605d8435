"""The model settings of NeMo 2, Megatron-Bridge and run_config.yaml: a dataclass as YAML."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from unshard.errors import Refusal
from unshard.sources import other_models
from unshard.sources.checkpoint import Padding
from unshard.sources.megatron import core_t5, gpt_model
from unshard.sources.megatron.gpt_model import Positions
from unshard.sources.megatron.stock_settings import refuse_other_math
from unshard.sources.megatron.variants import variant
from unshard.sources.model import Activation, Model
from unshard.sources.ops import rope
from unshard.sources.ops.base import Basics
from unshard.sources.ops.rope import Llama3Scaling, Rope
from unshard.sources.settings import Settings, section, show

# A class can add math that no key shows, so only those that we have read are accepted.
_KNOWN_CLASS = re.compile(
    r"((Bridge)?GPT(MLA)?|Llama(2|3|31|32)?|CodeLlama|Mistral(NeMo(2407)?|Small3)?|Mixtral"
    r"|Nemotron[34]?|Llama31Nemotron(70B|Nano8B)"
    r"|(Code)?Gemma|Qwen(2|25|3)(MoE)?|MLA|(Bridge|Qwen35)?Hybrid|Mamba|NemotronH"
    r"|GPTOSS|GLM(45|45Air|MoE)|Qwen3Next|DeepSeek(V2|V2Lite|V3)?|Moonlight|KimiK2"
    r"|Phi3|Starcoder2|T5|NVIDIAMambaHybrid|Nemotron3Nano|NemotronNano(9Bv2|12Bv2)?)"
    r"(Model|(Model)?(Config|Provider))(\d\w*|Mini)?|Gemma[23]Model"
)
_KNOWN_LAYERS = re.compile(
    r"(default|local|transformer_engine|modelopt_transformer)_layer_spec"
    r"|get_(gpt_layer_(local|with_transformer_engine)|(gpt|deepseek)_decoder_block)_spec"
    r"|get_transformer_block_with_experimental_attention_variant_spec"
)
_KNOWN_STACKS = [
    f"{origin}{kind}_stack_spec"
    for origin in ("", "get_default_", "default_", "transformer_engine_", "qwen35_")
    for kind in ("hybrid", "mamba")
]
_LENGTHS = ("max_position_embeddings", "seq_length")
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "openai_gelu": "gelu_tanh",
    "fast_gelu": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "relu": "relu",
    "squared_relu": "relu2",
}


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Newer releases nest the layer settings. A function is kept as its bare name."""
    nested = section(config.get("transformer") or {}, "`transformer`")
    nested = {key: value for key, value in nested.items() if value is not None or key not in config}
    # Where the layer settings have these too, GPTModel takes theirs.
    preferred = nested.keys() & {"rotary_base", "rotary_percent", "position_embedding_type"}
    outer = {
        key: value
        for key, value in config.items()
        if key not in ("transformer", *preferred) and (value is not None or key not in nested)
    }
    for key in (outer.keys() & nested.keys()) - {"_target_"}:
        if nested[key] != outer[key]:
            raise Refusal(
                f"The model's config states {key} twice: as {show(outer[key])}, and under "
                f"`transformer` as {show(nested[key])}. It does not show which of them ran."
            )
    values = nested | outer
    for key in (
        "activation_func",
        "transformer_layer_spec",
        "hybrid_stack_spec",
        "mamba_stack_spec",
    ):
        if isinstance(function := values.get(key), dict):
            values[key] = class_name(function)
            values |= _from_arguments(key, values[key], function)
    return values


def _from_arguments(key: str, name: str, partial_function: dict[str, Any]) -> dict[str, Any]:
    """The settings that a function's bound arguments amount to."""
    bound = {k: v for k, v in partial_function.items() if v and not re.fullmatch(r"_\w+_", str(k))}
    if key != "activation_func":
        return {"qk_l2_norm": True} if "qk_l2_norm" in bound else {}
    if name == "gelu" and bound in ({"approximate": "tanh"}, {"approximate": "none"}):
        return {key: "fast_gelu" if bound["approximate"] == "tanh" else "gelu"}
    return {key: f"{name} with {', '.join(map(str, bound))}"} if bound else {}


def class_name(node: dict[str, Any]) -> str:
    """A fork's keeps its module, so that it does not pass for the stock one of that name."""
    target = str(node.get("_target_", ""))
    is_stock = target.partition(".")[0] in ("megatron", "nemo", "torch")
    return target.rpartition(".")[2] if is_stock else target


def named_class(settings: Settings, classes: list[str]) -> str:
    """With the name of the model that the run started from, since Bridge has one class for many."""
    started_from = settings.text(("hf_model_id", "extra_checkpoint_metadata.hf_model_id")) or ""
    return " ".join([*classes, started_from.rstrip("/").rpartition("/")[2]])


def read_model(
    settings: Settings, classes: list[str], other_yarn: Callable[[Rope], Rope] | None = None
) -> Model:
    """`other_yarn` gives YaRN's settings, where this config has none."""
    other_models.refuse_by_name(classes)
    read_plain = partial(_read_plain, settings, classes, other_yarn)
    layers = settings.peek("transformer_layer_spec")
    own = variant.find(classes[0], layers)
    for name in classes[1:] if own else classes:
        if not _KNOWN_CLASS.fullmatch(name):
            with_layers = f" with the layers {layers}" if layers else ""
            settings.refuse(
                f"The model class {name!r} is not known{with_layers}. It may add math of its own."
            )
    for key in ("hybrid_stack_spec", "mamba_stack_spec"):
        settings.require_off(
            key, *_KNOWN_STACKS, why="That is a custom layer, whose math is unknown."
        )
    if not own and layers and not _KNOWN_LAYERS.fullmatch(str(layers)):
        settings.refuse(
            f"transformer_layer_spec is {layers}, a custom layer whose math is unknown."
        )
    if len({"".join(re.findall(r"Gemma[23]?", name)) for name in classes}) > 1:
        settings.refuse(
            f"{' runs in '.join(classes)}. Gemma's math is partly in its config's class and partly "
            "in its model's, so only a matching pair converts."
        )
    return own.read(settings, read_plain) if own else read_plain()


def _read_plain(
    settings: Settings, classes: list[str], other_yarn: Callable[[Rope], Rope] | None
) -> Model:
    read_basics = partial(_read_basics, settings, classes, other_yarn)
    if _is_t5(classes):
        model = core_t5.read_model(settings, read_basics)
    else:
        basics = read_basics(gpt_model.POSITIONS)
        settings.add_origin(f"the class {classes[0]}")
        model = gpt_model.build(settings, basics, any("Gemma" in name for name in classes))
    refuse_other_math(settings, "model_config", model)
    return model


def _is_t5(classes: list[str]) -> bool:
    return classes[0].startswith("T5")


def _read_basics(
    settings: Settings,
    classes: list[str],
    other_yarn: Callable[[Rope], Rope] | None,
    kinds: Mapping[str, Positions],
) -> Basics:
    found = gpt_model.read_sizes(settings)
    found["groups"] = settings.integer("num_query_groups", found["heads"])
    found["norm"] = gpt_model.read_norm(
        settings, adds_one="layernorm_zero_centered_gamma", epsilon="layernorm_epsilon"
    )
    found["activation"] = gpt_model.as_computed(
        settings,
        settings.choice("activation_func", "gelu", _ACTIVATIONS),
        settings.flag("bias_activation_fusion"),
    )
    found["gated"] = settings.flag("gated_linear_unit")
    found["linear_bias"] = settings.flag("add_bias_linear", True)
    found["qkv_bias"] = settings.flag("add_bias_linear", True) or settings.flag("add_qkv_bias")
    # NeMo 2's hybrids lack this key, and are never tied.
    is_hybrid = bool(settings.peek("hybrid_override_pattern"))
    found["tied"] = settings.flag("share_embeddings_and_output_weights", not is_hybrid)
    positions = settings.choice("position_embedding_type", "learned_absolute", kinds)
    found["learned_positions"] = has_table = positions == "learned"
    lengths = _LENGTHS if _is_t5(classes) else _lengths(settings, has_table)
    found["context"] = gpt_model.read_context(settings, has_table, *lengths)
    if positions in ("rope", "yarn"):
        found["rope"] = _rope(settings, classes, positions == "yarn", other_yarn)
    else:
        found.put(found.origins["learned_positions"], rope=None)
    return found.build(Basics)


def _lengths(settings: Settings, has_table: bool) -> tuple[str, ...]:
    if settings.peek("multi_latent_attention"):  # the first may then be YaRN's original length
        return (max(_LENGTHS, key=settings.as_stored().count),)
    return _LENGTHS[1:] if has_table else _LENGTHS


def read_padding(settings: Settings) -> Padding:
    ranks = settings.integer("tensor_model_parallel_size", 1)
    return Padding(
        multiple=settings.integer("make_vocab_size_divisible_by", 128) * ranks,
        outright=settings.count("vocab_size") or None,
        setting="vocab_size",
    )


def _rope(
    settings: Settings, classes: list[str], is_yarn: bool, other_yarn: Callable[[Rope], Rope] | None
) -> Rope:
    plain = rope.read_plain(settings, settings.number("rotary_base"))
    factor_key = "yarn_rotary_scaling_factor"
    if not is_yarn:
        why = "Without position_embedding_type yarn, only some releases scale cos and sin by it."
        settings.require_off(factor_key, 1, why=why)
        return rope.stretched(settings, plain, _llama3(settings, classes))
    if other_yarn and not settings.peek(factor_key):
        settings.note(
            f"{settings.file} leaves out YaRN's settings, so they were taken from args. If a "
            f"script changed them after parsing, --set {factor_key} and the other yarn_ keys."
        )
        return other_yarn(plain)
    factor, mscales = settings.number(factor_key), ("yarn_mscale", "yarn_mscale_all_dim")
    amplitude = rope.yarn_gain(factor)
    if all(settings.peek(key) is not None for key in mscales):
        above, below = (rope.read_gain(settings, factor, key, None) for key in mscales)
        amplitude = above / below
    return rope.with_yarn(settings, plain, factor, amplitude)


def _llama3(settings: Settings, classes: list[str]) -> Llama3Scaling | None:
    if settings.flag("rope_scaling"):
        return rope.read_llama3(settings, settings.number("rope_scaling_factor", 8))
    implied = any(re.match("Llama3[12]", name) for name in classes)
    if settings.peek("scale_factor") or (implied and settings.peek("rope_scaling") is None):
        return rope.read_llama3(settings, settings.number("scale_factor"))
    return None
