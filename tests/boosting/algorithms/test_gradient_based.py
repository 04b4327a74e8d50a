"""The gradient-based algorithms, compared with NumPy reference implementations of their papers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge

from stagewise import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    LogitBoostClassifier,
)


def find_best_split(X, sums, weights, l2=0.0):
    """Return the row masks of the two leaves of the stump that maximises Σ G² / (H + λ)."""
    left_masks = np.concatenate([x <= np.unique(x)[:-1, None] for x in X.T])
    gains = sum((mask @ sums) ** 2 / (mask @ weights + l2) for mask in (left_masks, ~left_masks))
    return left_masks[gains.argmax()], ~left_masks[gains.argmax()]


def predict_stump(X, z, weights):
    return sum(
        mask * np.average(z, weights=weights * mask) for mask in find_best_split(X, z * weights, weights)
    )


def test_l2_boosting_matches_li_hang_example():
    X, y = np.arange(1.0, 11)[:, None], [5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05]
    model = L2BoostRegressor(n_estimators=6, learning_rate=1, init="zero").fit(X, y)
    losses = [1.930008, 0.800675, 0.478008, 0.305559, 0.228915, 0.172178]
    assert [estimator.tree_.threshold[0] for estimator in model.estimators_] == [6.5, 3.5, 6.5, 4.5, 6.5, 2.5]
    assert_allclose([((stage - y) ** 2).sum() for stage in model.staged_predict(X)], losses, atol=1e-6)
    assert_allclose(model.history_["loss"] * len(y), losses, atol=1e-6)


def test_l2_boosting_fits_the_residuals(make_regression_data):
    X, y, weights = make_regression_data(100)
    scores = np.full(len(y), np.average(y, weights=weights))
    for stage in L2BoostRegressor(n_estimators=10, learning_rate=0.4).fit(X, y, weights).staged_predict(X):
        scores += 0.4 * predict_stump(X, y - scores, weights)
        assert_allclose(stage, scores)


def compute_working_response(target, p):
    return np.clip((target - p) / (p * (1 - p)), -4, 4)


def test_binary_logitboost_matches_reference(make_classification_data):
    X, y, weights = make_classification_data(2, 100)
    p, scores = np.full(len(y), 0.5), 0
    for stage in LogitBoostClassifier(n_estimators=12).fit(X, y, weights).staged_predict_proba(X):
        scores += predict_stump(X, compute_working_response(y, p), weights * p * (1 - p)) / 2
        p = np.exp(scores) / (np.exp(scores) + np.exp(-scores))
        assert_allclose(stage[:, 1], p)


def test_multiclass_logitboost_matches_reference(make_classification_data):
    X, y, weights = make_classification_data(4, 100)
    p, scores = np.full((4, len(y)), 1 / 4), 0
    for stage in LogitBoostClassifier(n_estimators=6).fit(X, y, weights).staged_predict_proba(X):
        f = np.array(
            [
                predict_stump(X, compute_working_response(y == k, p[k]), weights * p[k] * (1 - p[k]))
                for k in range(4)
            ]
        )
        scores += 3 / 4 * (f - f.mean(axis=0))
        p = softmax(scores, axis=0)
        assert_allclose(stage, p.T)


@pytest.mark.parametrize("method", ["gradient", "newton"])
def test_log_loss_boosting_matches_reference(make_classification_data, method):
    X, y, weights = make_classification_data(2, 100)
    l2 = 2.0 if method == "newton" else 0.0
    model = GradientBoostingClassifier(method=method, n_estimators=10, learning_rate=0.5, max_depth=1)
    model.set_params(l2_regularization=l2, min_child_weight=0).fit(X, y, weights)
    scores = np.full(len(y), np.log((weights @ y) / (weights @ (1 - y))))
    for stage, loss in zip(model.staged_decision_function(X), model.history_["loss"], strict=True):
        p = expit(scores)
        g, h = weights * (y - p), weights * p * (1 - p)
        for mask in find_best_split(X, g, h if method == "newton" else weights, l2):
            scores[mask] += 0.5 * g[mask].sum() / (h[mask].sum() + l2)
        assert_allclose(stage, scores)
        assert_allclose(loss, np.average(np.logaddexp(0, scores) - y * scores, weights=weights))


@pytest.mark.parametrize("method", ["gradient", "newton"])
def test_poisson_leaf_values_match_reference(make_regression_data, method):
    X, y, weights = make_regression_data(100)
    model = GradientBoostingRegressor(method=method, loss="poisson", n_estimators=8, max_depth=1)
    mean = np.full(len(y), np.average(y, weights=weights))
    for stage in model.fit(X, y, weights).staged_predict(X):
        g, h = weights * (y - mean), weights * mean
        for mask in find_best_split(X, g, h, 1.0) if method == "newton" else find_best_split(X, g, weights):
            exact, newton_step = np.log((weights * y)[mask].sum() / h[mask].sum()), g @ mask / (h @ mask + 1)
            mean[mask] *= np.exp(0.1 * (newton_step if method == "newton" else exact))
        assert_allclose(stage, mean)


def test_newton_fits_sklearn_regressor_to_newton_steps(make_classification_data):
    X, y, _ = make_classification_data()
    scores = np.full(len(y), np.log(y.mean() / (1 - y.mean())))
    for stage in GradientBoostingClassifier(Ridge(), n_estimators=4).fit(X, y).staged_decision_function(X):
        p = expit(scores)
        h = p * (1 - p)
        scores += 0.1 * Ridge().fit(X, (y - p) / h, h / h.mean()).predict(X)
        assert_allclose(stage, scores)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
@pytest.mark.parametrize("scale", [1.0, 1e-40, 1e40])
def test_line_search_scales_estimator_without_leaves(make_regression_data, loss, scale):
    X, y, _ = make_regression_data(101)
    residuals = y - np.median(y)
    delta = np.quantile(np.abs(residuals), 0.5, method="inverted_cdf")
    gradients = residuals.clip(-delta, delta) if loss == "huber" else np.where(residuals < 0, -1, 1)
    direction = Ridge().fit(X, gradients).predict(X)

    def compute_total_loss(length):
        errors = np.abs(residuals - length * direction)
        return (
            np.where(errors < delta, errors**2 / 2, delta * (errors - delta / 2))
            if loss == "huber"
            else errors
        ).sum()

    model = GradientBoostingRegressor(Ridge(), loss=loss, alpha=0.5, n_estimators=1, learning_rate=1)
    actual = model.fit(X, y * scale).predict(X) / scale
    assert_allclose(actual, np.median(y) + minimize_scalar(compute_total_loss).x * direction, rtol=1e-6)
