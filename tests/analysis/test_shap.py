"""SHAP values, compared with the scores, brute force and the shap package."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.naive_bayes import GaussianNB

import stagewise
from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    Linear,
    LogitBoostClassifier,
    Tree,
    shap_values,
)
from stagewise.analysis import tree_shap


def make_mixed_frame(n_classes, n_rows=300):
    X, y = make_classification(n_rows, 5, n_informative=4, n_redundant=0, n_classes=n_classes, random_state=0)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    frame = pd.DataFrame(X, columns=list("abcde"))
    frame["a"] = [None if x != x else "pqrstuv"[int(x * 2) % 7] for x in X[:, 0]]
    return frame, y


def sum_contributions(explanation):
    return explanation.values.sum(axis=1) + explanation.base_values


CLASSIFIERS = [
    *(AdaBoostClassifier(Tree(4), algorithm=name) for name in ("SAMME", "SAMME.R", "gentle", "MH")),
    AdaBoostClassifier(Tree(None, min_samples_leaf=3, splitter="random")),
    LogitBoostClassifier([Tree(1), Linear()]),
    GradientBoostingClassifier(subsample=0.5, min_split_gain=2.0),
]


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_values_sum_to_decision_function(model, n_classes):
    X, y = make_mixed_frame(n_classes)
    model.set_params(n_estimators=12, random_state=0).fit(X, y)
    explanation = shap_values(model, X)
    assert explanation.values.shape == (300, 5, 4)[: 2 + (n_classes > 2)]
    assert explanation.feature_names == list("abcde")
    np.testing.assert_allclose(sum_contributions(explanation), model.decision_function(X), rtol=0, atol=1e-11)
    np.testing.assert_allclose(explanation.base_values[0], model.decision_function(X).mean(axis=0), atol=1e-9)


def test_base_value_uses_sample_weights():
    X, y = make_mixed_frame(2)
    weights = np.random.default_rng(1).integers(0, 5, len(y))
    model = AdaBoostClassifier(Tree(3), n_estimators=20).fit(X, y, weights)
    expected = np.average(model.decision_function(X), weights=weights)
    assert shap_values(model, X[:1]).base_values == pytest.approx([expected], abs=1e-9)


def test_values_sum_to_regression_and_multilabel_scores():
    X, y = make_mixed_frame(4)
    for loss, link in [("squared_error", lambda x: x), ("poisson", np.log)]:
        model = GradientBoostingRegressor(loss=loss, n_estimators=10).fit(X, y)
        np.testing.assert_allclose(
            sum_contributions(shap_values(model, X)), link(model.predict(X)), atol=1e-11
        )
    model = AdaBoostClassifier(Tree(2), algorithm="MH").fit(X, np.c_[y % 2, y // 2])
    np.testing.assert_allclose(
        sum_contributions(shap_values(model, X)), model.decision_function(X), atol=1e-11
    )


def test_deep_tree_loses_no_precision():
    X, y = np.eye(120), np.arange(120.0) ** 2
    model = L2BoostRegressor(Tree(None), n_estimators=1).fit(X, y)
    rows = np.vstack([X[:5], np.zeros(120), np.ones(120)])
    np.testing.assert_allclose(sum_contributions(shap_values(model, rows)), model.predict(rows), rtol=1e-10)


def test_sparse_and_dense_input_give_equal_values():
    X = sparse.random(300, 12, density=0.3, format="csr", random_state=0)
    model = L2BoostRegressor(Tree(3), n_estimators=10).fit(X, X @ np.arange(12))
    np.testing.assert_array_equal(shap_values(model, X).values, shap_values(model, X.toarray()).values)


def test_model_without_splits_has_zero_values():
    model = L2BoostRegressor(n_estimators=2).fit(np.ones((5, 2)), np.arange(5.0))
    explanation = shap_values(model, [[1, 1]])
    assert (explanation.values.tolist(), explanation.base_values.tolist()) == ([[0, 0]], [pytest.approx(2)])


def compute_expectation(tree, x, known, node=0):
    """Return the mean output at ``x``, with features outside ``known`` averaged by cover."""
    split = tree.nodes[node]
    if split["feature"] < 0:
        return tree.values[node, 0]
    left, value = split["left"], x[split["feature"]]
    if split["feature"] not in known:
        sides = (
            tree.nodes[side]["cover"] * compute_expectation(tree, x, known, side) for side in (left, left + 1)
        )
        return sum(sides) / split["cover"]
    if value != value:
        goes_left = split["missing_left"]
    elif split["category_set"] >= 0:
        goes_left = int(tree.category_sets[split["category_set"], int(value) // 64]) >> int(value) % 64 & 1
    else:
        goes_left = value <= split["threshold"]
    return compute_expectation(tree, x, known, left + (not goes_left))


def test_values_match_brute_force_with_categories():
    X, y = make_mixed_frame(4)
    model = L2BoostRegressor(Tree(6), n_estimators=3).fit(X, y)
    assert any(len(term.member.category_sets) for term in model.ensemble_.terms)
    explanation = shap_values(model, X[:8])
    for x, actual in zip(explanation.data, explanation.values, strict=True):
        coalition_values = {
            frozenset(known): sum(
                t.step * compute_expectation(t.member, x, known) for t in model.ensemble_.terms
            )
            for size in range(6)
            for known in combinations(range(5), size)
        }
        expected = [
            sum(
                (coalition_values[s | {j}] - coalition_values[s]) / (5 * math.comb(4, len(s)))
                for s in coalition_values
                if j not in s
            )
            for j in range(5)
        ]
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_values_match_shap_package(n_classes):
    shap = pytest.importorskip("shap")
    from benchmarks.explanations import create_shap_explainer

    X, y = make_mixed_frame(n_classes)
    X = X.drop(columns="a").to_numpy().astype(np.float32).astype(np.float64)
    model = AdaBoostClassifier(Tree(5), n_estimators=15).fit(X, y)
    explanation = shap_values(model, X)
    expected = create_shap_explainer(model).shap_values(X, check_additivity=False)
    np.testing.assert_allclose(explanation.values, expected, atol=1e-9)
    assert shap.Explanation(**vars(explanation))[0].values.shape == expected[0].shape


@pytest.fixture
def leaf_groups(monkeypatch):
    """The `LeafGroups` of each task that looks values up by pattern, which small models then do too."""
    calls, add_pattern_values = [], tree_shap.add_pattern_values

    def record_groups(trees, groups, *arguments):
        calls.append(groups)
        add_pattern_values(trees, groups, *arguments)

    monkeypatch.setattr(tree_shap, "add_pattern_values", record_groups)
    monkeypatch.setattr(tree_shap, "_MIN_PATTERN_NODES", 1)
    return calls


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("model", CLASSIFIERS, ids=repr)
def test_pattern_lookup_matches_traversal_of_each_row(model, n_classes, leaf_groups):
    X, y = make_mixed_frame(n_classes, 2101)
    X["b"], X["c"] = X["b"].fillna(0), X["c"].round()
    model.set_params(n_estimators=4, random_state=0).fit(X[:600], y[:600])
    expected = np.concatenate([shap_values(model, rows).values for rows in (X[:1000], X[1000:])])
    assert not leaf_groups
    explanation = shap_values(model, X)
    assert leaf_groups
    np.testing.assert_allclose(explanation.values, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(sum_contributions(explanation), model.decision_function(X), rtol=0, atol=1e-11)


def test_pattern_lookup_is_exact_for_thresholds_sparse_input_and_any_thread_count(leaf_groups, monkeypatch):
    monkeypatch.setattr(tree_shap, "MAX_PATTERN_ROWS", 2500)
    random = np.random.default_rng(0)
    X = 2.0 * random.integers(-3, 4, (800, 9))
    model = L2BoostRegressor(Tree(None), n_estimators=2, n_jobs=1).fit(X, random.normal(size=800))
    rows = random.integers(-7, 8, (5003, 9)).astype(float)  # the odd values equal thresholds
    rows[-40:, ::2] = np.nan  # in the last task only
    values = shap_values(model, rows).values
    assert len(leaf_groups) == 3
    assert len(leaf_groups[0].trees) > 2
    assert leaf_groups[0].is_remaining.any()
    np.testing.assert_allclose(values[-1000:], shap_values(model, rows[-1000:]).values, rtol=0, atol=1e-13)
    np.testing.assert_array_equal(shap_values(model, sparse.csr_array(rows)).values, values)
    np.testing.assert_array_equal(shap_values(model.set_params(n_jobs=4), rows).values, values)


def test_unsupported_models_raise_descriptive_errors():
    X, y = make_classification(60, random_state=0)
    with pytest.raises(ValueError, match="weighted median"):
        shap_values(AdaBoostRegressor(n_estimators=2).fit(X, X[:, 0]), X)
    with pytest.raises(ValueError, match="GaussianNB"):
        shap_values(AdaBoostClassifier(GaussianNB(), n_estimators=2).fit(X, y), X)
    with pytest.raises(NotFittedError):
        shap_values(stagewise.AdaBoostClassifier(), X)
    with pytest.raises(TypeError, match="GaussianNB"):
        shap_values(GaussianNB().fit(X, y), X)
