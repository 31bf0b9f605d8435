"""The math of a config.json that unshard did not write."""

from unshard.errors import Refusal
from unshard.families.family import Config, Unfit
from unshard.families.fit import Fit
from unshard.sources.model import Cited, Model

_MAY_BE_NONE = ("rope_scaling", "sliding_window", "q_lora_rank")


def computed_by(stated: Config, like: Fit) -> Model:
    """What it leaves to the class's defaults is taken from `like`."""
    own = {key: v.value if isinstance(v, Cited) else v for key, v in like.config.items()}
    try:
        values = {
            k: v for k, v in _as_we_spell(stated).items() if v is not None or k in _MAY_BE_NONE
        }
        return like.family.computes(own | values)
    except (Unfit, ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise Refusal(
            f"The base's config.json does not go with the adapter's settings ({error!r:.200})."
        ) from None


def _as_we_spell(stated: Config) -> Config:
    rope: Config = stated.get("rope_parameters") or stated.get("rope_scaling") or {}
    values = {"rope_local_base_freq": rope.get("sliding_attention", {}).get("rope_theta")} | stated
    rope = rope.get("full_attention", rope)
    values |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    values["rope_scaling"] = {"rope_type": rope.get("type"), "beta_fast": 32, "beta_slow": 1} | rope
    if stated.get("use_sliding_window") is False:
        values["sliding_window"] = None
    return values
