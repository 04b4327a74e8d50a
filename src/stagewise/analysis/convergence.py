"""Diagnose from a noisy learning curve whether a model is still improving, has converged or overfits."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn.base import is_classifier

from stagewise.analysis import losses
from stagewise.analysis.replay import Columns, compute_weighted_sum, iterate_scores, normalize_weights
from stagewise.data.labeled_data import LabeledData
from stagewise.objectives.losses import LogLoss, SquaredError
from stagewise.runtime.span import Floats

_MIN_RELATIVE_CHANGE = 0.01  # of the curve's final smoothed value
# Significance thresholds, in standard errors. The minimum is selected for its low value, so it needs more.
_Z_FROM_MINIMUM, _Z_FROM_MIDPOINT = 2.5, 2.0
_MAX_SAMPLED_ROUNDS = 8  # per window, to estimate a standard error

_format_loss, _format_rate = "{:.4g}".format, "{:.1%}".format


class Verdict(NamedTuple):
    """The convergence status of a model, with a sentence that explains it in ``text``.

    ``round`` is where the error levelled off or began to rise, and None while it still falls.
    """

    kind: Literal["improving", "levelled off", "overfitting"]
    round: int | None
    text: str


def diagnose_convergence(
    model: Any, columns: Columns, test_rows: LabeledData | None, trained_on_rows: bool | None
) -> Verdict:
    """Classify the test curve in ``columns``, or else the validation loss, or else the training curve."""
    # A quantile model can improve while its RMSE rises, so its loss decides.
    uses_loss = losses.get_reported_loss(model).predicts_quantile
    name = "loss" if uses_loss else "error" if is_classifier(model) else "RMSE"
    format_value = _format_rate if is_classifier(model) else _format_loss
    if test_rows is not None and is_classifier(model):
        return _diagnose_classifier(model, columns, test_rows)
    if test_rows is not None:
        loss_class = losses.get_reported_loss(model) if uses_loss else SquaredError
        evaluator = losses.LossEvaluator(model, loss_class, test_rows.y, np.ones(len(test_rows.y)))
        standard_error = partial(
            _estimate_standard_error, model, test_rows, evaluator.compute_row_losses, is_rmse=not uses_loss
        )
        curve = columns["test_loss" if uses_loss else "test_error"]
        return classify_curve(curve, f"test {name}", format_value, standard_error)
    if "validation_loss" in model.history_ and np.isfinite(model.history_["validation_loss"]).all():
        if getattr(model, "stopped_early_", False):
            text = f"Levelled off at round {len(model)}: later rounds did not lower the validation loss."
            return Verdict("levelled off", len(model), text)
        return classify_curve(model.history_["validation_loss"], "validation loss", _format_loss)
    name = f"{name} on these rows" if trained_on_rows is False else f"training {name}"
    curve = columns["loss" if uses_loss else "train_error"]
    verdict = classify_curve(curve, name, format_value, is_held_out=False)
    caution = "Overfitting cannot be seen from training rows: that takes test rows."
    return verdict._replace(text=f"{verdict.text} {caution}")


def _diagnose_classifier(model: Any, columns: Columns, rows: LabeledData) -> Verdict:
    """Classify the test error, or the test log-loss if the error has no trend, as with a rare class."""

    def compute_errors(scores: Floats, _: int) -> Floats:
        return losses.compute_row_errors(model, rows.y, scores)

    # The minimum standard error keeps a change in one label from counting as a trend.
    standard_error = partial(_estimate_standard_error, model, rows, compute_errors, minimum=0.5 / rows.y.size)
    error_verdict = classify_curve(columns["test_error"], "test error", _format_rate, standard_error)
    if error_verdict.kind != "levelled off" or rows.y.ndim == 2 or len(model.classes_) < 2:
        return error_verdict
    curve, compute_log_losses = columns["test_loss"], partial(losses.compute_row_log_losses, model, rows.y)
    # The exponential loss of test rows grows even while the model improves, so it is no substitute.
    if losses.get_reported_loss(model) is not LogLoss:
        weights, stages = normalize_weights(rows), iterate_scores(model, rows)
        curve = np.array(
            [compute_weighted_sum(weights, compute_log_losses(scores, k)) for k, scores in stages]
        )
    standard_error = partial(_estimate_standard_error, model, rows, compute_log_losses)
    loss_verdict = classify_curve(curve, "test log-loss", _format_loss, standard_error)
    return error_verdict if loss_verdict.kind == "levelled off" else loss_verdict


def _estimate_standard_error(
    model: Any,
    rows: LabeledData,
    compute_row_losses: losses.RowLossFunction,
    *windows: range,
    minimum: float = 0.0,
    is_rmse: bool = False,
) -> float:
    """Return the standard error of the difference in mean loss between two ``windows`` of rounds.

    Both are scored on the same ``rows``, so the differences are paired. With ``is_rmse``, the row losses are
    squared errors and the result is in units of RMSE.
    """
    weights, means = normalize_weights(rows), []
    for window in windows:
        sample = window[:: -(-len(window) // _MAX_SAMPLED_ROUNDS)]
        row_losses = (compute_row_losses(scores, k) for k, scores in iterate_scores(model, rows, sample))
        means.append(sum(row_losses, np.zeros(len(weights))) / len(sample))
    changes = means[1] - means[0]
    error = float(np.hypot.reduce(weights * (changes - compute_weighted_sum(weights, changes)), initial=0.0))
    if is_rmse:  # a − b = (a² − b²) / (a + b)
        error /= sum(compute_weighted_sum(weights, mean) ** 0.5 for mean in means) or 1.0
    return max(error, minimum)


def classify_curve(
    curve: Floats,
    name: str,
    format_value: Callable[[float], str],
    standard_error: Callable[[range, range], float] | None = None,
    is_held_out: bool = True,
) -> Verdict:
    """Compare the end of the smoothed ``curve`` with its minimum, and then with its midpoint.

    Parameters
    ----------
    curve : array of shape (n_rounds,)
        The error or loss. Round k is averaged with the rounds within k // 10 of it.
    name, format_value
        The name of the metric and the format of its values in the text.
    standard_error : callable, optional
        Returns the standard error of the difference between the curve's means over two windows of rounds.
    is_held_out : bool
        Whether the curve is from held-out rows. Otherwise a rise is not reported as overfitting.
    """
    round_count = len(curve)
    windows = [range(k - k // 10, min(k + k // 10, round_count) + 1) for k in range(1, round_count + 1)]
    smoothed = np.array([curve[window.start - 1 : window.stop - 1].mean() for window in windows])
    best, middle, last = int(smoothed.argmin()), (round_count - 1) // 2, round_count - 1
    min_change = _MIN_RELATIVE_CHANGE * abs(smoothed[last])

    def is_significant(change: float, index: int, z: float) -> bool:
        # The text quotes the unsmoothed values, so they must change in the same direction.
        is_consistent = (curve[last] - curve[index]) * (smoothed[last] - smoothed[index]) > 0
        if not (is_consistent and change > min_change):
            return False
        return standard_error is None or change > z * standard_error(windows[index], windows[last])

    def describe_round(index: int) -> str:
        return f"{format_value(curve[index])} at round {index + 1}"

    rise, late_rise = smoothed[last] - smoothed[best], smoothed[last] - smoothed[middle]
    is_above_best, end = curve[best] < curve[last], describe_round(last)
    rises_late = standard_error is not None and is_significant(late_rise, middle, _Z_FROM_MIDPOINT)
    if is_held_out and (is_significant(rise, best, _Z_FROM_MINIMUM) or (rises_late and is_above_best)):
        change = f"the {name} rose from {describe_round(best)} to {end}"
        text = f"Overfitting from about round {best + 1}: {change}. Use fewer rounds, or early stopping."
        return Verdict("overfitting", best + 1, text)
    if round_count == 1 and curve[0] > 0:
        text = f"One round shows no trend: the {name} is {format_value(curve[0])}."
        return Verdict("improving", None, text)
    if smoothed[last] > 0 and is_significant(-late_rise, middle, _Z_FROM_MIDPOINT):
        change = f"the {name} fell from {describe_round(middle)} to {end}"
        return Verdict("improving", None, f"Still improving: {change}. More rounds may help.")
    tolerance = max(min_change, standard_error(windows[middle], windows[last]) if standard_error else 0.0)
    start = int((smoothed <= smoothed[last] + tolerance).argmax())
    text = f"Levelled off from about round {start + 1}: the {name} is {describe_round(start)}"
    text += "." if start == last else f" and {end}."
    if standard_error and rise > min_change and is_above_best:
        text += f" It was {describe_round(best)}, but that difference is not significant on these test rows."
    return Verdict("levelled off", start + 1, text)
