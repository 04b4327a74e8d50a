"""The per-row kernels of AdaBoost.R2: losses relative to the largest error, and the weight update."""

import math

import numpy as np

from stagewise.boosting.rule import EPSILON
from stagewise.model.terms import Readout
from stagewise.runtime.kernel import Kernel, inline, kernel
from stagewise.runtime.maths import exp
from stagewise.runtime.simd import (
    WIDTH,
    Vector,
    load_masked,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store_masked,
    where,
)
from stagewise.runtime.span import Floats, Ints32
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import ThreadPool, run_tasks

RELATIVE_LOSSES = ("linear", "square", "exponential")
_CHUNK_ROWS = 4096


class _LossBuffers(Struct):
    """The arguments of the kernels. ``y``, ``weights``, ``losses`` and ``leaves`` have shape (n_rows,)."""

    y: Floats
    weights: Floats
    losses: Floats
    leaves: Ints32
    leaf_values: Floats
    loss_index: int  # into RELATIVE_LOSSES
    parameter: Floats  # shape (1,): the running kernel's scalar argument
    results: Floats  # shape (n_chunks,): partial sums or maxima


class RelativeLosses:
    """The rows' weights and losses, updated on a pool's threads. ``loss`` is one of `RELATIVE_LOSSES`."""

    def __init__(self, y: Floats, weights: Floats, loss: str, pool: ThreadPool) -> None:
        self._pool, self._n_chunks, self.weights = pool, -(-len(y) // _CHUNK_ROWS), weights
        self._buffers = _LossBuffers(
            y=np.ascontiguousarray(y, np.float64),
            weights=weights,
            losses=np.empty(len(y)),
            leaves=np.empty(0, np.int32),
            leaf_values=np.empty(0),
            loss_index=RELATIVE_LOSSES.index(loss),
            parameter=np.zeros(1),
            results=np.zeros(self._n_chunks),
        )

    def compute_losses(self, readout: Readout, tolerances: Floats) -> float:
        """Compute each row's loss. Return the weighted mean, or 0 if no error exceeds its tolerance."""
        buffers = self._buffers
        buffers.leaves, buffers.leaf_values = readout.cells, np.ascontiguousarray(readout.table).ravel()
        largest = self._run_kernel(_measure_errors_task, 0.0).max()
        # Divided by the largest of them, rounding errors would give a perfect estimator a high loss.
        is_perfect = (buffers.losses[:64] <= tolerances[:64]).all() and (buffers.losses <= tolerances).all()
        return float(self._run_kernel(_compute_losses_task, math.inf if is_perfect else largest).sum())

    def reweight(self, vote: float) -> None:
        """Update and normalise the weights from the latest losses and the estimator weight ``vote``."""
        self._run_kernel(_normalize_task, self._run_kernel(_reweight_task, vote).sum())

    def _run_kernel(self, task: Kernel[..., None], parameter: float) -> Floats:
        self._buffers.parameter[0] = parameter
        run_tasks(self._pool, task, self._buffers, self._n_chunks)
        return self._buffers.results


@inline
def _get_row_range(buffers: _LossBuffers, chunk: int) -> tuple[int, int]:
    return chunk * _CHUNK_ROWS, min((chunk + 1) * _CHUNK_ROWS, len(buffers.y))


@kernel
def _measure_errors_task(buffers: _LossBuffers, _: int, chunk: int, thread: int) -> None:
    (start, stop), largest = _get_row_range(buffers, chunk), splat(0.0)
    for i in range(start, stop):
        error = abs(buffers.leaf_values[buffers.leaves[i]] - buffers.y[i])
        buffers.losses[i] = error * (buffers.weights[i] > 0)
    for i in range(start, stop, WIDTH):
        largest = maximum(load_masked(buffers.losses, i, stop), largest)
    buffers.results[chunk] = reduce_max(largest)


@inline
def _apply_loss(error: Vector, loss_index: int) -> Vector:
    return error if loss_index == 0 else error * error if loss_index == 1 else 1.0 - exp(0.0 - error)


@kernel
def _compute_losses_task(buffers: _LossBuffers, _: int, chunk: int, thread: int) -> None:
    (start, stop), total = _get_row_range(buffers, chunk), splat(0.0)
    for i in range(start, stop, WIDTH):
        losses = _apply_loss(load_masked(buffers.losses, i, stop) / buffers.parameter[0], buffers.loss_index)
        store_masked(buffers.losses, i, stop, losses)
        total += losses * load_masked(buffers.weights, i, stop)
    buffers.results[chunk] = reduce_sum(total)


@kernel
def _reweight_task(buffers: _LossBuffers, _: int, chunk: int, thread: int) -> None:
    """Multiply the weights, by 1 at the maximum loss, so that they cannot all underflow."""
    start, stop = _get_row_range(buffers, chunk)
    total, max_loss = splat(0.0), _apply_loss(splat(1.0), buffers.loss_index)
    for i in range(start, stop, WIDTH):
        exponents = (load_masked(buffers.losses, i, stop) - max_loss) * buffers.parameter[0]
        weights = load_masked(buffers.weights, i, stop) * exp(maximum(exponents, -600.0))
        store_masked(buffers.weights, i, stop, weights)
        total += weights
    buffers.results[chunk] = reduce_sum(total)


@kernel
def _normalize_task(buffers: _LossBuffers, _: int, chunk: int, thread: int) -> None:
    start, stop = _get_row_range(buffers, chunk)
    for i in range(start, stop, WIDTH):
        weights = load_masked(buffers.weights, i, stop)
        normalized = maximum(weights / buffers.parameter[0], EPSILON)
        store_masked(buffers.weights, i, stop, where(weights > 0.0, normalized, 0.0))
