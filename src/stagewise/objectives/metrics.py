"""The evaluation metrics. To add one, write its formula here and give it a `register_metric`.

The command's summary, its JSON, `stagewise evaluate` and the report all read `METRICS`. The formulas use
NumPy only, since scikit-learn's metrics take longer to import than to run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.span import Floats

type TaskName = Literal["classification", "regression"]
type Formula = Callable[[Predictions], float]

_MIN_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Predictions:
    """The input of a metric.

    Attributes
    ----------
    y, predicted : arrays of shape (n_rows,)
        Numbers or class indices. For accuracy, they may also have one column per label.
    weights : array of shape (n_rows,), optional
    probabilities : array of shape (n_rows, n_classes)
    ranked_classes : tuple of int
        The classes that a ranking metric averages over, each against the rest.
    parallel : ParallelContext, optional
        The workers that hold the other rows. Only the metrics built on `compute_mean` include those.
    """

    y: NDArray[Any]
    predicted: NDArray[Any]
    weights: Floats | None = None
    probabilities: Floats = field(default_factory=lambda: np.empty((0, 0)))
    ranked_classes: tuple[int, ...] = ()
    parallel: ParallelContext | None = None

    def compute_mean(self, values: NDArray[Any]) -> float:
        """Return the weighted mean of the rows' ``values``, over all workers."""
        if self.weights is None:
            sums = np.array([np.count_nonzero(values) if values.dtype == bool else values.sum(), len(values)])
        else:
            sums = np.array([(self.weights * values).sum(), self.weights.sum()])
        return float(np.divide(*(sums if self.parallel is None else self.parallel.total(sums))))


@dataclass(frozen=True)
class Metric:
    """A measure of the quality of `Predictions`.

    Attributes
    ----------
    key, title : str
        Its name in JSON, and in tables.
    formula : callable
        Returns NaN where the rows leave the metric undefined.
    is_primary : bool
        Whether it decides if a model is worse than the baseline. Each task has one such metric.
    needs_rare_class : bool
        Whether it is reported only if a class is rare.
    """

    key: str
    title: str
    task: TaskName
    direction: Literal["minimize", "maximize"]
    formula: Formula
    is_primary: bool = False
    needs_rare_class: bool = False

    def compute_value(self, predictions: Predictions) -> float | None:
        """Return the metric, or None if it is undefined or overflows."""
        with np.errstate(all="ignore"):
            value = float(self.formula(predictions))
        return value if math.isfinite(value) else None

    def is_worse(self, value: float, reference: float) -> bool:
        """Return whether ``value`` is worse than ``reference`` by more than rounding error."""
        difference = value - reference if self.direction == "minimize" else reference - value
        return difference > 1e-6 * abs(reference)


METRICS: dict[str, Metric] = {}
"""The metrics by key, in the order in which they are reported."""


def register_metric(
    key: str, title: str, task: TaskName, direction: Literal["minimize", "maximize"], **flags: bool
) -> Callable[[Formula], Formula]:
    """Return a decorator that adds a formula to `METRICS`. The parameters are those of `Metric`."""

    def register(formula: Formula) -> Formula:
        METRICS[key] = Metric(key, title, task, direction, formula, **flags)
        return formula

    return register


def compute_metrics(
    task: TaskName, predictions: Predictions, has_rare_class: bool = False
) -> dict[str, float | None]:
    """Return the value of each metric that applies to ``task``, by key."""
    return {
        key: metric.compute_value(predictions)
        for key, metric in METRICS.items()
        if metric.task == task and (has_rare_class or not metric.needs_rare_class)
    }


# Regression


def compute_mean_squared_error(rows: Predictions) -> float:
    """Return the weighted mean of (predicted − y)²."""
    return rows.compute_mean(np.square(rows.predicted - rows.y))


@register_metric("rmse", "RMSE", "regression", "minimize", is_primary=True)
def compute_rmse(rows: Predictions) -> float:
    """Return the square root of the mean squared error."""
    return math.sqrt(compute_mean_squared_error(rows))


@register_metric("mae", "Mean absolute error", "regression", "minimize")
def compute_mean_absolute_error(rows: Predictions) -> float:
    """Return the weighted mean of |predicted − y|."""
    return rows.compute_mean(np.abs(rows.predicted - rows.y))


@register_metric("r2", "R squared", "regression", "maximize")
def compute_r2(rows: Predictions) -> float:
    """Return the fraction of the variance of ``y`` that is explained, or NaN if ``y`` is constant."""
    if not np.ptp(rows.y if rows.weights is None else rows.y[rows.weights > 0]) > 0:
        return math.nan
    variance = rows.compute_mean(np.square(rows.y - rows.compute_mean(rows.y)))
    return float(1 - np.divide(compute_mean_squared_error(rows), variance))


# Classification


@register_metric("accuracy", "Accuracy", "classification", "maximize")
def compute_accuracy(rows: Predictions) -> float:
    """Return the fraction of the weight in rows whose labels are all predicted correctly."""
    is_correct = rows.predicted == rows.y
    return rows.compute_mean(is_correct if is_correct.ndim == 1 else is_correct.all(axis=1))


@register_metric("log_loss", "Log loss", "classification", "minimize", is_primary=True)
def compute_log_loss(rows: Predictions) -> float:
    """Return the weighted mean of minus the logarithm of the true class's probability."""
    probabilities = rows.probabilities[np.arange(len(rows.y)), rows.y]
    return -rows.compute_mean(np.log(np.maximum(probabilities, _MIN_PROBABILITY)))


@register_metric(
    "balanced_accuracy", "Balanced accuracy", "classification", "maximize", needs_rare_class=True
)
def compute_balanced_accuracy(rows: Predictions) -> float:
    """Return the mean recall of the classes that occur in ``y``."""
    correct = np.bincount(rows.y, _apply_weights(rows.predicted == rows.y, rows))
    totals = np.bincount(rows.y, rows.weights)
    return float(np.mean(correct[totals > 0] / totals[totals > 0]))


@register_metric("roc_auc", "ROC AUC", "classification", "maximize", needs_rare_class=True)
def compute_roc_auc(rows: Predictions) -> float:
    """Return the probability that a positive row outranks a negative one, with a tie counting half."""

    def compute_area(positives: Floats, negatives: Floats) -> float:
        pairs = (negatives * (positives.cumsum() - positives / 2)).sum()
        return pairs / (positives.sum() * negatives.sum())

    return _average_over_classes(compute_area, rows)


@register_metric(
    "average_precision", "Average precision", "classification", "maximize", needs_rare_class=True
)
def compute_average_precision(rows: Predictions) -> float:
    """Return the mean, over the positive rows, of the precision among the rows that rank at least as high."""

    def compute_area(positives: Floats, negatives: Floats) -> float:
        selected = np.maximum((positives + negatives).cumsum(), np.finfo(np.float64).tiny)
        return (positives * positives.cumsum() / selected).sum() / positives.sum()

    return _average_over_classes(compute_area, rows)


def _average_over_classes(compute_area: Callable[[Floats, Floats], float], rows: Predictions) -> float:
    """Average ``compute_area`` over the `ranked_classes` that have both positive and negative rows.

    It receives the positive and the negative weight at each distinct probability, highest first.
    """
    areas = []
    for label in rows.ranked_classes:
        positives, negatives = _apply_weights(rows.y == label, rows), _apply_weights(rows.y != label, rows)
        if positives.any() and negatives.any():
            ranks = np.unique(-rows.probabilities[:, label], return_inverse=True)[1]
            areas.append(compute_area(np.bincount(ranks, positives), np.bincount(ranks, negatives)))
    return float(np.mean(areas)) if areas else math.nan


def _apply_weights(mask: NDArray[np.bool_], rows: Predictions) -> NDArray[Any]:
    return mask if rows.weights is None else mask * rows.weights
