"""Per-round metrics, compared with worked examples and the estimators' own staged predictions."""

import tracemalloc

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.datasets import make_classification, make_friedman1, make_multilabel_classification
from sklearn.metrics import log_loss, mean_pinball_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor

import stagewise as sw
from stagewise.analysis import replay
from stagewise.analysis.diagnostics import Diagnostics
from stagewise.estimators.tasks import Classifier, Regressor

ONE_FEATURE_EXAMPLE = np.arange(10.0)[:, None], [1, 1, 1, -1, -1, -1, 1, 1, 1, -1]
TWO_FEATURE_EXAMPLE = (
    [[1, 5], [2, 2], [6, 8], [7, 9], [8, 7], [3, 1], [4, 6], [6, 5], [9, 8], [10, 2]],
    [1] * 5 + [-1] * 5,
)


def make_classes(n_classes, n_rows=400):
    return make_classification(n_rows, 6, n_informative=4, n_classes=n_classes, flip_y=0.1, random_state=0)


@pytest.mark.parametrize(
    ("data", "error", "alpha", "product"),
    [(ONE_FEATURE_EXAMPLE, 2 / 11, 0.752039, 0.580193), (TWO_FEATURE_EXAMPLE, 3 / 22, 0.922913, 0.516230)],
)
def test_adaboost_matches_worked_examples(data, error, alpha, product):
    model = sw.AdaBoostClassifier(sw.Tree(criterion="error"), n_estimators=3).fit(*data)
    diagnostics, errors = Diagnostics(model, *data), np.array([3 / 10, 3 / 14, error])
    assert diagnostics.rounds["error"] == pytest.approx(errors)
    assert diagnostics.rounds["alpha"] == pytest.approx([0.423649, 0.649641, alpha], abs=1e-6)
    assert diagnostics.rounds["z"] == pytest.approx(2 * np.sqrt(errors * (1 - errors)))
    assert diagnostics.rounds["z_product"] == pytest.approx([0.916515, 0.752140, product], abs=1e-6)
    assert diagnostics.rounds["edge_bound"] == pytest.approx(np.exp(-2 * np.cumsum((0.5 - errors) ** 2)))
    assert diagnostics.rounds["train_error"] == pytest.approx([0.3, 0.3, 0])
    assert np.sort(diagnostics.weights(1)) == pytest.approx([1 / 14] * 7 + [1 / 6] * 3)
    assert diagnostics.weights(0) == pytest.approx(0.1)


def test_squared_loss_matches_worked_example():
    X, y = np.arange(1.0, 11)[:, None], [5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05]
    model = sw.L2BoostRegressor(sw.Tree(), n_estimators=6, learning_rate=1.0, init="zero").fit(X, y)
    expected = [1.930008, 0.800675, 0.478008, 0.305559, 0.228915, 0.172178]
    assert 10 * Diagnostics(model, X, y).rounds["loss"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        *(sw.AdaBoostClassifier(algorithm=name) for name in ("SAMME", "SAMME.R", "gentle", "MH")),
        sw.AdaBoostClassifier(GaussianNB(), learning_rate=0.3),
        sw.AdaBoostClassifier(GaussianNB(), learning_rate=0.3, algorithm="SAMME.R"),
        sw.LogitBoostClassifier(),
        sw.GradientBoostingClassifier(),
    ],
    ids=repr,
)
def test_classifier_metrics_match_staged_predictions_and_history(model, n_classes):
    X, y = make_classes(n_classes)
    y, weights = np.array(["a", "b", "c"])[y], np.random.default_rng(0).uniform(0, 2, 300)
    weights[:5] = 0
    model.set_params(n_estimators=8).fit(X[:300], y[:300], weights)
    diagnostics = Diagnostics(model, X[:300], y[:300], X[300:], y[300:], sample_weight=weights)
    assert 1 - diagnostics.rounds["train_error"] == pytest.approx(
        list(model.staged_score(X[:300], y[:300], weights))
    )
    assert 1 - diagnostics.rounds["test_error"] == pytest.approx(list(model.staged_score(X[300:], y[300:])))
    for name in {"error", "loss"} & set(model.history_):
        assert diagnostics.rounds[name] == pytest.approx(model.history_[name])
    assert diagnostics.trained_on_rows is True
    assert Diagnostics(model, X[300:], y[300:]).trained_on_rows is False
    assert diagnostics.weights().sum() == pytest.approx(1)
    assert diagnostics.reliability()["count"].sum() == 100
    assert diagnostics.verdict.text in repr(diagnostics)


@pytest.mark.parametrize(
    "model",
    [
        sw.AdaBoostRegressor(random_state=0),
        sw.AdaBoostRegressor(KNeighborsRegressor(), loss="square", random_state=0),
        sw.L2BoostRegressor(),
        *(sw.GradientBoostingRegressor(loss=name) for name in ("absolute_error", "huber", "poisson")),
    ],
    ids=repr,
)
def test_regressor_metrics_match_staged_predictions(model, monkeypatch):
    monkeypatch.setattr(replay, "_MAX_BLOCK_ELEMENTS", 1000)
    X, y = make_friedman1(300, noise=0.1, random_state=0)
    diagnostics = Diagnostics(
        model.set_params(n_estimators=12).fit(X[:200], y[:200]), X[:200], y[:200], X[200:], y[200:]
    )
    squares = (np.array(list(model.staged_predict(X))) - y) ** 2
    assert diagnostics.rounds["train_error"] ** 2 == pytest.approx(squares[:, :200].mean(axis=1))
    assert diagnostics.rounds["test_error"] ** 2 == pytest.approx(squares[:, 200:].mean(axis=1))
    assert diagnostics.trained_on_rows is True
    assert "RMSE" in repr(diagnostics)
    for method in diagnostics.margins, diagnostics.suspects, diagnostics.reliability:
        with pytest.raises(ValueError, match="is a regressor"):
            method()


def test_reported_loss_is_training_loss():
    X, y = make_friedman1(100, random_state=0)
    model = sw.GradientBoostingRegressor(loss="quantile", alpha=0.8, n_estimators=5).fit(X, y)
    assert Diagnostics(model, X, y).rounds["loss"][-1] == pytest.approx(
        mean_pinball_loss(y, model.predict(X), alpha=0.8)
    )


def test_multilabel_error_is_hamming_loss():
    X, y = make_multilabel_classification(200, n_classes=3, random_state=0)
    model = sw.AdaBoostClassifier(algorithm="MH", n_estimators=10).fit(X, y)
    diagnostics = Diagnostics(model, X, y, X, y)
    assert diagnostics.rounds["train_error"] == pytest.approx(
        [(predicted != y).mean() for predicted in model.staged_predict(X)]
    )
    assert (diagnostics.rounds["train_error"] <= diagnostics.rounds["z_product"]).all()
    assert diagnostics.trained_on_rows is True
    assert diagnostics.suspects(4)["predicted"].shape == (4, 3)
    assert diagnostics.reliability()["count"].sum() == y.size
    assert "Hamming loss" in repr(diagnostics)


def test_truncated_and_loaded_model_with_class_weight_reproduces_history(tmp_path):
    X, y = make_classes(2)
    model = sw.AdaBoostClassifier(n_estimators=10, class_weight={0: 3}).fit(X, y)
    model.truncated(4).save(tmp_path / "model")
    diagnostics = Diagnostics(sw.load(tmp_path / "model"), X, y)
    assert diagnostics.trained_on_rows is True
    assert diagnostics.rounds["alpha"] == pytest.approx(model.estimator_weights_[:4] / 2)


@pytest.mark.parametrize("base_class", [Classifier, Regressor])
def test_model_without_boosting_algorithm_uses_default_loss(base_class):
    X, y = make_classes(3)
    booster = sw.GradientBoostingClassifier if base_class is Classifier else sw.GradientBoostingRegressor
    fitted, model = booster(n_estimators=5).fit(X, y), base_class()
    history = {"round": np.arange(1, 6), "validation_loss": np.array([5.0, 4, 3, 2, 1])}
    attributes = {
        name: value for name, value in vars(fitted).items() if name in ("ensemble_", "schema_", "classes_")
    }
    vars(model).update(attributes, history_=history, class_weight=None, n_jobs=1, passes_raw_input_=False)
    diagnostics = Diagnostics(model, X, y)
    loss = (
        log_loss(y, model.predict_proba(X))
        if base_class is Classifier
        else np.mean((model.predict(X) - y) ** 2)
    )
    assert diagnostics.rounds["loss"][-1] == pytest.approx(loss)
    assert (diagnostics.trained_on_rows, diagnostics.has_margins, diagnostics.verdict.kind) == (
        None,
        False,
        "improving",
    )
    assert "validation loss" in repr(diagnostics)


def test_reliability_matches_scikit_learn():
    X, y = make_classes(2)
    model = sw.AdaBoostClassifier().fit(X, y)
    observed, predicted = calibration_curve(y, model.predict_proba(X)[:, 1], n_bins=7, strategy="uniform")
    curve = Diagnostics(model, X, y).reliability(7)
    assert curve["observed"] == pytest.approx(observed)
    assert curve["predicted"] == pytest.approx(predicted)


def test_memory_does_not_grow_with_round_count(monkeypatch):
    # Staged prediction holds a fixed-size batch of leaf indices, which must not dominate the peak.
    monkeypatch.setattr("stagewise.model.predictor.forest._MAX_STAGED_LEAVES", 80_000)
    X, y = make_classes(2, 10_000)
    model = sw.AdaBoostClassifier(n_estimators=200, probability="posterior").fit(X, y)
    Diagnostics(model.truncated(2), X, y)
    tracemalloc.start()
    repr(Diagnostics(model, X, y, X, y))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 8 * len(y)


def test_invalid_input_raises_descriptive_error():
    model = sw.AdaBoostClassifier(n_estimators=3).fit(*ONE_FEATURE_EXAMPLE)
    diagnostics = Diagnostics(model, *ONE_FEATURE_EXAMPLE)
    for call, message in [
        (lambda: Diagnostics(GaussianNB(), *ONE_FEATURE_EXAMPLE), "stagewise estimator"),
        (lambda: Diagnostics(sw.AdaBoostClassifier(), *ONE_FEATURE_EXAMPLE), "not fitted"),
        (lambda: Diagnostics(model, *ONE_FEATURE_EXAMPLE, ONE_FEATURE_EXAMPLE[0]), "given together"),
        (lambda: Diagnostics(model, ONE_FEATURE_EXAMPLE[0], [1, -1]), "10 rows"),
        (lambda: Diagnostics(model, *ONE_FEATURE_EXAMPLE, [[0.0]], [7]), "y_test holds the label 7"),
        (lambda: diagnostics.margins(4), "from 1 to 3"),
        (lambda: diagnostics.margins(test=True), "no test rows"),
        (lambda: diagnostics.test_bounds(rho=0), "rho must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_single_class_model_has_zero_error_and_no_margins():
    X, y = ONE_FEATURE_EXAMPLE[0], ["only"] * 10
    diagnostics = Diagnostics(sw.AdaBoostClassifier().fit(X, y), X, y)
    assert (diagnostics.trained_on_rows, diagnostics.has_margins, diagnostics.rounds["error"][0]) == (
        True,
        False,
        0,
    )


@pytest.mark.parametrize("n_classes", [2, 3])
def test_gradient_classifier_weights_are_proportional_to_error_probability(n_classes):
    X, y = make_classes(n_classes)
    weights = np.random.default_rng(0).uniform(0, 2, len(y))
    model = sw.GradientBoostingClassifier(n_estimators=5).fit(X, y, weights)
    expected = weights * (1 - model.predict_proba(X)[np.arange(len(y)), y])
    actual = Diagnostics(model, X, y, sample_weight=weights).weights()
    assert actual == pytest.approx(expected / expected.sum())
