"""AdaBoost's row weights. A round multiplies each by a factor that depends only on its leaf and its class."""

import numpy as np

from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import EPSILON, Task
from stagewise.model.terms import Readout
from stagewise.runtime.kernel import kernel
from stagewise.runtime.simd import WIDTH, load, maximum, store, where
from stagewise.runtime.span import Floats, Ints32
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import run_tasks
from stagewise.tree.leaf_sums import LeafSums, load_stump_sides

_CHUNK_ROWS = 8192


class _WeightUpdate(Struct):
    """The arguments of the weight update. ``factors`` is flattened from (n_leaves, n_classes)."""

    labels: Ints32
    weights: Floats
    leaves: Ints32
    n_classes: int
    factors: Floats


class RowWeights:
    """Row weights that sum to 1. A positive weight never falls below machine epsilon.

    Attributes
    ----------
    problem : Problem
        The labels with the current weights.
    """

    def __init__(self, task: Task) -> None:
        weights, self._pool = task.first_shares(), task.team.pool
        self.problem = Problem(task.y, weights, task.classes, steady=True)
        self._leaf_sums = LeafSums(task.team, weights, labels=task.y, n_classes=task.n_classes)
        self._update = _WeightUpdate(
            labels=task.y, weights=weights, leaves=task.y, n_classes=task.n_classes, factors=np.empty(0)
        )
        self._n_chunks = -(-len(weights) // _CHUNK_ROWS)
        self._readout: Readout | None = None

    def sum_by_leaf(self, readout: Readout) -> Floats:
        """Return each class's weight in each leaf, over all workers, shape (n_leaves, n_classes)."""
        if readout is not self._readout:
            self._leaf_weights = self._leaf_sums.compute(readout.cells, len(readout.table))
            self._readout = readout
        return self._leaf_weights

    def reserve_factors(self, readout: Readout) -> Floats:
        """Return the flat array, by leaf and class, that `apply_factors` reads."""
        if len(readout.table) * self._update.n_classes > len(self._update.factors):
            self._update.factors = np.empty(2 * len(readout.table) * self._update.n_classes)
        return self._update.factors

    def apply_factors(self, readout: Readout, typical_factors: tuple[float, float]) -> None:
        """Multiply the weights. ``typical_factors`` are those of most rows of class 0, and of the others."""
        if readout.cells is not self._update.leaves:
            self._update.leaves = readout.cells
        self.problem.weight_factors = typical_factors
        run_tasks(self._pool, _multiply_task, self._update, self._n_chunks, len(readout.table))


@kernel
def _multiply_task(update: _WeightUpdate, n_nodes: int, chunk: int, thread: int) -> None:
    weights, leaves, labels = update.weights, update.leaves, update.labels
    factors, n_classes = update.factors, update.n_classes
    start, stop = chunk * _CHUNK_ROWS, min((chunk + 1) * _CHUNK_ROWS, len(weights))
    if n_nodes == 3 and n_classes == 2:  # a stump's four factors are selected, which is faster than indexing
        left0, left1, right0, right1 = factors[2], factors[3], factors[4], factors[5]
        while start + WIDTH <= stop:
            (is_right, is_class_1), old = load_stump_sides(leaves, labels, start), load(weights, start)
            left, right = where(is_class_1 > 0.0, left1, left0), where(is_class_1 > 0.0, right1, right0)
            new = old * where(is_right > 0.0, right, left)
            store(weights, start, maximum(new, where(old > 0.0, EPSILON, 0.0)))
            start += WIDTH
    for i in range(start, stop):
        scaled = weights[i] * factors[leaves[i] * n_classes + labels[i]]
        floor = EPSILON if weights[i] > 0 else 0.0
        weights[i] = scaled if scaled > floor else floor
