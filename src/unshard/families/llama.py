"""Llama: RMSNorm, a gated MLP and rope."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Family, require_even_heads
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model


def config(model: Model) -> Config:
    return decoder.config(model) | decoder.biases(model)


def computes(config: Config) -> Model:
    require_even_heads(config)
    dense = mlp.computed(config, has_bias=config["mlp_bias"])
    return decoder.computed(config, attention.with_biases(config), dense)


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    config=config,
    computes=computes,
    names=replace(decoder.NAMES, zeros_last=True),
    folds=decoder.FOLDS,
)
