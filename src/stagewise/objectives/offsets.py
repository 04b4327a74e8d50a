"""The baseline of a model whose raw scores include a given offset for each row."""

import numpy as np

from stagewise.objectives.custom import search_line
from stagewise.objectives.gradients import GradientBuffer
from stagewise.objectives.losses import Loss
from stagewise.runtime.span import Floats

_MAX_ITERATIONS, _TOLERANCE = 200, 1e-9


def fit_offset_baseline(loss: Loss, buffer: GradientBuffer, offsets: Floats, baseline: Floats) -> Floats:
    """Return the constant scores of least loss when added to ``offsets``, shape (n_rows, n_scores).

    ``baseline`` is the solution without offsets. The scores of ``buffer`` are overwritten.
    """
    baseline = baseline - buffer.parallel.total(buffer.weights @ offsets) / buffer.total_weight
    if len(baseline) > 1:
        return _match_class_weights(buffer, offsets, baseline)
    buffer.scores[:] = (offsets + baseline).T
    ones = np.ones(len(offsets))
    return baseline + search_line(loss, buffer, 0, ones, ones > 0, np.inf)


def _match_class_weights(buffer: GradientBuffer, offsets: Floats, baseline: Floats) -> Floats:
    """Minimise the softmax log-loss by iterative scaling: each class's expected weight becomes its actual."""
    actual = buffer.parallel.total(np.bincount(buffer.y.astype(np.intp), buffer.weights, len(baseline)))
    for _ in range(_MAX_ITERATIONS):
        logits = offsets + baseline
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        expected = buffer.parallel.total((buffer.weights / odds.sum(axis=1)) @ odds)
        step = np.log(actual.clip(1e-300)) - np.log(expected.clip(1e-300))
        baseline = baseline + step
        if np.abs(step).max() < _TOLERANCE:
            break
    return baseline
