"""How string columns are conversion, and how spellings are matched to categories."""

import datetime as dt
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stagewise
from stagewise.data.schema import Schema, UnseenCategoriesWarning

pytestmark = pytest.mark.filterwarnings("error")
NAN, DAY = np.nan, 86_400


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1.5", "?", " 10 ", None], [1.5, NAN, 10, NAN]),
        (["$1,200.50", "7%", "(30)"], [1200.5, 0.07, -30]),
        (["1,5", "1.234,5", "-"], [1.5, 1234.5, NAN]),
        (["1970-01-03", "1970-01-01T02:00+01:00", "NA"], [2 * DAY, 3600, NAN]),
        (["25/01/1970", "02/01/1970"], [24 * DAY, DAY]),
        (["9999-12-31", "1970-01-01"], [(dt.date.max - dt.date(1970, 1, 1)).days * DAY, 0]),
        (["01/01/1970", "02/02/1970"], [0, 32 * DAY]),
        (["1970-01-02 00:00:05", "1969-12-31T00:00:00"], [DAY + 5, -DAY]),
        (["01:00", "00:00:30"], [3600, 30]),
        (["2 days 00:00:05", "-1 days +23:00:00"], [2 * DAY + 5, -3600]),
    ],
)
def test_strings_are_parsed_as_in_a_file(make_frame, values, expected):
    X = make_frame({"x": values})
    schema, matrix = Schema.infer_and_encode(X)
    assert_allclose(matrix[:, 0], expected)
    assert_allclose([schema.encode(X[row : row + 1])[0, 0] for row in range(len(X))], expected)


def test_ambiguous_date_is_rejected_after_iso_training():
    with pytest.raises(ValueError, match=r'"01/02/2024" in row 0.* held dates'):
        Schema.infer([["2024-01-05"]]).encode([["01/02/2024"]])


def test_marker_among_date_objects_is_missing():
    schema, matrix = Schema.infer_and_encode([[dt.date(1970, 1, 2)], ["?"]])
    assert_array_equal(matrix, [[DAY], [NAN]])
    assert_array_equal(schema.encode([["1970-01-03"]]), [[2 * DAY]])


@pytest.mark.parametrize(
    "column", [pd.Categorical(["1", "2"]), ["007", "12"], ["1", "2", "3", "4+"], ["NA", "EU"], ["3rd", "4th"]]
)
def test_codes_and_declared_categories_stay_categorical(column):
    assert set(Schema.infer(pd.DataFrame({"x": column})).categories[0]) == set(column)


@pytest.mark.parametrize(
    ("values", "message"),
    [([*map(str, range(30)), "1O"], r'"1O"\) among numbers'), (["01/02/2024", "03/04/2024"], "day-first")],
)
def test_warning_names_column_that_cannot_be_parsed(values, message):
    with pytest.warns(UserWarning, match=f'Column "x" .*{message}'):
        assert 0 in Schema.infer(pl.DataFrame({"x": values})).categories


def test_partitions_give_the_schema_of_the_whole_table():
    X = pd.DataFrame(
        {"x": ["?", "?", "1", "2"], "c": ["1", "2", "a", "b"], "d": pd.Categorical([1, 2, 1, 2])}
    )
    (schema, first), (_, second) = (Schema.scan_partition(partition, None) for partition in (X[:2], X[2:]))
    assert schema.with_categories({index: first[index] + second[index] for index in first}) == Schema.infer(X)
    assert list(Schema.infer(X).categories) == [1, 2]


def test_spellings_of_one_category_share_a_code():
    matrix = Schema.infer_and_encode([["a b"], [" a  b"], ["a\N{NO-BREAK SPACE}b"], ["c"], [" "]])[1]
    assert_array_equal(matrix[:, 0], [0, 0, 0, 1, NAN])


def test_inexact_matches_agree_with_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    known = ["007", "07", "1.10", "1.1", "02134", "9007199254740993", "true", "New York", "caf\xe9"]
    matches = {"2134": 4, " 2134.0 ": 4, "TRUE": 6, "1": 6, "  New   York": 7, "cafe\u0301": 8, " 07": 1}
    unseen = ["7", "1.100", "9007199254740992", "New", "New York City", "1e999", "2134 x", "", " "]
    X = pl.DataFrame({"c": known * 20 + [None] * 20})
    model = stagewise.GradientBoostingRegressor().fit(X, [*range(9)] * 20 + [-1] * 20)
    rows = pl.DataFrame({"c": [*matches, *unseen]})
    assert_allclose(model.predict(rows), [*matches.values()] + [-1] * len(unseen), atol=0.1)
    session = onnxruntime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    assert_allclose(session.run(None, {"categories": rows.to_numpy()})[0], model.predict(rows), atol=1e-9)


def test_warning_names_column_of_unseen_categories():
    schema = Schema.infer(pl.DataFrame({"city": ["Cork", "Bath"]}))
    pickled = pickle.dumps(schema)
    for values in (["Oslo"], ["Oslo", "Rome", "Cork"], ["?", "NA", None]):
        schema.encode(pl.DataFrame({"city": values}))
    with pytest.warns(UnseenCategoriesWarning, match='Column "city" has 19 of 20') as caught:
        schema.encode(pl.DataFrame({"city": ["Oslo"] * 19 + ["Cork", None]}))
    assert caught[0].filename == __file__
    assert pickle.dumps(schema) == pickled


def test_plain_categories_do_not_import_polars():
    code = (
        "import sys; from stagewise.data.schema import Schema;"
        "Schema.infer([['shop1', 1], ['shop2', 2]]).encode([[' shop1', '3']]); print('polars' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
