"""Mamba-2, token by token."""

from dataclasses import replace

import torch
from torch.nn.functional import silu

from unshard.parity.branch import Branch, Context
from unshard.parity.ops.delta_net import convolve, decay
from unshard.sources.ops.delta_net import OUTPUT_NORM, STEP_BIAS
from unshard.sources.ops.mamba import CONVOLUTIONS, SKIP, Mamba2
from unshard.sources.roles import OUTPUT, Role


class MambaBranch(Branch[Mamba2], op=Mamba2):
    keeps_a_cache = True

    def compute(self, x: torch.Tensor, context: Context) -> torch.Tensor:
        op, owner, weights, real = self.op, self.owner, self.weights, context.mask[..., None]
        gate, *inputs, step = weights.project(owner, x * real, *op.widths())
        values, write, read = (
            silu(convolve(y, Role(owner, part), weights)) * real  # padding leaves no state
            for y, part in zip(inputs, CONVOLUTIONS.values(), strict=True)
        )
        values = values.unflatten(-1, (op.heads, -1))
        write, read = (
            y.unflatten(-1, (op.groups, -1)).repeat_interleave(op.heads // op.groups, 2)
            for y in (write, read)
        )
        time, kept = decay(step, Role(owner, STEP_BIAS), weights)

        state, results = x.new_zeros(len(x), op.heads, op.head_dim, op.state_dim), []
        for t in range(x.shape[1]):
            written = (time[:, t, :, None] * values[:, t])[..., None] * write[:, t, :, None]
            state = state * kept[:, t, :, None, None] + written
            results.append(torch.einsum("bhds,bhs->bhd", state, read[:, t]))
        y = torch.stack(results, 1) + weights.whole(Role(owner, SKIP))[:, None] * values
        by_group = (y.flatten(-2) * silu(gate)).unflatten(-1, (op.groups, -1))
        normed = self.norm(
            OUTPUT_NORM, replace(op.output_norm, has_weight=False), by_group, context
        )
        return weights.linear(
            owner, normed.flatten(-2) * weights.whole(Role(owner, OUTPUT_NORM)), OUTPUT
        )
