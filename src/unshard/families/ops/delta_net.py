"""The delta net in Transformers. Qwen3.5 names its projections; Qwen3-Next fuses them by head."""

from collections.abc import Iterator

from unshard.families.family import Config
from unshard.families.scope import Scope, Weight, in_groups, weights
from unshard.sources.model import Norm
from unshard.sources.ops.attention import KEY, OUTPUT_GATE, QUERY, VALUE
from unshard.sources.ops.delta_net import (
    CONVOLUTIONS,
    LOG_DECAY,
    OUTPUT_NORM,
    STEP,
    STEP_BIAS,
    STRENGTH,
    DeltaNet,
)
from unshard.sources.roles import OUTPUT

_KEYS = {
    "key_heads": "linear_num_key_heads",
    "key_dim": "linear_key_head_dim",
    "value_heads": "linear_num_value_heads",
    "value_dim": "linear_value_head_dim",
    "kernel": "linear_conv_kernel_dim",
}
_APART = {**dict.fromkeys((QUERY, KEY, VALUE), "qkv"), OUTPUT_GATE: "z", STRENGTH: "b", STEP: "a"}


@weights.register
def _(op: DeltaNet, scope: Scope) -> Iterator[Weight]:
    for part, width in op.widths().items():
        yield from scope.linear(part, f"in_proj_{_APART[part]}", (width, scope.hidden))
    yield from _after_the_projections(op, scope)


def fused_by_key_head(op: DeltaNet, scope: Scope) -> Iterator[Weight]:
    for part, width in op.widths().items():
        name = "in_proj_ba" if part in (STRENGTH, STEP) else "in_proj_qkvz"
        yield from in_groups(op.key_heads, scope.linear(part, name, (width, scope.hidden)))
    yield from _after_the_projections(op, scope)


def _after_the_projections(op: DeltaNet, scope: Scope) -> Iterator[Weight]:
    widths = op.widths()
    for part, convolution in CONVOLUTIONS.items():
        yield from scope.linear(convolution, "conv1d", (widths[part], 1, op.kernel))
    yield scope.vector(STEP_BIAS, "dt_bias", op.value_heads)
    yield scope.vector(LOG_DECAY, "A_log", op.value_heads)
    yield from scope.norm(OUTPUT_NORM, "norm", op.output_norm, op.value_dim)
    yield from scope.linear(OUTPUT, "out_proj", (scope.hidden, widths[VALUE]))


def config(op: DeltaNet) -> Config:
    return {key: op.cite(field) for field, key in _KEYS.items()}


def computed(config: Config) -> DeltaNet:
    sizes = {field: config[key] for field, key in _KEYS.items()}
    return DeltaNet(**sizes, output_norm=Norm(epsilon=config["rms_norm_eps"]))
