"""A scikit-learn tree that is stored as stagewise's arrays predicts as the original does."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    ExtraTreeClassifier,
    ExtraTreeRegressor,
    export_text,
)

from stagewise import ModelFileError
from stagewise.model.serialization.sklearn_tree import deserialize_sklearn_tree, serialize_sklearn_tree

TREE_CLASSES = [DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor]


def make_dataset(layout, seed):
    """Return X, y and the categorical columns. Seed 1 adds missing values and unseen categories."""
    random = np.random.default_rng(seed)
    codes, words = random.integers(0, 255 + seed * 9, 2000), random.choice(list("abcde"[: 4 + seed]), 2000)
    X = np.column_stack([codes * 3 - 50, 1 + random.normal(size=2000) * 1e-6, random.normal(size=2000)])
    y = (codes % 3 == 0) ^ (X[:, 1] > 1) ^ (X[:, 2] > 1) ^ (words == "b")
    if layout == "sparse":
        return sparse.csr_array(X * (X > 0)), y, None
    X[::11, 0] = X[::7, 1 + seed] = np.nan
    if layout in ("numeric", "codes"):
        return X, y, [0] if layout == "codes" else None
    columns = {"code": X[:, 0], "a": X[:, 1], "b": X[:, 2], "word": [None, *words[1:].tolist()]}
    return {"pandas": pd.DataFrame, "polars": pl.DataFrame}[layout](columns), y, ["code", "word"]


def round_trip(tree):
    return deserialize_sklearn_tree(serialize_sklearn_tree(tree))


@pytest.mark.parametrize("layout", ["numeric", "sparse", "codes", "pandas", "polars"])
@pytest.mark.parametrize("tree_class", TREE_CLASSES)
def test_predictions_equal_original(tree_class, layout):
    X, y, categorical = make_dataset(layout, 0)
    tree = tree_class(max_depth=7, categorical_features=categorical, random_state=0).fit(X, y)
    restored, method = round_trip(tree), "predict_proba" if is_classifier(tree) else "predict"
    for rows in X, make_dataset(layout, 1)[0], X[:1]:
        for estimator in restored, round_trip(restored), pickle.loads(pickle.dumps(restored)):
            assert_array_equal(getattr(estimator, method)(rows), getattr(tree, method)(rows))
    assert_allclose(restored.feature_importances_, tree.feature_importances_, atol=1e-12)
    assert (restored.get_depth(), restored.get_n_leaves()) == (tree.get_depth(), tree.get_n_leaves())
    assert clone(restored).get_params() == tree.get_params()
    if categorical is None:
        assert export_text(restored) == export_text(tree)


def test_single_leaf_round_trips():
    tree = DecisionTreeRegressor(ccp_alpha=9.0).fit([[0], [1]], [1.0, 2.0])
    assert round_trip(tree).predict([[0], [5]]).tolist() == [1.5, 1.5]


def test_loading_needs_neither_private_tree_class_nor_old_parameters(monkeypatch):
    X, y, _ = make_dataset("numeric", 0)
    tree = ExtraTreeClassifier(max_depth=4).fit(X, y)
    saved, expected = serialize_sklearn_tree(tree), tree.predict(X)
    saved["parameters"]["removed_parameter"] = 1
    monkeypatch.delattr("sklearn.tree._tree.Tree")
    assert_array_equal(deserialize_sklearn_tree(saved).predict(X), expected)


def test_invalid_child_index_is_rejected():
    saved = serialize_sklearn_tree(ExtraTreeRegressor(max_depth=2).fit(*make_dataset("numeric", 0)[:2]))
    saved["arrays"]["node.left"][0] = 99
    with pytest.raises(ModelFileError, match="outside its tree"):
        deserialize_sklearn_tree(saved)


def test_subclass_and_too_many_categories_are_not_converted():
    class CustomTree(ExtraTreeRegressor):
        pass

    X = np.arange(300.0)[:, None]
    assert serialize_sklearn_tree(CustomTree().fit(X, X[:, 0])) is None
    assert serialize_sklearn_tree(ExtraTreeRegressor(categorical_features=[0]).fit(X, X[:, 0])) is None
