"""Llama: RMSNorm, a gated MLP and rope."""

from collections.abc import Iterator

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec
from unshard.weights.layouts import VocabularyRows
from unshard.weights.rules import Rule


def config(spec: DecoderSpec) -> Config:
    biases = {"attention_bias": spec.cite("qkv_bias"), "mlp_bias": spec.cite("linear_bias")}
    return llama_like.config(spec) | biases


def rules(spec: DecoderSpec, rows: VocabularyRows) -> Iterator[Rule]:
    yield from llama_like.rules(spec, rows)
    if spec.qkv_bias and not spec.linear_bias:  # attention_bias covers the output too
        for index in range(spec.layers):
            yield Rule(f"model.layers.{index}.self_attn.o_proj.bias", (spec.hidden,), source=None)


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    config=config,
    rules=rules,
    allows=llama_like.USUAL - {Trait.UNEVEN_HEADS} | {Trait.QKV_BIAS, Trait.ALL_BIASES},
)
