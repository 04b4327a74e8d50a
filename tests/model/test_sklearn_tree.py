"""A `FittedTree` wrapped by `as_sklearn_tree` behaves as a scikit-learn tree."""

import pickle

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.tree import (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    export_graphviz,
    export_text,
    plot_tree,
)

from stagewise.data.schema import Schema
from stagewise.model.sklearn_tree import as_sklearn_tree
from stagewise.model.tree import NODE, FittedTree


@pytest.fixture(params=["classifier", "regressor"])
def trees_and_data(request, convert_sklearn_tree):
    """Return a scikit-learn tree, the wrapper built from its arrays, and X."""
    is_classifier = request.param == "classifier"
    X, y = (load_iris if is_classifier else load_diabetes)(return_X_y=True)
    X = X.astype(np.float32)
    X[::9, 2] = np.nan
    params = {"max_depth": 3, "max_features": "sqrt", "random_state": 0}
    tree_class = DecisionTreeClassifier if is_classifier else DecisionTreeRegressor
    original = tree_class(**params).fit(X, np.array(list("abc"))[y] if is_classifier else y)
    wrapper = as_sklearn_tree(
        convert_sklearn_tree(original), X.shape[1], getattr(original, "classes_", None), params
    )
    return original, wrapper, X


def make_axes():
    return FigureCanvasAgg(Figure()).figure.subplots()


def make_stump(threshold=0.0, category_sets=()):
    nodes = np.zeros(3, NODE)
    nodes["feature"], nodes["category_set"] = [0, -1, -1], [len(category_sets) - 1, -1, -1]
    nodes["left"][0], nodes["threshold"][0], nodes["gain"][0] = 1, threshold, 1.0
    return FittedTree(
        nodes, np.array([[0.0], [-1.0], [1.0]]), np.array(category_sets, np.uint64).reshape(-1, 4)
    )


def test_wrapper_matches_original_tree(trees_and_data):
    original, wrapper, X = trees_and_data
    wrapper = pickle.loads(pickle.dumps(wrapper))
    assert isinstance(wrapper, type(original))
    assert wrapper.get_params() == original.get_params()
    assert (wrapper.get_depth(), wrapper.get_n_leaves()) == (original.get_depth(), original.get_n_leaves())
    assert wrapper.max_features_ == original.max_features_
    assert [name for name in vars(original) if name[0] != "_" and not hasattr(wrapper, name)] == []
    np.testing.assert_allclose(wrapper.feature_importances_, original.feature_importances_)
    np.testing.assert_array_equal(wrapper.predict(X), original.predict(X))
    np.testing.assert_array_equal(wrapper.apply(X), wrapper.tree_.apply(X))
    np.testing.assert_array_equal(
        wrapper.decision_path(X).toarray(), wrapper.tree_.decision_path(X).toarray()
    )
    if hasattr(original, "predict_proba"):
        np.testing.assert_array_equal(wrapper.predict_proba(X), original.predict_proba(X))


def test_wrapper_plots_and_exports_like_original_tree(trees_and_data):
    original, wrapper, _ = trees_and_data
    assert export_text(wrapper, show_weights=True) == export_text(original, show_weights=True)
    actual, expected = (plot_tree(tree, ax=make_axes(), filled=True) for tree in (wrapper, original))
    assert [box.get_text() for box in actual] == [box.get_text() for box in expected]


def test_clone_or_refit_is_an_ordinary_tree(trees_and_data):
    original, wrapper, X = trees_and_data
    y = np.arange(len(X)) % 2
    original.fit(X, y)
    for tree in (clone(wrapper).fit(X, y), wrapper.fit(X, y)):
        np.testing.assert_array_equal(tree.predict(X), original.predict(X))
        np.testing.assert_array_equal(tree.apply(X), original.apply(X))
        np.testing.assert_array_equal(tree.feature_importances_, original.feature_importances_)
        assert tree.get_depth() == original.get_depth()


def test_timestamps_are_not_rounded_to_float32():
    wrapper = as_sklearn_tree(make_stump(1_700_000_000.5), 1, None, {})
    assert wrapper.predict([[1_700_000_000], [1_700_000_001]]).tolist() == [-1, 1]


def test_categorical_split_predicts_but_cannot_be_plotted():
    X = [["a"], ["b"], ["c"]]
    wrapper = as_sklearn_tree(
        make_stump(category_sets=[[0b101, 0, 0, 0]]), 1, None, {}, Schema.infer(X).encode
    )
    wrapper = pickle.loads(pickle.dumps(wrapper))
    assert wrapper.predict(X).tolist() == [-1, 1, -1]
    assert (wrapper.get_depth(), wrapper.get_n_leaves(), wrapper.feature_importances_.tolist()) == (1, 2, [1])
    for export in (export_text, export_graphviz, lambda tree: plot_tree(tree, ax=make_axes())):
        with pytest.raises(AttributeError, match="splits on categories"):
            export(wrapper)
