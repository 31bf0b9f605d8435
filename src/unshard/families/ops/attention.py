"""Attention in Transformers: separate projections, and rope that pairs halves."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from unshard.families.differences import are_close
from unshard.families.family import Config, Folded
from unshard.families.norms import scaling
from unshard.families.ops import rope
from unshard.families.scope import Scope, Weight, in_groups, weights
from unshard.sources.model import Block, Cited, Model, Norm
from unshard.sources.ops.attention import (
    KEY,
    KEY_NORM,
    OUTPUT_GATE,
    POSITION_BIAS,
    QUERY,
    QUERY_NORM,
    SINKS,
    VALUE,
    Attention,
)
from unshard.sources.roles import OUTPUT, Role
from unshard.weights.rules import CopiedFor, Expression, Padded, RopeHalves, Scaled, Take

SLIDING, FULL = "sliding_attention", "full_attention"


@weights.register
def _(op: Attention, scope: Scope) -> Iterator[Weight]:
    queries, keys = op.heads * op.head_dim, op.groups * op.head_dim
    if (bias := op.position_bias) and (scope.owner.layer == 0 or not bias.shared):
        yield from scope.linear(POSITION_BIAS, "relative_attention_bias", (bias.buckets, op.heads))
    asking = (QUERY, OUTPUT_GATE) if op.has_output_gate else (QUERY,)
    projections = (scope.linear(p, "q_proj", (queries, scope.hidden), op.qkv_bias) for p in asking)
    yield from in_groups(op.heads if op.has_output_gate else 1, *projections)
    yield from scope.linear(KEY, "k_proj", (keys, scope.hidden), op.qkv_bias)
    if not op.keys_are_values:
        yield from scope.linear(VALUE, "v_proj", (keys, scope.hidden), op.qkv_bias)
    yield from scope.linear(OUTPUT, "o_proj", (scope.hidden, queries), op.output_bias)
    spans = op.norms_span_heads
    yield from scope.norm(QUERY_NORM, "q_norm", op.query_norm, queries if spans else op.head_dim)
    yield from scope.norm(KEY_NORM, "k_norm", op.key_norm, keys if spans else op.head_dim)
    if op.has_sinks:
        yield scope.vector(SINKS, "sinks", op.heads)


def computed(config: Config, head_norm: Norm | None = None, **departures: Any) -> Attention:
    head_dim = (config | departures)["head_dim"]
    usual = Attention(
        heads=config["num_attention_heads"],
        groups=config["num_key_value_heads"],
        head_dim=head_dim,
        score_scale=head_dim**-0.5,
        rope=rope.computed(config),
        query_norm=head_norm,
        key_norm=head_norm,
    )
    return replace(usual, **departures)


def with_biases(config: Config, head_norm: Norm | None = None, **departures: Any) -> Attention:
    """For a class whose attention_bias covers all four projections."""
    bias = config.get("attention_bias", False)
    return computed(config, head_norm, qkv_bias=bias, output_bias=bias, **departures)


def window(model: Model) -> Cited:
    ops = model.ops(Attention)
    return next((op for op in ops if op.window), ops[0]).cite("window")


def layer_types(model: Model) -> Cited:
    ops = model.ops(Attention)
    return ops[0].cite("window", [SLIDING if op.window else FULL for op in ops])


def windows_by_layer(model: Model) -> Config:
    return {"sliding_window": window(model), "layer_types": layer_types(model)}


def by_layer_type(
    config: Config, full: Attention, sliding: Attention | None = None
) -> list[Attention]:
    windowed = replace(sliding or full, window=config["sliding_window"])
    return [windowed if kind == SLIDING else full for kind in config["layer_types"]]


def zero_biases(block: Block, wanted: Block) -> Folded | None:
    if not (isinstance(op := block.op, Attention) and isinstance(other := wanted.op, Attention)):
        return None
    qkv, output = op.qkv_bias or other.qkv_bias, op.output_bias or other.output_bias
    return Folded(replace(block, op=replace(op, qkv_bias=qkv, output_bias=output)))


def zero_heads(block: Block, wanted: Block) -> Folded | None:
    """More heads and wider ones, if all that is new is zeros. Rope or a norm would see them."""
    if not (isinstance(op := block.op, Attention) and isinstance(other := wanted.op, Attention)):
        return None
    mine, theirs = (op.heads, op.head_dim), (other.heads, other.head_dim)
    if mine == theirs or op.heads > other.heads or op.head_dim > other.head_dim:
        return None
    if op.rope or op.query_norm or op.groups != op.heads:
        return None

    def edit(role: Role, weight: Expression) -> Expression:
        if weight.roles and role.part in (QUERY, KEY, VALUE):
            return Padded(weight, 0, mine, theirs)
        is_output = role.part == OUTPUT and not role.is_bias
        return Padded(weight, 1, mine, theirs) if is_output else weight

    wider = replace(op, heads=other.heads, groups=other.heads, head_dim=other.head_dim)
    return Folded(replace(block, op=wider), edit)


def rope_by_halves(block: Block, wanted: Block) -> Folded | None:
    """Scores do not change if queries and keys, and their norms, reorder their channels alike."""
    if not (isinstance(op := block.op, Attention) and op.rope and op.rope.interleaved):
        return None
    if isinstance(wanted.op, Attention) and wanted.op.rope and wanted.op.rope.interleaved:
        return None
    channels = op.rope.channels(op.head_dim)

    def edit(role: Role, weight: Expression) -> Expression:
        is_turned = role.part in (QUERY, KEY, QUERY_NORM, KEY_NORM) and weight.roles
        return RopeHalves(weight, op.head_dim, channels) if is_turned else weight

    return Folded(replace(block, op=replace(op, rope=replace(op.rope, interleaved=False))), edit)


def score_scale_into_queries(block: Block, wanted: Block) -> Folded | None:
    if not (isinstance(op := block.op, Attention) and isinstance(other := wanted.op, Attention)):
        return None
    if are_close(op.score_scale, other.score_scale):
        return None
    part, factor = QUERY_NORM if op.query_norm else QUERY, op.score_scale / other.score_scale
    rescaled = replace(block, op=replace(op, score_scale=other.score_scale))
    return Folded(rescaled, scaling(part, op.query_norm, factor))


def position_table_for_each_layer(block: Block, wanted: Block) -> Folded | None:
    if not (isinstance(op := block.op, Attention) and (bias := op.position_bias) and bias.shared):
        return None

    def edit(role: Role, weight: Expression) -> Expression:
        if role.part != POSITION_BIAS:
            return weight
        shared = role._replace(owner=role.owner._replace(layer=0))
        table = CopiedFor(Take(shared, (bias.buckets, op.heads)), role)
        return table if bias.factor == 1 else Scaled(table, bias.factor)

    own = replace(bias, shared=False, factor=1.0)
    return Folded(replace(block, op=replace(op, position_bias=own)), edit)
