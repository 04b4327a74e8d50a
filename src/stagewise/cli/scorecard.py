"""The scorecard of a GAMBoost model: all of its term tables as one flat table, for a spreadsheet."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from itertools import product
from typing import Any

import polars as pl

from stagewise.atomic import replace_atomically
from stagewise.cli.paths import handle_write_errors
from stagewise.cli.prediction_writers import get_writer
from stagewise.cli.workbook import write_xlsx
from stagewise.data.schema import Schema
from stagewise.gam.tables import INTERCEPT_NAME, Columns, list_term_columns

_MAX_LIST_BYTES = 32_000  # a cell holds 32,767 UTF-16 code units, and each takes at least one byte of UTF-8
_MAX_LABEL_LENGTH = 250
_COLUMN_WIDTH, _LABEL_WIDTH = 16, 36
_EPOCH = datetime(1970, 1, 1)
_CONDITION_DTYPES: dict[str, Any] = {
    "feature": pl.String,
    "lower": pl.Float64,
    "upper": pl.Float64,
    "lower_date": pl.String,
    "upper_date": pl.String,
    "categories": pl.String,
    "missing": pl.Boolean,
}

type Row = dict[str, Any]


def write_scorecard(model: Any, path: str) -> None:
    """Write the scorecard of the GAMBoost estimator `model`, in the format of the extension of `path`."""
    scorecard, write = build_scorecard(model), get_writer(path)
    with handle_write_errors(path), replace_atomically(path) as file:
        if write is write_xlsx:
            widths = [_LABEL_WIDTH] * 3 + [_COLUMN_WIDTH] * (scorecard.width - 3)
            write_xlsx(file, scorecard.schema, [scorecard], sheet_name="scorecard", column_widths=widths)
        else:
            write(file, scorecard.schema, [scorecard])


def build_scorecard(model: Any) -> pl.DataFrame:
    """Return the intercept and then each term's entries. A row of data matches one row of each term."""
    schema, classes = model.schema_, getattr(model, "classes_", None)
    tables = list_term_columns(
        model.term_tables_, model.get_ensemble().baseline, model.intercept_spread_, schema, classes
    )
    intercept = tables.pop(INTERCEPT_NAME)
    value_names = [name for name in intercept if name != "label"]
    rows = [
        {"term": INTERCEPT_NAME, "label_1": intercept["label"][0], "note": _describe_sum(schema, classes)}
        | {name: intercept[name][0] for name in value_names}
    ]
    format_lists = cache(_format_category_lists)  # a pair repeats each list for every cell of its other axis
    for (term, columns), features in zip(tables.items(), model.term_features_, strict=True):
        for index in range(len(columns["rows"])):
            entry = {"term": term} | {name: columns[name][index] for name in value_names}
            rows += _expand_entry(entry, _list_conditions(columns, index, features, schema, format_lists))
    dtypes = {
        **dict.fromkeys(("term", "label_1", "label_2"), pl.String),
        **{name: pl.Int64 if name == "rows" else pl.Float64 for name in value_names},
        "note": pl.String,
        **{f"{name}_{position}": dtype for position in (1, 2) for name, dtype in _CONDITION_DTYPES.items()},
    }
    return pl.DataFrame({name: [row.get(name) for row in rows] for name in dtypes}, dtypes)


def _describe_sum(schema: Schema, classes: Any) -> str:
    """Return the note that says how to add up the contributions, and what their sum means."""
    target = f'"{schema.target_name}"' if schema.target_name else "the target"
    instruction = "Add the contribution of the one matching row of each term, including this one."
    if classes is None:
        return f"{instruction} The sum is the predicted value of {target}."
    if len(classes) == 2:
        return (
            f'{instruction} The sum is the log-odds that {target} is "{classes[1]}", not "{classes[0]}". '
            "Its probability is 1 / (1 + exp(-sum))."
        )
    return (
        f"{instruction} Each class of {target} has its own sum, and the largest is the prediction. "
        "A class's probability is exp(sum), divided by the total of exp(sum) over the classes."
    )


def _list_conditions(
    columns: Columns,
    index: int,
    features: Sequence[int],
    schema: Schema,
    format_lists: Callable[[tuple[str, ...]], list[str]],
) -> Iterator[list[Row]]:
    """Yield, for each of a term's `features`, the conditions of which entry `index` needs any one.

    There are several only if its categories exceed one cell.
    """
    for position, feature in enumerate(features, 1):
        suffix = f"_{position}" if len(features) > 1 else ""
        label = columns["label" + suffix][index]
        condition = {
            "feature": schema.get_column_names()[feature],
            "label": label if len(label) <= _MAX_LABEL_LENGTH else label[:_MAX_LABEL_LENGTH] + "...",
            "missing": columns["missing" + suffix][index],
        }
        parts: list[Row] = [{}]
        if feature not in schema.categories:
            for side in "lower", "upper":
                condition |= _format_bound(side, columns[side + suffix][index], schema.get_type(feature).kind)
        elif categories := columns["categories" + suffix][index]:
            first, *others = format_lists(tuple(categories))
            parts = [{"categories": first}, *({"categories": text, "missing": False} for text in others)]
        yield [{f"{name}_{position}": value for name, value in (condition | part).items()} for part in parts]


def _expand_entry(entry: Row, conditions: Iterator[list[Row]]) -> Iterator[Row]:
    """Yield a row of `entry` for each combination of `conditions`. Only the first counts training rows."""
    for combination in product(*conditions):
        yield entry | {name: value for condition in combination for name, value in condition.items()}
        entry = entry | {"rows": None, "note": "More categories of the entry above."}


def _format_bound(side: str, bound: float | None, kind: str) -> Row:
    """Return the cell of the "lower" or "upper" `bound` by its column's name, or nothing if unbounded."""
    if bound is None or math.isinf(bound):
        return {}
    if kind == "date":
        with suppress(OverflowError):  # beyond the years 1 to 9999, the bound stays in seconds
            return {f"{side}_date": (_EPOCH + timedelta(seconds=bound)).isoformat(" ")}
    return {side: bound}


def _format_category_lists(categories: tuple[str, ...]) -> list[str]:
    """Return `categories` as JSON arrays, each of which fits in a cell unless one category does not.

    Examples:
        >>> _format_category_lists(("007", "a, b"))
        ['["007", "a, b"]']
    """
    lists: list[list[str]] = []
    byte_count = _MAX_LIST_BYTES
    for text in map(json.JSONEncoder(ensure_ascii=False).encode, categories):
        size = len(text.encode()) + len(", ")
        if byte_count + size > _MAX_LIST_BYTES:
            lists.append([])
            byte_count = 0
        lists[-1].append(text)
        byte_count += size
    return [f"[{', '.join(texts)}]" for texts in lists]
