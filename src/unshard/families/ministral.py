"""Ministral: Mistral with its window in only some layers."""

from unshard.families import decoder
from unshard.families.family import Config, Family, Unfit
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model


def config(model: Model) -> Config:
    values = decoder.config(model) | attention.windows_by_layer(model)
    if not values["sliding_window"].value:
        raise Unfit("needs a window")
    return values


def computes(config: Config) -> Model:
    heads = attention.by_layer_type(config, attention.computed(config))
    return decoder.computed(config, heads, mlp.computed(config))


MINISTRAL = Family(
    architecture="MinistralForCausalLM",
    model_type="ministral",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
    is_last_resort=True,
)
