"""Latent attention in Transformers. Its rows are in Megatron's order."""

from collections.abc import Iterator
from dataclasses import replace

from unshard.families.differences import are_close
from unshard.families.family import Config, Folded
from unshard.families.norms import scaling
from unshard.families.ops import rope
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.model import Block, Norm
from unshard.sources.ops.attention import QUERY
from unshard.sources.ops.latent_attention import (
    KEY_VALUE,
    LATENT,
    LATENT_NORM,
    QUERY_LATENT,
    QUERY_LATENT_NORM,
    ROPE_KEY,
    LatentAttention,
)
from unshard.sources.ops.rope import yarn_gain
from unshard.sources.roles import OUTPUT, Role
from unshard.weights.rules import Expression, Scaled

_NORM = Norm(epsilon=1e-6)  # whatever rms_norm_eps says


@weights.register
def _(op: LatentAttention, scope: Scope) -> Iterator[Weight]:
    hidden, queries = scope.hidden, op.heads * (op.plain_dim + op.rope_dim)
    if op.query_rank:
        yield from scope.linear(QUERY_LATENT, "q_a_proj", (op.query_rank, hidden))
        yield from scope.norm(
            QUERY_LATENT_NORM, "q_a_layernorm", op.query_latent_norm, op.query_rank
        )
        yield from scope.linear(QUERY, "q_b_proj", (queries, op.query_rank))
    else:
        yield from scope.linear(QUERY, "q_proj", (queries, hidden))
    yield from scope.linear(LATENT, "kv_a_proj_with_mqa", (op.rank, hidden))
    yield from scope.linear(ROPE_KEY, "kv_a_proj_with_mqa", (op.rope_dim, hidden))
    yield from scope.norm(LATENT_NORM, "kv_a_layernorm", op.latent_norm, op.rank)
    yield from scope.linear(
        KEY_VALUE, "kv_b_proj", (op.heads * (op.plain_dim + op.value_dim), op.rank)
    )
    yield from scope.linear(OUTPUT, "o_proj", (hidden, op.heads * op.value_dim), op.output_bias)


def config(op: LatentAttention) -> Config:
    return {
        "num_attention_heads": op.cite("heads"),
        "num_key_value_heads": op.cite("heads"),
        "q_lora_rank": op.cite("query_rank"),
        "kv_lora_rank": op.cite("rank"),
        "qk_nope_head_dim": op.cite("plain_dim"),
        "qk_rope_head_dim": op.cite("rope_dim"),
        "v_head_dim": op.cite("value_dim"),
    }


def computed(config: Config) -> LatentAttention:
    yarn = config["rope_scaling"] or {}
    gain = yarn_gain(yarn["factor"], yarn["mscale_all_dim"]) if "mscale_all_dim" in yarn else 1
    return LatentAttention(
        heads=config["num_attention_heads"],
        query_rank=config["q_lora_rank"],
        query_latent_norm=_NORM if config["q_lora_rank"] else None,
        rank=config["kv_lora_rank"],
        latent_norm=_NORM,
        plain_dim=config["qk_nope_head_dim"],
        rope_dim=config["qk_rope_head_dim"],
        value_dim=config["v_head_dim"],
        rope=replace(rope.computed(config), interleaved=True),
        score_scale=gain**2 * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5,
    )


def epsilon_into_latents(block: Block, wanted: Block) -> Folded | None:
    """A norm with epsilon e gives the same for x as one with e c² gives for c x."""
    if not (isinstance(op := block.op, LatentAttention) and op.latent_norm):
        return None
    if op.latent_norm.epsilon == _NORM.epsilon:
        return None
    factor, norm = (
        (_NORM.epsilon / op.latent_norm.epsilon) ** 0.5,
        replace(op.latent_norm, epsilon=_NORM.epsilon),
    )

    def edit(role: Role, weight: Expression) -> Expression:
        return Scaled(weight, factor) if role.part in (LATENT, QUERY_LATENT) else weight

    op = replace(op, latent_norm=norm, query_latent_norm=op.query_latent_norm and norm)
    return Folded(replace(block, op=op), edit)


def score_scale_into_queries(block: Block, wanted: Block) -> Folded | None:
    op, other = block.op, wanted.op
    if not (isinstance(op, LatentAttention) and isinstance(other, LatentAttention)):
        return None
    if are_close(op.score_scale, other.score_scale):
        return None
    rescaled = replace(block, op=replace(op, score_scale=other.score_scale))
    return Folded(rescaled, scaling(QUERY, None, op.score_scale / other.score_scale))
