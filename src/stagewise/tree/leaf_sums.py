"""Float sums of per-row values over the rows of each leaf."""

import numpy as np

from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.simd import (
    WIDTH,
    Vector,
    concatenate,
    convert,
    count_trailing_zeros,
    load,
    splat,
    store,
)
from stagewise.runtime.span import Floats, Ints, Ints32, allocate_aligned, slice_span
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import SHARED, ThreadPool, get_chunk_bounds, parallel_for

_ROWS_PER_TASK, _MAX_TASKS = 8192, 32
_N_COPIES = WIDTH  # of a small table, used in turn, so that an addition does not wait for the previous row's
_NO_LABELS, _NO_VALUES = np.empty(0, np.int32), np.empty(0)


class _Arguments(Struct):
    """The arguments of `_sum_by_leaf`, which `LeafSums` describes."""

    pool: ThreadPool
    leaves: Ints32
    labels: Ints32
    first: Floats
    second: Floats
    selector: Floats
    width: int
    sums: Floats  # by task, leaf, column and copy
    shape: Ints  # the numbers of tasks, of copies, and of sums in a copy


class LeafSums:
    """Sums by leaf on all threads and workers. The result does not depend on the number of threads.

    Give either ``labels``, for the sums of ``first`` in each class; or ``second``, for two columns of sums
    over the rows whose ``selector`` is positive; or neither. The arrays have shape (n_rows,).
    """

    def __init__(
        self,
        parallel: ParallelContext,
        first: Floats,
        *,
        labels: Ints32 = _NO_LABELS,
        n_classes: int = 0,
        second: Floats = _NO_VALUES,
    ) -> None:
        self._parallel, self._width = parallel, n_classes or (1 if second is _NO_VALUES else 2)
        self._arguments = _Arguments(
            pool=parallel.pool,
            leaves=_NO_LABELS,
            labels=labels,
            first=first,
            second=second,
            selector=first,
            width=self._width,
            sums=allocate_aligned(len(first) // 4 + 64, np.float64),
            shape=np.zeros(3, np.int64),
        )

    def compute(self, leaves: Ints32, n_leaves: int, selector: Floats | None = None) -> Floats:
        """Return the sums, shape (n_leaves, n_columns), in memory that the next call overwrites."""
        arguments, size = self._arguments, n_leaves * self._width
        if leaves is not arguments.leaves:
            arguments.leaves = leaves
        if selector is not None and selector is not arguments.selector:
            arguments.selector = selector
        if size > len(arguments.sums):
            arguments.sums = np.empty(2 * size)
        _sum_by_leaf.entry_point(arguments, size)
        return self._parallel.total(arguments.sums[:size].reshape(n_leaves, -1))


@inline
def load_stump_sides(leaves: Ints32, labels: Ints32, row: int) -> tuple[Vector, Vector]:
    """Return indicators of the rows in a stump's right leaf (node 2), and in the second of two classes."""
    return convert(load(leaves, row) >> 1, np.float64), convert(load(labels, row), np.float64)


@inline
def _sum_stump(arguments: _Arguments, start: int, stop: int, sums: Floats) -> int:
    """Sum whole vectors of rows for a two-class stump, without indexing. Return the first row not summed."""
    left0, left1, right0, right1 = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    stop -= (stop - start) % WIDTH
    for row in range(start, stop, WIDTH):
        is_right, is_second = load_stump_sides(arguments.leaves, arguments.labels, row)
        right = load(arguments.first, row) * is_right
        left = load(arguments.first, row) - right
        left0, left1 = left0 + (left - left * is_second), left1 + left * is_second
        right0, right1 = right0 + (right - right * is_second), right1 + right * is_second
    store(sums, 2 * WIDTH, concatenate(concatenate(left0, left1), concatenate(right0, right1)))
    return stop


@kernel
def _sum_task(arguments: _Arguments, stride: int, task: int, thread: int) -> None:
    """Sum one chunk of rows into the task's own ``stride`` elements of ``sums``."""
    leaves, labels, width = arguments.leaves, arguments.labels, arguments.width
    first, second = arguments.first, arguments.second
    n_tasks, n_copies, size = arguments.shape[0], arguments.shape[1], arguments.shape[2]
    sums = slice_span(arguments.sums, task * stride, (task + 1) * stride)
    for i in range(stride):
        sums[i] = 0.0
    start, stop = get_chunk_bounds(len(leaves), task, n_tasks)
    copy_mask, shift = n_copies - 1, count_trailing_zeros(n_copies)
    if len(labels):
        if size == 6 and width == 2 and n_copies == WIDTH:
            start = _sum_stump(arguments, start, stop, sums)
        for i in range(start, stop):
            sums[((leaves[i] * width + labels[i]) << shift) + (i & copy_mask)] += first[i]
    elif len(second):
        for i in range(start, stop):
            at, is_selected = (2 * leaves[i] << shift) + (i & copy_mask), arguments.selector[i] > 0
            sums[at] += first[i] * is_selected
            sums[at + n_copies] += second[i] * is_selected
    else:
        for i in range(start, stop):
            sums[(leaves[i] << shift) + (i & copy_mask)] += first[i]


@kernel
def _sum_by_leaf(arguments: _Arguments, size: int) -> None:
    """Write the ``size`` totals to the start of ``sums``, adding the tasks' results in a fixed order."""
    sums, n_tasks = arguments.sums, min(len(arguments.leaves) // _ROWS_PER_TASK + 1, _MAX_TASKS)
    n_copies = _N_COPIES if size <= 128 and (size * _N_COPIES + 8) * n_tasks <= len(sums) else 1
    stride = size * n_copies + 8 * (n_copies > 1)
    n_tasks = min(n_tasks, len(sums) // stride)
    arguments.shape[0], arguments.shape[1], arguments.shape[2] = n_tasks, n_copies, size
    parallel_for(arguments.pool, _sum_task, arguments, stride, n_tasks, SHARED)
    for i in range(size):
        total = 0.0
        for task in range(n_tasks):
            for copy in range(n_copies):
                total += sums[task * stride + i * n_copies + copy]
        sums[i] = total
