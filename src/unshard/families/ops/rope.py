"""Rope in a config. It is spelled as in version 4, which version 5 reads too."""

from unshard.families.family import Config
from unshard.sources.ops.rope import (
    LinearScaling,
    Llama3Scaling,
    Rope,
    Scaling,
    YarnScaling,
    yarn_gain,
)

ANY = Rope(base=10000.0)  # for a class that needs one, where the model has none


def config(rope: Rope) -> Config:
    return {"rope_theta": rope.cite("base"), "rope_scaling": rope.cite("scaling", scaling(rope))}


def scaling(rope: Rope) -> Config | None:
    match rope.scaling:
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, low, high, context):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": context,
            }
        case YarnScaling(factor, context, beta_fast, beta_slow, rounds_range):
            return {
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": context,
                "beta_fast": beta_fast,
                "beta_slow": beta_slow,
                **({} if rounds_range else {"truncate": False}),
                **(
                    {}
                    if rope.amplitude == yarn_gain(factor)
                    else {"attention_factor": rope.amplitude}
                ),
            }
    return None


def computed(config: Config) -> Rope:
    stated = config["rope_scaling"] or {}
    return Rope(
        base=config["rope_theta"],
        share=config.get("partial_rotary_factor", 1.0),
        scaling=_scaling(stated),
        amplitude=_amplitude(stated) if stated.get("rope_type") == "yarn" else 1.0,
    )


def _scaling(stated: Config) -> Scaling:
    context = stated.get("original_max_position_embeddings", 0)
    match stated.get("rope_type"):
        case "linear":
            return LinearScaling(stated["factor"])
        case "llama3":
            low, high = stated["low_freq_factor"], stated["high_freq_factor"]
            return Llama3Scaling(stated["factor"], low, high, context)
        case "yarn":
            fast, slow = stated["beta_fast"], stated["beta_slow"]
            return YarnScaling(stated["factor"], context, fast, slow, stated.get("truncate", True))
    return None


def _amplitude(yarn: Config) -> float:
    factor, above, below = yarn["factor"], yarn.get("mscale"), yarn.get("mscale_all_dim")
    if above and below:
        return float(
            yarn.get("attention_factor", yarn_gain(factor, above) / yarn_gain(factor, below))
        )
    return float(yarn.get("attention_factor", yarn_gain(factor)))
