"""LogitBoost (Friedman, Hastie and Tibshirani 2000): Newton steps on the log-loss, from scores of 0.

    zᵢ = (yᵢ − pᵢ) / (pᵢ (1 − pᵢ)), clipped to ±4,   wᵢ = pᵢ (1 − pᵢ)
    fit the weak learner f to z by least squares with weights w
    log-odds ← log-odds + learning_rate · f

With K classes each has its own weak learner, and its score gains learning_rate · (K − 1) / K · f.
"""

import numpy as np

from stagewise.boosting.algorithms.gradient_base import GradientBoostingBase
from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import Task
from stagewise.model.terms import FittedEstimator, Readout, Term
from stagewise.model.tree import FittedTree
from stagewise.objectives.losses import LogLoss
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats

_MAX_RESPONSE = 4.0


class LogitBoost(GradientBoostingBase):
    """LogitBoost. The paper also centres a round's K functions, which changes no probability."""

    name = "LogitBoost"
    second_order = True

    def __init__(self, task: Task) -> None:
        loss = LogLoss(task.n_classes)
        loss.parameter = _MAX_RESPONSE
        super().__init__(task, loss)
        self.learning_rate *= (task.n_scores - 1) / task.n_scores or 1.0

    def compute_baseline(self) -> Floats:
        return np.zeros(self.task.n_scores)

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        # Pure leaves give several classes equal scores. Rounding errors must not decide between them.
        if self.task.n_scores > 1 and isinstance(member, FittedTree):
            _round_significands(member.values)
        return super().step(problem, member, readout)


@jit
def _round_significands(values: Floats) -> None:
    """Round each value to 39 significant bits, in place, by Veltkamp's splitting."""
    for i in range(len(values)):
        scaled = values[i, 0] * (2.0**14 + 1)
        values[i, 0] = scaled - (scaled - values[i, 0])
