"""Conversion of raw scores to predicted classes and probabilities, and the calibration of the scores."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.output_transform import MAX_EXPONENT, OutputTransform
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats, Ints


def expand_logits(scores: Floats, n_classes: int) -> Floats:
    """Return the logits, shape (n_rows, n_classes), of `scores`, shape (n_rows, n_scores).

    If `n_classes` is 2, each score is log-odds. Multilabel scores then give shape (n_rows * n_labels, 2).
    """
    return scores.reshape(-1, 1) * [-0.5, 0.5] if n_classes == 2 else scores


def predict_class_indices(scores: Floats, n_classes: int) -> NDArray[Any]:
    """Return class indices, shape (n_rows,), or multilabel indicators, shape (n_rows, n_labels)."""
    if n_classes != 2:
        return _compute_row_argmax(np.ascontiguousarray(scores, np.float64))
    return (scores[:, 0] > 0 if scores.shape[1] == 1 else scores > 0).view(np.uint8)


def compute_probabilities(scores: Floats, n_classes: int) -> Floats:
    """Return the row-wise softmax of ``expand_logits(scores, n_classes)``."""
    scores = np.ascontiguousarray(scores, np.float64)
    if n_classes == 2:
        odds = scores.reshape(-1).clip(-MAX_EXPONENT, MAX_EXPONENT)
        return _compute_binary_probabilities(np.exp(odds, out=odds))
    odds = _subtract_row_maxima(scores)
    _normalize_rows(np.exp(odds, out=odds))
    return odds


def compute_row_probabilities(log_odds: float) -> Floats:
    """Return `compute_probabilities` of one row and two classes, bit for bit, shape (1, 2)."""
    if not -MAX_EXPONENT <= log_odds <= MAX_EXPONENT:
        log_odds = math.copysign(MAX_EXPONENT, log_odds)
    # math.exp may differ from NumPy's SIMD implementation in the last bit.
    odds = float(np.exp(log_odds))
    result = np.empty((1, 2))
    result[0, 0], result[0, 1] = 1 / (1 + odds), odds / (1 + odds)
    return result


# NumPy's exponential is fast, but its reductions along short rows are slow, so those steps are kernels.
@jit
def _compute_row_argmax(scores: Floats) -> Ints:
    """Return ``scores.argmax(axis=1)`` for `scores` without NaN."""
    indices = np.empty(len(scores), np.int64)
    for r in range(len(scores)):
        maximum, index = -np.inf, 0
        for k in range(scores.shape[1]):  # two passes, since a running index would compile to a branch
            maximum = max(maximum, scores[r, k])
        for k in range(scores.shape[1] - 1, -1, -1):
            index += (k - index) * (scores[r, np.uint64(k)] == maximum)
        indices[r] = index
    return indices


@jit
def _compute_binary_probabilities(odds: Floats) -> Floats:
    """Return the probabilities of both classes, shape (n_rows, 2), for `odds`, shape (n_rows,)."""
    probabilities = np.empty((len(odds), 2))
    for r in range(len(odds)):
        probabilities[r, 0], probabilities[r, 1] = 1 / (1 + odds[r]), odds[r] / (1 + odds[r])
    return probabilities


@jit
def _subtract_row_maxima(scores: Floats) -> Floats:
    shifted = np.empty(scores.shape)
    for r in range(len(scores)):
        maximum = -np.inf
        for k in range(scores.shape[1]):
            maximum = max(maximum, scores[r, k])
        for k in range(scores.shape[1]):
            shifted[r, k] = scores[r, k] - maximum
    return shifted


@jit
def _normalize_rows(odds: Floats) -> None:
    for r in range(len(odds)):
        total = 0.0
        for k in range(odds.shape[1]):
            total += odds[r, k]
        for k in range(odds.shape[1]):
            odds[r, k] /= total


@dataclass(frozen=True)
class Calibration:
    """Maps scores to calibrated logits: ``(1 - shrinkage) * factor * scores + shrinkage * prior``.

    Attributes
    ----------
    rounds : array of shape (n_stages,)
        The round counts at which the parameters were fitted.
    factors : array of shape (n_stages,)
        Inverse temperatures.
    shrinkage : array of shape (n_stages,) or None
        The weight of `prior`, in [0, 1). None means 0.
    prior : array of shape (n_scores,) or None
        The logits of the class prior, or its log-odds for two classes.
    """

    rounds: Ints
    factors: Floats
    shrinkage: Floats | None = None
    prior: Floats | None = None

    def get_transform(self, n_rounds: int) -> OutputTransform:
        """Return the transform for the scores after `n_rounds` rounds."""
        factor = self.interpolate_factor(n_rounds)
        if self.shrinkage is None or self.prior is None:
            return OutputTransform(factor)
        if n_rounds >= self.rounds[-1]:
            shrinkage = float(self.shrinkage[-1])
        else:
            shrinkage = float(np.interp(np.log(n_rounds), np.log(self.rounds), self.shrinkage))
        return OutputTransform((1 - shrinkage) * factor, shrinkage * self.prior if shrinkage else 0.0)

    def interpolate_factor(self, n_rounds: int) -> float:
        """Return the inverse temperature after `n_rounds` rounds, by log-log interpolation."""
        if n_rounds >= self.rounds[-1]:
            return float(self.factors[-1])
        return float(np.exp(np.interp(np.log(n_rounds), np.log(self.rounds), np.log(self.factors))))
