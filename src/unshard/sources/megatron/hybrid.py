"""Megatron's HybridModel, whose pattern has a letter for each block."""

import re
from collections.abc import Collection

from unshard.sources.ops.base import Basics
from unshard.sources.ops.rope import Llama3Scaling, YarnScaling
from unshard.sources.settings import Settings


def read_pattern(settings: Settings, layers: int, letters: Collection[str]) -> str:
    """Empty for a GPT. `|` parts pipeline stages, and prediction layers follow a `/`."""
    key = settings.first_held("hybrid_layer_pattern", "hybrid_override_pattern")
    if not (stated := settings.peek(key)):
        settings.require_off("is_hybrid_model", why=f"Its layers are unknown without {key}.")
        return ""
    pattern = str(stated).partition("/")[0].replace("|", "")
    if len(pattern) == layers and set(pattern) <= set(letters):
        return pattern
    settings.require_off(
        key, why=f"It needs one of {' '.join(sorted(letters))} for each of {layers} layers."
    )
    return ""


def blocks_per_layer(pattern: str) -> int:
    """Where attention of either kind and MLPs take turns, each pair is a layer as in any GPT."""
    return 2 if re.fullmatch(r"([*G][-E])+", pattern) else 1


def with_the_rope_that_ran(settings: Settings, basics: Basics) -> Basics:
    """It hands fewer settings to its rope than GPTModel does."""
    if not (rope := basics.rope):
        return basics
    if settings.peek("position_embedding_type") == "mrope":
        settings.get("position_embedding_type")
        return basics.but(rope=settings.cited(None))
    settings.require_off("rotary_interleaved", why="In a hybrid model that is no rotation.")
    is_from_0_18 = "moe_paged_stash" in settings.values
    if isinstance(rope.scaling, YarnScaling) and not is_from_0_18:
        why = "Before Megatron Core 0.18, a hybrid model then had no positions at all."
        settings.require_off("position_embedding_type", why=why)
    if isinstance(rope.scaling, Llama3Scaling):
        return basics.but(rope=rope.scaled(None, "a hybrid model ignores Llama 3's scaling"))
    return basics
