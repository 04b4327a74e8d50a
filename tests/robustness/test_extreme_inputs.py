"""Extreme input gives finite results, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier

from stagewise import AdaBoostClassifier, GradientBoostingClassifier, Tree

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)


@pytest.mark.exclude_models("auto")
@pytest.mark.parametrize("separable", [True, False], ids=["separable", "noise"])
def test_ten_thousand_rounds_give_finite_outputs(model, predict_outputs, separable):
    random = np.random.default_rng(0)
    X = random.normal(size=(60, 3))
    y = (X.sum(axis=1) > 0 if separable else random.random(60) < 0.5) + 0
    actual = predict_outputs(model.set_params(n_estimators=10_000).fit(X, y), np.vstack([X, -X]))
    assert np.isfinite(actual).all()
    if is_classifier(model):
        assert np.isfinite(model.predict_log_proba(X)).all()
        assert model.score(X, y) == 1


@pytest.mark.parametrize("exponents", [(-300, 300), (-300, -299), (299, 300)], ids=str)
def test_extreme_weights_give_finite_outputs(model, make_data, predict_outputs, exponents):
    X, y, _ = make_data(1, 60)
    weights = 10 ** np.random.default_rng(0).uniform(*exponents, len(y))
    assert np.isfinite(predict_outputs(model.fit(X, y, weights), X)).all()


def test_infinite_feature_value_is_rejected(model, make_data):
    X, y, _ = make_data()
    X[7, 2] = -np.inf
    with pytest.raises(ValueError, match="infinity"):
        model.fit(X, y)


@pytest.mark.exclude_models("linear")
def test_extreme_feature_values_can_be_split(model, predict_outputs):
    largest = np.finfo(float).max
    X = np.repeat([-largest, -5e-324, 5e-324, largest / 2, largest], 12)[:, None]
    y = np.repeat([1, 1, 0, 0, 1], 12)
    actual = predict_outputs(model.fit(X, y), X).reshape(len(y), -1)[:, -1]
    assert actual[y == 1].min() > actual[y == 0].max()


@pytest.mark.exclude_models("auto")
def test_constant_and_empty_columns_are_ignored(model, make_data, predict_outputs):
    X, y, _ = make_data(1)
    padded = np.column_stack([np.full(len(y), np.nan), np.full(len(y), 3.0), np.zeros(len(y)), X])
    expected = model.fit(X, y).predict(X)
    np.testing.assert_allclose(model.fit(padded, y).predict(padded), expected)
    assert not model.feature_importances_[:3].any()


@pytest.mark.parametrize("value", [np.nan, 0.0, 3.0, "word"])
def test_constant_features_give_constant_prediction(model, predict_outputs, value):
    X, y = pd.DataFrame({"a": [value] * 30, "b": [value] * 30}), np.arange(30) % 3 // 2
    actual = predict_outputs(model.fit(X, y), X)
    assert np.isfinite(actual).all()
    assert (actual == actual[0]).all()


@pytest.mark.parametrize("n_rows", [1, 2, 25])
def test_constant_target_is_predicted(model, make_data, n_rows):
    X = make_data()[0]
    np.testing.assert_allclose(model.fit(X[:n_rows], np.full(n_rows, 4)).predict(X), 4)


def test_empty_input_is_rejected(model):
    with pytest.raises(ValueError, match="0 sample"):
        model.fit(np.empty((0, 3)), [])
    with pytest.raises(ValueError, match="0 feature"):
        model.fit(np.empty((3, 0)), [0, 1, 0])


def test_thousands_of_categories_give_finite_outputs(model, predict_outputs):
    codes = np.arange(6000) % 3000
    X = pd.DataFrame({"code": [f"c{code}" for code in codes], "size": codes % 7})
    assert np.isfinite(predict_outputs(model.fit(X, (codes % 7 > 4) + 0), X)).all()


@pytest.mark.parametrize(
    "estimator",
    [AdaBoostClassifier(Tree(12), n_estimators=2), GradientBoostingClassifier(n_estimators=1)],
    ids=str,
)
def test_thousands_of_classes_give_normalized_probabilities(estimator):
    y = np.arange(6000) % 2000
    probabilities = estimator.fit(np.column_stack([y // 45, y % 45]), y).predict_proba([[0, 0], [3, 9]])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


@pytest.mark.exclude_models("r2", "l2", "linear", "squared", "poisson", "quantile", "huber", "auto regressor")
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.arange(500), "an id"),
        (np.arange(100_000).astype(str), "an id"),
        (np.arange(200_000) % 5000, "a measurement"),
        (np.linspace(0, 1, 100_000), "continuous"),
    ],
    ids=["few ids", "text ids", "integer measurements", "fractions"],
)
def test_identifier_or_measurement_is_rejected_as_class_target(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.zeros((len(y), 1)), y)
