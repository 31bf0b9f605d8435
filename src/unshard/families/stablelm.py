"""StableLM: LayerNorm, a gated MLP, and partial rope."""

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec


def config(spec: DecoderSpec) -> Config:
    return (
        llama_like.config(spec, epsilon_key="layer_norm_eps")
        | llama_like.partial_rope(spec)
        | {"use_qkv_bias": spec.cite("qkv_bias")}
    )


STABLELM = Family(
    architecture="StableLmForCausalLM",
    model_type="stablelm",
    config=config,
    rules=llama_like.rules,
    needs=frozenset({Trait.LAYER_NORM}),
    allows=frozenset(
        {Trait.PARTIAL_ROPE, Trait.ROPE_SCALING, Trait.GROUPED_QUERIES, Trait.QKV_BIAS}
    ),
)
