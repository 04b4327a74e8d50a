"""Estimators pass through ``skops.io``, which is MLflow's default serializer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge
from sklearn.tree import ExtraTreeClassifier

import stagewise
from stagewise import AdaBoostClassifier, AdaBoostRegressor, L2BoostRegressor, Linear, Tree

skops = pytest.importorskip("skops.io")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

random = np.random.default_rng(0)
NUMERIC = random.normal(size=(120, 3))
FRAME = pd.DataFrame(NUMERIC, columns=list("abc")).assign(
    colour=random.choice(list("rgb"), 120),
    day=pd.date_range("2020-01-01", periods=120),
    flag=NUMERIC[:, 2] > 0,
)
TARGET = NUMERIC[:, 0] + (FRAME["colour"] == "g").to_numpy() + random.random(120)
LABELS = np.array(["low", "middle", "high"], object)[np.digitize(TARGET, [0.5, 1.5])]
NAMES = [name for name in stagewise.__all__ if name.endswith(("Classifier", "Regressor"))]


def round_trip(model):
    data = skops.dumps(model)
    untrusted = skops.get_untrusted_types(data=data)
    return skops.loads(data, trusted=untrusted), [name.rpartition(".")[2] for name in untrusted]


def assert_same_predictions(actual, expected, X):
    for method in ["predict", "predict_proba"] if is_classifier(expected) else ["predict"]:
        assert_array_equal(getattr(actual, method)(X), getattr(expected, method)(X))


@pytest.mark.parametrize("name", NAMES)
def test_only_estimator_class_needs_trust(name):
    model = getattr(stagewise, name)(random_state=0)
    unfitted, untrusted = round_trip(model)
    assert (unfitted.get_params(), untrusted) == (model.get_params(), [name])
    model.fit(FRAME, LABELS if is_classifier(model) else TARGET)
    for _ in range(2):  # the second pass follows the calls that fill the model's caches
        loaded, untrusted = round_trip(model)
        assert untrusted == [name]
        assert_same_predictions(loaded, model, FRAME)
        assert repr(loaded.estimator_) == repr(model.estimator_)
        assert len(loaded.estimators_) == len(model.estimators_)


@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(ExtraTreeClassifier(max_depth=2), class_weight={"low": 2}),
        AdaBoostClassifier([Tree(2), Linear()], algorithm="gentle"),
        AdaBoostRegressor(Ridge()),
        L2BoostRegressor(Linear()),
    ],
    ids=str,
)
def test_any_learner_predicts_and_warm_starts_after_round_trip(model):
    y = LABELS if is_classifier(model) else TARGET
    model = clone(model).set_params(n_estimators=2, warm_start=True, random_state=0).fit(NUMERIC, y)
    loaded, _ = round_trip(model)
    assert_same_predictions(loaded, model, NUMERIC)
    for estimator in loaded, model:
        estimator.set_params(n_estimators=4).fit(NUMERIC, y)
    assert_same_predictions(loaded, model, NUMERIC)


@pytest.mark.parametrize("learner", [Tree(2), Linear()])
def test_entry_of_estimators_round_trips(learner):
    estimator = L2BoostRegressor(learner, n_estimators=1).fit(FRAME, TARGET).estimators_[0]
    expected = estimator.predict(FRAME)
    assert_array_equal(round_trip(estimator)[0].predict(FRAME), expected)
