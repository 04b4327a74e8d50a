"""Replay a fitted model's rounds on labelled rows, with memory that does not grow with the round count."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from stagewise.analysis.losses import (
    LossEvaluator,
    compute_row_errors,
    get_reported_loss,
    has_custom_loss,
    is_adaboost_classifier,
)
from stagewise.boosting.algorithms.relative_losses import RelativeLosses
from stagewise.data.labeled_data import LabeledData
from stagewise.model.output_transform import MAX_EXPONENT
from stagewise.model.terms import predict_leaves
from stagewise.objectives.losses import Loss, SquaredError
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats
from stagewise.runtime.thread_pool import create_serial_pool
from stagewise.runtime.threads import resolve_thread_count

type Columns = dict[str, NDArray[Any]]
"""Arrays of equal length, by name."""

_MIN_UNCLIPPED_WEIGHT = 1e-15  # training raises row weights that fall below machine epsilon
_MAX_BLOCK_ELEMENTS = 1 << 21  # rows times rounds of AdaBoost.R2 predictions in memory at once


class Replay(NamedTuple):
    """The results of one pass over a model's rounds.

    Attributes
    ----------
    columns : dict of arrays of shape (n_rounds,)
        Per-round metrics, which always include ``"train_error"`` and ``"loss"``.
    history : dict of arrays
        The first entries that ``history_`` would have if the model had been fitted to these rows.
    mean_weights : array of shape (n_rows,) or None
        For a classifier, each row's mean weight over the rounds. They sum to 1.
    log_exponential_loss : array of shape (n_rounds,) or None
        For an AdaBoost classifier, the logarithm of the loss, which stays finite where the loss overflows.
    """

    columns: Columns
    history: Columns
    mean_weights: Floats | None = None
    log_exponential_loss: Floats | None = None


def replay_rounds(model: Any, rows: LabeledData) -> Replay:
    """Compute the per-round metrics of any fitted ``model`` on ``rows``."""
    if is_classifier(model):
        return (_replay_adaboost if is_adaboost_classifier(model) else _replay_classifier)(model, rows)
    return (_replay_adaboost_r2 if model.ensemble_.median else _replay_regressor)(model, rows)


def iterate_scores(
    model: Any, rows: LabeledData, round_counts: Sequence[int] | None = None
) -> Iterator[tuple[int, Floats]]:
    """Yield each of ``round_counts`` (by default all) with the raw scores after that many rounds.

    The scores have shape (n_rows, n_scores), and the next iteration overwrites them.
    """
    thread_count = resolve_thread_count(model.n_jobs)
    stages = model.ensemble_.iterate_staged_scores(rows.inputs, thread_count, round_counts)
    if rows.offsets is not None:
        stages = (scores + rows.offsets for scores in stages)
    return zip(round_counts or range(1, len(model) + 1), stages, strict=True)


def normalize_weights(rows: LabeledData) -> Floats:
    """Return a new array of the sample weights scaled to sum to 1, shape (n_rows,)."""
    return rows.all_weights / rows.all_weights.sum()


def compute_weighted_sum(weights: Floats, values: NDArray[Any]) -> float:
    """Return the dot product without BLAS, whose threads would spin against the prediction threads."""
    return float(np.einsum("i,i", weights, values))


def compute_clipped_exp(exponents: Any) -> Any:
    """Return exp(``exponents``), with the exponents clipped so that it does not overflow."""
    return np.exp(np.minimum(exponents, MAX_EXPONENT))


class AdaBoostWeights:
    """Recomputes AdaBoost's row weights, proportional to exp(−yF), from raw scores.

    A problem is a set of weights that is boosted separately. A one-versus-rest or multilabel model has one
    binary problem per class or label, and any other model has a single problem.

    Attributes
    ----------
    class_count : int
        The number of classes in each problem.
    """

    def __init__(self, model: Any, rows: LabeledData) -> None:
        score_count, y = len(model.ensemble_.baseline), rows.y
        is_one_vs_rest = y.ndim == 2 or len(model.ensemble_.rounds[0]) > 1
        self.class_count = 2 if is_one_vs_rest else len(model.classes_)
        self._y, self._row_indices = y, np.arange(len(y))
        if self.class_count == 2:
            is_indicator = y.ndim == 2 or score_count == 1
            is_positive = y.T == 1 if is_indicator else y == np.arange(score_count)[:, None]
            self._is_positive = np.ascontiguousarray(np.atleast_2d(is_positive))
            self._half_signs = self._is_positive - 0.5  # the scores are log-odds, which are 2F
        with np.errstate(divide="ignore"):
            self._log_initial_weights = np.log(normalize_weights(rows))

    def find_misclassified(self, increments: Floats) -> NDArray[Any]:
        """Return where one round's score ``increments`` alone are wrong, shape (n_problems, n_rows)."""
        if self.class_count == 2:
            return (increments.T > 0) != self._is_positive
        return (increments.argmax(axis=1) != self._y)[None]

    def compute_weights(self, scores: Floats) -> tuple[Floats, float]:
        """Return the weights, shape (n_problems, n_rows), and the logarithm of the mean exponential loss.

        Each problem's weights sum to 1.
        """
        if self.class_count == 2:
            margins = self._half_signs * scores.T
        else:
            mean_scores = np.einsum("ik->i", scores) / self.class_count
            margins = (scores[self._row_indices, self._y] - mean_scores)[None]
        weights = self._log_initial_weights - margins
        maxima = weights.max(axis=1, keepdims=True)
        weights -= maxima
        np.exp(weights, out=weights)
        totals = weights.sum(axis=1, keepdims=True)
        weights *= 1 / totals
        return weights, float(np.logaddexp.reduce(maxima + np.log(totals), axis=None)) - math.log(len(maxima))


def _replay_adaboost(model: Any, rows: LabeledData) -> Replay:
    """Replay any AdaBoost classification algorithm."""
    reweighting, initial_weights = AdaBoostWeights(model, rows), normalize_weights(rows)
    previous_scores = np.tile(model.ensemble_.baseline, (len(rows.y), 1))
    weights, weight_sums = reweighting.compute_weights(previous_scores)[0], np.zeros(len(rows.y))
    has_weight, metrics = initial_weights > 0, defaultdict(list)
    exact_count = 1  # the replay matches `history_` only until training clips a weight
    for round_count, scores in iterate_scores(model, rows):
        if exact_count == round_count - 1:
            exact_count += int(weights.min(initial=1, where=has_weight) > _MIN_UNCLIPPED_WEIGHT)
        is_wrong = reweighting.find_misclassified(scores - previous_scores)
        metrics["error"].append(compute_weighted_sum(weights.ravel(), is_wrong.ravel()) / len(weights))
        row_errors = compute_row_errors(model, rows.y, scores)
        metrics["train_error"].append(compute_weighted_sum(initial_weights, row_errors))
        weights, log_of_loss = reweighting.compute_weights(scores)
        metrics["log_of_loss"].append(log_of_loss)
        for problem_weights in weights:
            weight_sums += problem_weights
        previous_scores[:] = scores
    columns = {name: np.array(values) for name, values in metrics.items()}
    log_exponential_loss = columns.pop("log_of_loss")
    columns["edge"] = 1 - 1 / reweighting.class_count - columns["error"]
    columns["loss"] = compute_clipped_exp(log_exponential_loss)
    # A weak learner with a vote of 0 does not change the scores, so its error cannot be recovered.
    has_vote = [all(term.step for term in terms) for terms in model.ensemble_.rounds[:exact_count]]
    history = {"error": np.where(has_vote, columns["error"][:exact_count], np.nan)}
    return Replay(columns, history, weight_sums / weight_sums.sum(), log_exponential_loss)


def _replay_classifier(model: Any, rows: LabeledData) -> Replay:
    """Replay a classifier that has no row weights. Gradient fractions take their role."""
    evaluator = LossEvaluator(model, get_reported_loss(model), rows.y, rows.all_weights)
    initial_weights, weight_sums, errors, losses = normalize_weights(rows), np.zeros(len(rows.y)), [], []
    for round_count, scores in iterate_scores(model, rows):
        errors.append(compute_weighted_sum(initial_weights, compute_row_errors(model, rows.y, scores)))
        losses.append(evaluator.compute_mean_loss(scores, round_count))
        weight_sums += evaluator.compute_gradient_fractions()
    columns = {"train_error": np.array(errors), "loss": np.array(losses)}
    history = {} if has_custom_loss(model) else {"loss": columns["loss"]}
    return Replay(columns, history, weight_sums / weight_sums.sum())


def _replay_regressor(model: Any, rows: LabeledData) -> Replay:
    """Replay a regressor whose score is a sum of its weak learners."""
    loss_class, losses = get_reported_loss(model), defaultdict(list)
    loss_classes: set[type[Loss]] = {SquaredError, loss_class}
    evaluators = {loss: LossEvaluator(model, loss, rows.y, rows.all_weights) for loss in loss_classes}
    for round_count, scores in iterate_scores(model, rows):
        for loss, evaluator in evaluators.items():
            losses[loss].append(evaluator.compute_mean_loss(scores, round_count))
    columns = {"train_error": np.sqrt(losses[SquaredError]), "loss": np.array(losses[loss_class])}
    return Replay(columns, {} if has_custom_loss(model) else {"loss": columns["loss"]})


def _replay_adaboost_r2(model: Any, rows: LabeledData) -> Replay:
    """Replay AdaBoost.R2 in blocks of rows, sorting each row's predictions once for all the rounds."""
    ensemble, weights, row_count = model.ensemble_, normalize_weights(rows), len(rows.y)
    squared_errors, block_size = np.zeros(len(ensemble)), max(_MAX_BLOCK_ELEMENTS // len(ensemble), 1)
    for start in range(0, row_count, block_size):
        block = np.arange(start, min(start + block_size, row_count))
        inputs = rows.inputs if len(block) == row_count else rows.inputs.take(block)
        residuals = np.empty((len(ensemble), len(block)))
        for round_residuals, term in zip(residuals, ensemble.terms, strict=True):
            leaf_indices, leaf_values = predict_leaves(term.member, inputs)
            np.subtract(leaf_values[:, 0].take(leaf_indices), rows.y[block], out=round_residuals)
        residuals = np.ascontiguousarray(residuals.T)
        order = residuals.argsort(axis=1)
        _add_squared_medians(residuals, order, ensemble.steps, weights[block], squared_errors)
    errors = np.array([error for error, _ in iterate_r2_rounds(model, rows)])
    columns = {"error": errors, "edge": 0.5 - errors, "alpha": ensemble.steps.copy()}
    columns |= {"train_error": np.sqrt(squared_errors), "loss": squared_errors}
    return Replay(columns, {"error": errors})


def iterate_r2_rounds(model: Any, rows: LabeledData) -> Iterator[tuple[float, Floats]]:
    """Yield each AdaBoost.R2 round's average loss, and the row weights after it, shape (n_rows,)."""
    state = RelativeLosses(rows.y, normalize_weights(rows), model.loss, create_serial_pool())
    tolerances = np.full(len(rows.y), 1e-12 * np.abs(rows.y).max())
    for term, recorded_error in zip(model.ensemble_.terms, model.history_["error"], strict=True):
        # As in training, the rounding errors of a perfect fit are not scaled up into losses.
        predictions = predict_leaves(term.member, rows.inputs)
        error = state.compute_losses(predictions, tolerances * (not recorded_error))
        state.reweight(term.step)
        yield error, state.weights.copy()


@jit
def _add_squared_medians(residuals: Floats, order: Any, votes: Floats, weights: Floats, sums: Floats) -> None:
    """Add to ``sums[k]`` each row's weight times the squared weighted median of its first k + 1 residuals.

    ``residuals`` and its argsort ``order`` have shape (n_rows, n_rounds). A round moves the median by only a
    few ranks, so it is updated incrementally.
    """
    ranks = np.empty(len(votes), np.int64)
    for row in range(len(residuals)):
        for rank in range(len(votes)):
            ranks[order[row, rank]] = rank
        ranked_votes = np.zeros(len(votes))
        median_rank, votes_below, total_votes = ranks[0], 0.0, 0.0
        for k in range(len(votes)):
            ranked_votes[ranks[k]] = votes[k]
            total_votes += votes[k]
            votes_below += votes[k] * (ranks[k] < median_rank)
            while total_votes > 0 and median_rank > 0 and votes_below >= 0.5 * total_votes:
                median_rank -= 1
                votes_below -= ranked_votes[median_rank]
            while (
                median_rank + 1 < len(votes) and votes_below + ranked_votes[median_rank] < 0.5 * total_votes
            ):
                votes_below += ranked_votes[median_rank]
                median_rank += 1
            sums[k] += weights[row] * residuals[row, order[row, median_rank]] ** 2
