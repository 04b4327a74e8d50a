"""SAMME and AdaBoost.R2 give scikit-learn's trees, errors and estimator weights in every round."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from stagewise import AdaBoostClassifier, AdaBoostRegressor

LOSSES = {"linear": lambda e: e, "square": lambda e: e**2, "exponential": lambda e: 1 - np.exp(-e)}
TREE_PARAMETERS = [
    {"max_depth": 6, "min_samples_leaf": 11},
    {"max_depth": 6, "min_samples_leaf": 0.04},
    {"max_depth": 6, "min_samples_split": 50},
    {"max_depth": 6, "min_samples_split": 0.2},
    {"max_depth": 6, "min_weight_fraction_leaf": 0.05},
    {"max_depth": 5, "min_impurity_decrease": 0.004},
    {"max_leaf_nodes": 2},
    {"max_leaf_nodes": 13},
    {"max_leaf_nodes": 7, "max_depth": 3},
]


def assert_same_rounds(actual, expected, X):
    assert len(actual) == len(expected) > 1
    assert_allclose(actual.estimator_errors_, expected.estimator_errors_, rtol=1e-8)
    assert_allclose(actual.estimator_weights_, expected.estimator_weights_, rtol=1e-8)
    for actual_item, expected_item in zip(actual.staged_predict(X), expected.staged_predict(X), strict=True):
        assert_allclose(actual_item, expected_item, rtol=1e-9)


def fit_both_classifiers(tree, X, y, weights, **parameters):
    parameters = {"n_estimators": 8, "random_state": 0} | parameters
    actual = AdaBoostClassifier(tree, probability="sklearn", **parameters).fit(X, y, weights)
    return actual, ensemble.AdaBoostClassifier(tree, **parameters).fit(X, y, weights)


@pytest.mark.parametrize("depth", range(1, 9))
@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_classifier_agrees_at_each_depth(make_classification_data, n_classes, criterion, depth):
    X, y, weights = make_classification_data(n_classes, 900)
    tree = DecisionTreeClassifier(max_depth=depth, criterion=criterion)
    assert_same_rounds(*fit_both_classifiers(tree, X, y, weights), X)


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize(("n_classes", "depth"), [(2, 1), (2, 8), (4, 4)])
def test_classifier_agrees_on_sparse_input(make_classification_data, layout, n_classes, depth):
    X, y, weights = make_classification_data(n_classes, 900, 10)
    X = layout(X * (np.random.default_rng(0).random(X.shape) < np.geomspace(0.01, 0.8, 10)))
    assert_same_rounds(*fit_both_classifiers(DecisionTreeClassifier(max_depth=depth), X, y, weights), X)


@pytest.mark.parametrize("tree_parameters", TREE_PARAMETERS, ids=str)
@pytest.mark.parametrize(("n_classes", "criterion"), [(2, "gini"), (4, "entropy")])
def test_classifier_agrees_with_tree_parameters(
    make_classification_data, tree_parameters, n_classes, criterion
):
    X, y, weights = make_classification_data(n_classes)
    actual, expected = fit_both_classifiers(
        DecisionTreeClassifier(criterion=criterion, **tree_parameters), X, y, weights
    )
    assert_same_rounds(actual, expected, X)
    # Rounding makes scikit-learn split some pure nodes, which changes no prediction.
    n_splits = [np.sum((tree.tree_.feature >= 0) & (tree.tree_.impurity > 1e-12)) for tree in expected]
    assert [tree.get_n_leaves() - 1 for tree in actual] == n_splits


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("weighting", ["none", "random", "some zero"])
@pytest.mark.parametrize("rate", [0.3, 1.0, 1.5])
def test_stumps_agree_in_every_output_on_new_rows(make_classification_data, n_classes, weighting, rate):
    X, y, weights = make_classification_data(n_classes, 600)
    weights = {"none": None, "random": weights, "some zero": weights * (weights > 0.9)}[weighting]
    actual, expected = fit_both_classifiers(None, X, y, weights, n_estimators=20, learning_rate=rate)
    X_new, y_new, _ = make_classification_data(n_classes, 100, seed=1)
    assert_same_rounds(actual, expected, X_new)
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        assert_allclose(getattr(actual, method)(X_new), getattr(expected, method)(X_new), atol=1e-9)
    for method in ("staged_decision_function", "staged_predict_proba"):
        assert_allclose(
            list(getattr(actual, method)(X_new)), list(getattr(expected, method)(X_new)), atol=1e-9
        )
    assert list(actual.staged_score(X_new, y_new)) == list(expected.staged_score(X_new, y_new))
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-9)
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert (actual_item.tree_.feature[0], actual_item.tree_.threshold[0]) == (
            expected_item.tree_.feature[0],
            expected_item.tree_.threshold[0],
        )
        assert_allclose(actual_item.tree_.value, expected_item.tree_.value, atol=1e-9)
        assert_allclose(actual_item.tree_.impurity, expected_item.tree_.impurity, atol=1e-9)


def test_node_weights_have_sklearn_scale(make_classification_data):
    for actual_item, expected_item in zip(
        *fit_both_classifiers(None, *make_classification_data()), strict=True
    ):
        assert_allclose(
            actual_item.tree_.weighted_n_node_samples, expected_item.tree_.weighted_n_node_samples
        )


def test_classifier_agrees_after_many_rounds(make_classification_data):
    X, y, weights = make_classification_data(3, 300)
    assert_same_rounds(
        *fit_both_classifiers(DecisionTreeClassifier(max_depth=2), X, y, weights, n_estimators=300), X
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("weighting", ["none", "random", "some zero"])
@pytest.mark.parametrize(("layout", "rate"), [(np.asarray, 1.0), (sparse.csr_array, 0.4)])
def test_r2_stumps_agree_in_every_round(make_regression_data, loss, weighting, layout, rate):
    X, y, weights = make_regression_data()
    X = layout(X * (X > 0.3))
    weights = {"none": None, "random": weights, "some zero": weights * (weights > 0.9)}[weighting]
    parameters = {"n_estimators": 10, "loss": loss, "learning_rate": rate, "random_state": 3}
    actual = AdaBoostRegressor(DecisionTreeRegressor(max_depth=1), **parameters).fit(X, y, weights)
    if weighting == "some zero":  # a row of zero weight counts as removed, unlike in scikit-learn
        X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    expected = ensemble.AdaBoostRegressor(DecisionTreeRegressor(max_depth=1), **parameters).fit(X, y, weights)
    assert_same_rounds(actual, expected, X)
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-9)


@pytest.mark.parametrize(
    "tree_parameters", [{"max_depth": depth} for depth in range(2, 9)] + TREE_PARAMETERS, ids=str
)
@pytest.mark.parametrize(("layout", "loss"), [(np.asarray, "linear"), (sparse.csr_array, "square")])
def test_r2_trees_agree_on_bootstrap_samples(make_regression_data, tree_parameters, layout, loss):
    X, y, weights = make_regression_data()
    X, tree = layout(X * (X > 0.3)), DecisionTreeRegressor(**tree_parameters)
    model = AdaBoostRegressor(tree, n_estimators=5, loss=loss, random_state=0).fit(X, y, weights)
    random, weights = np.random.RandomState(0), weights / weights.sum()
    for estimator, vote in zip(model, model.estimator_weights_, strict=True):
        tree.set_params(random_state=random.randint(2**31 - 1))
        indices = random.choice(len(y), len(y), p=weights)
        assert_allclose(
            estimator.predict(X[indices]), tree.fit(X[indices], y[indices]).predict(X[indices]), rtol=1e-9
        )
        errors = np.abs(estimator.predict(X) - y)
        losses = LOSSES[loss](errors / errors.max())
        beta = (weights @ losses) / (1 - weights @ losses)
        assert vote == pytest.approx(-np.log(beta))
        weights = weights * beta ** (1 - losses)
        weights /= weights.sum()


def insert_missing_values(X, y):
    probability = np.where(y > np.median(y), 0.3, 0.1)[:, None] * (np.arange(X.shape[1]) % 3 > 0)
    return np.where(np.random.default_rng(0).random(X.shape) < probability, np.nan, X)


@pytest.mark.parametrize("depth", [1, 3, 6])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_missing_values_match_sklearn_classification_tree(make_classification_data, depth, n_classes):
    X, y, weights = make_classification_data(n_classes, 900)
    X, tree = insert_missing_values(X, y), DecisionTreeClassifier(max_depth=depth, random_state=0)
    estimator = AdaBoostClassifier(tree, n_estimators=1).fit(X, y, weights)[0]
    assert_allclose(estimator.predict_proba(X), tree.fit(X, y, weights).predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_missing_values_match_sklearn_regression_tree(make_regression_data, depth):
    X, y, _ = make_regression_data(900)
    X, tree = insert_missing_values(X, y), DecisionTreeRegressor(max_depth=depth, random_state=0)
    estimator = AdaBoostRegressor(tree, n_estimators=1, random_state=0).fit(X, y)[0]
    random = np.random.RandomState(0)
    random.randint(2**31 - 1)
    indices = random.choice(len(y), len(y), p=np.full(len(y), 1 / len(y)))
    assert_allclose(estimator.predict(X[indices]), tree.fit(X[indices], y[indices]).predict(X[indices]))


def test_unseen_missing_values_go_to_larger_child(make_classification_data):
    X, y, weights = make_classification_data(3)
    tree = DecisionTreeClassifier(max_depth=3, min_samples_leaf=15, random_state=0)
    model = AdaBoostClassifier(tree, n_estimators=1).fit(X, y, weights)
    assert_array_equal(
        model.predict(insert_missing_values(X, y)),
        tree.fit(X, y, weights).predict(insert_missing_values(X, y)),
    )
