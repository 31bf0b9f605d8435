"""The model settings of NeMo 2 and Megatron-Bridge: a dataclass dumped to YAML."""

import re
from typing import Any

from unshard.sources.checkpoint import Padding
from unshard.sources.megatron import gpt_settings
from unshard.sources.settings import Settings, section
from unshard.sources.spec import Activation, DecoderSpec, Llama3Rope

# A class can add math that no key shows, so only those that we have read are accepted.
_KNOWN_CLASS = re.compile(
    r"(GPT|Llama(2|3|31|32)?|CodeLlama|Mistral(NeMo|Small3)?|Mixtral|Nemotron[34]?|(Code)?Gemma"
    r"|Qwen(2|25|3)(MoE)?)(Model|(Model)?(Config|Provider))(\d\w*)?"
)
_KNOWN_LAYERS = re.compile(
    r"(default|local|transformer_engine(_full)?)_layer_spec"
    r"|get_gpt_(layer_(local|with_transformer_engine)|decoder_block)_spec"
)
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "openai_gelu": "gelu_tanh",
    "fast_gelu": "gelu_tanh",
    "silu": "silu",
    "relu": "relu",
    "squared_relu": "relu2",
}
_GENERATION_DEFAULTS = {
    **{"max_length": 20, "top_k": 50, "use_cache": True},
    **dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty"), 1),
    "encoder_repetition_penalty": 1,
}


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Newer releases nest the layer settings. A function is kept as its bare name."""
    values = section(config.get("transformer") or {}, "`transformer`") | config
    values.pop("transformer", None)
    for key in ("activation_func", "transformer_layer_spec"):
        if isinstance(values.get(key), dict):
            values[key] = class_name(values[key])
    return values


def class_name(node: dict[str, Any]) -> str:
    return str(node.get("_target_", "")).rpartition(".")[2]


def read_spec(settings: Settings, classes: list[str]) -> DecoderSpec:
    for name in classes:
        if not _KNOWN_CLASS.fullmatch(name):
            settings.refuse(f"The model class {name!r} is not known. It may add math of its own.")
    layers = settings.peek("transformer_layer_spec")
    if layers and not _KNOWN_LAYERS.fullmatch(str(layers)):
        settings.refuse(
            f"transformer_layer_spec is {layers}, a custom layer whose math is unknown."
        )

    found = gpt_settings.read_shared(settings)
    found["groups"] = settings.integer("num_query_groups", found["heads"])
    found["norm"] = read_norm(settings)
    found["norm_adds_one"] = settings.flag("layernorm_zero_centered_gamma")
    found["activation"] = gpt_settings.as_computed(
        settings.choice("activation_func", "gelu", _ACTIVATIONS),
        settings.flag("bias_activation_fusion"),
    )
    found["gated"] = settings.flag("gated_linear_unit")
    found["linear_bias"] = settings.flag("add_bias_linear", True)
    found["qkv_bias"] = settings.flag("add_bias_linear", True) or settings.flag("add_qkv_bias")
    found["tied"] = settings.flag("share_embeddings_and_output_weights", True)
    lengths = ("max_position_embeddings", "seq_length") if found["rope"] else "seq_length"
    found["context"] = settings.integer(lengths)
    found["rope_scaling"] = gpt_settings.rope_scaling(settings, _llama3(settings, classes))
    found.put(f"the class {classes[0]}", scaled_embedding=any("Gemma" in c for c in classes))
    return gpt_settings.build(settings, found)


def read_norm(settings: Settings) -> str:
    return settings.choice("normalization", "LayerNorm", {n: n for n in ("LayerNorm", "RMSNorm")})


def read_padding(settings: Settings) -> Padding:
    ranks = settings.integer("tensor_model_parallel_size", 1)
    return Padding(
        multiple=settings.integer("make_vocab_size_divisible_by", 128) * ranks,
        outright=settings.count("vocab_size") or None,
        setting="vocab_size",
    )


def generation_defaults(settings: Settings) -> dict[str, Any]:
    """Those of the Transformers model that the run started from. The dump lists every field."""
    saved = settings.peek(("generation_config.config_dict", "generation_config"))
    return {
        str(key): value
        for key, value in (saved.items() if isinstance(saved, dict) else ())
        if _is_json(value)
        and value is not False
        and value != _GENERATION_DEFAULTS.get(key)
        and not re.search("assistant|lookbehind|pretrained|_name$", str(key))
    }


def _is_json(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float)


def _llama3(settings: Settings, classes: list[str]) -> Llama3Rope | None:
    if settings.flag("rope_scaling"):
        return gpt_settings.llama3_rope(settings, settings.number("rope_scaling_factor", 8))
    implied = any(re.match("Llama3[12]", name) for name in classes)
    if settings.peek("scale_factor") or (implied and settings.peek("rope_scaling") is None):
        return gpt_settings.llama3_rope(settings, settings.number("scale_factor"))
    return None
