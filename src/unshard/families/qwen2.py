"""Qwen2: the Llama layout with a bias on q, k and v, and a window in any of its layers."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    values, window = decoder.config(model), attention.window(model)
    is_mixed = len({op.window for op in model.ops(Attention)}) > 1
    return values | {
        "sliding_window": window,
        "use_sliding_window": replace(window, value=window.value is not None),
        "max_window_layers": 0,  # how many of the first layers have no window
        **({"layer_types": attention.layer_types(model)} if is_mixed else {}),
    }


def with_windows(config: Config, full: Attention) -> Attention | list[Attention]:
    if "layer_types" in config:
        return attention.by_layer_type(config, full)
    return replace(full, window=config["sliding_window"])


def computes(config: Config) -> Model:
    heads = with_windows(config, attention.computed(config, qkv_bias=True))
    return decoder.computed(config, heads, mlp.computed(config))


QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    model_type="qwen2",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
    forced_words=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
)
