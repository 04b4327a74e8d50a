"""The weight update wᵢ ← wᵢ · exp(−yᵢ f(xᵢ)) of real-valued weak learners, computed once for each leaf."""

import math

from stagewise.boosting.algorithms.row_weights import RowWeights
from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import PERFECT_FIT_REASON, Rule, Task
from stagewise.model.terms import Readout, Term
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Float64Matrix, Floats


class ConfidenceRatedBoosting(Rule):
    """The base of Real and Gentle AdaBoost. A row's margin y f(x) is the logit added to its true class."""

    uses_random = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.weights = RowWeights(task)

    def pose(self) -> list[Problem]:
        return [self.weights.problem]

    def update(self, problem: Problem, term: Term, readout: Readout) -> None:
        weights, outputs = self.weights, term.outputs(readout.table)[0]
        leaf_weights, factors = weights.sum_by_leaf(readout), weights.reserve_factors(readout)
        error, z, *typical = _compute_factors(leaf_weights, outputs, factors)
        self.record = {"error": error, "vote": self.task.learning_rate, "z": z}
        self.finished = PERFECT_FIT_REASON if error == 0 else None
        weights.apply_factors(readout, (typical[0], typical[1]))


@jit
def _compute_factors(
    leaf_weights: Float64Matrix, outputs: Float64Matrix, factors: Floats
) -> tuple[float, ...]:
    """Write the normalised weight multipliers to ``factors``, flattened from (n_leaves, n_classes).

    Returns the weighted error, the normaliser Z, and for two classes the factors of the heaviest leaf.
    """
    n_leaves, n_classes = leaf_weights.shape
    error_weight = total = z = max_leaf_weight = 0.0
    max_exponent, heaviest_offset = -math.inf, 0
    for leaf in range(n_leaves):
        offset, predicted, leaf_weight = leaf * n_classes, 0, 0.0
        for k in range(n_classes):
            factors[offset + k] = (0.5 - k) * outputs[leaf, 0] if n_classes == 2 else -outputs[leaf, k]
            predicted = k if factors[offset + k] < factors[offset + predicted] else predicted
        for k in range(n_classes):
            leaf_weight += leaf_weights[leaf, k]
            error_weight += leaf_weights[leaf, k] * (k != predicted)
            max_exponent = max(max_exponent, factors[offset + k]) if leaf_weights[leaf, k] else max_exponent
        total += leaf_weight
        if leaf_weight > max_leaf_weight:
            heaviest_offset, max_leaf_weight = offset, leaf_weight
    for leaf in range(n_leaves):
        for k in range(n_classes):
            index = leaf * n_classes + k
            factors[index] = math.exp(factors[index] - max_exponent) if leaf_weights[leaf, k] else 0.0
            z += leaf_weights[leaf, k] * factors[index]
    for index in range(n_leaves * n_classes):
        factors[index] /= z
    typical = (factors[heaviest_offset], factors[heaviest_offset + 1]) if n_classes == 2 else (1.0, 1.0)
    return error_weight / total, z / total * math.exp(min(max_exponent, 700.0)), typical[0], typical[1]


@jit
def set_probabilities(probabilities: Float64Matrix, leaf_weights: Float64Matrix, smoothing: float) -> None:
    """Set each non-empty leaf's class probabilities from its class weights plus ``smoothing``."""
    n_leaves, n_classes = leaf_weights.shape
    for leaf in range(n_leaves):
        total = 0.0
        for k in range(n_classes):
            total += leaf_weights[leaf, k]
        for k in range(n_classes if total else 0):
            probabilities[leaf, k] = (leaf_weights[leaf, k] + smoothing) / (total + smoothing * n_classes)
