"""Temperature scaling: find the factor on a matrix of logits that minimises the log-loss.

Logits have shape (n_rows * n_labels, n_classes), where n_labels is 1 unless the target is multilabel.
"""

import math
from collections.abc import Callable

import numpy as np

from stagewise.distributed.communicator import ParallelContext
from stagewise.model.probabilities import expand_logits
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats, Ints32

# A positive minimum preserves the order of the classes when the scores are worse than a constant model.
MIN_FACTOR, _MAX_FACTOR = 1e-3, 1e3


def create_tempered_loss(
    y: Ints32, weights: Floats, n_classes: int, parallel: ParallelContext
) -> Callable[[Floats], float]:
    """Return a function from raw scores, shape (n_rows, n_scores), to their best temperature's log-loss."""
    weights = weights / parallel.total(weights.sum())
    fitter = TemperatureFitter(y, weights, 1 / parallel.total(weights @ weights), parallel)

    def compute_loss(scores: Floats) -> float:
        logits = expand_logits(scores, n_classes)
        return fitter.fit_factor(logits / compute_logit_scale(logits, weights, parallel))[1]

    return compute_loss


class TemperatureFitter:
    """Fits inverse temperatures to successive logits of the same rows, each starting from the last result.

    Labels are smoothed as in Platt (1999): the other classes share a probability of
    ``1 / (effective_size + 2)``. So the factor is finite and the loss positive even if no row is
    misclassified.
    """

    def __init__(self, y: Ints32, weights: Floats, effective_size: float, parallel: ParallelContext) -> None:
        weights = np.repeat(weights, math.prod(y.shape[1:]))  # once for each label of a row
        self._y, self._weights, self._parallel = y.ravel(), weights / parallel.total(weights.sum()), parallel
        self._smoothing, self._last_factor = 1 / (effective_size + 2), 1.0

    def compute_constant_loss(self, logits: Floats) -> float:
        """Return the log-loss if every row has the same ``logits``, shape (n_labels, n_classes)."""
        n_labels, n_classes = logits.shape
        indices = np.arange(len(self._y)) % n_labels * n_classes + self._y
        totals = self._parallel.total(np.bincount(indices, self._weights, logits.size)).reshape(logits.shape)
        others = (totals.sum(axis=1, keepdims=True) - totals) / (n_classes - 1)
        targets = (1 - self._smoothing) * totals + self._smoothing * others
        return float(np.sum(targets * (np.logaddexp.reduce(logits, axis=1, keepdims=True) - logits)))

    def compute_loss(self, logits: Floats, factor: float) -> float:
        """Return the log-loss of ``factor * logits``."""
        offsets = np.zeros((1, logits.shape[1]))
        local_loss = _compute_log_loss(logits, offsets, self._y, self._weights, self._smoothing, factor)[0]
        return self._parallel.total(local_loss)

    def fit_factor(self, logits: Floats, offsets: Floats | None = None) -> tuple[float, float]:
        """Return the factor that minimises the log-loss of ``offsets + factor * logits``, and that loss.

        ``offsets`` has shape (n_labels, n_classes). The search is Newton's method, safeguarded by bisection.
        """
        low, high, factor = MIN_FACTOR, _MAX_FACTOR, self._last_factor if offsets is None else 0.5
        base = np.zeros((1, logits.shape[1])) if offsets is None else offsets
        for _ in range(50):
            local_sums = _compute_log_loss(logits, base, self._y, self._weights, self._smoothing, factor)
            loss, slope, curvature = self._parallel.total(local_sums, np.add)
            low, high = (factor, high) if slope < 0 else (low, factor)
            step = -slope / max(curvature, 1e-12)
            if abs(step) <= 0.03 * factor:
                factor, loss = max(factor + step, MIN_FACTOR), loss + slope * step / 2
                break
            if high <= 1.01 * low:
                break
            factor = factor + step if low < factor + step < high else math.sqrt(low * high)
        if offsets is None:
            self._last_factor = factor
        return factor, loss


@jit
def _compute_log_loss(
    logits: Floats, offsets: Floats, y: Ints32, weights: Floats, smoothing: float, factor: float
) -> tuple[float, float, float]:
    """Return the log-loss of ``offsets + factor * logits``, and its first two derivatives in ``factor``."""
    n_classes = logits.shape[1]
    other_target = smoothing / max(n_classes - 1, 1)
    loss = slope = curvature = 0.0
    label = 0
    for row in range(len(y)):
        max_logit = -math.inf
        for k in range(n_classes):
            max_logit = max(max_logit, offsets[label, k] + factor * logits[row, k])
        total = mean = square = target_logit = target_value = 0.0
        for k in range(n_classes):
            value, logit = logits[row, k], offsets[label, k] + factor * logits[row, k] - max_logit
            odds = math.exp(logit) if logit else 1.0
            target = 1 - smoothing if k == y[row] else other_target
            total, mean, square = total + odds, mean + odds * value, square + odds * value * value
            target_logit, target_value = target_logit + target * logit, target_value + target * value
        mean /= total
        loss += weights[row] * (math.log(total) - target_logit)
        slope += weights[row] * (mean - target_value)
        curvature += weights[row] * (square / total - mean * mean)
        label = label + 1 if label + 1 < len(offsets) else 0
    return loss, slope, curvature


def compute_logit_scale(logits: Floats, weights: Floats, parallel: ParallelContext) -> float:
    """Return the weighted root mean square of ``logits`` about their row means, or 1 if that is 0."""
    squares, weight = parallel.total((_sum_squared_deviations(logits, weights), weights.sum()), np.add)
    return math.sqrt(squares / (weight * logits.shape[1])) if squares > 0 else 1.0


@jit
def _sum_squared_deviations(logits: Floats, weights: Floats) -> float:
    n_rows, n_classes = logits.shape
    total, n_labels = 0.0, n_rows // max(len(weights), 1)
    for row in range(n_rows):
        mean = 0.0
        for k in range(n_classes):
            mean += logits[row, k] / n_classes
        for k in range(n_classes):
            total += weights[row // n_labels] / n_labels * (logits[row, k] - mean) ** 2
    return total
