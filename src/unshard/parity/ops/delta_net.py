"""The gated delta net, token by token."""

import torch
from torch.nn.functional import pad, silu, softplus

from unshard.parity.branch import Branch, Context
from unshard.parity.source_weights import SourceWeights
from unshard.sources.ops.delta_net import CONVOLUTIONS, LOG_DECAY, OUTPUT_NORM, STEP_BIAS, DeltaNet
from unshard.sources.roles import OUTPUT, Role


class DeltaNetBranch(Branch[DeltaNet], op=DeltaNet):
    keeps_a_cache = True

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        op, owner, weights = self.op, self.owner, self.weights
        *inputs, gate, strength, step = weights.project(
            owner, x * context.mask[..., None], *op.widths()
        )
        q, k, v = (
            silu(convolve(y, Role(owner, part), weights))
            for y, part in zip(inputs, CONVOLUTIONS.values(), strict=True)
        )
        q, k = (_unit(y.unflatten(-1, (op.key_heads, -1))) for y in (q, k))
        q, k = (y.repeat_interleave(op.value_heads // op.key_heads, 2) for y in (q, k))
        v = v.unflatten(-1, (op.value_heads, -1))
        kept = decay(step, Role(owner, STEP_BIAS), weights)[1]

        memory, results = x.new_zeros(len(x), op.value_heads, op.key_dim, op.value_dim), []
        for t in range(x.shape[1]):
            memory = memory * kept[:, t, :, None, None]
            surprise = v[:, t] - torch.einsum("bhkv,bhk->bhv", memory, k[:, t])
            memory = (
                memory
                + k[:, t, ..., None] * (strength[:, t, :, None].sigmoid() * surprise)[:, :, None]
            )
            results.append(torch.einsum("bhkv,bhk->bhv", memory, q[:, t]) / op.key_dim**0.5)
        normed = self.norm(OUTPUT_NORM, op.output_norm, torch.stack(results, 1), context)
        return weights.linear(owner, normed.flatten(-2) * silu(gate), OUTPUT)


def convolve(x: torch.Tensor, role: Role, weights: SourceWeights) -> torch.Tensor:
    """Each channel by itself, over the token and those just before it."""
    kernel, bias = weights.whole(role)[:, 0], role._replace(is_bias=True)
    recent = pad(x, (0, 0, kernel.shape[1] - 1, 0)).unfold(1, kernel.shape[1], 1)
    return (recent * kernel).sum(-1) + (weights.whole(bias) if bias in weights.parameters else 0)


def decay(
    step: torch.Tensor, bias: Role, weights: SourceWeights
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head's time step, and the share of its state that outlasts that step."""
    time = softplus(step + weights.whole(bias))
    return time, (-weights.whole(bias._replace(part=LOG_DECAY)).exp() * time).exp()


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
