"""The types of X and y that fit and predict accept."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from stagewise import AdaBoostClassifier, AdaBoostRegressor, Tree

pytestmark = pytest.mark.filterwarnings("error")
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
COLUMNS = {"pandas": pd.Series, "polars": pl.Series, "arrow": lambda values: pa.chunked_array([values])}


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("estimator_class", [AdaBoostClassifier, AdaBoostRegressor])
def test_data_frame_matches_array_without_warnings(make_classification_data, library, estimator_class):
    X, y, weights = make_classification_data(3)
    y = y if estimator_class is AdaBoostClassifier else X.sum(axis=1)
    frame, column = FRAMES[library](dict(zip("abcdef", X.T, strict=True))), COLUMNS[library]
    model = estimator_class(n_estimators=5, random_state=0).fit(frame, column(y), column(weights))
    reference = estimator_class(n_estimators=5, random_state=0).fit(X, y, weights)
    assert model.feature_names_in_.tolist() == list("abcdef")
    assert not hasattr(reference, "feature_names_in_")
    for method in ("staged_predict", "staged_predict_proba", "staged_decision_function"):
        if hasattr(model, method):
            assert_array_equal(list(getattr(model, method)(frame)), list(getattr(reference, method)(X)))
    assert list(model.staged_score(frame, y)) == list(reference.staged_score(X, y))


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("early_stopping", [False, True])
def test_stump_splits_category_subset_and_treats_unseen_as_missing(library, early_stopping):
    colours = ["amber", "blue", "cyan", "dun", None] * 20
    y = ["yes", "no", "yes", "no", "yes"] * 20
    frame = FRAMES[library]({"size": [1.0] * 100, "colour": colours})
    model = AdaBoostClassifier(n_estimators=1, early_stopping=early_stopping).fit(frame, COLUMNS[library](y))
    assert model.predict(frame).tolist() == y
    unseen = FRAMES[library]({"size": [1.0] * 3, "colour": ["dun", "mauve", None]})
    assert model.predict(unseen).tolist() == ["no", "yes", "yes"]
    assert model.feature_importances_.tolist() == [0, 1]


def test_multiclass_categorical_split_is_one_vs_rest():
    frame = pd.DataFrame({"kind": pd.Categorical(list(range(9)) * 10)})
    y = np.arange(90) % 3
    assert AdaBoostClassifier(Tree(2), n_estimators=1).fit(frame, y).score(frame, y) == 1


@pytest.mark.parametrize(("y_missing", "expected"), [(0, [0, 1, 0]), (1, [0, 1, 1])])
def test_missing_values_follow_best_direction(y_missing, expected):
    X, y = [[1], [2], [3], [4], [np.nan]], [0, 0, 1, 1, y_missing]
    assert AdaBoostClassifier(n_estimators=1).fit(X, y).predict([[0], [9], [np.nan]]).tolist() == expected


@pytest.mark.parametrize(
    "x",
    [
        1_700_000_000 + np.arange(3000),
        1 + 1e-8 * np.arange(3000),
        1 + 2.0**-52 * np.arange(3000),
        5e-324 * np.arange(3000),
        1e308 + 1e304 * np.arange(3000),
    ],
    ids=["timestamps", "close", "adjacent", "subnormal", "largest"],
)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_values_indistinguishable_in_float32_can_be_split(x, layout):
    X, y = layout(x[:, None]), np.arange(3000) > 1233
    assert_array_equal(AdaBoostClassifier(n_estimators=1).fit(X, y).predict(X), y)


@pytest.mark.parametrize(("scale", "shift"), [(1, 2.0**30), (2.0**-300, 0), (2.0**300, 0), (-1, 0)])
def test_trees_are_invariant_to_affine_target_transform(make_regression_data, scale, shift):
    X, y, _ = make_regression_data()
    y = np.round(y * 64) / 64
    reference, transformed = (
        AdaBoostRegressor(Tree(2), n_estimators=5, random_state=0).fit(X, target)
        for target in (y, y * scale + shift)
    )
    for reference_tree, transformed_tree in zip(reference, transformed, strict=True):
        assert_allclose((transformed_tree.predict(X) - shift) / scale, reference_tree.predict(X), atol=1e-6)
    assert_allclose(transformed.feature_importances_, reference.feature_importances_, atol=1e-6)


def test_sparse_input_is_not_densified():
    rng, shape = np.random.default_rng(0), (50_000, 2000)
    X = sparse.csr_array((rng.random(60_000), tuple(rng.integers(0, shape, (60_000, 2)).T)), shape)
    y = X[:, :3].sum(axis=1) > 0
    model = AdaBoostClassifier(Tree(3), n_estimators=2).fit(X[:5000], y[:5000])
    tracemalloc.start()
    try:
        labels = model.fit(X, y).predict(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(labels, y)
    assert peak < shape[0] * shape[1] / 2


@pytest.mark.parametrize("labels", [["b", "a", "c"], [5, -2, 9], [2.0, 1.0, 7.0], [True, False, True]])
@pytest.mark.parametrize("dtype", [None, object])
def test_predicted_labels_preserve_values_and_dtype(labels, dtype):
    X, y = np.arange(30.0)[:, None], np.repeat(np.array(labels, dtype), 10)
    if dtype is object and not isinstance(labels[0], str):
        with pytest.raises(ValueError, match="Unknown label type"):
            AdaBoostClassifier().fit(X, y)
        return
    predicted = AdaBoostClassifier(Tree(2)).fit(X, y).predict(X)
    assert (predicted.tolist(), predicted.dtype) == (y.tolist(), y.dtype)


@pytest.mark.parametrize(
    "y", [[0, 1, np.nan], ["a", "b", None], pd.array(["a", "b", pd.NA]), ["a", "b", np.nan]]
)
def test_missing_label_is_rejected(y):
    with pytest.raises(ValueError, match="NaN"):
        AdaBoostClassifier().fit([[0], [1], [2]], y)
