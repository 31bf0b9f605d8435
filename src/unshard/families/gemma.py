"""Gemma: an embedding scaled by sqrt(hidden), and RMSNorm that adds one to its weight."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import ACTIVATIONS, Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Embedding, Model, Norm

# This class takes a plain "gelu" to mean the tanh form.
NAMES_OF_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_python", "gelu_tanh": "gelu_pytorch_tanh"}


def config(model: Model) -> Config:
    values, dense = decoder.config(model), decoder.first_mlp(model)
    return values | {"hidden_act": dense.cite("activation", NAMES_OF_ACTIVATIONS[dense.activation])}


def norm(config: Config) -> Norm:
    return replace(decoder.rms_norm(config), adds_one=True)


def with_scaled_embedding(model: Model) -> Model:
    return replace(model, embedding=Embedding(scale=model.hidden**0.5))


def computes(config: Config) -> Model:
    heads, dense = attention.computed(config), mlp.computed(config)
    return with_scaled_embedding(decoder.computed(config, heads, dense, norm(config)))


GEMMA = Family(
    architecture="GemmaForCausalLM",
    model_type="gemma",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
