"""pandera schemas of the manifests: their columns, their keys, and that they tally."""

from collections.abc import Iterable
from itertools import batched
from typing import Any

import pandas as pd
import pandera.pandas as pa

from unshard.containers.dtypes import FLOATS
from unshard.weights.manifests import ROLE_SEPARATOR

_NAME = pa.Column(str, pa.Check.str_length(min_value=1))
_SHAPE = pa.Column(object, pa.Check(lambda shape: all(n >= 0 for n in shape), element_wise=True))


def source_schema(used_roles: pd.Series) -> pa.DataFrameSchema:
    return pa.DataFrameSchema(
        {
            "key": _NAME,
            "role": pa.Column(str),
            "rank": pa.Column(int, pa.Check.ge(0)),
            "dtype": pa.Column(str),
            "shape": _SHAPE,
            "dropped": pa.Column(str),
        },
        checks=[
            pa.Check(
                lambda rows: rows["role"].isin(used_roles) ^ (rows["dropped"] != ""),
                error="each tensor is either used or dropped with a reason",
            ),
            pa.Check(
                lambda rows: ~rows.duplicated(["role", "rank"]) | (rows["role"] == ""),
                error="each rank holds one piece of a role",
            ),
        ],
        strict=True,
    )


def target_schema(stored_roles: pd.Series) -> pa.DataFrameSchema:
    return pa.DataFrameSchema(
        {
            "key": pa.Column(str, unique=True),
            "dtype": pa.Column(str, pa.Check.isin(FLOATS)),
            "shape": _SHAPE,
            "implied_shape": _SHAPE,
            "file": _NAME,
            "role": pa.Column(
                str,
                pa.Check(
                    lambda roles: ~roles.index.to_series().isin(_unstored(roles, stored_roles)),
                    error="its source is stored",
                ),
            ),
            "source_key": pa.Column(str),
            "how": _NAME,
        },
        strict=True,
    )


def violations(source_rows: Iterable[Any], target_rows: Iterable[Any]) -> list[str]:
    source, target = _table(source_rows), _table(target_rows)
    found: list[str] = []
    for name, table, schema in [
        (
            "source",
            source,
            source_schema(_each(target["role"])),
        ),
        ("target", target, target_schema(source["role"])),
    ]:
        try:
            schema.validate(table, lazy=True, inplace=True)
        except pa.errors.SchemaErrors as error:
            for _, case in error.failure_cases.drop_duplicates("check").iterrows():
                where = "" if pd.isna(case["index"]) else f" at {table['key'][int(case['index'])]}"
                found.append(f"The {name} manifest breaks its schema{where}: {case['check']}.")
    return found


def _each(roles: pd.Series) -> pd.Series:
    """With a row for each role of an output that joins several, and none for zeros."""
    joins = roles.str.contains(ROLE_SEPARATOR, regex=False)
    apart = roles[joins].str.split(ROLE_SEPARATOR, regex=False).explode().astype(roles.dtype)
    return pd.concat([roles[~joins & (roles != "")], apart])


def _unstored(roles: pd.Series, stored_roles: pd.Series) -> pd.Index:
    each = _each(roles)
    return each.index[~each.isin(stored_roles)]


def _table(rows: Iterable[Any]) -> pd.DataFrame:
    """Built in batches, since rows take several times the memory of the table."""
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # few differ, so rows share them

    def shared(value: Any) -> Any:
        return shapes.setdefault(tuple(value), tuple(value)) if isinstance(value, list) else value

    remaining = ({column: shared(value) for column, value in row.items()} for row in rows)
    batches = map(list, batched(remaining, 2000, strict=False))
    return pd.concat(map(pd.DataFrame, batches), ignore_index=True)
