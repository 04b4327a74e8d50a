"""Componentwise least squares, and the linear model that its terms sum to."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression

from stagewise import GradientBoostingClassifier, L2BoostRegressor, Linear, LogitBoostClassifier, Tree

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fit_linear_booster(X, y, weights=None, n_estimators=30, learning_rate=0.5):
    return L2BoostRegressor(Linear(), n_estimators=n_estimators, learning_rate=learning_rate).fit(
        X, y, weights
    )


def test_each_round_updates_best_coefficient(make_regression_data):
    X, y, weights = make_regression_data()
    model, means = fit_linear_booster(X, y, weights), np.average(X, 0, weights)
    centred, coef, target_mean = X - means, np.zeros(X.shape[1]), np.average(y, weights=weights)
    for actual, intercept in zip(model.coef_path_, model.intercept_path_, strict=True):
        residuals = y - target_mean - centred @ coef
        slopes = (weights * residuals) @ centred / (weights @ centred**2)
        best = (weights @ (residuals[:, None] - slopes * centred) ** 2).argmin()
        coef[best] += 0.5 * slopes[best]
        assert_allclose(actual, coef)
        assert_allclose(intercept, target_mean - means @ coef)
    assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_)
    assert_allclose(model.truncated(4).coef_, model.coef_path_[3])
    assert_allclose(model.feature_importances_.sum(), 1)


def test_l2_boosting_converges_to_least_squares(make_regression_data):
    X, y, weights = make_regression_data()
    model, exact = fit_linear_booster(X, y, weights, 100, 1), LinearRegression().fit(X, y, weights)
    assert_allclose(model.coef_, exact.coef_)
    assert_allclose(model.intercept_, exact.intercept_)


@pytest.mark.parametrize("method", ["gradient", "newton"])
def test_the_log_loss_converges_to_logistic_regression(make_classification_data, method):
    X, y, weights = make_classification_data()
    model = GradientBoostingClassifier(Linear(), method=method, learning_rate=1, n_estimators=200)
    exact = LogisticRegression(alpha=1e-12, tol=1e-10).fit(X, y, weights)
    assert_allclose(model.fit(X, y, weights).coef_, exact.coef_, atol=1e-5)
    assert_allclose(model.intercept_, exact.intercept_, atol=1e-5)


def test_multiclass_model_has_coefficients_per_class(make_classification_data):
    X, y, _ = make_classification_data(3)
    model = LogitBoostClassifier(Linear(), n_estimators=7).fit(X, y)
    assert model.coef_path_.shape == (7, 3, 6)
    assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, sparse.csc_matrix])
def test_missing_values_are_imputed_with_mean(make_regression_data, convert):
    X, y, weights = make_regression_data()
    X[X < 0.4], X[X > 0.9] = 0, np.nan
    filled = np.where(np.isnan(X), np.ma.average(np.ma.masked_invalid(X), 0, weights).data, X)
    assert_allclose(
        fit_linear_booster(convert(X), y, weights).predict(convert(X)),
        fit_linear_booster(filled, y, weights).predict(filled),
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (1, 2.0**31)])
def test_predictions_are_invariant_to_feature_scale_and_shift(make_regression_data, convert, scale, shift):
    X, y, _ = make_regression_data()
    transformed = convert(X * scale + shift)
    assert_allclose(
        fit_linear_booster(transformed, y).predict(transformed),
        fit_linear_booster(X, y).predict(X),
        rtol=1e-5,
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_constant_and_empty_columns_get_zero_coefficients(make_regression_data, convert):
    _, y, weights = make_regression_data(5000)
    X = convert(np.tile([0.1, 0, np.nan, 1e9 / 7], (len(y), 1)))
    model = L2BoostRegressor(Linear(), init="zero", learning_rate=1, n_estimators=3).fit(X, y, weights)
    assert_array_equal(model.coef_, 0)
    assert_allclose(model.intercept_, np.average(y, weights=weights))


def test_categories_are_one_hot_encoded(make_regression_data):
    X, y, _ = make_regression_data()
    colour = np.array(["red", "green", "blue", None])[(X[:, 3] * 3.99).astype(int)]
    frame = pd.DataFrame({"colour": colour, "size": X[:, 0]})
    encoded = np.column_stack([X[:, 0], *(colour == name for name in ("red", "green", "blue"))])
    model, expected = fit_linear_booster(frame, y), fit_linear_booster(encoded, y)
    assert_allclose(model.predict(frame), expected.predict(encoded))
    assert_allclose(model.coef_, [0, expected.coef_[0]])
    assert_allclose(
        [model.category_coef_["colour"][name] for name in ("red", "green", "blue")], expected.coef_[1:]
    )
    assert_allclose(model.predict(pd.DataFrame({"colour": ["pink"], "size": [0.0]})), model.intercept_)


def test_estimator_predictions_sum_to_model_prediction(make_regression_data):
    X, y, _ = make_regression_data()
    model = fit_linear_booster(X, y)
    assert_allclose(
        y.mean() + 0.5 * sum(estimator.predict(X) for estimator in model.estimators_), model.predict(X)
    )


def test_selector_fits_trend_with_linear_and_step_with_tree(make_regression_data):
    X, *_ = make_regression_data()
    model = L2BoostRegressor([Linear(), Tree()], n_estimators=2, learning_rate=1)
    assert model.fit(X, 10 * X[:, 0] + 2 * (X[:, 1] > 0.5)).history_["learner"].tolist() == [0, 1]
    assert not hasattr(model, "coef_")
    assert not hasattr(L2BoostRegressor(Linear()), "coef_")
