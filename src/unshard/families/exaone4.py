"""EXAONE 4: norms only after each op and on q and k. Beside windows, full layers have no rope."""

from dataclasses import replace

from unshard.families import decoder, gemma2
from unshard.families.family import Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model


def config(model: Model) -> Config:
    return decoder.config(model) | attention.windows_by_layer(model)


def computes(config: Config) -> Model:
    norm = decoder.rms_norm(config)
    with_rope = attention.computed(config, norm)
    full = replace(with_rope, rope=None) if config["sliding_window"] else with_rope
    heads = attention.by_layer_type(config, full, with_rope)
    model = decoder.computed(config, heads, mlp.computed(config), norm_after=norm)
    return model.with_blocks(lambda block: replace(block, norm_before=None))


EXAONE4 = Family(
    architecture="Exaone4ForCausalLM",
    model_type="exaone4",
    config=config,
    computes=computes,
    names=gemma2.NAMES,
    folds=gemma2.FOLDS,
)
