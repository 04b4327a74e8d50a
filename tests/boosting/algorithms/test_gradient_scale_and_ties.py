"""Gradient boosting is robust to the scale of the weights and targets, and to tied targets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_pinball_loss

from stagewise import GradientBoostingClassifier, GradientBoostingRegressor


@pytest.fixture
def X():
    return np.random.default_rng(0).random((500, 2))


@pytest.mark.parametrize("scale", [1e-9, 1 / 500, 1e6])
@pytest.mark.parametrize("is_uniform", [True, False])
def test_default_penalties_follow_weight_scale(X, scale, is_uniform):
    y = X[:, 0] > 0.5
    weights = np.ones(500) if is_uniform else np.random.default_rng(1).lognormal(size=500)
    weights /= np.exp(np.log(weights).mean())
    actual, expected = (
        GradientBoostingClassifier(n_estimators=20).fit(X, y, weights * s) for s in (scale, 1)
    )
    assert actual.score(X, y) > 0.99
    assert_allclose(actual.decision_function(X), expected.decision_function(X), rtol=1e-4)


def test_one_extreme_weight_does_not_stop_other_rows_from_being_learned(X):
    weights = np.random.default_rng(1).uniform(0.5, 2, 500)
    weights[0] = 1e9
    y = 10.0 * (X[:, 0] > 0.5)
    assert GradientBoostingRegressor().fit(X, y, weights).score(X, y) > 0.95


@pytest.mark.parametrize("scale", [1e-8, 1e-4, 1e5])
def test_default_penalties_follow_poisson_rate_scale(X, scale):
    y = np.exp(2 * (X[:, 0] - X[:, 0].mean()))
    actual, expected = (GradientBoostingRegressor(loss="poisson").fit(X, y * s) for s in (scale, 1))
    assert actual.score(X, y * scale) > 0.99
    assert_allclose(actual.predict(X), expected.predict(X) * scale, rtol=1e-2)


def test_default_penalties_follow_custom_hessian_scale(X):
    class ScaledSquaredError:
        def loss(self, y, scores):
            return 5e-7 * (scores - y) ** 2

        def gradient(self, y, scores):
            return 1e-6 * (scores - y)

        def hessian(self, y, scores):
            return np.full(len(y), 1e-6)

    assert GradientBoostingRegressor(loss=ScaledSquaredError()).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.99


def test_explicit_penalty_is_absolute():
    X, y, weights = [[0], [1]], [-1.0, 1.0], [0.25, 0.25]
    model = GradientBoostingRegressor(
        n_estimators=1, learning_rate=1, l2_regularization=0.75, min_child_weight=0
    )
    assert_allclose(model.fit(X, y, weights).predict(X), [-0.25, 0.25])  # G / (H + λ)


@pytest.mark.parametrize(
    ("levels", "parameters"),
    [
        ([0, 0, 10], {"loss": "absolute_error"}),
        ([0, 5, 10], {"loss": "quantile", "alpha": 0.1}),
        ([0, 5, 10], {"loss": "quantile", "alpha": 0.9}),
        ([3, 0, 7, 1, 9], {"loss": "quantile", "alpha": 0.05}),
        ([0] * 19 + [10], {"loss": "huber"}),
    ],
)
def test_tied_targets_are_learned(levels, parameters):
    groups = np.arange(900) % len(levels)
    model = GradientBoostingRegressor(**parameters).fit(groups[:, None], np.array(levels, float)[groups])
    assert model.predict(np.arange(len(levels))[:, None]) == pytest.approx(levels, abs=0.1)


def test_median_of_zero_inflated_target_is_near_optimal():
    rng = np.random.default_rng(0)
    X = rng.random((4000, 2))
    y = (rng.random(4000) < X[:, 0]) * 10 * X[:, 1]
    predicted = GradientBoostingRegressor(loss="absolute_error").fit(X[:2000], y[:2000]).predict(X[2000:])
    true_median = (X[2000:, 0] > 0.5) * 10 * X[2000:, 1]
    assert mean_pinball_loss(y[2000:], predicted) < 1.25 * mean_pinball_loss(y[2000:], true_median)


@pytest.mark.parametrize("parameter", ["min_child_weight", "min_split_gain", "l1_regularization"])
def test_fit_without_splits_names_the_penalty(X, parameter):
    with pytest.warns(ConvergenceWarning, match=f"No tree has a split.*{parameter}=1000"):
        GradientBoostingClassifier(n_estimators=3, **{parameter: 1000}).fit(X, X[:, 0] > 0.5)
