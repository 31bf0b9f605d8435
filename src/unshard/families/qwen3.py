"""Qwen3: Qwen2's windows, with an RMSNorm on each query and key head."""

from unshard.families import decoder, qwen2
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    return qwen2.config(model) | bias_config(model)


def bias_config(model: Model) -> Config:
    heads = first(model, Attention)
    return {"attention_bias": heads.cite("qkv_bias")} if heads.qkv_bias else {}


def full_attention(config: Config) -> Attention:
    return attention.with_biases(config, decoder.rms_norm(config))


def computes(config: Config) -> Model:
    heads = qwen2.with_windows(config, full_attention(config))
    return decoder.computed(config, heads, mlp.computed(config))


QWEN3 = Family(
    architecture="Qwen3ForCausalLM",
    model_type="qwen3",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
