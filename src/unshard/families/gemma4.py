"""Gemma 4's dense text model. Its layers without a window have heads and a rope of their own."""

from dataclasses import replace

from unshard.families import decoder, gemma, gemma2
from unshard.families.family import Config, Family, absent_from_version_4, first
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.mlp import Mlp
from unshard.sources.ops.rope import Rope


def config(model: Model) -> Config:
    by_window = {bool(op.window): op for op in model.ops(Attention)}
    full, windowed = (by_window.get(has, first(model, Attention)) for has in (False, True))
    full_rope, windowed_rope = (op.rope or decoder.first_rope(model) for op in (full, windowed))
    dense = decoder.first_mlp(model)
    heads = {
        "num_attention_heads": full.cite("heads"),
        "num_key_value_heads": windowed.cite("groups"),
        "head_dim": windowed.cite("head_dim"),
        "global_head_dim": full.cite("head_dim"),
        "num_global_key_value_heads": full.cite("groups"),
        "attention_k_eq_v": full.cite("keys_are_values"),
        "attention_bias": full.cite("qkv_bias"),
        "sliding_window": windowed.cite("window") if windowed.window else model.cite("context"),
        "layer_types": attention.layer_types(model),
    }
    # Without attention_k_eq_v, the class takes other groups only from this.
    if full.groups != windowed.groups and not full.keys_are_values:
        own = {"head_dim": full.head_dim, "num_key_value_heads": full.groups}
        layers = (i for i, op in enumerate(model.ops(Attention)) if not op.window)
        heads["per_layer_config"] = full.cite("groups", {str(layer): own for layer in layers})
    ropes = {
        attention.SLIDING: {"rope_type": "default", "rope_theta": windowed_rope.base},
        attention.FULL: {
            "rope_type": "proportional",
            "rope_theta": full_rope.base,
            "partial_rotary_factor": full_rope.turning_share,
        },
    }
    values = decoder.layers_config(model, heads, {"rope_parameters": full_rope.cite("base", ropes)})
    activation = dense.cite("activation", gemma.NAMES_OF_ACTIVATIONS[dense.activation])
    assert model.head is not None
    return values | {
        "hidden_act": activation,
        "hidden_activation": activation,
        "final_logit_softcapping": model.head.cite("cap"),
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
    }


def computes(config: Config) -> Model:
    norm, ropes = decoder.rms_norm(config), config["rope_parameters"]
    windowed = Attention(
        heads=config["num_attention_heads"],
        groups=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        score_scale=1.0,
        rope=Rope(base=ropes[attention.SLIDING]["rope_theta"]),
        query_norm=norm,
        key_norm=norm,
        value_norm=replace(norm, has_weight=False),
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
    )
    share = ropes[attention.FULL]["partial_rotary_factor"]
    full = replace(
        windowed,
        groups=config["num_global_key_value_heads"],
        head_dim=config["global_head_dim"],
        keys_are_values=config["attention_k_eq_v"],
        rope=Rope(base=ropes[attention.FULL]["rope_theta"], turning_share=share),
    )
    # The class never gives the last layer a window.
    attentions = [*attention.by_layer_type(config, full, windowed)[:-1], full]
    model = decoder.computed(config, attentions, mlp.computed(config), norm, norm_after=norm)
    scaled = model.with_blocks(lambda b: replace(b, scales_stream=isinstance(b.op, Mlp)))
    return gemma.with_scaled_embedding(scaled)


GEMMA4 = Family(
    architecture="Gemma4ForCausalLM",
    model_type="gemma4_text",
    config=config,
    computes=computes,
    names=gemma2.NAMES,
    folds=gemma2.FOLDS,
    fault_in_version_4=absent_from_version_4,
)
