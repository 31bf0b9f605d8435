"""Mamba-2 in Transformers, which fuses its projections in Megatron's order."""

from collections.abc import Iterator

from unshard.families.family import Config
from unshard.families.scope import Scope, Weight, weights
from unshard.sources.model import Norm
from unshard.sources.ops.attention import VALUE
from unshard.sources.ops.delta_net import LOG_DECAY, OUTPUT_NORM, STEP_BIAS
from unshard.sources.ops.mamba import CONVOLUTIONS, KERNEL, SKIP, Mamba2
from unshard.sources.roles import OUTPUT

_KEYS = {
    "heads": "mamba_num_heads",
    "head_dim": "mamba_head_dim",
    "groups": "n_groups",
    "state_dim": "ssm_state_size",
}


@weights.register
def _(op: Mamba2, scope: Scope) -> Iterator[Weight]:
    widths = op.widths()
    for part, width in widths.items():
        yield from scope.linear(part, "in_proj", (width, scope.hidden))
    for part, convolution in CONVOLUTIONS.items():
        yield from scope.linear(convolution, "conv1d", (widths[part], 1, KERNEL), bias=True)
    for part, name in [(STEP_BIAS, "dt_bias"), (LOG_DECAY, "A_log"), (SKIP, "D")]:
        yield scope.vector(part, name, op.heads)
    yield from scope.norm(OUTPUT_NORM, "norm", op.output_norm, widths[VALUE])
    yield from scope.linear(OUTPUT, "out_proj", (scope.hidden, widths[VALUE]))


def config(op: Mamba2) -> Config:
    # Some releases of Transformers clamp each time step at time_step_min. Megatron never does.
    # It cannot be zero, since a model that is built from the config takes its logarithm.
    fixed = {"conv_kernel": KERNEL, "time_step_min": 1e-12}
    return {key: op.cite(field) for field, key in _KEYS.items()} | fixed


def computed(config: Config, epsilon: float) -> Mamba2:
    sizes = {field: config[key] for field, key in _KEYS.items()}
    return Mamba2(**sizes, output_norm=Norm(epsilon=epsilon))
