"""StableLM: LayerNorm, a gated MLP, and partial rope."""

from unshard.families import decoder
from unshard.families.family import Config, Family, first, require_even_heads
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model, Norm
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    return decoder.config(model, epsilon_key="layer_norm_eps") | {
        "partial_rotary_factor": decoder.first_rope(model).cite("share"),
        "use_qkv_bias": first(model, Attention).cite("qkv_bias"),
    }


def computes(config: Config) -> Model:
    require_even_heads(config)
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    return decoder.computed(
        config,
        attention.computed(config, head_dim=head_dim, qkv_bias=config["use_qkv_bias"]),
        mlp.computed(config),
        Norm(kind="LayerNorm", epsilon=config["layer_norm_eps"], has_bias=True),
    )


STABLELM = Family(
    architecture="StableLmForCausalLM",
    model_type="stablelm",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
