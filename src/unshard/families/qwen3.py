"""Qwen3: the Llama layout with an RMSNorm on each query and key head."""

from unshard.families import llama_like, qwen2
from unshard.families.family import Family, Trait

QWEN3 = Family(
    architecture="Qwen3ForCausalLM",
    model_type="qwen3",
    config=qwen2.config,
    rules=llama_like.rules,
    needs=frozenset({Trait.QK_NORM}),
    allows=llama_like.USUAL | {Trait.WINDOW},
)
