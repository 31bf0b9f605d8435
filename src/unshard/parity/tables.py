"""Every row of the embedding and of the position table, which no prompt would reach."""

from collections.abc import Callable
from functools import partial

import torch

from unshard.parity import anatomy
from unshard.parity.comparison import Comparison
from unshard.parity.measure import relative_error
from unshard.parity.streaming import BLOCK_ELEMENTS
from unshard.sources.roles import EMBEDDING

Table = Callable[[torch.Tensor], torch.Tensor]


def check(comparison: Comparison) -> None:
    reference = comparison.reference
    tokens, *positions = next(iter(comparison.anatomy.tables.values()))
    # Where a class applies the scale after its table, the residual stream shows that it does.
    unscaled = partial(reference.weights.lookup, EMBEDDING)
    wanted = reference.token_vectors if hasattr(tokens, "embed_scale") else unscaled
    _every_row(comparison, anatomy.EMBEDDING, tokens, wanted, comparison.rows)
    for table in positions:
        rows = reference.model.embedding.learned_positions
        _every_row(comparison, anatomy.POSITIONS, table, reference.position_vectors, rows)


def _every_row(comparison: Comparison, name: str, found: Table, wanted: Table, rows: int) -> None:
    step = max(1, BLOCK_ELEMENTS // 4 // comparison.reference.model.hidden)
    errors = []
    for ids in torch.arange(rows, device=comparison.device).split(step):
        pair = found(ids), wanted(ids)
        errors.append(
            0.0 if torch.equal(*pair) and pair[0].sum().isfinite() else relative_error(*pair)
        )
    comparison.record(name, "every row", float(torch.tensor(errors).max()))
