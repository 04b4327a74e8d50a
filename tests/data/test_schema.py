"""`Schema` encodes every supported container to the same matrix, and rejects invalid input."""

import dataclasses
import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from stagewise.data.schema import Schema

NAN = np.nan
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas-object": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas-nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas-arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
}
CONTAINERS = FRAMES | {
    "list": lambda columns: list(zip(*columns.values(), strict=True)),
    "object": lambda columns: np.array(list(columns.values()), dtype=object).T,
}
UTC_PLUS_1 = dt.timezone(dt.timedelta(hours=1))
COLUMNS = {
    "text": (["b", None, "a"], [1, NAN, 0]),
    "float": ([0.1, None, 2.0], [0.1, NAN, 2]),
    "int": ([1, None, 2**24 + 1], [1, NAN, 2**24 + 1]),
    "bool": ([True, None, False], [1, NAN, 0]),
    "full bool": ([True, True, False], [1, 1, 0]),
    "decimal": ([Decimal("1.10"), None, Decimal("123456.07")], [1.1, NAN, 123456.07]),
    "date": ([dt.date(1970, 1, 2), None, dt.date(1969, 12, 31)], [86400, NAN, -86400]),
    "datetime": (
        [dt.datetime(2023, 11, 14, 22, 13, 20, 250000), None, dt.datetime(1970, 1, 1)],
        [1.7e9 + 0.25, NAN, 0],
    ),
    "zoned": (
        [dt.datetime(1970, 1, 1, 1, tzinfo=UTC_PLUS_1), None, dt.datetime(1970, 1, 1, tzinfo=UTC_PLUS_1)],
        [0, NAN, -3600],
    ),
    "duration": ([dt.timedelta(seconds=1.5), None, dt.timedelta(days=-1)], [1.5, NAN, -86400]),
    "time": ([dt.time(1), None, dt.time(0, 0, 30)], [3600, NAN, 30]),
    "empty": ([None] * 3, [NAN] * 3),
}


def encode_table(X, sample_weight=None):
    """Return the training matrix of `X`, after checking that `Schema.encode` gives the same one."""
    schema, matrix = Schema.infer_and_encode(X, sample_weight)
    if not sparse.issparse(matrix):
        assert_array_equal(schema.encode(X), matrix, strict=True)
    return matrix


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", COLUMNS)
def test_every_container_encodes_to_the_same_matrix(container, kind):
    values, expected = COLUMNS[kind]
    matrix = encode_table(CONTAINERS[container]({"x": values, "other": ["u", "v", "u"]}))
    assert matrix.flags.f_contiguous
    assert_array_equal(matrix, np.array([expected, [0, 1, 0]]).T)


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"x": pd.Categorical(["b", None, "a"], categories=["z", "b", "a"])}),
        pd.DataFrame({"x": ["b", pd.NA, "a"]}, dtype=object),
        pl.DataFrame({"x": ["b", None, "a"]}, schema={"x": pl.Categorical}),
        pl.DataFrame({"x": ["b", None, "a"]}, schema={"x": pl.Enum(["z", "b", "a"])}),
        pa.table({"x": pa.chunked_array([["b"], [None, "a"]]).dictionary_encode()}),
        [["b"], [NAN], ["a"]],
        [[b"b"], [pd.NaT], [b"a"]],
    ],
)
def test_codes_ignore_category_order_of_container(X):
    assert Schema.infer(X).categories == {0: {"a": 0, "b": 1}}
    assert_array_equal(encode_table(X), np.array([[1], [NAN], [0]], np.float32), strict=True)


def test_timestamp_encodes_equally_in_every_unit():
    instants = np.random.default_rng(0).integers(-(2**41), 2**41, (200, 1)).astype("M8[ms]")
    expected = encode_table(instants)
    np.testing.assert_allclose(expected, instants.astype(np.int64) / 1000, rtol=1e-15)
    for unit in ("us", "ns"):
        assert_array_equal(encode_table(instants.astype(f"M8[{unit}]")), expected)
    assert_array_equal(encode_table(instants.astype(object)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_contiguous_float_array_is_not_copied(dtype, order):
    X = np.ones((4, 3), dtype, order)
    X.setflags(write=False)
    assert encode_table(X) is X


@pytest.mark.parametrize(
    ("X", "dtype"),
    [
        (np.array([[2**24, -(2**24)]]), np.float32),
        (np.array([[2**24 + 1, 0]]), np.float64),
        (np.array([[-(2**63), 0]]), np.float64),
        (np.array([[True, False]]), np.float32),
        (np.array([[0.1, 2]], np.float16), np.float32),
        (np.array([[0.1, 2]], ">f8"), np.float64),
        (np.arange(24.0).reshape(4, 6)[::-1, ::2], np.float64),
        (np.broadcast_to(np.float32(3), (4, 2)), np.float32),
        (np.frombuffer(bytes(33), np.float64, offset=1).reshape(2, 2), np.float64),
        (pd.DataFrame({"a": [1, 2], "b": np.float32([0.1, 2])}), np.float32),
        (pd.DataFrame({"a": [1_700_000_001, 2], "b": np.float32([0.1, 2])}), np.float64),
        (pd.DataFrame(np.eye(3)), np.float64),
    ],
)
def test_numbers_keep_their_precision(X, dtype):
    matrix = encode_table(X)
    assert matrix.dtype == dtype
    assert matrix.flags.forc
    assert matrix.flags.aligned
    assert_array_equal(matrix, np.asarray(X, np.float64))


def test_masked_elements_are_missing():
    assert_array_equal(encode_table(np.ma.array([[1, 2]], mask=[[True, False]])), [[NAN, 2]])


def test_numeric_column_of_string_array_is_parsed():
    assert_array_equal(
        encode_table(np.array([[10.5, "b"], [2, "a"], ["", "a"]])), [[10.5, 1], [2, 0], [NAN, 0]]
    )


def test_unseen_and_zero_weight_categories_are_missing():
    schema = Schema.infer([["a", 1], ["b", 2], ["c", 3]], np.array([1, 0, 2]))
    assert schema.is_categorical.tolist() == [True, False]
    assert_array_equal(schema.encode([["c", 1], ["b", 2], ["z", 3]])[:, 0], [1, NAN, NAN])
    assert np.isnan(schema.encode(np.full((1, 2), NAN))).all()


def test_numeric_categories_match_plain_numbers():
    schema = Schema.infer(pd.DataFrame({0: pd.Categorical([1, 2, 3])}))
    assert_array_equal(schema.encode(np.array([[3.0], [NAN], [1.0], [1.5]]))[:, 0], [2, NAN, 0, NAN])


def test_frequent_categories_get_the_lowest_codes_above_max_categories():
    names = [f"{i:03}" for i in range(300)]

    def learn_codes(values):
        return Schema.infer([[value] for value in values]).categories[0]

    assert list(learn_codes(names[:255]).values()) == list(range(255))
    assert list(learn_codes(names + names[-2:] * 99).values()) == [*range(254, 552), 0, 1]
    assert learn_codes(names * 5) == learn_codes(names[::-1] * 5)


def test_schema_is_json_serializable():
    schema = Schema.infer(pd.DataFrame({"n": [1, 2], "c": pd.cut([1, 5], [0, 2, 9])}))
    assert json.loads(json.dumps(dataclasses.asdict(schema))) == {
        "n_features": 2,
        "names": ["n", "c"],
        "categories": {"1": {"(0, 2]": 0, "(2, 9]": 1}},
        "types": {},
        "missing_markers": [],
        "source_columns": [],
        "target_name": "",
        "derived": None,
        "free_text": [],
    }


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix])
def test_any_sparse_format_becomes_csr(layout, kind):
    dense = np.array([[0, 2, 0], [1, 0, 3]])
    matrix = encode_table(kind(dense).asformat(layout))
    assert isinstance(matrix, sparse.csr_array)
    assert_array_equal(matrix.toarray(), dense.astype(np.float32), strict=True)


def test_sparse_frame_stays_sparse_only_with_zero_fill_value():
    dense = pd.DataFrame({"a": [0, 1.0], "b": [2, NAN]})
    assert_array_equal(encode_table(dense.astype(pd.SparseDtype(float, 0))).toarray(), dense)
    assert_array_equal(encode_table(dense.astype(pd.SparseDtype(float, NAN))), dense)


def test_sparse_duplicates_are_summed_in_a_copy():
    X = sparse.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    matrix = encode_table(X)
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([0, 2], [2, 5])
    assert (X.indices.tolist(), X.data.tolist()) == ([2, 0, 2], [1, 2, 4])
    assert np.shares_memory(encode_table(matrix).data, matrix.data)


@pytest.mark.parametrize(
    ("layout", "attribute", "values"),
    [
        ("csr", "indices", [0, 7]),
        ("csr", "indices", [-1, 1]),
        ("csr", "indptr", [0, 9, 2]),
        ("csr", "indptr", [0, 9, 0]),
        ("csc", "indices", [0, 7]),
        ("coo", "col", [0, 7]),
    ],
)
def test_malformed_sparse_input_is_rejected(layout, attribute, values):
    X = sparse.csr_array(np.eye(2)).asformat(layout)
    getattr(X, attribute)[:] = values
    with pytest.raises(ValueError, match="malformed"):
        Schema.infer(X)


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ones(3), ValueError, "Reshape your data"),
        (pd.Series([1.0]), ValueError, "Reshape your data"),
        (sparse.coo_array(np.ones(3)), ValueError, "Reshape your data"),
        (np.ones((2, 2, 2)), ValueError, "Expected a 2D array"),
        (np.ones((0, 3)), ValueError, r"0 sample\(s\)"),
        (
            np.ones((12, 0)),
            ValueError,
            r"0 feature\(s\) \(shape=\(12, 0\)\) while a minimum of 1 is required.",
        ),
        (np.ones((2, 2), complex), ValueError, "Complex data not supported"),
        ([["a", 1j]], ValueError, "Complex data not supported"),
        ([[1.0, {}]], TypeError, "Column 1 .*argument must be .* string.* number"),
        (pd.DataFrame({"x": ["a", {}]}), TypeError, 'Column "x" .*not dict'),
        (pl.DataFrame({"x": [[1]]}), TypeError, 'Column "x" cannot be read'),
        (pl.LazyFrame({"x": [1]}), TypeError, "collect"),
        (pd.DataFrame({"x": [1], 2: [1]}), TypeError, "all input features have string names"),
        ([[10**400]], ValueError, "Column 0 holds a number too large"),
        (np.array([[0, 0], [0, -np.inf]]), ValueError, r"Column 1 holds infinity \(in row 1\)"),
        (np.r_[np.zeros(300_000), np.inf][:, None], ValueError, "in row 300000"),
        (sparse.csc_array([[0, 1], [np.inf, 0]]), ValueError, r"Column 0 holds infinity \(in row 1\)"),
        (pl.DataFrame({"c": ["a"], "x": [np.inf]}), ValueError, 'Column "x" holds infinity'),
    ],
)
def test_invalid_input_raises_error_that_names_the_cause(X, error, message):
    with pytest.raises(error, match=message):
        Schema.infer(X)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_type_mismatch_error_names_the_column(frame):
    schema = Schema.infer(frame({"age": [30, 40], "town": ["Ayr", "Ely"]}))
    with pytest.raises(ValueError, match=r'Column "age" holds text \("old" in row 1\) but held numbers'):
        schema.encode(frame({"age": ["30", "old"], "town": ["Ayr", "Ely"]}))
    with pytest.raises(ValueError, match=r'Column "town" holds numbers \(7 in row 1\) but held text'):
        schema.encode(frame({"age": [30, 40], "town": [None, 7]}))
    assert_array_equal(
        schema.encode(frame({"age": ["30", ""], "town": [None, None]})), [[30, NAN], [NAN, NAN]]
    )


def test_sparse_input_cannot_hold_categories():
    with pytest.raises(ValueError, match="Column 0 held categories"):
        Schema.infer([["a"]]).encode(sparse.csr_array([[1.0]]))


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_feature_names_and_counts_are_checked_as_in_scikit_learn(frame):
    X = frame({"a": [1.0], "b": [2.0]})
    named, unnamed = Schema.infer(X), Schema.infer(np.ones((1, 2)))
    assert (named.names, unnamed.names) == (("a", "b"), None)
    with pytest.raises(ValueError, match="must be in the same order"):
        named.encode(frame({"b": [1.0], "a": [2.0]}))
    with pytest.raises(ValueError, match="X has 3 features, but Estimator is expecting 2 features as input"):
        unnamed.encode(np.ones((1, 3)), estimator_name="Estimator")
    with pytest.warns(UserWarning, match="Estimator was fitted with feature names"):
        named.encode(np.ones((1, 2)), estimator_name="Estimator")
    with pytest.warns(UserWarning, match="Estimator was fitted without feature names"):
        unnamed.encode(X, estimator_name="Estimator")
