"""The rows of B and of a magnitude, as each tensor-parallel rank held them in training."""

from unshard.containers.tensor import Tensor, concatenate
from unshard.errors import Refusal


def by_rank(whole: Tensor, ranks: int) -> list[Tensor]:
    """Megatron may save the first halves of all ranks and then their second halves, as it does for
    gate and up rows. It does so for some tensors that have no such halves, and not for all that do.
    No setting tells, but the chunks do."""
    if ranks == 1:
        return [whole]
    rows, runs = whole.shape[0], len({chunk.origin[0] for chunk in whole.chunks})
    if runs not in (ranks, 2 * ranks) or rows % runs:
        raise Refusal(
            f"{whole.name} is stored in {runs} runs of rows, which {ranks} tensor-parallel ranks "
            "would not have saved. The order of its rows cannot be told."
        )
    each = [whole.slice(0, start, start + rows // runs) for start in range(0, rows, rows // runs)]
    return [concatenate(each[rank::ranks], 0) for rank in range(ranks)]


def side_by_side(factors: list[Tensor], ranks: int) -> list[Tensor]:
    """Each rank's B of one adapter whose results are those of several, one after the other."""
    widths, pieces = [factor.shape[1] for factor in factors], []
    for rank in range(ranks):
        bands = []
        for index, factor in enumerate(factors):
            rows = factor.shape[0] // ranks
            band = [Tensor.zeros(factor.dtype, (rows, width)) for width in widths]
            band[index] = factor.slice(0, rank * rows, (rank + 1) * rows)
            bands.append(concatenate(band, 1))
        pieces.append(concatenate(bands, 0))
    return pieces
