"""`predict_interval`, and AutoBoost's monotonic constraints."""

import pickle

import numpy as np
import pytest

import stagewise
from stagewise import AutoBoostClassifier, AutoBoostRegressor


def make_data(seed, row_count):
    """Return X, and a target whose skewed noise grows with the prediction and with an unrelated feature."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(row_count, 3))
    return X, 10 * X[:, 0] + (0.2 + X[:, 0]) * np.where(X[:, 1] > 0.5, 3, 1) * (
        rng.exponential(size=row_count) - 1
    )


@pytest.fixture(scope="module")
def model():
    return AutoBoostRegressor(cv=2, derive=None, random_state=0).fit(*make_data(0, 2500))


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_coverage_holds_overall_and_in_regions_of_different_noise(model, coverage):
    X, y = make_data(1, 20_000)
    lower, upper = model.predict_interval(X, coverage).T
    is_covered = (lower <= y) & (y <= upper)
    assert is_covered.mean() == pytest.approx(coverage, abs=0.03)
    for region in X[:, 0] > 0.5, X[:, 1] > 0.5:
        assert is_covered[region].mean() == pytest.approx(coverage, abs=0.08)
        assert (upper - lower)[region].mean() > 1.5 * (upper - lower)[~region].mean()


def test_intervals_survive_saving_and_pickling(model, tmp_path):
    X, _ = make_data(1, 50)
    model.save(tmp_path / "model")
    for restored in stagewise.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(restored.predict_interval(X), model.predict_interval(X))


def test_unsupported_intervals_are_rejected(model):
    X, _ = make_data(1, 5)
    with pytest.raises(ValueError, match="coverage must be a number in"):
        model.predict_interval(X, 90)
    with pytest.raises(ValueError, match=r"this model's 2,500, which support up to 0.9992"):
        model.predict_interval(X, 0.9999)
    with pytest.raises(ValueError, match="truncated"):
        model.truncated(2).predict_interval(X)


def test_constant_target_gives_intervals_of_zero_width():
    X, _ = make_data(0, 400)
    bounds = AutoBoostRegressor(cv=2).fit(X, np.full(400, 7.0)).predict_interval(X)
    np.testing.assert_allclose(bounds, 7.0)


@pytest.mark.parametrize("estimator", [AutoBoostRegressor, AutoBoostClassifier])
def test_monotonic_constraint_holds_where_the_data_and_a_product_violate_it(estimator):
    X = np.random.default_rng(0).normal(size=(500, 3))
    y = X[:, 0] * X[:, 1] + X[:, 1] * X[:, 2] + X[:, 0]
    model = estimator(cv=2, monotonic_cst=[1, 0, 0], random_state=0)
    model.fit(X, y if estimator is AutoBoostRegressor else y > 0)
    predict = getattr(model, "decision_function", model.predict)
    changes = predict(X + [0.5, 0, 0] * np.ones(3)) - predict(X)
    assert changes.min() >= 0 < changes.max()
