"""Qwen3-MoE: Qwen3 with experts, renormalised or not."""

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec


def config(spec: DecoderSpec) -> Config:
    return llama_like.config(spec) | {
        "num_experts": spec.cite("experts"),
        "num_experts_per_tok": spec.cite("top_k"),
        "moe_intermediate_size": spec.cite("ffn"),
        "norm_topk_prob": spec.cite("softmax_first", not spec.softmax_first),
    }


QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM",
    model_type="qwen3_moe",
    config=config,
    rules=llama_like.rules,
    needs=frozenset({Trait.EXPERTS, Trait.QK_NORM}),
    allows=llama_like.USUAL | {Trait.SOFTMAX_FIRST},
)
