"""A user-defined loss object, and line searches that need only a loss's gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stagewise.model.terms import Readout
from stagewise.objectives.gradients import MIN_HESSIAN, GradientBuffer
from stagewise.objectives.losses import MAX_LOG_STEP, Loss, compute_prior_logits
from stagewise.runtime.span import Floats, Ints32

_MIN_STEP, _MAX_STEP, _N_BISECTIONS = 1e-150, 1e140, 60


def is_loss(value: Any) -> bool:
    """Return whether ``value`` is an instance with callable ``loss`` and ``gradient`` attributes."""
    methods = (callable(getattr(value, name, None)) for name in ("loss", "gradient"))
    return not isinstance(value, type) and all(methods)


class CustomLoss(Loss):
    """Calls ``loss(y, scores)``, ``gradient(y, scores)`` and, if there is one, ``hessian(y, scores)``."""

    def __init__(self, loss: Any, is_classification: bool) -> None:
        super().__init__()
        self._loss, self.is_classification = loss, is_classification
        if (link := getattr(loss, "link", "identity")) not in ("identity", "log") and not is_classification:
            raise ValueError(f'A loss\'s link must be "identity" or "log". Got {link!r}.')
        self.has_hessian = self.is_twice_differentiable = hasattr(loss, "hessian")
        # On a logarithmic scale, a leaf of one class or of zeros has no best step: its loss has no minimum.
        if (is_classification and not self.is_twice_differentiable) or getattr(loss, "link", None) == "log":
            self.max_step = MAX_LOG_STEP

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        np.multiply(self._call_method("gradient", buffer).T, -buffer.weights, out=buffer.gradients)
        if self.has_hessian:
            hessians = np.maximum(self._call_method("hessian", buffer).T, MIN_HESSIAN)
            np.multiply(hessians, buffer.weights, out=buffer.hessians)
        return float(np.average(self._call_method("loss", buffer), weights=buffer.weights))

    def _call_method(self, method: str, buffer: GradientBuffer) -> Floats:
        """Call ``method`` of the user's loss on a copy of the scores, and validate its result."""
        y = buffer.y.astype(np.intp if self.is_classification else np.float64)
        values = (buffer.scores[0] if len(buffer.scores) == 1 else buffer.scores.T).copy()
        result = np.asarray(getattr(self._loss, method)(y, values), np.float64)
        name, shape = f"{type(self._loss).__name__}.{method}", y.shape if method == "loss" else values.shape
        if result.shape != shape and (result.ndim or method != "hessian"):
            raise ValueError(f"{name} must return an array of shape {shape}. Got shape {result.shape}.")
        if not (np.abs(result) < (np.inf if method == "loss" else 1e145)).all():
            raise ValueError(f"{name} returned NaN, infinity or a number too large to square.")
        return np.broadcast_to(result, shape)

    def compute_hessian_scale(self, buffer: GradientBuffer) -> float:
        """Scale by the initial hessians if their mean is under 0.1 of log-loss's or squared error's."""
        reference = 1.0
        if self.is_classification:
            priors = np.bincount(buffer.y.astype(np.intp), buffer.weights) / buffer.total_weight
            reference = max(float(np.mean(priors * (1 - priors))), MIN_HESSIAN)
        ratio = buffer.hessians.mean(axis=0).sum() / buffer.total_weight / reference
        return super().compute_hessian_scale(buffer) * (ratio if ratio < 0.1 else 1.0)

    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        if len(buffer.scores) > 1:
            return compute_prior_logits(buffer, len(buffer.scores))
        ones = np.ones(len(buffer.y))
        return search_line(self, buffer, 0, ones, ones > 0, _MAX_STEP)

    def compute_leaf_values(
        self,
        buffer: GradientBuffer,
        output_index: int,
        readout: Readout,
        weights: Floats,
        l1: float,
        l2: float,
    ) -> Floats:
        if self.is_twice_differentiable:
            return super().compute_leaf_values(buffer, output_index, readout, weights, l1, l2)
        ones, n_leaves = np.ones(len(weights)), len(readout.table)
        return search_line(
            self, buffer, output_index, ones, weights > 0, self.max_step, readout.cells, n_leaves
        )


def search_line(
    loss: Loss,
    buffer: GradientBuffer,
    output_index: int,
    direction: Floats,
    is_selected: Any,
    limit: float,
    leaves: Ints32 | None = None,
    n_leaves: int = 1,
) -> Floats:
    """Return each leaf's step along ``direction`` that minimises the ``is_selected`` rows' loss.

    ``direction`` has shape (n_rows,). The steps have shape (n_leaves,), and magnitudes of at most ``limit``.
    """
    trial = GradientBuffer(buffer.y, buffer.weights, len(buffer.scores), loss.has_hessian, buffer.parallel)
    trial.scores[:] = buffer.scores
    groups = np.zeros(len(direction), np.intp) if leaves is None else leaves.astype(np.intp)

    def compute_slope_signs(steps: Floats) -> Floats:
        trial.scores[output_index] = buffer.scores[output_index] + steps[groups] * direction
        loss.compute_trial_gradients(trial, buffer)
        slopes = np.bincount(groups, trial.gradients[output_index] * direction * is_selected, n_leaves)
        return np.sign(buffer.parallel.total(slopes))

    return _bisect_steps(compute_slope_signs, n_leaves, min(limit, _MAX_STEP))


def _bisect_steps(compute_slope_signs: Callable[[Floats], Floats], n_leaves: int, limit: float) -> Floats:
    """Return the minimiser within ±``limit`` of each leaf's convex function, from the signs of its slope."""
    sign, lower, upper = (
        compute_slope_signs(np.zeros(n_leaves)),
        np.full(n_leaves, _MIN_STEP),
        np.ones(n_leaves),
    )
    while (is_decreasing := (compute_slope_signs(upper * sign) * sign > 0) & (upper < limit)).any():
        lower, upper = (
            np.where(is_decreasing, upper, lower),
            np.where(is_decreasing, np.minimum(4 * upper, limit), upper),
        )
    for _ in range(_N_BISECTIONS):
        middle = np.where(
            upper > 4 * lower, np.sqrt(lower * upper), (lower + upper) / 2
        )  # geometric, then arithmetic
        is_decreasing = compute_slope_signs(middle * sign) * sign > 0
        lower, upper = np.where(is_decreasing, middle, lower), np.where(is_decreasing, upper, middle)
    return upper * sign
