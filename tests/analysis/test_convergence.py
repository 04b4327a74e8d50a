"""The convergence diagnosis, on curves and data whose correct status is known."""

import numpy as np
import pytest
from sklearn.datasets import make_hastie_10_2
from sklearn.metrics import log_loss

import stagewise as sw
from stagewise.analysis.convergence import classify_curve
from stagewise.analysis.diagnostics import Diagnostics

ROUNDS = np.arange(1.0, 101)


@pytest.mark.parametrize(
    ("curve", "kind", "expected_round"),
    [
        (1 / ROUNDS, "improving", None),
        (np.maximum(31 - ROUNDS, 1), "levelled off", pytest.approx(30, abs=4)),
        (1 + (ROUNDS / 40 - 1) ** 2, "overfitting", pytest.approx(40, abs=2)),
        (np.zeros(1), "levelled off", 1),
    ],
)
def test_noiseless_curves_are_classified(curve, kind, expected_round):
    assert classify_curve(curve, "loss", str)[:2] == (kind, expected_round)


def test_stumps_are_improving_on_nested_spheres():
    X, y = make_hastie_10_2(6000, random_state=0)
    model = sw.AdaBoostClassifier(n_estimators=60).fit(X[:2000], y[:2000])
    assert Diagnostics(model, X[:2000], y[:2000], X[2000:], y[2000:]).verdict.kind == "improving"


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_overfitting_is_detected_only_with_held_out_rows(loss):
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 5))
    y = X[:, 0] + random.normal(size=1500)
    model = sw.GradientBoostingRegressor(loss=loss, learning_rate=0.3, max_depth=4).fit(X[:300], y[:300])
    verdict = Diagnostics(model, X[:300], y[:300], X[300:], y[300:]).verdict
    assert verdict.kind == "overfitting"
    assert verdict.round < 20
    training_verdict = Diagnostics(model, X[:300], y[:300]).verdict
    assert training_verdict.kind != "overfitting"
    assert "cannot be seen from training rows" in training_verdict.text
    model.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert Diagnostics(model, X[:300], y[:300]).verdict.kind == "overfitting"
    model.set_params(early_stopping=True).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert Diagnostics(model, X[:300], y[:300]).verdict[:2] == ("levelled off", len(model))


def test_noise_in_small_test_sets_is_rarely_reported_as_overfitting():
    # The labels are random, so the true error is one half in every round.
    random = np.random.default_rng(0)
    X, y = random.normal(size=(200, 5)), random.integers(2, size=200)
    model = sw.AdaBoostClassifier(sw.Tree(max_depth=2)).fit(X, y)
    test_sets = [(random.normal(size=(50, 5)), random.integers(2, size=50)) for _ in range(50)]
    kinds = [Diagnostics(model, X, y, *test).verdict.kind for test in test_sets]
    print({kind: kinds.count(kind) for kind in set(kinds)})
    assert kinds.count("overfitting") <= 5
    assert kinds.count("levelled off") >= 40


def test_equal_values_at_quoted_rounds_are_not_reported_as_improving():
    curve = np.r_[np.full(29, 0.2), 0.09, np.full(15, 0.2), np.full(15, 0.09)]
    assert classify_curve(curve, "test error", "{:.1%}".format).kind == "levelled off"


def test_overfitting_on_rare_class_is_detected_from_log_loss():
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 5))
    y = random.random(3000) < 0.03 + 0.04 * (X[:, 0] > 0)
    model = sw.GradientBoostingClassifier(n_estimators=300).fit(X[:2000], y[:2000])
    verdict = Diagnostics(model, X[:2000], y[:2000], X[2000:], y[2000:]).verdict
    losses = [log_loss(y[2000:], p) for p in model.staged_predict_proba(X[2000:])]
    assert losses[-1] > 1.1 * min(losses)
    assert verdict.kind == "overfitting"
    assert f"test log-loss rose from {losses[verdict.round - 1]:.4g}" in verdict.text
