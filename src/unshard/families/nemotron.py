"""Nemotron: LayerNorm that adds one to its weight, an ungated MLP, and partial rope."""

from unshard.families import decoder
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model, Norm
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    return decoder.config(model, epsilon_key="norm_eps") | {
        "partial_rotary_factor": decoder.first_rope(model).cite("share"),
        "attention_bias": first(model, Attention).cite("qkv_bias"),
        "mlp_bias": decoder.first_mlp(model).cite("has_bias"),
    }


def computes(config: Config) -> Model:
    bias = config["attention_bias"]
    return decoder.computed(
        config,
        attention.computed(config, qkv_bias=bias, output_bias=bias),
        mlp.computed(config, gated=False, has_bias=config["mlp_bias"]),
        Norm(kind="LayerNorm", epsilon=config["norm_eps"], adds_one=True, has_bias=True),
    )


def fault_in_version_4(config: Config) -> str | None:
    return "this class ignores rope_scaling" if config["rope_scaling"] else None


NEMOTRON = Family(
    architecture="NemotronForCausalLM",
    model_type="nemotron",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
    fault_in_version_4=fault_in_version_4,
)
