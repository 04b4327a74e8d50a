"""Infers and parses the string columns of in-memory data, one distinct value at a time.

polars is slow to import, so it is imported only for text that may hold formatted numbers or dates.
"""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stagewise.data.column_types import MISSING_AMONG_NUMBERS, NUMBER, VALUE_PREFIX, ColumnType

if TYPE_CHECKING:
    import polars as pl

_PLAIN_ISO_DATE = re.compile(r"[12]\d{3}-\d\d-\d\d([T ]\d\d:\d\d:\d\d)?", re.ASCII)
_SAMPLE_SIZE = 200
_MIN_DISTINCT_TO_WARN = 20
"""With fewer distinct values, such as 1, 2, 3 and "4+", categories lose no information."""


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(str(Path(__file__).parents[1]),))


def infer_text_types(
    columns: Mapping[int, Sequence[str]], describe: Callable[[int], str]
) -> dict[int, ColumnType]:
    """Return the type of each column whose distinct values are all numbers, dates, times or durations.

    `columns` has the distinct values by column index, and `describe` names an index in a warning.
    """
    columns = {index: values for index, values in columns.items() if _may_hold_values(values)}
    if not columns:
        return {}
    from stagewise.data import inference

    series = {index: _to_series(values) for index, values in columns.items()}
    candidates = [inference.infer_types(text, (), {}) for text in series.values()]
    types = {}
    resolved_types = inference.resolve_styles(candidates)
    for index, candidate, resolved in zip(series, candidates, resolved_types, strict=True):
        first = candidate.types[0]
        if first.kind == "text":
            continue
        if candidate.invalid_count:
            if len(series[index]) >= _MIN_DISTINCT_TO_WARN:
                present = inference.mask_missing(series[index], first).drop_nulls()
                invalid = present.filter(inference.parse_values(present, first).is_null())[0]
                warn_caller(
                    f'{describe(index)} holds text ("{invalid}") among {first.kind}s, so it is read as '
                    "categories. Correct or empty that value, or give the column a categorical dtype."
                )
        elif resolved is None and first.kind == "date":
            warn_caller(
                f"{describe(index)} holds dates that may be day-first or month-first, so it is read as "
                "categories. Convert it to a date dtype, or give it a categorical dtype."
            )
        else:
            types[index] = resolved or NUMBER  # as in a comma-separated file, 1,250 is 1250
    return types


def parse_text(values: Sequence[str], column_type: ColumnType, markers: Sequence[str]) -> list[float | None]:
    """Return the number for each of `values`: NaN if it is missing, and None if it is invalid."""
    missing = MISSING_AMONG_NUMBERS.union(map(str.lower, markers))
    is_missing = [value.strip().lower() in missing for value in values]
    present = [value for value, absent in zip(values, is_missing, strict=True) if not absent]
    numbers = iter(_parse_present(present, column_type))
    return [math.nan if absent else next(numbers) for absent in is_missing]


def _parse_present(values: Sequence[str], column_type: ColumnType) -> Sequence[float | None]:
    """Parse non-missing `values`, with None for invalid ones. Plain numbers and dates need no polars."""
    if column_type == NUMBER or not values:
        with suppress(ValueError):
            return list(map(float, values))
    if column_type.kind == "date" and all(map(_PLAIN_ISO_DATE.fullmatch, values)):
        with suppress(ValueError):  # the general parser takes milliseconds even for one row
            return np.array(values, "datetime64[s]").astype(np.float64).tolist()
    from stagewise.data import inference

    text = _to_series(values)
    numbers = inference.parse_feature(text, column_type)
    if numbers.has_nulls():  # like a file, the data may have another decimal mark or date order than training
        candidates = inference.infer_styles(text, column_type.kind, (), {})
        if len(candidates.types) == 1 and candidates.invalid_count < numbers.null_count():
            numbers = inference.parse_feature(text, candidates.types[0])
    return numbers.to_list()


def _may_hold_values(values: Sequence[str]) -> bool:
    """Return whether most of a sample of `values` starts like a number, date, time or duration."""
    present = (value for value in values if value.strip().lower() not in MISSING_AMONG_NUMBERS)
    sample = list(islice(present, _SAMPLE_SIZE))
    return 2 * sum(VALUE_PREFIX.match(value) is not None for value in sample) > len(sample)


def _to_series(values: Sequence[str]) -> pl.Series:
    import polars as pl

    return pl.Series(values, dtype=pl.String).str.strip_chars().replace("", None)
