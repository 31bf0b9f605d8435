"""Qwen2: the Llama layout with a bias on q, k and v."""

from unshard.families import llama_like
from unshard.families.family import Config, Family, Trait
from unshard.sources.spec import DecoderSpec


def config(spec: DecoderSpec) -> Config:
    return (
        llama_like.config(spec)
        | llama_like.window(spec)
        | {
            "use_sliding_window": spec.cite("window", spec.window is not None),
            "max_window_layers": 0,  # how many of the first layers have no window
        }
    )


QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    model_type="qwen2",
    config=config,
    rules=llama_like.rules,
    needs=frozenset({Trait.QKV_BIAS}),
    allows=llama_like.USUAL | {Trait.WINDOW},
)
