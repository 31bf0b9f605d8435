"""Every row of the embedding and of the position table, which no prompt would reach."""

from collections.abc import Callable

import torch

from unshard.parity import anatomy
from unshard.parity.comparison import Comparison
from unshard.parity.measure import relative_error
from unshard.parity.streaming import BLOCK_ELEMENTS

Table = Callable[[torch.Tensor], torch.Tensor]


def check(comparison: Comparison) -> None:
    reference = comparison.reference
    tokens, *positions = next(iter(comparison.anatomy.tables.values()))
    _every_row(comparison, anatomy.EMBEDDING, tokens, reference.token_vectors, comparison.rows)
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
