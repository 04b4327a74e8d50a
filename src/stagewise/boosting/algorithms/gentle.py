"""Gentle AdaBoost (Friedman, Hastie and Tibshirani 2000): Newton steps on the exponential loss.

    fit the weak learner f to y = ±1 by least squares with weights w
    F ← F + learning_rate · f,   wᵢ ← wᵢ · exp(−learning_rate · yᵢ f(xᵢ))

A classifier's f is P(y = 1) − P(y = −1), and for a Gini tree that is the least-squares fit.
With K classes, each is boosted against the rest.
"""

from stagewise.boosting.algorithms.confidence_rated import ConfidenceRatedBoosting, set_probabilities
from stagewise.boosting.algorithms.one_vs_rest import OneVsRest
from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import Rule, Task
from stagewise.model.terms import FittedEstimator, Readout, Term
from stagewise.model.tree import FittedTree


class _BinaryGentleAdaBoost(ConfidenceRatedBoosting):
    """Gentle AdaBoost for two classes."""

    def pose(self) -> list[Problem]:
        if self.task.answer == "probabilities":
            return super().pose()
        weights = self.weights.problem.weights
        return [Problem(weights * (2 * self.task.y - 1), weights)]

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        if problem.steady and isinstance(member, FittedTree):
            # The rounding of incremental histograms depends on the earlier trees, which a warm start skips.
            set_probabilities(member.values, self.weights.sum_by_leaf(readout), 0.0)
        link = "balance" if self.task.answer == "probabilities" else "value"
        return Term(member, link, 2 * self.task.learning_rate)  # type: ignore[arg-type]  # log-odds are 2F


class GentleAdaBoost(OneVsRest):
    """Gentle AdaBoost. Its terms are bounded, so it is more robust to label noise than Real AdaBoost."""

    name = "Gentle AdaBoost"
    answers = ("probabilities", "number")

    def create_binary_rule(self, task: Task) -> Rule:
        return _BinaryGentleAdaBoost(task)
