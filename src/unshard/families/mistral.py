"""Mistral: the Llama layout with a sliding attention window."""

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec


def config(spec: DecoderSpec) -> Config:
    return llama_like.config(spec) | llama_like.window(spec)


MISTRAL = Family(
    architecture="MistralForCausalLM",
    model_type="mistral",
    config=config,
    rules=llama_like.rules,
    allows=llama_like.USUAL | {Trait.WINDOW},
)
