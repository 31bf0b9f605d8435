"""Llama: RMSNorm, a gated MLP and rope."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Family, first, require_even_heads
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    return decoder.config(model) | {
        "attention_bias": first(model, Attention).cite("qkv_bias"),
        "mlp_bias": decoder.first_mlp(model).cite("has_bias"),
    }


def computes(config: Config) -> Model:
    require_even_heads(config)
    bias = config["attention_bias"]
    heads = attention.computed(config, qkv_bias=bias, output_bias=bias)
    return decoder.computed(config, heads, mlp.computed(config, has_bias=config["mlp_bias"]))


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    config=config,
    computes=computes,
    names=replace(decoder.NAMES, zeros_last=True),
    folds=decoder.FOLDS,
)
