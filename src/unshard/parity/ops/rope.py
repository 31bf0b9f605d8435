"""Rope: each pair of channels is a complex number, turned by its position times a frequency."""

import math

import torch

from unshard.sources.ops.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling


class Rotation:
    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        self._rope, self._channels = rope, rope.channels(head_dim)
        self._frequencies = _frequencies(rope, self._channels).to(device)
        # Llama 3's scaling only shows past the length that it starts from.
        self.farthest_position = 2 * getattr(rope.scaling, "original_context", 1)

    def __call__(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`x` is [rows, tokens, heads, head_dim], and `positions` is [rows, tokens]."""
        angles = positions[..., None, None].to(x.dtype) * self._frequencies.to(x.dtype)
        turn = torch.complex(angles.cos(), angles.sin()) * self._rope.amplitude
        pair_axis, shape = (-1, (-1, 2)) if self._rope.interleaved else (-2, (2, -1))
        real, imaginary = x[..., : self._channels].unflatten(-1, shape).unbind(pair_axis)
        turned = torch.complex(real, imaginary) * turn
        pairs = torch.stack([turned.real, turned.imag], pair_axis).flatten(-2)
        return torch.cat([pairs, x[..., self._channels :]], -1)


def _frequencies(rope: Rope, channels: int) -> torch.Tensor:
    # In float32 and in the frameworks' order of operations: at position 100,000, the last
    # bit of a frequency is a hundredth of a radian.
    periods: torch.Tensor = rope.base ** (torch.arange(0, channels, 2).float() / channels)
    plain = 1.0 / periods
    match rope.scaling:
        case LinearScaling(factor):
            return plain / factor
        case Llama3Scaling(factor, low, high, context):
            kept = ((context / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * plain / factor + kept * plain
        case YarnScaling(factor) as yarn:
            kept = 1 - _yarn_ramp(yarn, rope.base, channels)
            return 1.0 / (factor * periods) * (1 - kept) + plain * kept
    return plain * (torch.arange(len(plain)) < rope.turning_share * channels // 2)


def _yarn_ramp(yarn: YarnScaling, base: float, channels: int) -> torch.Tensor:
    """From 0 for the pairs that turn beta_fast times in the original context, to 1 at beta_slow."""

    def pair_that_turns(times: float) -> float:
        return (
            channels
            * math.log(yarn.original_context / (times * 2 * math.pi))
            / (2 * math.log(base))
        )

    start, end = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.rounds_range:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, channels - 1)
    return ((torch.arange(channels // 2).float() - start) / ((end - start) or 0.001)).clamp(0, 1)
