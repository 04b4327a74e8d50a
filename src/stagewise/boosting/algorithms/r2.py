"""AdaBoost.R2 (Drucker 1997). Each weak learner is fitted to a weighted bootstrap sample.

    Lᵢ = loss(|errorᵢ| / the largest error),   L̄ = Σ wᵢ Lᵢ,   β = L̄ / (1 − L̄)
    vote = learning_rate · ln(1 / β),   wᵢ ← wᵢ · β^(learning_rate · (1 − Lᵢ))

The prediction is the median of the weak learners' predictions, weighted by their votes.
"""

import math

import numpy as np

from stagewise.boosting.algorithms.relative_losses import RelativeLosses
from stagewise.boosting.problem import Problem
from stagewise.boosting.row_sampling import draw_rows
from stagewise.boosting.rule import PERFECT_FIT_REASON, Degenerate, Rule, Task
from stagewise.model.terms import FittedEstimator, Readout, Term

_MIN_ROUNDING, _MAX_ROUNDING = 1e-12, 1e-8  # the error of a leaf's mean, relative to the target


class AdaBoostR2(Rule):
    """AdaBoost.R2. Each round draws one bootstrap index for each row of positive weight."""

    name = "AdaBoost.R2"
    answers = ("number",)
    median = True

    def __init__(self, task: Task, loss: str) -> None:
        super().__init__(task)
        self._losses = RelativeLosses(task.y, task.first_shares(), loss, task.team.pool)
        self._readout: Readout | None = None
        # Squared errors would lose precision if the mean were far from zero.
        self._offset = float(task.y[0]) if abs(task.y[0]) > 100 * np.ptp(task.y) else 0.0
        self._centered_y = task.y - self._offset
        # Equal targets all round the same way, by up to one unit of the tree's integer sums.
        abs_y = np.abs(self._centered_y)
        self._tolerances = np.clip(2.0**-50 * abs_y.sum(), _MIN_ROUNDING * abs_y, _MAX_ROUNDING * abs_y)

    def pose(self) -> list[Problem]:
        task = self.task
        draws, counts = draw_rows(self._losses.weights, len(task.y), task.random, task.team.pool)
        return [Problem(counts * self._centered_y, counts, draws=draws, offset=self._offset)]

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        is_first_round = self._readout is None
        error = self._compute_error(readout)
        if error == 0:
            vote = 1.0
        elif error < 0.5:
            vote = self.task.learning_rate * math.log((1 - error) / error)
        elif is_first_round:
            vote = 0.0  # a single estimator is the median at any weight
        else:
            raise _create_failure(error)
        self.record = {"error": error, "vote": vote}
        return Term(member, "value", vote)

    def update(self, problem: Problem, term: Term, readout: Readout) -> None:
        error = self._compute_error(readout)
        self.finished = PERFECT_FIT_REASON if error == 0 else None
        if error >= 0.5 and not term.step:
            self.finished = _create_failure(error)
        self._losses.reweight(term.step)

    def _compute_error(self, readout: Readout) -> float:
        """Return the weighted mean loss L̄, which is cached so that `step` and `update` compute it once."""
        if readout is not self._readout:
            self._readout, self._error = readout, self._losses.compute_losses(readout, self._tolerances)
        return self._error


def _create_failure(error: float) -> Degenerate:
    return Degenerate(
        f"the weak learner's average loss reached {error:.4g}, and AdaBoost.R2 needs less than 0.5"
    )
