"""The model does not depend on how many threads fit it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    Tree,
)
from stagewise.boosting.learners import tree as tree_learner

N_ROWS = 40_000
TREES = {
    "stump": Tree(),
    "deep": Tree(12),
    "best first": Tree(None, max_leaf_nodes=40),
    "max_features": Tree(7, max_features=3),
    "random": Tree(6, splitter="random"),
    "binned": Tree(5, max_bins=63, min_samples_leaf=20),
}


@pytest.fixture(scope="module")
def training_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 8))
    X[:, 1], X[:, 2] = np.round(X[:, 1]), X[:, 2] * (rng.random(N_ROWS) < 0.1)
    X[:, 3] *= rng.random(N_ROWS) < 0.01
    signal = np.sin(2 * X).sum(axis=1) + rng.normal(size=N_ROWS)
    X[rng.random(N_ROWS) < 0.1, 0] = np.nan
    return X, signal, rng.uniform(0.5, 2, N_ROWS)


def create_model_and_target(tree, signal, n_classes):
    if not n_classes:
        return AdaBoostRegressor(tree, n_estimators=3, random_state=0), signal
    y = np.searchsorted(np.quantile(signal, np.arange(1, n_classes) / n_classes), signal)
    return AdaBoostClassifier(tree, n_estimators=3, probability="posterior", random_state=0), y


def serialize_model(model, X):
    """Return the bytes of the trees, the history and the predictions for `X`."""
    trees = [term.member for term in model.ensemble_.terms]
    outputs = getattr(model, "predict_proba", model.predict)(X)
    arrays = [part for tree in trees for part in (tree.nodes, tree.values, tree.category_sets)]
    return [array.tobytes() for array in (*arrays, *model.history_.values(), outputs)]


def assert_same_for_any_n_jobs(model, X, y, weights):
    serial, two_threads, three_threads = (
        serialize_model(model.set_params(n_jobs=n).fit(X, y, weights), X) for n in (1, 2, 3)
    )
    assert len(model) == model.n_estimators
    assert serial == two_threads
    assert serial == three_threads


@pytest.mark.parametrize("n_classes", [0, 2, 5])
@pytest.mark.parametrize("tree", TREES)
def test_model_is_identical_for_any_n_jobs(training_data, tree, n_classes):
    X, signal, weights = training_data
    model, y = create_model_and_target(TREES[tree], signal, n_classes)
    assert_same_for_any_n_jobs(model, X, y, weights)


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("form", ["sparse", "categories"])
def test_sparse_and_categorical_models_are_identical_for_any_n_jobs(training_data, form, n_classes):
    X, signal, _ = training_data
    model, y = create_model_and_target(Tree(7), signal, n_classes)
    X = sparse.csr_array(X) if form == "sparse" else pd.DataFrame(X).astype({1: "category"})
    assert_same_for_any_n_jobs(model, X, y, None)


@pytest.mark.parametrize("n_classes", [3, 4])
@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(Tree(3), algorithm="gentle", probability="posterior"),
        GradientBoostingClassifier(subsample=0.7, max_features=3),
    ],
    ids=str,
)
def test_multi_output_trees_are_identical_for_any_n_jobs(training_data, model, n_classes):
    X, signal, weights = training_data
    y = create_model_and_target(None, signal, n_classes)[1]
    assert_same_for_any_n_jobs(model.set_params(n_estimators=3, random_state=0), X, y, weights)


@pytest.mark.parametrize("dense_count", [20, 140, 800])
@pytest.mark.parametrize("statistics", ["classes", "narrow", "exact", "16-bit"])
def test_panels_and_sparse_groups_are_identical_for_any_n_jobs(statistics, dense_count, monkeypatch):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((4500, dense_count + 30), np.float32)
    X[:, dense_count:] *= rng.random((4500, 30)) < 0.05
    signal = np.sin(2 * X[:, dense_count - 15 :]).sum(axis=1) + X[:, 0]
    if statistics == "16-bit":
        monkeypatch.setattr(tree_learner, "choose_bin_counts", lambda X, *_: np.full(X.shape[1], 600))
    model, y = create_model_and_target(Tree(4), signal, 2)
    if statistics != "classes":
        max_bins = 255 if statistics == "narrow" else None
        model, y = GradientBoostingRegressor(max_depth=4, max_bins=max_bins), signal
    assert_same_for_any_n_jobs(model.set_params(n_estimators=2), X, y, rng.uniform(0.5, 2, 4500))


def test_calibration_is_identical_for_any_n_jobs(training_data):
    X, signal, weights = training_data
    assert_same_for_any_n_jobs(
        AdaBoostClassifier(Tree(9), n_estimators=4, random_state=0), X, signal > 0, weights
    )


def test_concurrent_fits_equal_a_serial_fit(training_data):
    X, signal, _ = training_data

    def fit(n_jobs):
        model, y = create_model_and_target(Tree(4), signal, 2)
        return serialize_model(model.set_params(n_jobs=n_jobs).fit(X, y), X)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit, [2, 2])) == [fit(1)] * 2
