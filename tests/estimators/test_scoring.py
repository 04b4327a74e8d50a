"""Early stopping on scorers and on rare classes, and scikit-learn's callback protocol."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.datasets import make_classification
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_callback_support

import stagewise
from stagewise import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor
from stagewise.model.ensemble import Ensemble

X, Y = make_classification(500, 6, n_informative=4, flip_y=0.2, random_state=0)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 500).astype(float)
BOOSTERS = [
    AdaBoostClassifier(probability="posterior"),
    stagewise.AdaBoostRegressor(random_state=0),
    GradientBoostingClassifier(),
    GradientBoostingRegressor(),
    stagewise.L2BoostRegressor(),
    stagewise.LogitBoostClassifier(),
]


class StopAfter(FitCallback):
    def __init__(self, task_count):
        self.task_count = task_count

    def on_fit_task_end(self, estimator, context):
        return context.parent is not None and context.task_id + 1 == self.task_count


@pytest.mark.parametrize("model", BOOSTERS, ids=str)
def test_early_stopping_keeps_round_with_highest_weighted_score(model):
    scoring, y = (
        ("roc_auc", np.where(Y, "yes", "no"))
        if is_classifier(model)
        else ("neg_mean_absolute_error", Y + X[:, 0])
    )
    data, weights = (X[:300], y[:300], None, X[300:], y[300:]), WEIGHTS[300:]
    model = clone(model).set_params(n_estimators=15, scoring=scoring).fit(*data, sample_weight_val=weights)
    scores = [get_scorer(scoring)(model.truncated(k), *data[3:], sample_weight=weights) for k in range(1, 16)]
    assert_allclose(model.history_["validation_score"], scores)
    model.set_params(early_stopping=True, n_iter_no_change=2).fit(*data, sample_weight_val=weights)
    assert len(model) == next(k for k in range(1, 16) if np.argmax(scores[: k + 2]) == k - 1)


def test_callable_gets_holdout_rows_as_given_and_no_round_is_predicted_again(monkeypatch, tmp_path):
    frame = pd.DataFrame(X).assign(color=np.where(Y, "red", "blue")).rename(columns=str)

    def score(estimator, X, y, sample_weight):
        assert_allclose(sample_weight, WEIGHTS[X.index])
        assert (y == Y[X.index]).all()
        return estimator.predict_proba(X)[np.arange(len(y)), y].mean()

    model = GradientBoostingClassifier(
        n_estimators=4, early_stopping=True, scoring=score, class_weight="balanced"
    )
    with monkeypatch.context() as patch:
        patch.delattr(Ensemble, "compute_scores")
        model.fit(frame, Y, WEIGHTS).save(tmp_path / "model")
    loaded = stagewise.load(tmp_path / "model")
    assert (model.scoring, loaded.scoring, len(loaded)) == (score, "loss", 4)


def test_adaboost_scorer_sees_calibrated_probabilities():
    model = AdaBoostClassifier(stagewise.Tree(3), n_estimators=10, scoring="neg_log_loss")
    history = model.fit(X[:300], Y[:300], X_val=X[300:], y_val=Y[300:]).history_
    assert_allclose(-history["validation_score"], history["validation_loss"], atol=0.01)


@pytest.mark.parametrize(
    ("scoring", "message"),
    [("rmse", "'rmse'"), (3, "'scoring' parameter"), (lambda *_: np.nan, "no finite score")],
)
def test_invalid_scoring_is_rejected(scoring, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(early_stopping=True, scoring=scoring).fit(X, Y)


def make_rare_events(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(8000, 5))
    return X, random.random(8000) < 1 / (1 + np.exp(4.5 - 0.5 * X.sum(axis=1)))


@pytest.mark.parametrize("scoring", ["loss", "f1"])
def test_adaboost_keeps_informative_rounds_on_rare_class(scoring):
    for seed in range(8):
        X, y = make_rare_events(seed)
        model = AdaBoostClassifier(early_stopping=True, scoring=scoring, random_state=0).fit(
            X[:4000], y[:4000]
        )
        assert len(model) > 1
        assert roc_auc_score(y[4000:], model.predict_proba(X[4000:])[:, 1]) > 0.55


@pytest.mark.parametrize("model", [*BOOSTERS, stagewise.AutoBoostRegressor(time_limit=0.1)], ids=str)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_sklearn_callback_check_passes(model):
    check_callback_support(type(model).__name__, model)


def test_callback_stops_fit_and_warm_start_reports_only_new_rounds():
    model = AdaBoostClassifier(warm_start=True).set_callbacks(StopAfter(3)).fit(X, Y)
    assert (len(model), model.stop_reason_) == (3, "a callback stopped the fit")
    assert_allclose(
        model.fit(X, Y).predict_raw(X), AdaBoostClassifier(n_estimators=6).fit(X, Y).predict_raw(X)
    )
    assert len(pickle.loads(pickle.dumps(model))) == 6


def test_callback_stops_autoboost_search():
    model = stagewise.AutoBoostClassifier(derive=None, random_state=0).set_callbacks(StopAfter(2)).fit(X, Y)
    assert model.stop_reason_ == "a callback stopped the fit"
    assert model.score(X, Y) > 0.7


def test_scoring_monitor_logs_each_round_with_weights_and_offsets():
    monitor, offset = ScoringMonitor(scoring_train="r2"), X[:, 0]
    model = GradientBoostingRegressor(n_estimators=3).set_callbacks(monitor).fit(X, Y, WEIGHTS, offset=offset)
    expected = list(model.staged_score(X, Y, WEIGHTS, offset))
    assert_allclose(sorted(row["r2"] for row in monitor.get_logs().train_scores), [*expected, expected[-1]])


def test_scoring_monitor_gets_routed_validation_rows():
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="accuracy")
        model = AdaBoostClassifier(n_estimators=3).set_callbacks(monitor)
        model.fit(X[:300], Y[:300], X_val=X[300:], y_val=Y[300:])
    accuracies = 1 - model.history_["validation_error"]
    assert_allclose(
        sorted(row["accuracy"] for row in monitor.get_logs().val_scores),
        sorted([*accuracies, accuracies[-1]]),
    )


def test_progress_bar_of_pipeline_shows_estimator(capsys):
    make_pipeline(AdaBoostClassifier(n_estimators=3)).set_callbacks(ProgressBar()).fit(X, Y)
    assert "AdaBoostClassifier" in capsys.readouterr().out
