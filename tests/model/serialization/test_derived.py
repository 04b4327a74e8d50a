"""Derived features and high-cardinality columns survive every round trip, and invalid ones are rejected."""

import copy
import pickle
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal
from sklearn.dummy import DummyRegressor

import stagewise
from stagewise import AutoBoostRegressor, GradientBoostingRegressor, L2BoostRegressor, Linear, ModelFileError
from stagewise.data.derived import Arithmetic, CalendarPart, CategoryStatistic, TextScore
from stagewise.model.serialization.container import read_container, write_container

pytestmark = pytest.mark.filterwarnings("ignore::stagewise.data.schema.UnseenCategoriesWarning")


def make_dataset(seed, row_count=1500):
    """Return a table and a target that depends on each kind of derived feature."""
    random = np.random.default_rng(seed)
    shop = np.where(random.random(row_count) < 0.15, 0, random.integers(300 + 50 * seed, size=row_count))
    day, (a, b) = random.integers(-2000, 2000, row_count), random.normal(size=(2, row_count))
    words = random.choice([f"word{letter}" for letter in "abcdefghijklmnopqrst"], (row_count, 3))
    X = pd.DataFrame(
        {
            "shop": [f"𠀀{number}\0" for number in shop],
            "a": a,
            "b": b,
            "date": day.astype("datetime64[D]").astype("datetime64[s]"),
            "note": list(map(" ".join, words)),
        }
    )
    X.loc[::31, ["shop", "note"]] = None
    y = 3 * np.sin(shop) + 3 * (day % 7 < 2) + 3 * (words < "worde").sum(axis=1) + 4 * a * b
    return X, y


(X, Y), X_TEST = make_dataset(0), make_dataset(1)[0]


@pytest.fixture(scope="module")
def models():
    auto = AutoBoostRegressor(cv=2, random_state=0, n_jobs=1).fit(X, Y).truncated(20)
    appended = (  # so that every kind is present, whichever ones the fit selects
        CalendarPart(3, "month"),
        Arithmetic(1, "/", 2),
        CategoryStatistic(0, "effect", np.linspace(0, 1, auto.schema_.count_codes(0) + 1), 2, 0.1, 0.3),
        TextScore(4, ("worda", "wordb", "好"), np.arange(6.0).reshape(3, 2)),
    )
    auto.schema_ = replace(auto.schema_, derived=auto.schema_.derived + appended)
    assert auto.schema_.free_text == (4,)
    fitted = {
        "auto": auto,
        "trees": GradientBoostingRegressor(n_estimators=5, warm_start=True, random_state=0).fit(X, Y),
        "linear": L2BoostRegressor(Linear(), n_estimators=5, warm_start=True, random_state=0).fit(X, Y),
        "empty": GradientBoostingRegressor(n_estimators=2).fit(X, np.random.default_rng(2).random(len(X))),
        "none": L2BoostRegressor(DummyRegressor(), n_estimators=2).fit(X, Y),
    }
    assert (fitted["empty"].schema_.derived, fitted["none"].schema_.derived) == ((), None)
    return fitted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stagewise"


def round_trip(model, serializer, path):
    if serializer == "pickle":
        return pickle.loads(pickle.dumps(model))
    if serializer == "skops":
        skops = pytest.importorskip("skops.io")
        return skops.loads(skops.dumps(model), trusted=[type(model)])
    model.save(path)
    return stagewise.load(path)


def list_derived_fields(schema):
    return schema.derived and [
        (type(feature), *(getattr(feature, field.name) for field in fields(feature)))
        for feature in schema.derived
    ]


@pytest.mark.parametrize("serializer", ["file", "pickle", "skops"])
@pytest.mark.parametrize("name", ["auto", "trees", "empty", "none"])
def test_schema_and_predictions_are_identical_after_round_trip(models, name, serializer, path):
    if name == "none":
        pytest.importorskip("skops")
    model = models[name]
    loaded = round_trip(model, serializer, path)
    assert replace(loaded.schema_, derived=None) == replace(model.schema_, derived=None)
    assert_equal(list_derived_fields(loaded.schema_), list_derived_fields(model.schema_))
    assert_array_equal(loaded.predict(X_TEST), model.predict(X_TEST), strict=True)


@pytest.mark.parametrize("name", ["trees", "linear"])
def test_warm_start_is_identical_after_load(models, name, path):
    actual, expected = (
        model.set_params(n_estimators=8).fit(X, Y).predict(X_TEST)
        for model in (round_trip(models[name], "file", path), copy.copy(models[name]))
    )
    assert_array_equal(actual, expected)


def test_document_size_is_independent_of_category_count(models, path):
    models["trees"].save(path)
    assert len(str(read_container(path)[0]["schema"])) < 2000


def assert_rejected(model, path, corrupt, message):
    """Assert that `load` raises `message` after ``corrupt(schema, arrays)`` has modified the saved model."""
    model.save(path)
    document, arrays = read_container(path)
    corrupt(document["schema"], arrays)
    write_container(path, document, arrays)
    with pytest.raises(ModelFileError, match=message):
        stagewise.load(path)


def find_entry(schema, kind):
    return next(entry for entry in schema["derived"] if entry["kind"] == kind)


@pytest.mark.parametrize(
    ("kind", "key", "value", "message"),
    [
        ("calendar", "kind", "lag", "unknown kind 'lag'"),
        ("calendar", "part", "week", "unknown part 'week'"),
        ("calendar", "source", 5, "index in schema.derived.* is out of range"),
        ("calendar", "source", 0, "feature 0 to be numeric"),
        ("arithmetic", "operator", "+", "unknown operator"),
        ("arithmetic", "other", -1, "out of range"),
        ("arithmetic", "other", True, "out of range"),
        ("categories", "source", 1, "feature 1 to be categorical"),
        ("categories", "multiplier", 5, "out of range"),
        ("categories", "multiplier", -2, "multiplier must be -1 or an index"),
        ("categories", "multiplier", 4, "feature 4 to be numeric"),
        ("categories", "scale", 0.0, "positive scale"),
        ("categories", "center", "0", "finite center"),
        ("categories", "statistic", None, "statistic is not text"),
        ("categories", "values", [0.0], "values must be a 1-D array"),
        ("text", "source", 3, "feature 3 to be categorical"),
    ],
)
def test_invalid_field_is_rejected(models, path, kind, key, value, message):
    assert_rejected(
        models["auto"], path, lambda schema, _: find_entry(schema, kind).update({key: value}), message
    )


@pytest.mark.parametrize(
    ("table", "transform", "message"),
    [
        ("values", lambda array: array[1:], "values has length"),
        ("values", lambda array: array + np.inf, "values contains NaN or infinity"),
        ("weights", lambda array: array[1:], "one row for each"),
        ("weights", lambda array: array[:, :0], "non-empty"),
        ("weights", lambda array: array.astype(np.float32), "dtype float64"),
        ("codes", lambda array: array[1:], "codes must have length"),
        ("codes", lambda array: array + 10**6, "category code of feature 0 is out of range"),
        ("lengths", lambda array: array + 1, "lengths does not sum"),
        ("text", lambda array: array * 0 + 97, "vocabulary contains duplicates"),
        ("text", lambda array: array | 128, "utf-8"),
    ],
)
def test_invalid_table_is_rejected(models, path, table, transform, message):
    def corrupt(schema, arrays):
        text = find_entry(schema, "text")
        references = find_entry(schema, "categories") | text | text["vocabulary"] | schema["categories"][0]
        name = references[table]["array"]
        arrays[name] = transform(arrays[name])

    assert_rejected(models["auto"], path, corrupt, message)


@pytest.mark.parametrize(
    ("name", "update", "message"),
    [
        ("auto", {"free_text": [1]}, "free_text must be a list of categorical features"),
        ("auto", {"derived": {}}, "derived is not a list"),
        ("trees", {"derived": []}, "node.feature is out of range"),
        ("linear", {"derived": []}, "line.feature is out of range"),
        ("trees", {"free_text": [4]}, "does not support schema.free_text"),
        ("empty", {"derived": [{"kind": "calendar", "source": 3, "part": "day"}]}, "must be a statistic"),
    ],
)
def test_inconsistent_schema_is_rejected(models, path, name, update, message):
    assert_rejected(models[name], path, lambda schema, _: schema.update(update), message)


def test_categorical_split_on_unlimited_codes_is_rejected(path):
    def corrupt(schema, _):
        schema["categories"][0]["codes"]["b"] = 255
        schema.pop("derived", None)

    model = GradientBoostingRegressor(n_estimators=1).fit([["a"], ["b"]] * 50, [0.0, 1.0] * 50)
    assert_rejected(model, path, corrupt, "schema.derived is missing")
