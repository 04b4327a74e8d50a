"""The base of the gradient-based algorithms: scores, derivatives and subsampling."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.boosting.problem import NO_PENALTY, Penalty, Problem
from stagewise.boosting.row_sampling import subsample_weights
from stagewise.boosting.rule import Degenerate, Rule, Task
from stagewise.model.terms import FittedEstimator, Readout, Term
from stagewise.model.tree import FittedTree
from stagewise.objectives.gradients import GradientBuffer
from stagewise.objectives.losses import Loss
from stagewise.objectives.offsets import fit_offset_baseline
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats

_MAX_SCORE = 1e145  # squares of larger scores would overflow
_MIN_RELATIVE_HESSIAN = 1e-3  # bounds the working residuals


class GradientBoostingBase(Rule):
    """Each round fits a weak learner to each score's negative gradients, and adds ``learning_rate`` times it.

    If a subclass sets ``second_order``, the rows are weighted by their hessians in that fit, which makes it
    a Newton step. Otherwise they have their sample weights.
    """

    answers = ("number",)
    second_order: bool

    def __init__(
        self, task: Task, loss: Loss, penalty: Penalty = NO_PENALTY, subsample_fraction: float = 1.0
    ) -> None:
        super().__init__(task)
        self.loss, self.learning_rate, self._subsample = loss, task.learning_rate, subsample_fraction
        self.uses_random = subsample_fraction < 1
        self._score_bound = self._term_bound = 0.0  # on the magnitude of all terms so far, and of the next
        y, self._offsets = task.y, task.offsets
        if self._offsets is not None and loss.is_residual_loss:
            y, self._offsets = y - self._offsets[:, 0], None
        self.buffer = GradientBuffer(y, task.weights, task.n_scores, loss.has_hessian, task.team)
        self.loss.validate_targets(self.buffer, is_training=True)
        self.loss.prepare(self.buffer)
        self.start_from(self.compute_baseline())
        hessian_scale = loss.compute_hessian_scale(self.buffer) if penalty.relative else 1
        self.penalty = penalty.rescale(self.buffer.weight_scale, hessian_scale)
        fit_weights = self.buffer.hessians if self.second_order else [self.buffer.weights] * task.n_scores
        self._problems = [
            Problem(self.buffer.gradients[k], fit_weights[k], column=k, penalty=self.penalty)
            for k in range(task.n_scores)
        ]

    def compute_baseline(self) -> Floats:
        """Return the initial raw scores of a new model, shape (n_scores,)."""
        baseline = self.loss.compute_baseline(self.buffer)
        if self._offsets is None:
            return baseline
        return fit_offset_baseline(self.loss, self.buffer, self._offsets, baseline)

    def start_from(self, baseline: Floats) -> None:
        super().start_from(baseline)
        self.buffer.scores[:] = baseline[:, None] if self._offsets is None else (baseline + self._offsets).T
        self.loss.compute_gradients(self.buffer)

    def pose(self) -> list[Problem]:
        if self._subsample == 1:
            return self._problems
        seed = self.task.random.randint(2**31 - 1)
        return [
            replace(problem, weights=subsample_weights(problem.weights, self._subsample, seed, self.task))
            for problem in self._problems
        ]

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        return self.create_term(problem, member, readout, self.learning_rate)

    def create_term(self, problem: Problem, member: FittedEstimator, readout: Readout, step: float) -> Term:
        """Return ``member`` with the weight ``step``, or raise `Degenerate` if the scores could overflow."""
        self._term_bound = abs(step) * _find_largest_magnitude(readout.table)
        if not self._score_bound + self._term_bound < _MAX_SCORE:
            raise Degenerate("the scores were diverging", "A lower learning_rate may help.")
        return Term(member, "value", step, problem.column)

    def update(self, problem: Problem, term: Term, readout: Readout) -> None:
        # A warm start replays terms without `create_term`, so their bound is still 0.
        self._score_bound += self._term_bound or abs(term.step) * _find_largest_magnitude(readout.table)
        self._term_bound = 0.0
        if isinstance(term.member, FittedTree):
            self.loss.observe_leaves(self.buffer, readout)
        self.buffer.add_predictions(term.column, term.step, readout)
        if term.column == len(self._problems) - 1:
            self.record = {"loss": self.loss.compute_gradients(self.buffer)}

    def create_residual_task(self) -> Task:
        """Return a least-squares task whose targets are what the current scores and the offsets leave.

        With one score these are the working residuals g / h, weighted by h: for the Poisson loss, a count's
        ratio to its expected count, weighted by the exposure.
        """
        buffer, weights = self.buffer, self.buffer.weights
        if self.loss.is_residual_loss:
            y = buffer.y - buffer.scores[0]
        elif self.task.n_scores > 1:
            y = (buffer.gradients / np.maximum(weights, 1e-290)).T
        else:
            mean_hessian = buffer.parallel.total(buffer.hessians[0].sum()) / buffer.total_weight
            weights = np.maximum(buffer.hessians[0], _MIN_RELATIVE_HESSIAN * mean_hessian * weights)
            y = buffer.gradients[0] / np.maximum(weights, 1e-290)
        return replace(self.task, y=y, classes=None, weights=weights, offsets=None)

    def create_loss_function(self, y: Any, weights: Floats) -> Callable[[Floats], float]:
        """Return a function from raw scores, shape (n_rows, n_scores), to the mean loss on ``y``."""
        buffer = GradientBuffer(y, weights, self.task.n_scores, self.loss.has_hessian, self.task.team)
        self.loss.validate_targets(buffer, is_training=False)

        def compute_mean_loss(scores: Floats) -> float:
            buffer.scores[:] = scores.T
            return self.loss.compute_gradients(buffer)

        return compute_mean_loss


@jit
def _find_largest_magnitude(values: Floats) -> float:
    """Return the greatest absolute value, or NaN. NumPy takes ten times as long on a small tree."""
    largest = 0.0
    for value in values.flat:
        largest = abs(value) if abs(value) > largest or value != value else largest
    return largest
