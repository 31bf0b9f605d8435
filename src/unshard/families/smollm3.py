"""SmolLM3: Llama with rope, and a window, in any of its layers."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    values = decoder.config(model) | decoder.biases(model) | attention.windows_by_layer(model)
    ops = model.ops(Attention)
    with_rope = [int(op.rope is not None) for op in ops]  # despite the key's name
    return values | {
        "use_sliding_window": any(op.window for op in ops),
        "no_rope_layers": min(ops, key=lambda op: bool(op.rope)).cite("rope", with_rope),
    }


def computes(config: Config) -> Model:
    windowed = attention.by_layer_type(config, attention.with_biases(config))
    pairs = zip(windowed, config["no_rope_layers"], strict=True)
    heads = [op if has_rope else replace(op, rope=None) for op, has_rope in pairs]
    return decoder.computed(config, heads, mlp.computed(config, has_bias=config["mlp_bias"]))


SMOLLM3 = Family(
    architecture="SmolLM3ForCausalLM",
    model_type="smollm3",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
    is_last_resort=True,
)
