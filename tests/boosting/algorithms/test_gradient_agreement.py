"""Exact gradient boosting predicts the training rows as scikit-learn and XGBoost do."""

import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose
from sklearn import ensemble

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

COMMON_PARAMETERS = {"n_estimators": 10, "learning_rate": 0.3, "max_depth": 3}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("loss", "n_classes"), [("log_loss", 2), ("log_loss", 4), ("exponential", 2)])
def test_gradient_classifier_matches_sklearn(make_classification_data, loss, n_classes, weighted):
    X, y, weights = make_classification_data(n_classes)
    # Unweighted rows share two gradients at first, so splits of small nodes would tie.
    parameters = COMMON_PARAMETERS | {"loss": loss, "max_depth": 3 if weighted else 2, "min_samples_leaf": 20}
    actual = GradientBoostingClassifier(method="gradient", max_bins=None, **parameters)
    expected = ensemble.GradientBoostingClassifier(random_state=0, **parameters)
    for model in actual, expected:
        model.fit(X, y, weights if weighted else None)
    assert_allclose(actual.decision_function(X), expected.decision_function(X), atol=1e-9)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "quantile"])
def test_gradient_regressor_matches_sklearn(make_regression_data, loss, weighted):
    X, y, weights = make_regression_data(1000)
    # These losses have only two gradients, so splits of small or nearly pure nodes would tie.
    depth = 3 if loss in ("squared_error", "huber") else 2 if weighted else 1
    parameters = COMMON_PARAMETERS | {"loss": loss, "alpha": 0.7, "max_depth": depth, "min_samples_leaf": 20}
    actual = GradientBoostingRegressor(method="gradient", max_bins=None, **parameters)
    expected = ensemble.GradientBoostingRegressor(random_state=0, **parameters)
    for model in actual, expected:
        model.fit(X, y, weights if weighted else None)
    assert_allclose(actual.predict(X), expected.predict(X), atol=1e-9)
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=1e-9)


XGBOOST_NAMES = {"l2_regularization": "lambda", "l1_regularization": "alpha", "min_split_gain": "gamma"}


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize(
    ("penalty", "missing"),
    [
        ({}, 0),
        ({}, 0.2),
        ({"l2_regularization": 20}, 0),
        ({"l1_regularization": 2}, 0),
        ({"min_split_gain": 8}, 0),
        ({"min_child_weight": 15}, 0),
        ({"l2_regularization": 0, "l1_regularization": 1, "min_split_gain": 3, "min_child_weight": 4}, 0.2),
    ],
    ids=str,
)
def test_newton_boosting_matches_xgboost_exact_method(
    make_classification_data, make_regression_data, n_classes, penalty, missing
):
    X, y, weights = make_classification_data(n_classes) if n_classes else make_regression_data()
    X[np.random.default_rng(1).random(X.shape) < missing] = np.nan
    if n_classes:
        logs = np.log(np.bincount(y, weights))
        baseline = np.diff(logs) if n_classes == 2 else logs - logs.mean()
    else:
        baseline = [np.average(y, weights=weights)]
    dmatrix = xgboost.DMatrix(X, y, weight=weights, base_margin=np.tile(baseline, (len(y), 1)), nthread=1)
    parameters = {XGBOOST_NAMES.get(name, name): value for name, value in penalty.items()}
    parameters |= {"tree_method": "exact", "max_depth": 3, "eta": 0.3, "nthread": 1}
    parameters["objective"] = {0: "reg:squarederror", 2: "binary:logistic", 3: "multi:softprob"}[n_classes]
    expected = xgboost.train(parameters | ({"num_class": 3} if n_classes == 3 else {}), dmatrix, 10)
    estimator_class = GradientBoostingClassifier if n_classes else GradientBoostingRegressor
    actual = estimator_class(max_bins=None, **COMMON_PARAMETERS, **penalty).fit(X, y, weights)
    scores = actual.decision_function(X) if n_classes else actual.predict(X)
    assert_allclose(scores, expected.predict(dmatrix, output_margin=True), atol=2e-5)
