"""The `--weight` and `--offset` columns, which need a number in every row."""

from collections.abc import Sequence
from typing import Literal

import polars as pl
from numpy.typing import NDArray

from stagewise.data.inference import parse_values
from stagewise.tables.base import RawTable
from stagewise.tables.columns import Column, restyle_columns
from stagewise.tables.messages import TableError, quote_value
from stagewise.tables.options import ReadOptions

type Role = Literal["weight", "offset"]


def infer_number_column(name: str | None, raw: RawTable, options: ReadOptions) -> Column | None:
    """Return the column `name` as numbers in the style of `raw`, or None if `name` is None."""
    if name is None:
        return None
    return restyle_columns([Column(name, "number", options.decimal or "point")], raw, options)[0]


def read_row_values(
    column: Column | None, role: Role, raw: RawTable, missing: Sequence[str]
) -> NDArray | None:
    """Return the values of `column`, shape (n_rows,). Raise for a non-number or a negative weight."""
    if column is None:
        return None
    values = parse_values(column.mask_missing(raw, missing), column.type)
    is_invalid = (values < 0).fill_null(True) if role == "weight" else values.is_null()
    if not is_invalid.any():
        return values.to_numpy()
    index = is_invalid.arg_true()[0]
    field = raw.frame[column.name].cast(pl.String)[index]
    content = "is empty" if field is None else f"holds {quote_value(field.removesuffix('.0'))}"
    others = f" ({count:,} more rows are invalid)" if (count := int(is_invalid.sum()) - 1) else ""
    raise TableError(
        f"Column {quote_value(column.name)} (--{role}) {content} in row {raw.row_numbers[index]}{others}. "
        f"Each row needs a {'number that is 0 or more' if role == 'weight' else 'finite number'}."
    )


def validate_total_weight(column: Column | None, total_weight: float) -> None:
    """Raise if `column` is a weight column whose values sum to 0 or overflow."""
    if column is not None and not 0 < total_weight < float("inf"):
        raise TableError(
            f"Column {quote_value(column.name)} (--weight) sums to {total_weight:g}. "
            "The total weight must be positive and finite."
        )
