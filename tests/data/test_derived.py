"""Derived features against pandas and plain formulas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from stagewise.data.categories import SHARED_CODE
from stagewise.data.derived import Arithmetic, CalendarPart, CategoryStatistic, TextScore
from stagewise.data.schema import Schema


def test_calendar_parts_equal_those_of_pandas():
    seconds = np.random.default_rng(0).integers(-4 * 10**9, 6 * 10**9, 3000)
    times = pd.Series(pd.to_datetime([*seconds, None], unit="s"))
    expected = {
        "weekday": times.dt.day_of_week,
        "hour": times.dt.hour + times.dt.minute / 60 + times.dt.second / 3600,
        "day": times.dt.day,
        "month": times.dt.month,
        "day of the year": times.dt.day_of_year,
    }
    X = times.to_frame("time")
    schema = replace(Schema.infer(X), derived=tuple(CalendarPart(0, part) for part in expected))
    np.testing.assert_allclose(schema.encode(X)[:, 1:], pd.DataFrame(expected), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_gives_missing_values_for_overflow_and_division_by_zero(dtype):
    schema = Schema(2, derived=tuple(Arithmetic(0, operator, 1) for operator in "-*/"))
    actual = schema.encode(np.array([[6, 3], [1, 0], [2.0**100, 2.0**100], [np.nan, 1]], dtype))[:, 2:]
    np.testing.assert_array_equal(actual, [[3, 18, 2], [1, 0, np.nan], [0, np.nan, 1], [np.nan] * 3])


def test_text_score_sums_known_terms_over_root_of_term_count():
    X = np.array([["Very GOOD"], ["很好"], ["other"], [None], ["!"]], object)
    score = TextScore(0, ("good", "very good", "很 好"), np.array([[1.0], [2.0], [6.0]]))
    actual = replace(Schema.infer(X), derived=(score,)).encode(X)[:, 1:]
    np.testing.assert_allclose(actual, [[3**0.5, 3], [2 * 3**0.5, 3], [0, 1], *[[np.nan] * 2] * 2], rtol=1e-6)


def test_unseen_category_among_many_is_rare_and_not_missing():
    schema = Schema.infer([["frequent"]] * 100 + [[f"rare {index}"] for index in range(300)])
    values = np.append(np.arange(schema.count_codes(0)) + 1.0, 0.0)
    schema = replace(schema, derived=(CategoryStatistic(0, "effect", values),))
    actual = schema.encode([["frequent"], ["rare 0"], ["new"], [None]])
    np.testing.assert_array_equal(
        actual, [[0, 1], [SHARED_CODE, SHARED_CODE + 1], [SHARED_CODE, 0], [np.nan, 0]]
    )


def test_derived_values_are_divided_among_their_sources():
    schema = Schema(3, derived=(Arithmetic(0, "*", 2), CalendarPart(1, "day")))
    assert schema.credit_sources(np.array([[1.0, 2, 3, 10, 20]]), axis=1).tolist() == [[6, 22, 8]]
