"""Discrete AdaBoost (Freund and Schapire 1997), and SAMME for K classes (Zhu, Zou, Rosset and Hastie 2009).

ε = the fraction of the weight that the weak learner misclassifies
α = learning_rate · (ln((1 − ε) / ε) + ln(K − 1))
wᵢ ← wᵢ · exp(α) for the misclassified rows
"""

import math

from stagewise.boosting.algorithms.row_weights import RowWeights
from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import EPSILON, PERFECT_FIT_REASON, Degenerate, Rule, Task
from stagewise.model.terms import FittedEstimator, Readout, Term
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import inline
from stagewise.runtime.span import Float64Matrix, Floats


class DiscreteAdaBoost(Rule):
    """Discrete AdaBoost (SAMME): each weak learner votes for one class, with the weight α."""

    name = "AdaBoost"
    answers = ("class",)
    uses_random = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._weights, self._n_classes = RowWeights(task), len(task.classes)

    def pose(self) -> list[Problem]:
        return [self._weights.problem]

    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        correct, wrong = _sum_outcomes(self._weights.sum_by_leaf(readout), readout.table)
        error = wrong / (correct + wrong)
        if error == 0:
            # An infinite vote would replace the ensemble with one overfitted estimator.
            vote = 1.0
        elif error >= 1 - 1 / self._n_classes - 64 * EPSILON:
            raise Degenerate(
                f"the weak learner was no better or worse than random (weighted error {error:.4g})"
            )
        else:
            vote = self.task.learning_rate * (math.log(correct / wrong) + math.log(self._n_classes - 1))
        self.record = {"error": error, "vote": vote}
        return Term(member, "vote", vote)

    def update(self, problem: Problem, term: Term, readout: Readout) -> None:
        leaf_weights, factors = self._weights.sum_by_leaf(readout), self._weights.reserve_factors(readout)
        typical = _compute_factors(leaf_weights, readout.table, term.step, factors)
        self.finished = PERFECT_FIT_REASON if math.isnan(typical[0]) else None
        if not self.finished:
            self._weights.apply_factors(readout, typical)


@inline
def _predict_class(leaf_values: Float64Matrix, leaf: int) -> int:
    best = 0
    for k in range(1, leaf_values.shape[1]):
        best = k if leaf_values[leaf, k] > leaf_values[leaf, best] else best
    return best


@jit
def _sum_outcomes(leaf_weights: Float64Matrix, leaf_values: Float64Matrix) -> tuple[float, float]:
    """Return the weight of the rows that are classified correctly, and of the others."""
    correct = wrong = 0.0
    for leaf in range(len(leaf_weights)):
        predicted = _predict_class(leaf_values, leaf)
        for k in range(leaf_weights.shape[1]):
            correct += leaf_weights[leaf, k] * (k == predicted)
            wrong += leaf_weights[leaf, k] * (k != predicted)
    return correct, wrong


@jit
def _compute_factors(
    leaf_weights: Float64Matrix, leaf_values: Float64Matrix, vote: float, factors: Floats
) -> tuple[float, float]:
    """Write the normalised weight multipliers to ``factors``, flattened from (n_leaves, n_classes).

    Returns the multiplier that applies to most of the weight in class 0, and in the other classes. Both are
    NaN if no row is misclassified.
    """
    n_classes, class_0_margin = leaf_weights.shape[1], 0.0
    correct, wrong = _sum_outcomes(leaf_weights, leaf_values)
    for leaf in range(len(leaf_weights)):
        predicted = _predict_class(leaf_values, leaf)
        class_0_margin += leaf_weights[leaf, 0] if predicted == 0 else -leaf_weights[leaf, 0]
        for k in range(n_classes):
            factors[leaf * n_classes + k] = k == predicted
    if not wrong:
        return math.nan, math.nan
    wrong_factor = 1 / (correct * math.exp(-vote) + wrong)
    correct_factor = wrong_factor * math.exp(-vote)
    for i in range(leaf_weights.size):
        factors[i] = correct_factor if factors[i] else wrong_factor
    other_margin = correct - wrong - class_0_margin * (n_classes == 2)
    other_factor = correct_factor if other_margin > 0 else wrong_factor
    class_0_factor = correct_factor if class_0_margin > 0 else wrong_factor
    return other_factor if n_classes > 2 else class_0_factor, other_factor
