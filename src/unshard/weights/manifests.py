"""The two tables that account for every tensor: what was stored, and what is written."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the schemas' process imports this file, and needs none of these
    from unshard.sources.checkpoint import Inventory
    from unshard.weights.plan import Plan

Row = dict[str, Any]
ROLE_SEPARATOR = " + "  # between those of an output that joins several
_NUMBER = re.compile(r"(?<=[._])\d+(?=[./])")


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

    for role, parameter in inventory.parameters.items():
        dropped = plan.unused.get(role, "")
        for rank, piece in enumerate(parameter.pieces):
            yield row(piece.name, str(role), rank, piece.dtype, piece.shape, dropped)
    for kept, copy in inventory.copies:
        yield row(copy.name, "", 0, copy.dtype, copy.shape, f"a copy of {kept.name}")
    for key, why in inventory.dropped.items():
        yield row(key, "", 0, "", (), why)


def key_mapping(inventory: Inventory, plan: Plan) -> list[Row]:
    """For people: one row for the tensors that differ only in the numbers in their names."""
    alike: dict[tuple[object, ...], Row] = {}
    for output in plan.outputs:
        key, source = (_NUMBER.sub("*", n) for n in (output.rule.target, output.tensor.name))
        how = output.rule.expression.describe(inventory.parameters)
        if row := alike.get(kind := (key, output.shape, source, how)):
            row |= {"key": key, "source_key": source, "count": row["count"] + 1}
        else:
            names = {"key": output.rule.target, "source_key": output.tensor.name}
            alike[kind] = names | {"count": 1, "shape": list(output.shape), "how": how}
    return list(alike.values())


def target_manifest(inventory: Inventory, plan: Plan) -> Iterator[Row]:
    return (
        {
            "key": output.rule.target,
            "dtype": output.dtype,
            "shape": list(output.shape),
            "implied_shape": list(output.shape),  # or the plan would have refused it
            "file": shard.file,
            "role": ROLE_SEPARATOR.join(map(str, output.rule.expression.roles)),
            "source_key": output.tensor.name,
            "how": output.rule.expression.describe(inventory.parameters),
        }
        for shard in plan.shards
        for _, output in shard.outputs
    )
