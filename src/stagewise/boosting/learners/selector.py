"""Selection among several weak learners, by the reduction in weighted error."""

from collections.abc import Sequence

import numpy as np

from stagewise.boosting.learners.base import Learner, LearnerResult
from stagewise.boosting.problem import Problem
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.terms import OutputType, Readout
from stagewise.runtime.kernel import kernel
from stagewise.runtime.span import Float64Matrix, Floats, Ints32
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import get_chunk_bounds, run_tasks


class LearnerSelector(Learner):
    """Fits every learner to each problem, and keeps the first with the greatest `compute_error_reduction`."""

    def __init__(self, learners: Sequence[Learner], parallel: ParallelContext) -> None:
        self._learners, self._parallel = learners, parallel
        self.output_type, self.n_seeds = learners[0].output_type, sum(learner.n_seeds for learner in learners)

    def fit(self, problem: Problem, seeds: Sequence[int]) -> LearnerResult:
        results, reductions = [], []
        for learner in self._learners:
            results.append(learner.fit(problem, seeds[: learner.n_seeds]))
            _, readout = results[-1]
            reductions.append(compute_error_reduction(problem, readout, self.output_type, self._parallel))
            seeds = seeds[learner.n_seeds :]
        self.selected_index = int(np.argmax(reductions))
        return results[self.selected_index]


class _ErrorReduction(Struct):
    """The arguments of the kernel. Either ``labels`` or ``gradients`` is empty."""

    leaves: Ints32
    values: Float64Matrix  # by leaf: the prediction, or the error reduction for a row of each class
    weights: Floats
    labels: Ints32
    gradients: Floats
    sums: Floats  # one for each task


def compute_error_reduction(
    problem: Problem, readout: Readout, output_type: OutputType, parallel: ParallelContext
) -> float:
    """Return the reduction in weighted squared error over predicting 0, or uniform probabilities.

    A predicted class counts as a probability of 1, so such estimators are ranked by weighted error rate.
    """
    leaves, values = readout
    if output_type == "number":
        values, labels, gradients = values - problem.offset, leaves[:0], problem.targets
    else:
        if output_type == "class":
            values = (values.argmax(axis=1)[:, None] == range(values.shape[1])) * 1.0
        values = 2 * values - (values**2).sum(axis=1, keepdims=True) - 1 / values.shape[1]
        labels, gradients = problem.targets, np.empty(0)
    sums = np.zeros(len(leaves) // 8192 + 1)
    reduction = _ErrorReduction(
        leaves=leaves, values=values, weights=problem.weights, labels=labels, gradients=gradients, sums=sums
    )
    run_tasks(parallel.pool, _sum_reduction_task, reduction, len(sums))
    return float(sums.sum())


@kernel
def _sum_reduction_task(reduction: _ErrorReduction, _: int, task: int, thread: int) -> None:
    total = 0.0
    for i in range(*get_chunk_bounds(len(reduction.leaves), task, len(reduction.sums))):
        weight = reduction.weights[i]
        if len(reduction.labels):
            total += weight * reduction.values[reduction.leaves[i], reduction.labels[i]]
        elif weight:
            prediction = reduction.values[reduction.leaves[i], 0]
            total += prediction * (2 * reduction.gradients[i] - weight * prediction)
    reduction.sums[task] = total
