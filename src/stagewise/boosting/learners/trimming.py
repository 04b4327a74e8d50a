"""Weight trimming (Friedman, Hastie and Tibshirani 2000): drop the lowest weights, by radix selection."""

import numpy as np

from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.span import Float64Matrix, Floats, Ints
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import get_chunk_bounds, run_tasks

_SHIFT = 48  # a bucket is a float's exponent and four more bits
_N_BUCKETS, _HEADROOM = 1024, 256


class _TrimBuffers(Struct):
    """The arguments of the trimming kernels."""

    weights: Floats
    by_rows: bool
    base: Ints  # the bit pattern of bucket 0, then the index of the bucket that contains the threshold
    histogram: Float64Matrix  # the weight or row count, by task and bucket
    counts: Ints  # each task's number of rows in the threshold's bucket
    out: Floats
    threshold: Floats  # shape (1,): the lowest weight that is kept


class WeightTrimmer:
    """Zeroes the lowest weights, up to ``fraction`` of the total weight, or of the rows if ``by_rows``.

    Equal weights are either all kept or all zeroed.
    """

    def __init__(self, n_rows: int, fraction: float, by_rows: bool, parallel: ParallelContext) -> None:
        self._fraction, self._pool = fraction * (1 + 1e-12), parallel.pool
        self._n_tasks = min(n_rows // 8192 + 1, 8)
        self._buffers = _TrimBuffers(
            weights=np.empty(0),
            by_rows=by_rows,
            base=np.zeros(2, np.int64),
            histogram=np.empty((self._n_tasks, _N_BUCKETS)),
            counts=np.zeros(self._n_tasks, np.int64),
            out=np.empty(n_rows),
            threshold=np.zeros(1),
        )

    def trim(self, weights: Floats) -> Floats:
        """Return the trimmed ``weights``, in an array that the next call overwrites."""
        buffers, n_tasks = self._buffers, self._n_tasks
        buffers.weights = weights
        # The bucket range affects only speed, because the first and last buckets are unbounded.
        typical = weights[:: len(weights) // 256 + 1].max()
        buffers.base[0] = (int(typical.view(np.int64)) >> _SHIFT) + _HEADROOM - _N_BUCKETS
        run_tasks(self._pool, _build_histogram_task, buffers, n_tasks)
        cumulative = buffers.histogram.sum(axis=0).cumsum()
        budget = min(self._fraction, 1 - 1e-15) * cumulative[-1]
        buffers.base[1] = bucket = cumulative.searchsorted(budget, "right")
        run_tasks(self._pool, _gather_bucket_task, buffers, n_tasks)
        starts = (len(weights) * task // n_tasks for task in range(n_tasks))
        parts = [buffers.out[i : i + count] for i, count in zip(starts, buffers.counts, strict=True)]
        candidates = np.concatenate(parts)
        candidates.sort()
        budget -= cumulative[bucket - 1] if bucket else 0.0
        n_trimmed = int(budget) if buffers.by_rows else candidates.cumsum().searchsorted(budget, "right")
        buffers.threshold[0] = candidates[min(n_trimmed, len(candidates) - 1)]
        run_tasks(self._pool, _apply_threshold_task, buffers, n_tasks)
        return buffers.out


@inline
def _get_bucket(weight: float, base: int) -> int:
    return min(max((np.float64(weight).view(np.int64) >> _SHIFT) - base, 0), _N_BUCKETS - 1)  # type: ignore[return-value]


@inline
def _get_row_range(buffers: _TrimBuffers, task: int) -> tuple[int, int]:
    return get_chunk_bounds(len(buffers.weights), task, len(buffers.counts))


@kernel
def _build_histogram_task(buffers: _TrimBuffers, _: int, task: int, thread: int) -> None:
    histogram, base = buffers.histogram[task], buffers.base[0]
    for bucket in range(_N_BUCKETS):
        histogram[bucket] = 0.0
    for i in range(*_get_row_range(buffers, task)):
        weight = buffers.weights[i]
        histogram[_get_bucket(weight, base)] += 1.0 if buffers.by_rows and weight > 0 else weight


@kernel
def _gather_bucket_task(buffers: _TrimBuffers, _: int, task: int, thread: int) -> None:
    (start, stop), base, bucket, count = _get_row_range(buffers, task), buffers.base[0], buffers.base[1], 0
    for i in range(start, stop):
        buffers.out[start + count] = weight = buffers.weights[i]
        count += (_get_bucket(weight, base) == bucket) & (weight > 0)
    buffers.counts[task] = count


@kernel
def _apply_threshold_task(buffers: _TrimBuffers, _: int, task: int, thread: int) -> None:
    threshold = buffers.threshold[0]
    for i in range(*_get_row_range(buffers, task)):
        buffers.out[i] = buffers.weights[i] if buffers.weights[i] >= threshold else 0.0
