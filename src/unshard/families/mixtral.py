"""Mixtral: Mistral with experts, whose chosen weights sum to one."""

from functools import partial

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec

NAMING = llama_like.Naming(mlp="block_sparse_moe", gate="w1", up="w3", down="w2")


def config(spec: DecoderSpec) -> Config:
    experts = {"num_local_experts": spec.cite("experts"), "num_experts_per_tok": spec.cite("top_k")}
    return llama_like.config(spec) | llama_like.window(spec) | experts


MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    model_type="mixtral",
    config=config,
    rules=partial(llama_like.rules, names=NAMING),
    needs=frozenset({Trait.EXPERTS}),
    allows=llama_like.USUAL | {Trait.WINDOW},
)
