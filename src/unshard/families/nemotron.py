"""Nemotron: LayerNorm that adds one to its weight, an ungated MLP, and partial rope."""

from functools import partial

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec


def config(spec: DecoderSpec) -> Config:
    bias = spec.cite("linear_bias")
    return (
        llama_like.config(spec, epsilon_key="norm_eps")
        | llama_like.partial_rope(spec)
        | {"attention_bias": bias, "mlp_bias": bias}
    )


NEMOTRON = Family(
    architecture="NemotronForCausalLM",
    model_type="nemotron",
    config=config,
    rules=partial(llama_like.rules, names=llama_like.Naming(norm_adds_one=True)),
    needs=frozenset({Trait.LAYER_NORM, Trait.UNGATED}),
    # Transformers 4.57 ignores rope_scaling in this class.
    allows=llama_like.USUAL - {Trait.ROPE_SCALING} | {Trait.PARTIAL_ROPE, Trait.ALL_BIASES},
)
