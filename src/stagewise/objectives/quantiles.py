"""A weighted quantile of each leaf's rows, by selection instead of sorting."""

import numpy as np
from numba import uint64

from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import kernel
from stagewise.runtime.random import splitmix64
from stagewise.runtime.simd import WIDTH, load_masked, reduce_sum, splat, where
from stagewise.runtime.span import Floats, Ints, Ints32, slice_span
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import run_tasks


class _Groups(Struct):
    """The arguments of `_select_task`, which overwrites ``values`` and ``weights``."""

    values: Floats  # leaf i has the elements from starts[i] to starts[i + 1]
    weights: Floats
    starts: Ints
    alpha: float
    results: Floats


def compute_quantiles(
    values: Floats,
    weights: Floats,
    alpha: float,
    parallel: ParallelContext,
    leaves: Ints32 | None = None,
    n_leaves: int = 1,
) -> Floats:
    """Return each leaf's lowest value with ``alpha`` of its weight at or below it; 0 without weight."""
    if leaves is None:
        grouped, starts = (values.copy(), weights.copy()), np.array([0, len(values)])
    else:
        grouped, starts = (np.empty(len(values)), np.empty(len(values))), np.zeros(n_leaves + 2, np.int64)
        _group_by_leaf(values, weights, leaves, *grouped, starts)
    results = np.zeros(n_leaves)
    groups = _Groups(values=grouped[0], weights=grouped[1], starts=starts, alpha=alpha, results=results)
    run_tasks(parallel.pool, _select_task, groups, n_leaves)
    return results


@jit
def _group_by_leaf(
    values: Floats, weights: Floats, leaves: Ints32, grouped: Floats, grouped_weights: Floats, starts: Ints
) -> None:
    """Counting-sort ``values`` and ``weights`` by leaf. ``starts`` must be n_leaves + 2 zeros."""
    for leaf in leaves:
        starts[uint64(leaf + 2)] += 1
    for leaf in range(2, len(starts)):
        starts[leaf] += starts[leaf - 1]
    for row in range(len(leaves)):
        at = uint64(starts[uint64(leaves[row] + 1)])
        grouped[at], grouped_weights[at] = values[row], weights[row]
        starts[uint64(leaves[row] + 1)] = at + uint64(1)


@kernel
def _select_task(groups: _Groups, _: int, leaf: int, thread: int) -> None:
    """Write one leaf's weighted quantile, by quickselect with a median-of-three pivot."""
    start, stop = groups.starts[leaf], groups.starts[leaf + 1]
    values = slice_span(groups.values, start, stop)
    weights = slice_span(groups.weights, start, stop)
    count = stop - start
    remaining, seed = -1.0, 0
    while count:
        seed = splitmix64(seed)
        a, b, c = values[seed % count], values[(seed >> 16) % count], values[(seed >> 32) % count]
        pivot = max(min(a, b), min(max(a, b), c))
        below, reached, total = splat(0.0), splat(0.0), splat(0.0)
        for i in range(0, count, WIDTH):
            value, weight = load_masked(values, i, count), load_masked(weights, i, count)
            below, total = below + where(value < pivot, weight, 0.0), total + weight
            reached += where(value > pivot, 0.0, weight)
        if remaining < 0:
            remaining = groups.alpha * reduce_sum(total)
            if not remaining > 0:
                return
        groups.results[leaf], side = pivot, -1.0
        if reduce_sum(below) < remaining:
            remaining, side = remaining - reduce_sum(reached), 1.0
            if remaining <= 0:
                return
        kept = 0
        for i in range(count):
            value, weight = values[i], weights[i]
            values[kept], weights[kept] = value, weight
            kept += value * side > pivot * side
        count = kept
