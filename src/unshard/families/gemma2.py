"""Gemma 2: Gemma with a norm after each op, caps, and a window in some layers."""

from dataclasses import replace

from unshard.families import decoder, gemma, norms
from unshard.families.family import Config, Family, first, require_even_heads
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model, Norm
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.mlp import Mlp

NAMES = decoder.NAMES.but(Attention.kind, norm_after="post_attention_layernorm").but(
    Mlp.kind, norm_before="pre_feedforward_layernorm", norm_after="post_feedforward_layernorm"
)
FOLDS = (*decoder.FOLDS, norms.output_epsilon)


def shared_config(model: Model) -> Config:
    values, heads, window = gemma.config(model), first(model, Attention), attention.window(model)
    assert model.head is not None
    return values | {
        "hidden_activation": values["hidden_act"],
        "attention_bias": heads.cite("qkv_bias"),
        # Version 5 takes only a whole number. What that leaves over goes into the queries.
        "query_pre_attn_scalar": heads.cite("score_scale", max(1, round(heads.score_scale**-2))),
        "sliding_window": window if window.value else model.cite("context"),
        "layer_types": attention.layer_types(model),
        "final_logit_softcapping": model.head.cite("cap"),
    }


def full_attention(config: Config, head_norm: Norm | None = None) -> Attention:
    scale = config["query_pre_attn_scalar"] ** -0.5
    return attention.with_biases(config, head_norm, score_scale=scale)


def with_attentions(config: Config, attentions: list[Attention]) -> Model:
    require_even_heads(config)
    norm = gemma.norm(config)
    model = decoder.computed(config, attentions, mlp.computed(config), norm, norm_after=norm)
    return gemma.with_scaled_embedding(model)


def config(model: Model) -> Config:
    values, cap = shared_config(model), first(model, Attention).cite("score_cap")
    # In 4.57 the default attention ignores the cap. Version 5 ignores this key.
    eager = {"_attn_implementation": "eager"} if cap.value else {}
    return values | {"attn_logit_softcapping": cap} | eager


def computes(config: Config) -> Model:
    full = replace(full_attention(config), score_cap=config["attn_logit_softcapping"])
    return with_attentions(config, attention.by_layer_type(config, full))


GEMMA2 = Family(
    architecture="Gemma2ForCausalLM",
    model_type="gemma2",
    config=config,
    computes=computes,
    names=NAMES,
    folds=FOLDS,
)
