"""The metrics, against scikit-learn's."""

import numpy as np
import pytest
from sklearn import metrics

from stagewise.objectives.metrics import METRICS, Predictions, compute_metrics


@pytest.fixture(params=[False, True], ids=["unweighted", "weighted"])
def weights(request):
    return np.random.default_rng(1).integers(0, 4, 500) / 3 if request.param else None


@pytest.mark.parametrize("decimals", [-2, 0, 1, 9])
def test_classification_metrics_match_scikit_learn_with_any_number_of_ties(decimals, weights):
    random = np.random.default_rng(0)
    y = (random.random(500) < 0.1).astype(int)
    positive = 1 / (1 + np.exp(-(y + random.normal(size=500)).round(decimals)))
    predicted = (positive > 0.5).astype(int)
    rows = Predictions(y, predicted, weights, np.column_stack([1 - positive, positive]), (1,))
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted, sample_weight=weights),
        "log_loss": metrics.log_loss(y, positive, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted, sample_weight=weights),
        "roc_auc": metrics.roc_auc_score(y, positive, sample_weight=weights),
        "average_precision": metrics.average_precision_score(y, positive, sample_weight=weights),
    }
    assert compute_metrics("classification", rows, has_rare_class=True) == pytest.approx(expected)
    assert list(compute_metrics("classification", rows)) == ["accuracy", "log_loss"]


def test_regression_metrics_match_scikit_learn(weights):
    y, predicted = np.random.default_rng(0).normal(size=(2, 500))
    expected = {
        "rmse": metrics.root_mean_squared_error(y, predicted, sample_weight=weights),
        "mae": metrics.mean_absolute_error(y, predicted, sample_weight=weights),
        "r2": metrics.r2_score(y, predicted, sample_weight=weights),
    }
    assert compute_metrics("regression", Predictions(y, predicted, weights)) == pytest.approx(expected)


def test_undefined_metrics_are_none():
    rows = Predictions(np.zeros(3, int), np.ones(3, int), None, np.full((3, 2), 0.5), (1,))
    assert [METRICS[key].compute_value(rows) for key in ("r2", "roc_auc", "average_precision")] == [None] * 3


def test_comparison_follows_the_direction():
    assert [METRICS[key].is_worse(0.6, 0.5) for key in ("rmse", "accuracy")] == [True, False]
    assert [METRICS[key].is_worse(0.4, 0.5) for key in ("rmse", "accuracy")] == [False, True]
