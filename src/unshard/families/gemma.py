"""Gemma: an embedding scaled by sqrt(hidden), and RMSNorm that adds one to its weight."""

from functools import partial

from unshard.families import llama_like
from unshard.families.family import ACTIVATIONS, Config, Family, Trait
from unshard.sources.spec import DecoderSpec

# This class takes a plain "gelu" to mean the tanh form.
_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_python", "gelu_tanh": "gelu_pytorch_tanh"}


def config(spec: DecoderSpec) -> Config:
    activation = spec.cite("activation", _ACTIVATIONS[spec.activation])
    return llama_like.config(spec) | {"hidden_act": activation}


GEMMA = Family(
    architecture="GemmaForCausalLM",
    model_type="gemma",
    config=config,
    rules=partial(llama_like.rules, names=llama_like.Naming(norm_adds_one=True)),
    needs=frozenset({Trait.SCALED_EMBEDDING}),
    allows=llama_like.USUAL,
)
