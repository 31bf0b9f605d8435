"""Gemma 3: Gemma 2 with norms on q and k in place of the cap, and another rope in its windows."""

from dataclasses import replace

from unshard.families import decoder, gemma, gemma2
from unshard.families.family import Config, Family
from unshard.families.ops import attention, rope
from unshard.sources.model import Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.rope import Rope


def config(model: Model) -> Config:
    ropes = {bool(op.window): op.rope for op in model.ops(Attention) if op.rope}
    full, windowed = (
        ropes.get(has_window, decoder.first_rope(model)) for has_window in (False, True)
    )
    values = gemma2.shared_config(model) | rope.config(full)
    return values | {"rope_local_base_freq": windowed.cite("base")}


def computes(config: Config) -> Model:
    full = gemma2.full_attention(config, head_norm=gemma.norm(config))
    windowed = replace(full, rope=Rope(base=config["rope_local_base_freq"]))
    return gemma2.with_attentions(config, attention.by_layer_type(config, full, windowed))


GEMMA3 = Family(
    architecture="Gemma3ForCausalLM",
    model_type="gemma3_text",
    config=config,
    computes=computes,
    names=gemma2.NAMES,
    folds=gemma2.FOLDS,
)
