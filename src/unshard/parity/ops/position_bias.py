"""T5's bias on the scores, by bucket of distance."""

import math
from typing import Any

import torch

from unshard.parity.comparison import Comparison
from unshard.parity.source_weights import SourceWeights
from unshard.sources.ops.attention import POSITION_BIAS, PositionBias
from unshard.sources.roles import Owner, Role


def at(
    bias: PositionBias, owner: Owner, weights: SourceWeights, ahead: torch.Tensor
) -> torch.Tensor:
    """[..., heads], for keys that lie `ahead` of their queries."""
    count, bucket = bias.buckets, torch.zeros_like(ahead)
    distance = (-ahead).clamp(min=0)
    if owner.stack == "encoder":  # half of the buckets for each direction
        count //= 2
        bucket, distance = (ahead > 0) * count, ahead.abs()
    exact = count // 2
    growth = (distance.clamp(min=exact) / exact).log() / math.log(bias.max_distance / exact)
    far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
    stored = Role(owner._replace(layer=0) if bias.shared else owner, POSITION_BIAS)
    table = weights.whole(stored, rounded_like=Role(owner, POSITION_BIAS)) * bias.factor
    return table[bucket + torch.where(distance < exact, distance, far)]


def check_every_distance(comparison: Comparison, bias: PositionBias, owner: Owner) -> None:
    module: Any = comparison.anatomy.op(owner)
    if not getattr(module, "has_relative_attention_bias", False):
        return
    length = min(2 * max(bias.max_distance, module.relative_attention_max_distance), 1 << 16)
    distances = torch.arange(length, device=comparison.device)
    found, ahead = module.compute_bias(length, 1, comparison.device)[0, :, :, 0], -distances
    if owner.stack == "encoder":
        found = torch.cat([found, module.compute_bias(1, length, comparison.device)[0, :, 0]], 1)
        ahead = torch.cat([ahead, distances])
    wanted = at(bias, owner, comparison.reference.weights, ahead).T
    if found.shape == wanted.shape:  # adding one number to all of a head's scores changes nothing
        found = found + (wanted - found)[:, :1]
    comparison.compare(
        owner, f"the position bias, at distances up to {length - 1:,}", found, wanted
    )
