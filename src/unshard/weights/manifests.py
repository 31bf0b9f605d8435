"""The two tables that account for every tensor: what was stored, and what is written."""

from collections.abc import Iterator
from typing import Any

from unshard.sources.checkpoint import Inventory
from unshard.weights.plan import Plan

Row = dict[str, Any]


def source_manifest(inventory: Inventory, plan: Plan) -> Iterator[Row]:
    """A row for each rank's piece of each role. A stacked tensor has one for each layer."""

    def row(key: str, role: str, rank: int, dtype: str, shape: Any, dropped: str) -> Row:
        return {
            "key": key,
            "role": role,
            "rank": rank,
            "dtype": dtype,
            "shape": list(shape),
            "dropped": dropped,
        }

    for role, pieces in inventory.parameters.items():
        for rank, piece in enumerate(pieces):
            yield row(piece.name, role, rank, piece.dtype, piece.shape, plan.unused.get(role, ""))
    for kept, copy in inventory.copies:
        yield row(copy.name, "", 0, copy.dtype, copy.shape, f"a copy of {kept.name}")
    for key, why in inventory.dropped.items():
        yield row(key, "", 0, "", (), why)


def target_manifest(plan: Plan) -> Iterator[Row]:
    return (
        {
            "key": output.rule.target,
            "dtype": output.dtype,
            "shape": list(output.tensor.shape),
            "implied_shape": list(output.rule.shape),
            "file": shard.file,
            "role": output.rule.source or "",
            "source_key": output.tensor.name,
            "how": str(output.rule),
        }
        for shard in plan.shards
        for _, output in shard.outputs
    )
