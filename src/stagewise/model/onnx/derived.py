"""The operators that compute derived features, as `compute_derived_values` and `append_columns` do."""

from collections.abc import Mapping

import numpy as np

from stagewise.data.derived import (
    MAX_DAYS,
    MAX_STANDARD_SCORE,
    SECONDS_PER_DAY,
    Arithmetic,
    CalendarPart,
    CategoryStatistic,
    DerivedFeature,
    SourceColumns,
)
from stagewise.data.schema import Schema
from stagewise.model.onnx.graph import Graph

_OPERATORS = {"-": "Sub", "*": "Mul", "/": "Div"}
# The number of days in 400 years, in a century that ends in a common year, and in 4 years with a leap day.
_CYCLE_DAYS, _CENTURY_DAYS, _FOUR_YEAR_DAYS = np.array([146_097, 36_524, 1461], np.int64)
_CYCLE_START = np.datetime64("2001-01-01").astype(np.int64)
# Four years that end in a leap year, followed by four that do not.
_REFERENCE_DATES = np.arange("2093-01-01", "2101-01-01", dtype="datetime64[D]")


def check_derived_features(schema: Schema) -> None:
    """Raise ValueError if `schema` has a derived feature that ONNX cannot compute."""
    if sources := [feature.source for feature in schema.derived or () if feature.kind == "text"]:
        raise ValueError(
            f"{' and '.join(map(schema.describe_column, sources))} cannot be exported to ONNX, because the "
            "model derives a word score from the text. Fit the model with "
            'derive=["categories", "calendar", "arithmetic"] '
            "(on the command line, --derive categories,calendar,arithmetic)."
        )


def add_derived_columns(graph: Graph, matrix: str, codes: Mapping[int, str], schema: Schema) -> str:
    """Return `matrix` followed by the derived features of `schema`, shape (n_rows, n_encoded_features).

    `codes` holds the full codes of each categorical column, shape (n_rows,), with -1 for a missing value.
    """
    if not schema.derived:
        return matrix
    columns = [_add_feature(graph, matrix, codes, feature) for feature in schema.derived]
    rounded = graph.cast(graph.concatenate_columns(columns), np.float32)
    finite = graph.add("Where", graph.add("IsInf", rounded), np.float32(np.nan), rounded)
    return graph.concatenate_columns([matrix, graph.cast(finite, np.float64)])


def _add_feature(graph: Graph, matrix: str, codes: Mapping[int, str], feature: DerivedFeature) -> str:
    """Return the values of `feature`, shape (n_rows, 1)."""
    match feature:
        case CategoryStatistic():
            return _add_category_statistic(graph, matrix, codes[feature.source], feature)
        case CalendarPart():
            return _add_calendar_part(graph, graph.select_columns(matrix, [feature.source]), feature.part)
        case Arithmetic():
            operands = (graph.select_columns(matrix, [index]) for index in feature.sources)
            return graph.add(_OPERATORS[feature.operator], *operands)
    raise TypeError(f"{type(feature).__name__} has no ONNX operators.")


def _add_category_statistic(graph: Graph, matrix: str, codes: str, feature: CategoryStatistic) -> str:
    # The code -1 and the code of an unseen category both select the last value.
    indices = graph.add("Min", codes, np.int64(len(feature.values) - 1))
    values = graph.add("Gather", feature.values[:, None], indices)
    if feature.multiplier < 0:
        return values
    centered = graph.add("Sub", graph.select_columns(matrix, [feature.multiplier]), feature.center)
    scores = graph.add("Div", centered, feature.scale)
    scores = graph.add("Where", graph.add("IsNaN", scores), 0.0, scores)
    return graph.add("Mul", values, graph.add("Clip", scores, -MAX_STANDARD_SCORE, MAX_STANDARD_SCORE))


def _add_calendar_part(graph: Graph, seconds: str, part: str) -> str:
    days = graph.add("Floor", graph.add("Div", seconds, float(SECONDS_PER_DAY)))
    is_valid = graph.add("Less", graph.add("Abs", days), MAX_DAYS)
    if part == "hour":
        seconds_of_day = graph.add("Sub", seconds, graph.add("Mul", days, float(SECONDS_PER_DAY)))
        values = graph.add("Div", seconds_of_day, 3600.0)
    else:
        days = graph.cast(graph.add("Where", is_valid, days, 0.0), np.int64)
        if part == "weekday":
            first_day = _REFERENCE_DATES[0].astype(np.int64)
            indices = graph.add("Mod", graph.add("Sub", days, first_day), np.int64(7))
        else:
            indices = _add_reference_indices(graph, days)
        reference_seconds = _REFERENCE_DATES.astype(np.int64)[:, None] * SECONDS_PER_DAY
        table = CalendarPart(0, part).compute_values(SourceColumns(reference_seconds, {}))
        values = graph.cast(graph.add("Gather", table.astype(np.int16), indices), np.float64)
    return graph.add("Where", is_valid, values, np.nan)


def _add_reference_indices(graph: Graph, days: str) -> str:
    """Return the index in `_REFERENCE_DATES` of a date with the same month, day and day of the year.

    `days` counts from 1970. It may be negative, since the result of ``Mod`` has the sign of the divisor.
    """
    last_century = np.int64(3)  # of a cycle; the only one that ends in a leap year
    day_of_cycle = graph.add("Mod", graph.add("Sub", days, _CYCLE_START), _CYCLE_DAYS)
    century = graph.add("Min", graph.add("Div", day_of_cycle, _CENTURY_DAYS), last_century)
    day_of_century = graph.add("Sub", day_of_cycle, graph.add("Mul", century, _CENTURY_DAYS))
    is_last_period = graph.add("GreaterOrEqual", day_of_century, 24 * _FOUR_YEAR_DAYS)
    lacks_leap_day = graph.add("And", is_last_period, graph.add("Less", century, last_century))
    offsets = graph.add("Where", lacks_leap_day, _FOUR_YEAR_DAYS, np.int64(0))
    return graph.add("Add", graph.add("Mod", day_of_century, _FOUR_YEAR_DAYS), offsets)
