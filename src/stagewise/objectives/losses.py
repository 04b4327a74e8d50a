"""The losses of gradient boosting. To add one, write its class here and give it a `register_loss`.

The estimators, the command line, the model file and the analysis all read `LOSSES`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from stagewise.distributed.communicator import ParallelContext
from stagewise.model.output_transform import IDENTITY, OutputTransform
from stagewise.model.terms import Readout
from stagewise.objectives.gradients import (
    MAX_EXPONENT,
    MIN_HESSIAN,
    Derivatives,
    GradientBuffer,
    clip_derivatives,
    single_score_task,
    softmax_task,
)
from stagewise.objectives.quantiles import compute_quantiles
from stagewise.runtime.kernel import Kernel, inline
from stagewise.runtime.maths import exp, log
from stagewise.runtime.simd import Vector, absolute, maximum, minimum, splat, where
from stagewise.runtime.span import Floats

MAX_LOG_STEP = 5.0  # where a mean of exp(F) is far too small, a Newton step overshoots exponentially
_MAX_MEAN_COUNT = 100
_MIN_TIED_FRACTION = 0.02  # of the total weight, for a target value to count as tied
_RAMP_WIDTH = 0.4  # in mean absolute residuals


class Loss(ABC):
    """A loss of the targets and the raw scores.

    Parameters
    ----------
    n_classes : int
        0 for regression.
    alpha, power : float
        The estimator's parameters of those names, for the losses that use them.

    Attributes
    ----------
    title : str
        The name of its mean in reports.
    link : OutputTransform
        Turns raw scores into predictions, or into logits for a classifier.
    has_hessian : bool
        Whether the second derivative is other than 1. If not, the sample weights stand in for it.
    is_twice_differentiable : bool
        Whether a Newton step applies. If not, leaf values are searched for in the rows, in one process.
    is_residual_loss : bool
        Whether it depends only on y − F, so that an offset can be subtracted from the targets.
    max_step : float
        The most that a leaf may add to a score, before the learning rate.
    hessian_factor : float
        What Newton boosting multiplies the hessians by.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    task: ClassVar[Kernel[..., None]]
    power: float
    link = IDENTITY
    is_classification = is_binary_only = needs_positive_target = uses_alpha = predicts_quantile = False
    uses_power = is_residual_loss = False
    has_hessian = is_twice_differentiable = True
    max_step, hessian_factor, parameter = math.inf, 1.0, 0.0

    def __init__(self, n_classes: int = 0, alpha: float = 0.9, power: float = 1.5) -> None:
        self.n_classes, self.alpha = n_classes, alpha
        if self.uses_power:
            self.power = float(power)

    @abstractmethod
    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        """Return the constant scores of least loss, shape (n_scores,)."""

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        """Fill in the derivatives at the buffer's scores, and return the mean loss."""
        return buffer.compute_gradients(self.task, self.parameter)

    def compute_trial_gradients(self, trial: GradientBuffer, buffer: GradientBuffer) -> None:
        """Fill in the derivatives at a line search's ``trial`` scores, of the loss as at ``buffer``."""
        self.compute_gradients(trial)

    def compute_leaf_values(
        self,
        buffer: GradientBuffer,
        output_index: int,
        readout: Readout,
        weights: Floats,
        l1: float,
        l2: float,
    ) -> Floats:
        """Return each leaf's best step on the rows of positive ``weights``. By default, one Newton step."""
        gradients, hessians = buffer.sum_by_leaf(output_index, readout, weights).T
        return (gradients - gradients.clip(-l1, l1) if l1 else gradients) / np.maximum(hessians + l2, 1e-290)

    def compute_hessian_scale(self, buffer: GradientBuffer) -> float:
        """Return the unit of the default penalties: the factor that the data's units put on a hessian."""
        return compute_typical_unit(buffer.weights, None, 1 / buffer.weight_scale, buffer.parallel)

    def validate_targets(self, buffer: GradientBuffer, is_training: bool) -> None:  # noqa: B027
        """Raise `ValueError` if the training or validation targets are outside the loss's domain."""

    def prepare(self, buffer: GradientBuffer) -> None:  # noqa: B027
        """Inspect the training targets, before the first gradients are computed."""

    def observe_leaves(self, buffer: GradientBuffer, readout: Readout) -> None:  # noqa: B027
        """Receive the training rows' leaves in a new tree, before its values are added to the scores."""


LOSSES: dict[str, type[Loss]] = {}
"""The built-in losses by the name that ``loss=`` takes. The first of each task is its default."""


def register_loss[L: type[Loss]](
    name: str, formula: Callable[..., Derivatives], exponent: Callable[[Vector, Vector], Vector] | None = None
) -> Callable[[L], L]:
    """Return a class decorator that adds a loss to `LOSSES`.

    ``formula(y, score, exponential, parameter)`` takes vectors of rows, and is compiled into the loss's
    ``task``. For a loss that has an ``exponent``, the exponential is ``exp(exponent(y, score))``.
    """

    def register(loss: L) -> L:
        functions = {"formula": inline(formula), "exponent": inline(exponent or _get_score)}
        loss.task = single_score_task.using(name, HAS_EXPONENT=bool(exponent), **functions)
        loss.name, LOSSES[name] = name, loss
        return loss

    return register


def _get_score(y: Vector, score: Vector) -> Vector:
    return score


def list_losses(is_classification: bool) -> list[str]:
    """Return the names of the built-in losses of one task, its default first."""
    return [name for name, loss in LOSSES.items() if loss.is_classification == is_classification]


def compute_typical_unit(
    values: Floats, weights: Floats | None, one: float, parallel: ParallelContext
) -> float:
    """Return the unit of the positive ``values``, in which the user's 1 is stored as ``one``.

    It is their weighted geometric mean, which one extreme value cannot dominate. A mean from 1 to 100 is
    taken for counts, whose unit is 1, so that integer weights equal repeated rows.
    """
    if parallel.total(bool((values == one).all()), min):
        return one
    is_positive = values > 0
    weights = np.ones(np.count_nonzero(is_positive)) if weights is None else weights[is_positive]
    sums = parallel.total(np.array([np.log(values[is_positive]) @ weights, weights.sum()]))
    mean = math.exp(np.divide(*sums))
    return one if 1 - 1e-9 < mean / one < _MAX_MEAN_COUNT - 1e-6 else mean


def compute_prior_logits(buffer: GradientBuffer, n_classes: int) -> Floats:
    """Return the scores that give each class its fraction of the weight; one score for two classes."""
    weights = buffer.parallel.total(np.bincount(buffer.y.astype(np.intp), buffer.weights, n_classes))
    logs = np.log((weights / buffer.total_weight).clip(np.finfo(np.float64).eps))
    return np.diff(logs) if n_classes == 2 else logs - logs.mean()


def _compute_mean(buffer: GradientBuffer) -> float:
    return float(buffer.parallel.total((buffer.y * buffer.weights).sum()) / buffer.total_weight)


# Regression


def _differentiate_squared_error(y: Vector, score: Vector, _: Vector, parameter: float) -> Derivatives:
    return (y - score) * (y - score), splat(1.0), y - score, splat(1.0)


@register_loss("squared_error", _differentiate_squared_error)
class SquaredError(Loss):
    """(y − F)², with the derivatives of half of it."""

    title, has_hessian, is_residual_loss = "Mean squared error", False, True

    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        return np.array([_compute_mean(buffer)])


def _differentiate_pinball(y: Vector, score: Vector, _: Vector, alpha: float) -> Derivatives:
    slope = where(y < score, alpha - 1.0, alpha)
    return slope * (y - score), splat(1.0), slope, splat(1.0)


class _QuantileStepLoss(Loss):
    """A loss whose baseline and leaf values start from the ``quantile`` of the residuals."""

    has_hessian = is_twice_differentiable = False
    quantile, is_residual_loss = 0.5, True

    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        if (counts := _find_copy_counts(buffer)) is None:
            return compute_quantiles(buffer.y, buffer.weights, self.quantile, buffer.parallel)
        # Integer weights count copies, and between two copies the quantile is interpolated, as NumPy's is.
        position, total = self.quantile * (counts.sum() - 1), counts.sum()
        low, high = (
            compute_quantiles(buffer.y, counts, (rank + 0.5) / total, buffer.parallel)
            for rank in (math.floor(position), math.ceil(position))
        )
        return low + (high - low) * (position % 1)

    def compute_leaf_values(
        self,
        buffer: GradientBuffer,
        output_index: int,
        readout: Readout,
        weights: Floats,
        l1: float,
        l2: float,
    ) -> Floats:
        residuals = buffer.y - buffer.scores[0]
        return compute_quantiles(
            residuals, weights, self.quantile, buffer.parallel, readout.cells, len(readout.table)
        )


def _find_copy_counts(buffer: GradientBuffer) -> Floats | None:
    """Return the sample weights if they are integers, or else their ratios to the smallest if those are."""
    for one in 1 / buffer.weight_scale, float(buffer.weights.min()):
        if buffer.total_weight / 2**50 < one <= 2 and not (buffer.weights / one % 1).any():
            return buffer.weights / one
    return None


class _PinballLoss(_QuantileStepLoss):
    """The pinball loss, whose gradient depends only on the residual's sign.

    Scores approach a value that many targets share without ever crossing it, so the signs would stay equal
    and no tree would split. For such tied targets the gradient is therefore a ramp through 0, shifted by a
    multiplier that absorbs what the leaves' steps cannot remove, as in the augmented Lagrangian method. Leaf
    values are still exact quantiles.
    """

    predicts_quantile = True
    _tied_buffer: GradientBuffer | None = None

    def prepare(self, buffer: GradientBuffer) -> None:
        _, value_indices = np.unique(buffer.y, return_inverse=True)
        min_weight = max(_MIN_TIED_FRACTION * buffer.total_weight, 1.5 * self.compute_hessian_scale(buffer))
        is_tied = np.bincount(value_indices, buffer.weights) >= min_weight
        self._tied_rows = np.flatnonzero(is_tied[value_indices])
        self._multipliers = np.zeros(len(self._tied_rows))
        self._tied_buffer = buffer if len(self._tied_rows) else None

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        mean_loss = buffer.compute_gradients(self.task, self.quantile)
        if buffer is self._tied_buffer:
            residuals, rows = buffer.y - buffer.scores[0], self._tied_rows
            ramp_width = (
                _RAMP_WIDTH * np.einsum("i,i", np.abs(residuals), buffer.weights) / buffer.total_weight
            )
            ramp = (self._multipliers + residuals[rows] / (ramp_width or 1.0)).clip(-1, 1)
            slopes = np.where(ramp > 0, self.quantile, 1 - self.quantile)
            buffer.gradients[0, rows] = ramp * slopes * buffer.weights[rows]
        return mean_loss

    def observe_leaves(self, buffer: GradientBuffer, readout: Readout) -> None:
        if buffer is self._tied_buffer:
            gradients, weights = buffer.sum_by_leaf(0, readout, buffer.weights).T
            mean_gradients = gradients / np.maximum(weights, 1e-290)
            multipliers = self._multipliers - mean_gradients[readout.cells[self._tied_rows]]
            self._multipliers = multipliers.clip(-1, 1)


@register_loss("absolute_error", _differentiate_pinball)
class AbsoluteError(_PinballLoss):
    """|y − F|, with the derivative of half of it."""

    title = "Mean absolute error"

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        return 2 * super().compute_gradients(buffer)


def _differentiate_huber(y: Vector, score: Vector, _: Vector, delta: float) -> Derivatives:
    clipped = minimum(maximum(y - score, -delta), delta)
    return clipped * (y - score - 0.5 * clipped), splat(1.0), clipped, splat(1.0)


@register_loss("huber", _differentiate_huber)
class HuberLoss(_QuantileStepLoss):
    """Half the squared error up to δ, the α quantile of the absolute errors, and linear past it."""

    title, uses_alpha = "Huber loss", True

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        errors = np.abs(buffer.y - buffer.scores[0])
        delta = compute_quantiles(errors, buffer.weights, self.alpha, buffer.parallel)[0]
        if not delta:  # most targets tie with their scores, and a δ of 0 would make every gradient 0
            delta = compute_quantiles(errors, buffer.weights * (errors > 0), self.alpha, buffer.parallel)[0]
        return buffer.compute_gradients(self.task, delta)

    def compute_trial_gradients(self, trial: GradientBuffer, buffer: GradientBuffer) -> None:
        trial.compute_gradients(self.task, buffer.parameter)

    def compute_leaf_values(
        self,
        buffer: GradientBuffer,
        output_index: int,
        readout: Readout,
        weights: Floats,
        l1: float,
        l2: float,
    ) -> Floats:
        """Return each leaf's median residual plus its mean clipped deviation from it (Friedman, 2001)."""
        medians = super().compute_leaf_values(buffer, output_index, readout, weights, l1, l2)
        remainders = buffer.y - buffer.scores[0] - medians.take(readout.cells)
        remainders.clip(-buffer.parameter, buffer.parameter, out=remainders)
        sums, totals = (
            np.bincount(readout.cells, values, len(medians)) for values in (remainders * weights, weights)
        )
        return medians + sums / np.maximum(totals, 1e-290)


@register_loss("quantile", _differentiate_pinball)
class QuantileLoss(_PinballLoss):
    """α (y − F) where y is above F, and (1 − α)(F − y) where it is below."""

    title, uses_alpha = "Pinball loss", True

    def __init__(self, n_classes: int = 0, alpha: float = 0.9, power: float = 1.5) -> None:
        super().__init__(n_classes, alpha, power)
        self.quantile = alpha


class _PowerVarianceLoss(Loss):
    """Half the deviance of a mean μ = exp(F), where the variance is proportional to μ ** ``power``."""

    link = OutputTransform(link="exp")
    max_step = MAX_LOG_STEP
    needs_positive_target = True

    def validate_targets(self, buffer: GradientBuffer, is_training: bool) -> None:
        low = buffer.parallel.total(buffer.y.min(initial=np.inf), min)
        high = buffer.parallel.total(buffer.y.max(initial=-np.inf), max)
        allows_zero = self.power < 2
        if low < 0 or (low == 0 and not allows_zero) or (is_training and not high):
            expected = "of 0 or more, and not all 0" if allows_zero else "above 0"
            raise ValueError(
                f'loss="{self.name}" needs {"y" if is_training else "y_val"} {expected}. '
                f"Got {low:g} to {high:g}."
            )

    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        return np.log([_compute_mean(buffer)])

    def compute_hessian_scale(self, buffer: GradientBuffer) -> float:
        """Multiply by a power of the unit of ``y``, since a hessian is about weight · μ ** (2 − power)."""
        target_unit = compute_typical_unit(buffer.y, buffer.weights, 1.0, buffer.parallel)
        return super().compute_hessian_scale(buffer) * target_unit ** (2 - self.power)

    def compute_leaf_values(
        self,
        buffer: GradientBuffer,
        output_index: int,
        readout: Readout,
        weights: Floats,
        l1: float,
        l2: float,
    ) -> Floats:
        """Take the exact step, ln(Σ y μ ** (1 − power) / Σ μ ** (2 − power)), from the Newton step."""
        steps = super().compute_leaf_values(buffer, output_index, readout, weights, l1, l2)
        ratios = (1 + (2 - self.power) * steps) / np.maximum(1 - (self.power - 1) * steps, 1e-16)
        return np.log(ratios.clip(math.exp(-self.max_step)))


def _differentiate_poisson(y: Vector, score: Vector, mean: Vector, _: float) -> Derivatives:
    return y * (log(maximum(y, 1e-300)) - score) - y + mean, splat(1.0), y - mean, mean


@register_loss("poisson", _differentiate_poisson, _get_score)
class PoissonLoss(_PowerVarianceLoss):
    """Half the Poisson deviance of a mean of exp(F)."""

    title, power = "Half Poisson deviance", 1.0


def _negate_score(y: Vector, score: Vector) -> Vector:
    return 0.0 - score


def _differentiate_gamma(y: Vector, score: Vector, inverse_mean: Vector, _: float) -> Derivatives:
    ratio = maximum(y * inverse_mean, 1e-300)
    return ratio - log(ratio) - 1.0, splat(1.0), ratio - 1.0, maximum(ratio, MIN_HESSIAN)


@register_loss("gamma", _differentiate_gamma, _negate_score)
class GammaLoss(_PowerVarianceLoss):
    """Half the gamma deviance of a mean of exp(F)."""

    title, power = "Half gamma deviance", 2.0


def _differentiate_tweedie(y: Vector, score: Vector, mean: Vector, power: float) -> Derivatives:
    low, high = 1.0 - power, 2.0 - power
    factor = exp(minimum(maximum(score, -MAX_EXPONENT), MAX_EXPONENT) * low)
    observed, expected = y * factor, mean * factor
    saturated = where(y > 0.0, exp(log(maximum(y, 1e-140)) * high), 0.0)
    loss = saturated * (1.0 / (low * high)) - observed * (1.0 / low) + expected * (1.0 / high)
    return loss, splat(1.0), observed - expected, expected * high - observed * low


@register_loss("tweedie", _differentiate_tweedie, _get_score)
class TweedieLoss(_PowerVarianceLoss):
    """Half the Tweedie deviance of a mean of exp(F), for a ``power`` between 1 and 2."""

    title, uses_power = "Half Tweedie deviance", True

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        return buffer.compute_gradients(self.task, self.power)


# Classification. The targets are class indices.


def _negate_magnitude(y: Vector, score: Vector) -> Vector:
    return 0.0 - absolute(score)


def _differentiate_log_loss(y: Vector, score: Vector, odds: Vector, max_row_step: float) -> Derivatives:
    """Return the binary log-loss's `Derivatives`. ``odds`` is exp(−|score|), which cannot overflow."""
    sign = 2.0 * y - 1.0
    margin, larger_probability = sign * score, 1.0 / (1.0 + odds)
    smaller_probability = odds * larger_probability
    error = where(margin > 0.0, smaller_probability, larger_probability)
    gradient, hessian = clip_derivatives(sign * error, smaller_probability * larger_probability, max_row_step)
    return maximum(0.0 - margin, 0.0), 1.0 + odds, gradient, hessian


@register_loss("log_loss", _differentiate_log_loss, _negate_magnitude)
class LogLoss(Loss):
    """The negative log-probability of the true class. A row's Newton step stays within ±``parameter``."""

    title, is_classification, parameter = "Log-loss", True, math.inf

    def __init__(self, n_classes: int = 0, alpha: float = 0.9, power: float = 1.5) -> None:
        super().__init__(n_classes, alpha, power)
        self.hessian_factor = 1.0 if n_classes == 2 else 2.0  # as in XGBoost, since all classes move at once

    def compute_gradients(self, buffer: GradientBuffer) -> float:
        return buffer.compute_gradients(self.task if self.n_classes == 2 else softmax_task, self.parameter)

    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        return compute_prior_logits(buffer, self.n_classes)


def _negate_margin(y: Vector, score: Vector) -> Vector:
    return (1.0 - 2.0 * y) * score


def _differentiate_exponential(y: Vector, score: Vector, loss: Vector, _: float) -> Derivatives:
    return loss, splat(1.0), (2.0 * y - 1.0) * loss, loss


@register_loss("exponential", _differentiate_exponential, _negate_margin)
class ExponentialLoss(Loss):
    """exp(−yF) for y = ±1, AdaBoost's loss. F is half the log-odds."""

    title, link, is_classification, is_binary_only = "Exponential loss", OutputTransform(2.0), True, True

    def compute_baseline(self, buffer: GradientBuffer) -> Floats:
        return compute_prior_logits(buffer, 2) / 2
