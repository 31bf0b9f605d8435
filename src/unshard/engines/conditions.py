"""Conditions on a setting that both engines' tables use."""

from collections.abc import Callable
from typing import Any

from unshard.engines.engine import Config, Test

LATENT = "DeepseekV2 DeepseekV3 Glm4MoeLite"  # the classes with latent attention
QWEN_HYBRIDS = "Qwen3Next Qwen3_5 Qwen3_5Moe"


def is_set(value: Any, config: Config) -> bool:
    return bool(value)


def is_off(value: Any, config: Config) -> bool:
    return not value


def is_one_of(*values: object) -> Test:
    return lambda value, config: value in values


def is_not(*values: object) -> Test:
    return lambda value, config: value not in values


def is_reached(window: int | None, config: Config) -> bool:
    """Whether a text can be longer than the window."""
    return bool(window and window < config["max_position_embeddings"])


def windows_are_not(has_window: Callable[[int], bool]) -> Test:
    """For layer_types, where the engine goes by the layer's number."""

    def differ(types: list[str], config: Config) -> bool:
        stated = [kind == "sliding_attention" for kind in types]
        fixed = [has_window(layer) for layer in range(len(types))]
        return is_reached(config["sliding_window"], config) and stated != fixed

    return differ
