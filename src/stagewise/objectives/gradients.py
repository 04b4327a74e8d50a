"""Raw scores, and a loss's derivatives at them, computed on a thread pool."""

import math
from typing import Any

import numpy as np

from stagewise.distributed.communicator import ParallelContext
from stagewise.model.terms import Readout
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import Kernel, inline, kernel
from stagewise.runtime.maths import exp, log
from stagewise.runtime.simd import (
    WIDTH,
    Vector,
    lane_indices,
    load,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store,
    where,
)
from stagewise.runtime.span import Float64Matrix, Floats, Ints32, allocate_aligned
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import run_tasks
from stagewise.tree.leaf_sums import LeafSums

MIN_HESSIAN = 1e-16
_CHUNK_ROWS, _RUN_ROWS = 2048, 256
MAX_EXPONENT = 330.0  # far from overflow, and from the subnormal numbers, which are slow

type Derivatives = tuple[Vector, Vector, Vector, Vector]
"""``(a, b, gradient, hessian)`` for a loss of a + ln b, with b from 1 to 2. The gradient points downhill."""


class _RowArrays(Struct):
    """The arguments of the gradient kernels. The per-row float arrays are padded to whole vectors."""

    n_rows: int
    y: Floats
    weights: Floats  # empty if they are all 1
    scores: Float64Matrix
    gradients: Float64Matrix
    hessians: Float64Matrix  # empty if they are the weights
    parameter: Floats
    losses: Floats  # of each chunk
    leaves: Ints32
    leaf_values: Floats


class GradientBuffer:
    """The raw scores of some rows, with a loss's derivatives.

    Attributes
    ----------
    y : array of shape (n_rows,)
    weights : array of shape (n_rows,)
        The sample weights divided by ``weight_scale``, a power of two that keeps products from overflowing.
    gradients, hessians : arrays of shape (n_scores, n_rows)
        The negative gradients and the hessians, both times the weights.
    parameter : float
        The loss's parameter in the latest derivatives, such as Huber's δ.
    """

    def __init__(
        self, y: Any, weights: Floats, n_scores: int, has_hessians: bool, parallel: ParallelContext
    ) -> None:
        self.weight_scale = math.ldexp(0.5, math.frexp(parallel.total(weights.max(initial=0), max))[1])
        size = (len(y) + WIDTH - 1) // WIDTH * WIDTH | WIDTH  # an odd number of cache lines
        padded_y, padded_weights = allocate_aligned((2, size), np.float64)
        scores, gradients = allocate_aligned((2, n_scores, size), np.float64)
        # `softmax_task` uses two rows as temporary storage, even for one class.
        hessians = allocate_aligned((max(n_scores, 2) * has_hessians, size), np.float64)
        self.y, self.weights, self.parallel = padded_y[: len(y)], padded_weights[: len(y)], parallel
        self.y[:] = y
        np.divide(weights, self.weight_scale, out=self.weights)
        self._scores, self.gradients = scores[:, : len(y)], gradients[:, : len(y)]
        self.hessians = hessians[:n_scores, : len(y)] if has_hessians else self.weights[None]
        self.total_weight, self.parameter = float(parallel.total(self.weights.sum())), 0.0
        self._n_chunks, self._is_pending = -(-len(y) // _CHUNK_ROWS), False
        self._leaf_sums: dict[int, LeafSums] = {}
        self._rows = _RowArrays(
            n_rows=len(y),
            y=padded_y,
            weights=padded_weights[: 0 if (self.weights == 1).all() else None],
            scores=scores,
            gradients=gradients,
            hessians=hessians,
            parameter=np.zeros(1),
            losses=np.zeros(self._n_chunks),
            leaves=np.empty(0, np.int32),
            leaf_values=np.empty(0),
        )

    @property
    def scores(self) -> Floats:
        """The raw scores, shape (n_scores, n_rows)."""
        if self._is_pending:
            self._is_pending = False
            run_tasks(self.parallel.pool, _add_task, self._rows, self._n_chunks)
        return self._scores

    def add_predictions(self, output_index: int, factor: float, readout: Readout) -> None:
        """Add ``factor`` times a weak learner's predictions to one score.

        With a single score, that waits for the next derivatives, so that both take one pass over the rows.
        """
        rows = self._rows
        if readout.cells is not rows.leaves:
            rows.leaves = readout.cells
        if len(readout.table) > len(rows.leaf_values):
            rows.leaf_values = np.empty(2 * len(readout.table))
        _scale_values(readout.table, factor, rows.leaf_values)
        self._is_pending = len(self._scores) == 1
        if not self._is_pending:
            run_tasks(self.parallel.pool, _add_task, rows, self._n_chunks, output_index)

    def compute_gradients(self, task: Kernel[..., None], parameter: float) -> float:
        """Fill in the derivatives with `single_score_task` or `softmax_task`. Return the mean loss."""
        self._rows.parameter[0] = self.parameter = parameter
        run_tasks(self.parallel.pool, task, self._rows, self._n_chunks, self._is_pending)
        self._is_pending = False
        return self.parallel.total(math.fsum(self._rows.losses.tolist())) / self.total_weight

    def sum_by_leaf(self, output_index: int, readout: Readout, selector: Floats) -> Floats:
        """Return each leaf's sums of gradients and hessians, over rows whose ``selector`` is positive."""
        if output_index not in self._leaf_sums:
            hessians = self.hessians[min(output_index, len(self.hessians) - 1)]
            self._leaf_sums[output_index] = LeafSums(
                self.parallel, self.gradients[output_index], second=hessians
            )
        return self._leaf_sums[output_index].compute(readout.cells, len(readout.table), selector)


@jit
def _scale_values(values: Floats, factor: float, out: Floats) -> None:
    for leaf in range(len(values)):
        out[leaf] = values[leaf, 0] * factor


@inline
def _get_bounds(rows: _RowArrays, chunk: int) -> tuple[int, int]:
    return chunk * _CHUNK_ROWS, min((chunk + 1) * _CHUNK_ROWS, rows.n_rows)


@kernel
def _add_task(rows: _RowArrays, output_index: int, chunk: int, thread: int) -> None:
    """Add each row's leaf value to score ``output_index``, for one chunk of rows."""
    scores, leaves, leaf_values = rows.scores[output_index], rows.leaves, rows.leaf_values
    for i in range(*_get_bounds(rows, chunk)):
        scores[i] += leaf_values[leaves[i]]


@inline
def _load_weights(rows: _RowArrays, i: int) -> Vector:
    """Return the weights of the vector of rows from ``i``, with 0 for the padding."""
    if len(rows.weights):
        return load(rows.weights, i)
    return splat(1.0) if i + WIDTH <= rows.n_rows else where(lane_indices() < rows.n_rows - i, 1.0, 0.0)


@inline
def clip_derivatives(gradient: Vector, hessian: Vector, max_step: float) -> tuple[Vector, Vector]:
    """Return the hessian with a floor, and the gradient clipped so that their ratio is in ±``max_step``."""
    hessian = maximum(hessian, MIN_HESSIAN)
    return minimum(maximum(gradient, hessian * -max_step), hessian * max_step), hessian


formula: Any = None  # (y, score, exponential, parameter) -> Derivatives
exponent: Any = None  # (y, score) -> the exponential's argument
HAS_EXPONENT = False


@kernel
def single_score_task(rows: _RowArrays, adds_first: int, chunk: int, thread: int) -> None:
    """Compute a chunk's derivatives of a loss of one score, whose ``formula`` each variant supplies."""
    if adds_first:
        _add_task(rows, 0, chunk, thread)
    (start, stop), y, scores, gradients = _get_bounds(rows, chunk), rows.y, rows.scores[0], rows.gradients[0]
    # One long dependency chain would leave the processor idle, so the exponential has a loop of its own.
    for i in range(start, stop if HAS_EXPONENT else start, WIDTH):
        power = exponent(load(y, i), load(scores, i))
        store(gradients, i, exp(minimum(maximum(power, -MAX_EXPONENT), MAX_EXPONENT)))
    parameter, total, product = rows.parameter[0], splat(0.0), splat(1.0)
    for i in range(start, stop, WIDTH):
        loss, argument, gradient, hessian = formula(
            load(y, i), load(scores, i), load(gradients, i), parameter
        )
        if len(rows.weights) or i + WIDTH > stop:
            weight = _load_weights(rows, i)
            total += (loss + log(argument)) * weight
            gradient, hessian = gradient * weight, hessian * weight
        else:  # a sum of logarithms is the logarithm of a product
            total, product = total + loss, product * argument
        store(gradients, i, gradient)
        if len(rows.hessians):
            store(rows.hessians[0], i, hessian)
    rows.losses[chunk] = reduce_sum(total + log(product))


@kernel
def softmax_task(rows: _RowArrays, _: int, chunk: int, thread: int) -> None:
    """Compute a chunk's log-loss derivatives, with one score per class. The parameter is ``max_step``."""
    (start, stop), max_step, total = _get_bounds(rows, chunk), rows.parameter[0], splat(0.0)
    # Each class's array is read in runs, since they are far apart. The first hessians hold the run's state.
    for first in range(start, stop, _RUN_ROWS):
        last, max_scores, normalizers = min(first + _RUN_ROWS, stop), rows.hessians[0], rows.hessians[1]
        for k in range(len(rows.scores)):
            for i in range(first, last, WIDTH):
                score = load(rows.scores[k], i)
                store(max_scores, i, maximum(score, load(max_scores if k else rows.scores[k], i)))
        for k in range(len(rows.scores)):
            for i in range(first, last, WIDTH):
                score = load(rows.scores[k], i) - load(max_scores, i)
                odds = exp(maximum(score, -MAX_EXPONENT))
                store(rows.gradients[k], i, odds)
                store(normalizers, i, odds + load(normalizers, i) if k else odds)
                total -= where(load(rows.y, i) == k, score, 0.0) * _load_weights(rows, i)
        for i in range(first, last, WIDTH):
            total += log(load(normalizers, i)) * _load_weights(rows, i)
            store(max_scores, i, 1.0 / load(normalizers, i))
        for k in range(len(rows.scores) - 1, -1, -1):
            for i in range(first, last, WIDTH):
                probability, weight = load(rows.gradients[k], i) * load(max_scores, i), _load_weights(rows, i)
                truth = where(load(rows.y, i) == k, 1.0, 0.0)
                gradient, hessian = clip_derivatives(
                    truth - probability, probability * (1.0 - probability), max_step
                )
                store(rows.gradients[k], i, gradient * weight)
                store(rows.hessians[k], i, hessian * weight)
    rows.losses[chunk] = reduce_sum(total)
