"""Weighted counts of true and false positives by threshold, and the metrics that follow from them."""

from decimal import ROUND_FLOOR, Decimal
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stagewise.analysis.replay import Columns, compute_weighted_sum
from stagewise.runtime.span import Floats

_RECALL_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)


class ThresholdCurve:
    """The weighted counts of the rule ``probability >= threshold``, at every distinct probability.

    Attributes
    ----------
    thresholds : array of shape (n_thresholds,)
        In decreasing order. The first is infinite, and selects no row.
    true_positives, false_positives : array of shape (n_thresholds,)
    is_defined : bool
        Whether there are both positive and negative rows. If not, the areas are NaN.

    Examples
    --------
    >>> curve = ThresholdCurve(np.array([0.1, 0.4, 0.35, 0.8]), np.array([0, 0, 1, 1]), np.ones(4))
    >>> curve.compute_roc_auc()
    0.75
    """

    def __init__(self, probabilities: Floats, is_positive: NDArray[Any], weights: Floats) -> None:
        order = np.argsort(-probabilities)
        probabilities, weights = probabilities[order], weights[order]
        positive_weights = weights * is_positive[order]
        ends = np.flatnonzero(np.r_[np.diff(probabilities), 1])
        self.thresholds = np.r_[np.inf, probabilities[ends]]
        self.true_positives = np.r_[0, positive_weights.cumsum()[ends]]
        self.false_positives = np.r_[0, (weights - positive_weights).cumsum()[ends]]
        self.is_defined = bool(self.true_positives[-1] and self.false_positives[-1])

    def compute_metrics(self, thresholds: Floats | None = None) -> Columns:
        """Return the counts and rates at ``thresholds``, by default all. An undefined rate is NaN."""
        indices: Any = slice(None)
        if thresholds is not None:
            indices = np.searchsorted(-self.thresholds, -thresholds, side="right") - 1
        true_positives, false_positives = self.true_positives[indices], self.false_positives[indices]
        positive_total, negative_total = self.true_positives[-1], self.false_positives[-1]
        selected = true_positives + false_positives
        return {
            "threshold": self.thresholds if thresholds is None else thresholds,
            "selected": selected / (positive_total + negative_total),
            "true_positives": true_positives,
            "false_positives": false_positives,
            "false_negatives": positive_total - true_positives,
            "precision": divide_or_nan(true_positives, selected),
            "recall": divide_or_nan(true_positives, positive_total),
            "false_positive_rate": divide_or_nan(false_positives, negative_total),
            "f1": divide_or_nan(2 * true_positives, selected + positive_total),
        }

    def compute_roc_auc(self) -> float:
        """Return the area under the ROC curve."""
        metrics = self.compute_metrics()
        return float(np.trapezoid(metrics["recall"], metrics["false_positive_rate"]))

    def compute_average_precision(self) -> float:
        """Return the mean of the precisions, each weighted by its increase in recall."""
        if not self.is_defined:
            return np.nan
        metrics = self.compute_metrics()
        return compute_weighted_sum(np.diff(metrics["recall"]), metrics["precision"][1:])

    def find_best_threshold(self) -> float:
        """Return a threshold of few digits that has the highest F1 score, or NaN if that is undefined."""
        if not self.is_defined:
            return np.nan
        index = int(self.compute_metrics()["f1"].argmax())
        return round_down(self.thresholds[index], np.r_[self.thresholds, -1][index + 1])

    def select_thresholds(self, includes_best: bool) -> Floats:
        """Return 0.5, the thresholds that reach `_RECALL_LEVELS` and optionally the best, highest first.

        They follow the probabilities of the positive rows, however small those are.
        """
        if not self.is_defined:
            return np.array([0.9, 0.75, 0.5, 0.25, 0.1])
        targets = np.multiply(_RECALL_LEVELS, self.true_positives[-1])
        values = np.unique(self.thresholds[np.searchsorted(self.true_positives, targets)])
        # Rounding moves a threshold by a small part of the gap to the next, so close ones stay distinct.
        tolerances = np.minimum(np.diff(values, prepend=0.0), np.diff(values, append=1.0)) / 10
        rounded = map(round_down, values, values - tolerances, strict=True)
        return np.unique([0.5, self.find_best_threshold() if includes_best else 0.5, *rounded])[::-1]


def compute_calibration(
    predicted: Floats, observed: NDArray[Any], weights: Floats, bins: NDArray[Any]
) -> Columns:
    """Return the weighted means of ``predicted`` and ``observed``, and the row count, by non-empty bin."""
    counts = np.bincount(bins)
    nonempty = np.flatnonzero(counts)
    totals = np.bincount(bins, weights)[nonempty]
    return {
        "predicted": np.bincount(bins, weights * predicted)[nonempty] / totals,
        "observed": np.bincount(bins, weights * observed)[nonempty] / totals,
        "count": counts[nonempty],
    }


def round_down(value: float, lower_limit: float) -> float:
    """Round ``value`` down to the fewest significant digits, at least two, that exceed ``lower_limit``.

    >>> round_down(0.012345, 0.0), round_down(0.012345, 0.0122)
    (0.012, 0.0123)
    """
    exact = Decimal(repr(float(value)))
    for digit_count in range(2, 17):
        rounded = float(exact.quantize(Decimal(1).scaleb(exact.adjusted() + 1 - digit_count), ROUND_FLOOR))
        if rounded > lower_limit:
            return rounded
    return float(value)


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """Return the elementwise quotient, with NaN where ``denominator`` is 0."""
    return np.divide(numerator, np.where(np.equal(denominator, 0), np.nan, denominator))
