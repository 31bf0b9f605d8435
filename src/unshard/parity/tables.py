"""Every row of the embedding and of the position table, which no prompt would reach."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from unshard.parity import anatomy, read_ahead
from unshard.parity.comparison import Comparison
from unshard.parity.measure import relative_error
from unshard.parity.streaming import BLOCK_ELEMENTS
from unshard.sources.roles import EMBEDDING

Table = Callable[[torch.Tensor], torch.Tensor]


def check(comparison: Comparison) -> None:
    reference, parts = comparison.reference, comparison.anatomy
    # The stacks may each have their own tables, or be tied to the same stored ones.
    stacks = {tuple(t.weight.pieces[0] for t in own): own for own in parts.tables.values()}
    unscaled = partial(reference.weights.lookup, EMBEDDING)
    errors: dict[str, list[float]] = defaultdict(list)
    for tokens, *positions in stacks.values():
        # Where a class applies the scale after its table, the residual stream shows that it does.
        wanted = reference.token_vectors if hasattr(tokens, "embed_scale") else unscaled
        errors[anatomy.EMBEDDING] += _every_row(comparison, tokens, wanted, comparison.rows)
        for table in positions:
            found = partial(_rows, table.weight, parts.stream_scale)
            rows = reference.model.embedding.learned_positions
            errors[anatomy.POSITIONS] += _every_row(
                comparison, found, reference.position_vectors, rows
            )
    # Where each stack has its own, version 5 keeps one more, which version 4 runs in their place.
    shared = comparison.candidate.model.get_input_embeddings().weight
    if shared.pieces[0] not in {stored[0] for stored in stacks}:
        found = partial(_rows, shared, parts.stream_scale)
        errors[anatomy.EMBEDDING] += _every_row(comparison, found, unscaled, comparison.rows)
    for name, own in errors.items():
        comparison.record(name, "every row", float(torch.tensor(own).max()))


def _rows(table: torch.Tensor, scale: float, ids: torch.Tensor) -> torch.Tensor:
    """Not through its module, since those of different classes take different arguments."""
    return torch.nn.functional.embedding(ids, table) / scale


def _every_row(comparison: Comparison, found: Table, wanted: Table, rows: int) -> list[float]:
    step = max(1, BLOCK_ELEMENTS // 4 // comparison.reference.model.hidden)

    def error(ids: torch.Tensor) -> float:
        with torch.no_grad():
            pair = found(ids), wanted(ids)
        is_exact = torch.sub(*pair).abs_().amax() == 0  # as most are, and quicker to tell
        return 0.0 if is_exact else relative_error(*pair)

    return list(
        read_ahead.in_order(error, torch.arange(rows, device=comparison.device).split(step))
    )
