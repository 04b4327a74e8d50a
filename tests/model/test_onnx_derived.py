"""The ONNX graph's derived columns equal those of `Schema.encode`, bit for bit."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from stagewise.data.derived import CALENDAR_PARTS, OPERATORS, Arithmetic, CalendarPart, CategoryStatistic
from stagewise.data.schema import Schema
from stagewise.model.onnx.graph import Graph
from stagewise.model.onnx.inputs import add_inputs

onnxruntime = pytest.importorskip("onnxruntime")


def encode_with_onnx(schema, **inputs):
    graph = Graph("encode")
    features = add_inputs(graph, schema)
    graph.add_output("matrix", features.matrix, np.float64, features.width)
    return onnxruntime.InferenceSession(graph.build_model({}).SerializeToString()).run(None, inputs)[0]


CALENDAR_SCHEMA = Schema(1, derived=tuple(CalendarPart(0, part) for part in CALENDAR_PARTS))


def test_calendar_parts_match_pandas_on_every_day_of_a_400_year_cycle():
    dates = pd.date_range("1799-12-01 18:45", "2201-02-01", unit="s")
    actual = encode_with_onnx(CALENDAR_SCHEMA, X=dates.asi8[:, None].astype(np.float64))
    expected = [dates.day_of_week, dates.hour + dates.minute / 60, dates.day, dates.month, dates.day_of_year]
    assert_array_equal(actual[:, 1:], np.column_stack(expected))


def test_calendar_parts_match_at_midnight_and_for_extreme_or_missing_dates():
    seconds = [0, 5e-324, 1e-9, 0.5, 86_399.999, 86_400, 86_400e9 - 1, 86_400e9, 1e300, np.nan]
    seconds = np.append(seconds, np.random.default_rng(0).uniform(0, 1e14, 1000))
    X = np.append(seconds, -seconds)[:, None]
    assert_array_equal(encode_with_onnx(CALENDAR_SCHEMA, X=X), CALENDAR_SCHEMA.encode(X))


def test_arithmetic_is_rounded_to_float32_with_nan_for_infinity():
    X = np.array(list(product([0.0, 0.1, -3.0, 1e-42, 1e20, 3.4028235e38, -1e300, np.nan], repeat=2)))
    schema = Schema(2, derived=tuple(Arithmetic(0, operator, 1) for operator in OPERATORS))
    actual = encode_with_onnx(schema, X=X)
    assert not np.isinf(actual).any()
    assert_array_equal(actual, schema.encode(X))


@pytest.mark.parametrize(("category_count", "free_text"), [(255, ()), (256, ()), (1000, ()), (40, (1,))])
def test_category_statistics_match_for_every_spelling_and_multiplier(category_count, free_text):
    codes = {f"0{code}": code for code in range(category_count)}
    values = np.random.default_rng(0).normal(size=category_count + 1)
    derived = CategoryStatistic(1, "effect", values), CategoryStatistic(1, "effect", values, 0, 0.3, 0.7)
    schema = Schema(2, None, {1: codes}, missing_markers=("?", "-999"), derived=derived, free_text=free_text)
    texts = [*codes, "", "  ", "?", " ? ", "-999", "unseen", "two words", "12345", " 039 ", "39.0", "255"]
    rows = np.array(list(product([0.1, -50.0, 50.0, np.nan, -999.0], texts)), object)
    actual = encode_with_onnx(schema, X=rows[:, :1].astype(np.float64), categories=rows[:, 1:])
    assert_array_equal(actual, schema.encode(rows))
