"""The validation loss by which AdaBoost classifiers stop early."""

import numpy as np

from stagewise.boosting.rule import Task
from stagewise.boosting.temperature import TemperatureFitter, compute_logit_scale
from stagewise.model.probabilities import Calibration, expand_logits
from stagewise.runtime.span import Floats, Ints32

_RARE_FRACTION = 0.5  # of a balanced class's weight
_MAX_TIED_FRACTION = 0.4  # of the weight, if a class is rare; one stump always ties more
_MAX_WARM_UP_CALLS = 20  # since rows of equal features tie forever
_N_BUCKETS = 251


class CalibratedLoss:
    """Maps raw scores, shape (n_rows, n_scores), to their log-loss on ``y`` after calibration on ``y``.

    AdaBoost's scores outgrow their accuracy, so their plain log-loss rises while the model improves. They
    are therefore divided by their best temperature. A temperature alone fits a rare class's prior exactly if
    the scores are constant and badly if they vary, so there the centred scores plus the prior also compete.

    Attributes
    ----------
    is_warming_up : bool
        Whether no scores have distinguished the rows yet. On a rare class, the first weak learners give all
        or most rows the same score. The loss of such a round is about the prior's, which later rounds may
        fail to beat on a few rare rows by chance, so early stopping must not select it.
    """

    def __init__(self, y: Ints32, weights: Floats, task: Task) -> None:
        self._parallel, self._n_classes = task.team, task.n_classes
        self._weights = weights / task.team.total(weights.sum())
        size = 1 / task.team.total(self._weights @ self._weights)
        self._fitter = TemperatureFitter(y, self._weights, size, task.team)
        labels = y.T if y.ndim == 2 else [y]
        totals = np.array([np.bincount(label, self._weights, task.n_classes) for label in labels], np.float64)
        frequencies = task.team.total(totals)
        self._has_rare_class = frequencies.min() < _RARE_FRACTION / task.n_classes
        logits = np.log(frequencies + 1 / (size + 2))
        self._prior = np.diff(logits)[:, 0] if task.n_classes == 2 else logits[0]
        self._factor, self._intercept = 1.0, np.zeros(task.n_scores)
        self.is_warming_up, self._n_calls = True, 0

    def __call__(self, scores: Floats) -> float:
        if self.is_warming_up:
            self._n_calls += 1
            limit = _MAX_TIED_FRACTION if self._has_rare_class else 1 - 1e-9
            self.is_warming_up = (
                self._n_calls < _MAX_WARM_UP_CALLS and self._compute_tied_fraction(scores) >= limit
            )
        self._factor, loss = self._fit_factor(scores, None)
        self._intercept = np.zeros(scores.shape[1])
        if self._has_rare_class:
            means = self._parallel.total(np.einsum("i,ik->k", self._weights, scores))
            factor, centered_loss = self._fit_factor(
                scores - means, expand_logits(self._prior[None], self._n_classes)
            )
            if centered_loss < loss:
                self._factor, self._intercept, loss = factor, self._prior - factor * means, centered_loss
        return loss

    def _compute_tied_fraction(self, scores: Floats) -> float:
        """Return about the largest fraction of the weight with equal scores. Rows are hashed to buckets."""
        hashes = scores.view(np.uint64) % _N_BUCKETS @ np.arange(1, scores.shape[1] + 1, dtype=np.uint64)
        totals = np.bincount((hashes % _N_BUCKETS).astype(np.intp), self._weights, _N_BUCKETS)
        return float(self._parallel.total(totals.astype(np.float64)).max())

    def _fit_factor(self, scores: Floats, offsets: Floats | None) -> tuple[float, float]:
        logits = expand_logits(scores, self._n_classes)
        scale = compute_logit_scale(logits, self._weights, self._parallel)
        factor, loss = self._fitter.fit_factor(logits / scale, offsets)
        return factor / scale, loss

    def get_calibration(self) -> Calibration:
        """Return the map ``factor * scores + intercept`` of the latest call, as an equal-parts mixture."""
        return Calibration(
            np.ones(1, np.int64), np.array([2 * self._factor]), np.array([0.5]), 2 * self._intercept
        )
