"""From the ranks' pieces to one [out, in] tensor. Only chunks are rearranged; nothing is read."""

from collections.abc import Sequence

from unshard.containers.tensor import Tensor, concatenate
from unshard.sources.roles import Arrangement, Fusion, Parameter


class Misshapen(Exception):
    """The pieces do not have the shape that their arrangement needs."""


def whole(parameter: Parameter) -> Tensor:
    joined = _join(parameter.pieces, parameter.arrangement)
    return unfuse(joined, parameter.fusion) if parameter.fusion else joined


def describe(parameter: Parameter) -> str:
    """For the key mapping that users read."""
    if not (fusion := parameter.fusion):
        return parameter.arrangement.value
    groups = f" in each of {fusion.groups} groups" if fusion.groups > 1 else ""
    return f"part {fusion.position + 1} of {len(fusion.sizes)}{groups}"


def rope_halves(tensor: Tensor, head_dim: int, channels: int) -> Tensor:
    """Within each head, turns rope's pairs (0 1)(2 3) into the halves (0 2)(1 3)."""
    pieces = []
    for start in range(0, tensor.shape[0], head_dim):
        turned = start + channels
        pieces += [
            tensor.slice(0, start, turned, 2),
            tensor.slice(0, start + 1, turned, 2),
            tensor.slice(0, turned, start + head_dim),
        ]
    return concatenate(pieces, 0)


def padded(tensor: Tensor, axis: int, before: tuple[int, int], after: tuple[int, int]) -> Tensor:
    """From one number of (heads, channels) along `axis` to a larger one."""

    def zeros(length: int) -> list[Tensor]:
        shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
        return [Tensor.zeros(tensor.dtype, shape)] if length else []

    (heads, channels), (more_heads, more_channels) = before, after
    pieces = []
    for start in range(0, heads * channels, channels):
        pieces += [tensor.slice(axis, start, start + channels), *zeros(more_channels - channels)]
    return concatenate([*pieces, *zeros((more_heads - heads) * more_channels)], axis)


def _join(ranks: Sequence[Tensor], arrangement: Arrangement) -> Tensor:
    first, axes = ranks[0], len(ranks[0].shape)
    match arrangement:
        case Arrangement.COPIES if axes:
            return first
        case Arrangement.ROWS if axes:
            return concatenate(ranks, 0)
        case Arrangement.COLUMNS if axes == 2:
            return concatenate(ranks, 1)
        case Arrangement.OWN_COLUMNS if axes == 2 and first.shape[1] % len(ranks) == 0:
            width = first.shape[1] // len(ranks)
            own = [rank.slice(1, i * width, (i + 1) * width) for i, rank in enumerate(ranks)]
            return concatenate(own, 1)
        case Arrangement.KERNEL | Arrangement.KERNEL_FROM_HEADS if axes in (2, 3):
            heads_axis = int(arrangement is Arrangement.KERNEL)
            return (first.merge_axes(heads_axis) if axes == 3 else first).transpose()
    raise Misshapen


def unfuse(fused: Tensor, fusion: Fusion) -> Tensor:
    """Its rows are (groups, the weights side by side)."""
    widths, rows = fusion.widths, fused.shape[0]
    if not rows == sum(fusion.sizes) == fusion.groups * sum(widths):
        raise Misshapen
    first, width, period = sum(widths[: fusion.position]), widths[fusion.position], sum(widths)
    if width == 1:
        return fused.slice(0, first, rows, period)
    return concatenate([fused.slice(0, at, at + width) for at in range(first, rows, period)], 0)
