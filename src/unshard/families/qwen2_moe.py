"""Qwen2-MoE: experts that need not be renormalised, which Mixtral cannot express.

The class always adds a shared expert. One of zeros adds nothing.
"""

from collections.abc import Iterator

from unshard.families import llama_like, qwen3_moe
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec
from unshard.weights.layouts import VocabularyRows
from unshard.weights.rules import Rule

SHARED_WIDTH = 64  # small, and still divisible among the GPUs of a server


def config(spec: DecoderSpec) -> Config:
    return qwen3_moe.config(spec) | {
        "qkv_bias": spec.cite("qkv_bias"),
        "shared_expert_intermediate_size": SHARED_WIDTH,
    }


def rules(spec: DecoderSpec, rows: VocabularyRows) -> Iterator[Rule]:
    yield from llama_like.rules(spec, rows)
    for index in range(spec.layers):
        shared = f"model.layers.{index}.mlp.shared_expert"
        yield Rule(f"{shared}.gate_proj.weight", (SHARED_WIDTH, spec.hidden), source=None)
        yield Rule(f"{shared}.up_proj.weight", (SHARED_WIDTH, spec.hidden), source=None)
        yield Rule(f"{shared}.down_proj.weight", (spec.hidden, SHARED_WIDTH), source=None)
        yield Rule(f"{shared}_gate.weight", (1, spec.hidden), source=None)


QWEN2_MOE = Family(
    architecture="Qwen2MoeForCausalLM",
    model_type="qwen2_moe",
    config=config,
    rules=rules,
    needs=frozenset({Trait.EXPERTS}),
    # Transformers 4.57 ignores head_dim in this class.
    allows=frozenset(
        {Trait.SOFTMAX_FIRST, Trait.QKV_BIAS, Trait.GROUPED_QUERIES, Trait.ROPE_SCALING}
    ),
)
