"""Gradient boosting (Friedman 2001), on a random subsample of the rows (Friedman 2002).

    fit the weak learner to −∂L/∂F by least squares
    give each leaf the γ that minimises Σ L(yᵢ, Fᵢ + γ) over its rows
    F ← F + learning_rate · γ

With K classes, γ is also multiplied by (K − 1) / K. A weak learner that has no leaves is multiplied
by a single γ, found by line search.
"""

import numpy as np

from stagewise.boosting.algorithms.gradient_base import GradientBoostingBase
from stagewise.boosting.problem import Problem
from stagewise.model.terms import FittedEstimator, Readout, Term
from stagewise.model.tree import FittedTree
from stagewise.objectives.custom import search_line
from stagewise.objectives.losses import SquaredError
from stagewise.tree.pruning import set_leaf_values


class GradientBoosting(GradientBoostingBase):
    """First-order gradient boosting with a line search in each leaf (GBDT)."""

    name = "gradient boosting"
    second_order = False

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        n_scores, loss = self.task.n_scores, self.loss
        class_factor = (n_scores - 1) / n_scores or 1.0
        if not isinstance(member, FittedTree):
            weight = self.learning_rate * class_factor * self._compute_step_length(problem, readout)
            return self.create_term(problem, member, readout, weight)
        if not isinstance(loss, SquaredError):  # for which the leaf means are already optimal
            values = loss.compute_leaf_values(
                self.buffer, problem.column, readout, problem.weights, self.penalty.l1, self.penalty.l2
            )
            values = class_factor * values.clip(-loss.max_step, loss.max_step)
            set_leaf_values(member, values, self.penalty.monotone)
        return self.create_term(problem, member, readout, self.learning_rate)

    def _compute_step_length(self, problem: Problem, readout: Readout) -> float:
        """Return the multiplier γ of the predictions: a Newton step if possible, else a line search."""
        loss = self.loss
        direction, is_active = readout.table[readout.cells, 0], problem.weights > 0
        scale = np.abs(direction).max()
        if not scale:
            return 0.0
        direction /= scale
        if not loss.is_twice_differentiable:
            lengths = search_line(loss, self.buffer, problem.column, direction, is_active, loss.max_step)
            return float(lengths[0] / scale)
        direction *= is_active
        curvature = max(self.buffer.hessians[problem.column] @ direction**2, 1e-290)
        length = problem.targets @ direction / curvature
        return float(np.clip(length, -loss.max_step, loss.max_step) / scale)
