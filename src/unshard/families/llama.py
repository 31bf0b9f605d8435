"""Llama: RMSNorm, a gated MLP and rope."""

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec


def config(spec: DecoderSpec) -> Config:
    bias = spec.cite("linear_bias")
    return llama_like.config(spec) | {"attention_bias": bias, "mlp_bias": bias}


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    config=config,
    rules=llama_like.rules,
    allows=llama_like.USUAL - {Trait.UNEVEN_HEADS} | {Trait.ALL_BIASES},
)
