"""Mistral: the Llama layout with one sliding window for all layers."""

from unshard.families import decoder
from unshard.families.family import Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model


def config(model: Model) -> Config:
    return decoder.config(model) | {"sliding_window": attention.window(model)}


def computes(config: Config) -> Model:
    heads = attention.computed(config, window=config["sliding_window"])
    return decoder.computed(config, heads, mlp.computed(config))


MISTRAL = Family(
    architecture="MistralForCausalLM",
    model_type="mistral",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
