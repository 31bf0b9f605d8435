"""The kernels of mamba_ssm and flash-linear-attention, in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oracle.engine import parameter
from oracle.stubs import publish


def install_mamba() -> None:
    publish("mamba_ssm", __version__="2.3.1")
    publish("mamba_ssm.ops.triton.layernorm_gated", RMSNorm=_GroupNorm)
    publish(
        "mamba_ssm.ops.triton.ssd_combined",
        mamba_split_conv1d_scan_combined=_mamba_scan,
        mamba_chunk_scan_combined=None,
    )


def install_delta_net() -> None:
    """Megatron has torch versions of its own, but for the convolution."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    common.HAVE_FLA, common.l2norm = True, common.torch_l2norm
    gdn.chunk_gated_delta_rule = gdn.torch_chunk_gated_delta_rule
    gdn.causal_conv1d = lambda x, weight, bias, **_: (_causal_conv(x, weight, bias), None)


def _causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A depthwise convolution over the past, then SiLU. x is (batch, sequence, channel)."""
    padded = F.pad(x.transpose(1, 2), (weight.shape[-1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).transpose(1, 2)


def _mamba_scan(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    headdim: int,
    ngroups: int,
    **_: Any,
) -> Tensor:
    """Mamba-2's convolution, recurrence and gate, one token at a time. The letters are its own."""
    heads, inner = len(A), len(A) * headdim
    z, mixed, dt = zxbcdt.split([inner, len(conv_weight), heads], -1)
    x, both = _causal_conv(mixed, conv_weight, conv_bias).tensor_split([inner], -1)
    x, dt = x.unflatten(-1, (heads, headdim)), F.softplus(dt + dt_bias)[..., None, None]
    B, C = (
        part.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, 2)
        for part in both.chunk(2, -1)
    )
    state, outputs = 0, []  # (batch, head, channel, state)
    for t in range(x.shape[1]):
        decay = (dt[:, t] * A[:, None, None]).exp()
        state = state * decay + dt[:, t] * x[:, t, :, :, None] * B[:, t, :, None]
        outputs.append((state * C[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1).flatten(2) * F.silu(z)


class _GroupNorm(nn.Module):
    """mamba_ssm's gated RMSNorm, for input that the scan has gated already."""

    def __init__(
        self, size: int, eps: float, group_size: int, dtype: torch.dtype, **_: Any
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.weight = eps, group_size, parameter((size,), dtype, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight
