"""Rotary positions, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass, replace

from unshard.sources.findings import Findings
from unshard.sources.model import Node
from unshard.sources.settings import Settings, show


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    rounds_range: bool = True


Scaling = LinearScaling | Llama3Scaling | YarnScaling | None


@dataclass(frozen=True, kw_only=True)
class Rope(Node):
    base: float
    share: float = 1.0  # of a head's channels, the first ones
    turning_share: float = 1.0  # of its pairs, the fastest ones; the others stand still
    interleaved: bool = False  # pairs channel 2j with 2j + 1, not j with j + half
    scaling: Scaling = None
    amplitude: float = 1.0  # multiplies cos and sin

    def channels(self, head_dim: int) -> int:
        return int(head_dim * self.share)

    def scaled(self, scaling: Scaling, origin: str, amplitude: float = 1.0) -> Rope:
        origins = {**self.origins, "scaling": origin, "amplitude": origin}
        is_off = scaling is None or (scaling.factor == 1 and not isinstance(scaling, Llama3Scaling))
        return replace(
            self, scaling=None if is_off else scaling, amplitude=amplitude, origins=origins
        )


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def read_gain(settings: Settings, factor: float, mscale_key: str, default: object) -> float:
    is_unused = factor <= 1 or settings.get(mscale_key, default) == 0
    return 1.0 if is_unused else yarn_gain(factor, settings.number(mscale_key, default))


def read_plain(settings: Settings, base: float) -> Rope:
    """`base` has just been read: only the framework knows whether it has a default."""
    found = Findings(settings, keep_origin=True)
    found["base"] = base
    found["share"] = settings.number(("rotary_percent", "rotary_percentage"), 1)
    found["interleaved"] = settings.flag("rotary_interleaved")
    return found.build(Rope)


def read_llama3(settings: Settings, factor: float) -> Llama3Scaling:
    return Llama3Scaling(
        factor,
        settings.number("low_freq_factor", 1),
        settings.number("high_freq_factor", 4),
        settings.integer("old_context_len", 8192),
    )


def stretched(
    settings: Settings,
    rope: Rope,
    llama3: Llama3Scaling | None,
    linear_key: str = "seq_len_interpolation_factor",
) -> Rope:
    linear = settings.number(linear_key, 1)
    if llama3 and linear != 1:
        settings.refuse(f"Llama 3 rope scaling and {linear_key} are both on. Transformers has one.")
    return rope.scaled(llama3 or LinearScaling(linear), settings.take_origin())


def with_yarn(settings: Settings, rope: Rope, factor: float, amplitude: float) -> Rope:
    """Megatron's YaRN turns the whole head, whatever rotary_percent says."""
    if rope.interleaved:
        settings.refuse("With rotary_interleaved, Megatron's YaRN is no rotation.")
    yarn = YarnScaling(
        factor,
        settings.integer("yarn_original_max_position_embeddings", 4096),
        settings.number("yarn_beta_fast", 32),
        settings.number("yarn_beta_slow", 1),
        settings.flag("yarn_correction_range_round_to_int", True),
    )
    return replace(rope, share=1.0).scaled(yarn, settings.take_origin(), amplitude)


def require_pairs(settings: Settings, rope: Rope, head_dim: int) -> None:
    channels = rope.channels(head_dim)
    if rope.share > 1 or channels % 2 or not channels:
        settings.refuse(f"Rope cannot turn {show(channels)} of a head's {head_dim} channels.")
