"""Phi-3: Mistral with partial rope and fused projections. Of scaled ropes it has only LongRoPE."""

from unshard.families import decoder, mistral
from unshard.families.family import Config, Family
from unshard.sources.model import Model
from unshard.sources.ops.attention import KEY, QUERY, VALUE, Attention
from unshard.sources.ops.mlp import GATE, UP, Mlp


def config(model: Model) -> Config:
    values = mistral.config(model) | decoder.partial_rope(model)
    # generate() throws its cache away at the original length.
    return values | {
        "rope_scaling": None,
        "original_max_position_embeddings": model.cite("context"),
    }


PHI3 = Family(
    architecture="Phi3ForCausalLM",
    model_type="phi3",
    other_names="phi[34]",
    config=config,
    computes=mistral.computes,
    names=decoder.NAMES.but(
        Attention.kind, parts=dict.fromkeys((QUERY, KEY, VALUE), "qkv_proj")
    ).but(Mlp.kind, parts=dict.fromkeys((GATE, UP), "gate_up_proj")),
    folds=decoder.FOLDS,
    is_last_resort=True,
)
