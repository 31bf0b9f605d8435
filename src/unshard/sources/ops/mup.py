"""muP's multipliers. A dumped config has them worked out; `args` has only what they come from."""

from unshard.sources.settings import Settings


def score_scale(settings: Settings, head_dim: int) -> float:
    """Where softmax_scale does not give it."""
    if not settings.peek("use_mup"):
        return float(head_dim**-0.5)
    if (power := settings.number("mup_attn_scale_power", 1)) > 2:
        settings.require_off("mup_attn_scale_power", why="That would leave no scores.")
    return float(settings.number("mup_base_head_dim", 1) ** 0.5 * head_dim**-power)


def embedding_scale(settings: Settings) -> float:
    return settings.number("mup_embedding_mult", 1) if settings.peek("use_mup") else 1.0


def logit_scale(settings: Settings, hidden: int) -> float:
    if not settings.peek("use_mup"):
        return 1.0
    stated = settings.number("mup_output_mult", 1)
    return settings.integer("mup_base_hidden_size", hidden) / hidden if stated == 1 else stated
