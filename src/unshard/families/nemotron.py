"""Nemotron: LayerNorm that adds one to its weight, an ungated MLP, and partial rope."""

from unshard.families import decoder
from unshard.families.family import Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model, Norm


def config(model: Model) -> Config:
    values = decoder.config(model, epsilon_key="norm_eps")
    return values | decoder.partial_rope(model) | decoder.biases(model)


def computes(config: Config) -> Model:
    return decoder.computed(
        config,
        attention.with_biases(config),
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
