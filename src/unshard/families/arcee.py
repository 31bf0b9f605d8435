"""Arcee: Llama with an ungated MLP."""

from dataclasses import replace

from unshard.families import decoder, llama
from unshard.families.family import Config, Family
from unshard.sources.model import Model
from unshard.sources.ops.mlp import Mlp


def computes(config: Config) -> Model:
    return llama.computes(config).with_ops(Mlp, lambda op, _: replace(op, gated=False))


ARCEE = Family(
    architecture="ArceeForCausalLM",
    model_type="arcee",
    other_names="arcee|afm",
    config=llama.config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
)
