"""Test metrics of a model and of a constant baseline, which uses no feature."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.cli.holdout import LabeledRows
from stagewise.objectives.metrics import Predictions, compute_metrics

type Metrics = dict[str, float | None]
"""Metric values by key. A value is None if the metric is undefined on the test rows."""

type Baseline = tuple[float, ...]
"""The class priors, or for regression a tuple of one element, the mean target."""


class ThresholdScores(NamedTuple):
    """A minimum probability of the rare class `class_index`, with that class's recall and precision at it."""

    class_index: int
    threshold: float
    recall: float
    precision: float


@dataclass(frozen=True)
class Scores:
    """The same metrics for the model and the baseline.

    Attributes:
        baseline_prediction: The label of the majority class, or "the mean" for regression. None if the
            baseline depends on an offset.
        rare_class: The label of the rarest class, if its prior is under half of a uniform prior.
        threshold: For two classes of which one is rare, the threshold with the highest F1 score.
        folds: The scores of each cross-validation fold. `model` and `baseline` are then their means.
    """

    model: Metrics
    baseline: Metrics
    baseline_prediction: str | None
    rare_class: str | None = None
    threshold: ThresholdScores | None = None
    folds: tuple[Scores, ...] = ()

    @classmethod
    def from_folds(cls, folds: Sequence[Scores]) -> Scores:
        """Return the means of the metrics that every fold reports. The other fields are the last fold's."""
        model = _aggregate_metrics([fold.model for fold in folds], np.mean)
        baseline = _aggregate_metrics([fold.baseline for fold in folds], np.mean)
        return replace(folds[-1], model=model, baseline=baseline, folds=tuple(folds))

    def compute_spread(self) -> Metrics | None:
        """Return the standard deviation of each of the model's metrics over the folds, if there are any."""
        return _aggregate_metrics([fold.model for fold in self.folds], np.std) if self.folds else None


def _aggregate_metrics(folds: list[Metrics], aggregate: Any) -> Metrics:
    """Apply `aggregate` to each metric, over the folds in which it is defined."""
    keys = [key for key in folds[-1] if all(key in fold for fold in folds)]
    values = {key: [fold[key] for fold in folds if fold[key] is not None] for key in keys}
    return {key: float(aggregate(values[key])) if values[key] else None for key in keys}


def compute_baseline(y: NDArray, labels: Sequence[str], weights: NDArray | None = None) -> Baseline:
    """Return the weighted priors of the class indices `y`, or the weighted mean if `labels` is empty."""
    if weights is not None and not weights.any():
        return (0.0,) * max(len(labels), 1)
    if not labels:
        return (float(np.average(y, weights=weights)),)
    counts = np.bincount(y, weights, minlength=len(labels))[: len(labels)]
    return tuple((counts / counts.sum()).tolist())


def score_model(model: Any, rows: LabeledRows, baseline: Baseline, labels: Sequence[str]) -> Scores:
    """Score `model` on the weighted `rows`, beside a baseline that predicts the mean or the majority class.

    If the rows have offsets, the baseline is the model before its first round: a constant plus the offset.
    For classification, `y` holds indices into `labels`, and `len(labels)` for a label unseen in training.
    For regression, `labels` is empty.
    """
    X, y, weights, offsets = rows
    offset_scores = None if offsets is None else model.ensemble_.baseline + offsets[:, None]
    if not labels:
        baseline_values = np.full(len(y), baseline[0])
        if offset_scores is not None:
            baseline_values = model.get_prediction_transform().apply(offset_scores[:, 0])
        return Scores(
            compute_metrics("regression", Predictions(y, predict_values(model, X, offsets), weights)),
            compute_metrics("regression", Predictions(y, baseline_values, weights)),
            "the mean" if offsets is None else None,
        )
    # A model that was fitted to a subset of the file's classes has their indices as its `classes_`.
    class_indices = model.classes_ if len(model.classes_) < len(labels) else np.arange(len(labels))
    probabilities = np.zeros((len(y), len(labels) + 1))
    predicted, probabilities[:, class_indices] = predict_with_probabilities(model, X, offsets)

    priors = np.array([*baseline, 0])
    seen_classes = np.flatnonzero(priors)
    majority_class = int(priors.argmax())
    rarest_class = int(seen_classes[priors[seen_classes].argmin()])
    is_imbalanced = priors[rarest_class] < 0.5 / len(seen_classes)
    ranked_classes = (rarest_class,) if len(seen_classes) == 2 else tuple(seen_classes.tolist())

    baseline_classes = np.full(len(y), majority_class)
    baseline_probabilities = np.broadcast_to(priors, probabilities.shape)
    if offset_scores is not None:
        baseline_probabilities = np.zeros_like(probabilities)
        baseline_probabilities[:, class_indices] = model.transform_to_probabilities(offset_scores, len(model))
        baseline_classes = baseline_probabilities.argmax(axis=1)

    def score_predictions(predicted: NDArray, probabilities: NDArray) -> Metrics:
        predictions = Predictions(
            y, predicted, weights, probabilities=probabilities, ranked_classes=ranked_classes
        )
        return compute_metrics("classification", predictions, is_imbalanced)

    return Scores(
        score_predictions(class_indices[predicted], probabilities),
        score_predictions(baseline_classes, baseline_probabilities),
        labels[majority_class] if offsets is None else None,
        labels[rarest_class] if is_imbalanced else None,
        _choose_threshold(probabilities[:, rarest_class], rows, rarest_class)
        if is_imbalanced and len(labels) == 2
        else None,
    )


def _choose_threshold(probabilities: NDArray, rows: LabeledRows, rare_class: int) -> ThresholdScores | None:
    """Return the round threshold with the best F1 on the `probabilities` of `rare_class`, shape (n_rows,)."""
    weights = np.ones(len(rows.y)) if rows.weights is None else rows.weights
    rare_weights = weights * (rows.y == rare_class)
    if not rare_weights.any() or not np.ptp(probabilities):
        return None
    thresholds = np.unique([digits / 10**exponent for digits in range(10, 100) for exponent in range(2, 6)])
    bins = thresholds.searchsorted(probabilities, side="right")

    def sum_selected(values: NDArray) -> NDArray:
        """Return, for each threshold, the sum of `values` over the rows predicted to be `rare_class`."""
        return np.bincount(bins, values, len(thresholds) + 1)[::-1].cumsum()[-2::-1]

    correct, selected = sum_selected(rare_weights), sum_selected(weights)
    f1_scores = correct / (selected + rare_weights.sum())
    ties = np.flatnonzero(f1_scores == f1_scores.max())
    if not correct[best := ties[np.abs(thresholds[ties] - 0.5).argmin()]]:
        return None
    recall, precision = correct[best] / rare_weights.sum(), correct[best] / selected[best]
    return ThresholdScores(rare_class, float(thresholds[best]), float(recall), float(precision))


def predict_values(model: Any, X: Any, offsets: NDArray | None) -> NDArray:
    """Return a regressor's predictions, shape (n_rows,)."""
    return np.asarray(model.predict(X) if offsets is None else model.predict(X, offset=offsets))


def predict_with_probabilities(model: Any, X: Any, offsets: NDArray | None) -> tuple[NDArray, NDArray]:
    """Return indices into `classes_`, shape (n_rows,), and probabilities, shape (n_rows, n_classes).

    The ensemble is evaluated once for both. For a multilabel model, the first array has a 0 or 1 for each
    row and label.
    """
    from stagewise.model.probabilities import predict_class_indices

    raw_scores = model.compute_raw_scores(X, offsets)
    class_indices = predict_class_indices(raw_scores, 2 if model.is_multilabel_ else model.n_classes_)
    return class_indices, model.transform_to_probabilities(raw_scores, len(model))
