"""Columns of many categories, in every estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.metrics import r2_score

import stagewise as sw
from stagewise.boosting.category_encoding import CategoryEncoder, split_rows_by_hash
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.rule import Task
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.distributed.communicator import ParallelContext

TRAIN, TEST = slice(6000), slice(6000, None)


def make_shops(shop_count=400, effect_scale=1.5, slope_scale=0.0):
    """Return 9,000 rows, a noisy target and its expectation."""
    rng = np.random.default_rng(0)
    shops, X = rng.integers(0, shop_count, 9000), rng.normal(size=(9000, 3))
    effects, slopes = rng.normal(size=(2, shop_count))
    signal = X[:, 0] + effect_scale * effects[shops] + slope_scale * slopes[shops] * X[:, 1]
    frame = pd.DataFrame(X, columns=list("abc")).assign(shop=[f"shop {shop}" for shop in shops])
    return frame, signal + rng.normal(0, 0.5, 9000), signal


@pytest.mark.parametrize("slope_scale", [0.0, 1.0])
def test_gradient_boosting_approaches_true_model(slope_scale):
    X, y, signal = make_shops(slope_scale=slope_scale)
    model = sw.GradientBoostingRegressor().fit(X[TRAIN], y[TRAIN])
    assert model.score(X[TEST], y[TEST]) > r2_score(y[TEST], signal[TEST]) - 0.03
    assert model.feature_importances_.argmax() == 3


@pytest.mark.parametrize(
    "model",
    [
        sw.AdaBoostClassifier(),
        sw.AdaBoostClassifier(sw.Tree(3), algorithm="MH", early_stopping=True),
        sw.LogitBoostClassifier(sw.Linear()),
        sw.AdaBoostRegressor(),
        sw.L2BoostRegressor(),
    ],
    ids=repr,
)
def test_every_estimator_uses_many_categories(model):
    X, y, _ = make_shops()
    y = np.digitize(y, [-1, 1]) if is_classifier(model) else y
    with_shops, without = (
        clone(model).set_params(random_state=0).fit(table[TRAIN], y[TRAIN]).score(table[TEST], y[TEST])
        for table in (X, X.drop(columns="shop"))
    )
    assert with_shops > without + 0.2


@pytest.mark.parametrize("max_depth", [3, 8])
def test_meaningless_codes_cost_no_accuracy(max_depth):
    X, y, _ = make_shops(4000, effect_scale=0.0)
    with_codes, without = (
        sw.GradientBoostingRegressor(max_depth=max_depth)
        .fit(table[TRAIN], y[TRAIN])
        .score(table[TEST], y[TEST])
        for table in (X, X.drop(columns="shop"))
    )
    assert with_codes > without - 0.01


def test_training_values_use_neither_own_target_nor_zero_weight_rows():
    X, y, _ = make_shops()
    schema, inputs = FeatureMatrix.from_training_data(X, False)
    data, weights = TrainingData(inputs, schema, None, ParallelContext()), np.ones(len(y))
    task = Task(y, None, weights, "number", 1.0, np.random.RandomState(0), data.parallel)
    splits, is_training = split_rows_by_hash(data, y), np.arange(len(y)) < 6000
    features, values = CategoryEncoder(task, data, [3], splits, False).fit_features(weights * is_training)

    centered = pd.Series((y - y.mean()) / y.std())
    totals = centered[is_training].groupby(X.shop).agg(["sum", "count"])
    penalty = (
        totals["sum"].iloc[0] / features[0].values[schema.categories[3][totals.index[0]]]
        - totals["count"].iloc[0]
    )
    assert penalty == pytest.approx(1.25 / 2.25, rel=0.25)  # the noise variance over that between shops
    for train, validation in splits:
        totals = centered[train & is_training].groupby(X.shop).agg(["sum", "count"])
        expected = X.shop[validation].map(totals["sum"] / (totals["count"] + penalty)).fillna(0)
        np.testing.assert_allclose(values[0][validation], expected, atol=1e-9)


def test_copies_of_rows_do_not_leak_their_targets():
    X, y, _ = make_shops(3000, effect_scale=0.0)
    rows = np.tile(np.arange(3000), 3)
    model = sw.GradientBoostingRegressor().fit(X.iloc[rows], y[rows])
    expected = clone(model).fit(X.iloc[rows, :3], y[rows]).score(X.iloc[TEST, :3], y[TEST])
    assert model.score(X[TEST], y[TEST]) > expected - 0.01


def test_warm_start_equals_one_long_fit():
    X, y, _ = make_shops()
    model = sw.GradientBoostingRegressor(n_estimators=10, warm_start=True).fit(X[TRAIN], y[TRAIN])
    expected = sw.GradientBoostingRegressor(n_estimators=20).fit(X[TRAIN], y[TRAIN]).predict(X)
    np.testing.assert_array_equal(
        model.set_params(n_estimators=20).fit(X[TRAIN], y[TRAIN]).predict(X), expected
    )
    model.set_params(n_estimators=25).fit(X[TEST], y[TEST])
    np.testing.assert_array_equal(model.truncated(20).predict(X), expected)


def test_monotonic_constraint_holds_despite_slopes_by_category():
    X, y, _ = make_shops(slope_scale=1.0)
    model = sw.GradientBoostingRegressor(n_estimators=30, monotonic_cst={"b": 1}).fit(X, y)
    assert (model.predict(X.assign(b=X.b + 1)) >= model.predict(X)).all()
