"""GAMBoost's fit: accuracy, the selection of pairs, constraints, weights and groups."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.callback import FitCallback
from sklearn.metrics import log_loss, r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from stagewise import GAMBoostClassifier, GAMBoostRegressor


def get_expected_failures(estimator):
    reason = "bags are drawn from rows, and the penalties count weights relative to their mean"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@parametrize_with_checks(
    [GAMBoostClassifier(interactions=1), GAMBoostRegressor(interactions=1)],
    expected_failed_checks=get_expected_failures,
)
def test_sklearn_estimator_checks_pass(estimator, check, monkeypatch, request):
    if "check_regressors_train" not in request.node.name:  # the others fit hundreds of models of any accuracy
        monkeypatch.setattr("stagewise.gam.bagging._MAX_EPOCHS", 3)
    check(estimator)


def test_model_recovers_signal_and_ranks_true_pair_first(model, make_table):
    X, signal = make_table(1000, 3)
    if is_classifier(model):
        assert model.score(X, np.digitize(signal, [1] if len(model.classes_) == 2 else [0, 2])) > 0.75
    else:
        assert r2_score(signal, model.predict(X)) > 0.9
    assert next(features for features in model.term_features_ if len(features) == 2) == (1, 2)


@pytest.mark.parametrize(
    ("interactions", "expected"), [(0, []), (1, [(1, 2)]), ([("town", "curve"), (0, 3)], [(0, 3)])]
)
def test_interactions_sets_pairs(make_table, interactions, expected):
    model = GAMBoostRegressor(interactions=interactions, random_state=0).fit(*make_table(400, 0))
    assert model.term_features_[:5] == [(index,) for index in range(5)]
    assert model.term_features_[5:] == expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"interactions": -1}, "interactions"),
        ({"interactions": [("curve", "absent")]}, "two different columns"),
        ({"interactions": [(0, "curve")]}, "two different columns"),
        ({"interactions": [(0, 1)], "monotonic_cst": {"curve": 1}}, "would break the monotonic_cst"),
    ],
)
def test_invalid_interactions_are_rejected(make_table, parameters, message):
    with pytest.raises(ValueError, match=message):
        GAMBoostRegressor(**parameters).fit(*make_table(50, 0))


@pytest.mark.parametrize("direction", [1, -1])
def test_constrained_feature_is_monotonic(direction):
    random = np.random.default_rng(0)
    X = random.uniform(-2, 2, (600, 3))
    y = direction * X[:, 0] + np.sin(4 * X[:, 0]) + X[:, 0] * X[:, 1] + X[:, 1] * X[:, 2]
    model = GAMBoostRegressor(monotonic_cst=[direction, 0, 0], random_state=0).fit(X, y)
    grid = np.repeat(X[:20], 50, axis=0)
    grid[:, 0] = np.tile(np.linspace(-3, 3, 50), 20)
    steps = direction * np.diff(model.predict(grid).reshape(20, 50))
    assert steps.min() > -1e-12
    assert steps.sum(axis=1).min() > 2


def test_weights_decide_between_conflicting_rows():
    x = np.tile(np.linspace(-1, 1, 200), 2)[:, None]
    signs = np.repeat([1, -1], 200)
    model = GAMBoostRegressor(random_state=0).fit(x, signs * x[:, 0], np.where(signs > 0, 3.0, 1.0))
    np.testing.assert_allclose(model.predict([[-0.6], [0.6]]), [-0.3, 0.3], atol=0.06)


def test_groups_prevent_memorising_them():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 10)
    X = np.column_stack([random.normal(size=(60, 2))[groups], random.normal(size=600)])
    y = random.normal(size=60)[groups]
    model = GAMBoostRegressor(interactions=0, random_state=0)
    assert model.fit(X, y, groups=groups).score(X, y) < 0.4 < 0.7 < model.fit(X, y).score(X, y)
    with pytest.raises(ValueError, match="No group can be held out"):
        model.fit(X, y, groups=np.zeros(600))


def test_noise_gives_about_prior(make_table):
    X, y = make_table(2000, 0)[0], np.random.default_rng(0).integers(2, size=2000)
    model = GAMBoostClassifier(random_state=0).fit(X[:1000], y[:1000])
    assert log_loss(y[1000:], model.predict_proba(X[1000:])) < np.log(2) + 0.01


def test_model_does_not_depend_on_n_jobs(make_table):
    X, y = make_table(300, 0)
    model = GAMBoostRegressor(random_state=0)
    first, second = (clone(model).set_params(n_jobs=n_jobs).fit(X, y).predict(X) for n_jobs in (1, 2))
    np.testing.assert_array_equal(first, second)


def test_callback_can_stop_fit(make_table):
    class StopAtOnce(FitCallback):
        def on_fit_task_end(self, estimator, context):
            return True

    model = GAMBoostRegressor(random_state=0).set_callbacks(StopAtOnce()).fit(*make_table(200, 0))
    assert model.stop_reason_ == "a callback stopped the fit"
    assert len(model.term_features_) == 5
