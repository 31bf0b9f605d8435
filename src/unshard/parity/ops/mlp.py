"""The MLP, and the probe of its activation's curve."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from transformers.activations import ACT2CLS

from unshard.parity.branch import Branch, Context
from unshard.parity.comparison import Comparison
from unshard.parity.measure import relative_error
from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Activation
from unshard.sources.ops.mlp import GATE, UP, Mlp
from unshard.sources.roles import OUTPUT, Owner

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": lambda x: x * torch.sigmoid(x),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
}
_ACTIVATION_CLASSES: tuple[Any, ...] = tuple(
    c[0] if isinstance(c, tuple) else c for c in ACT2CLS.values()
)


class MlpBranch(Branch[Mlp], op=Mlp):
    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        return feed_forward(self.op, self.owner, self.weights, x)

    @classmethod
    def probe(cls, comparison: Comparison, branches: list[Any]) -> None:
        for branch in branches:
            check_curve(comparison, branch.owner, branch.op.activation)


def feed_forward(op: Mlp, owner: Owner, weights: SourceWeights, x: torch.Tensor) -> torch.Tensor:
    activated, *linear = weights.project(owner, x, *((GATE, UP) if op.gated else (UP,)))
    if op.clamp:
        activated, linear = (
            activated.clamp(max=op.clamp),
            [y.clamp(-op.clamp, op.clamp) for y in linear],
        )
    inner = ACTIVATIONS[op.activation](activated)
    return weights.linear(owner, inner * (linear[0] + op.up_offset) if linear else inner, OUTPUT)


def check_curve(comparison: Comparison, owner: Owner, activation: Activation) -> None:
    # Each sign alone: the two forms of GELU differ most where their values are small.
    x = torch.linspace(0, 6, 256, device=comparison.device)
    x, parts = torch.stack([-x, x]), comparison.anatomy
    modules = chain(parts.op(owner).modules(), parts.layers[owner].children())  # as in Blenderbot
    if module := next((m for m in modules if isinstance(m, _ACTIVATION_CLASSES)), None):
        errors = map(relative_error, module(x), ACTIVATIONS[activation](x), strict=True)
        comparison.record(owner, "the activation's curve", max(errors))
