"""Random row sampling: weighted bootstrap samples, and Bernoulli subsamples."""

import numpy as np
from numba import uint64

from stagewise.boosting.rule import Task
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import kernel
from stagewise.runtime.random import splitmix64
from stagewise.runtime.span import Floats, Ints, Ints32
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import ThreadPool, run_tasks

_CHUNK_DRAWS = 2048


class _Bootstrap(Struct):
    """Buffers for inverse transform sampling with a guide table."""

    cumulative: Floats  # the distribution function of the weights, followed by sentinels
    guide: Ints32  # for each equal interval of [0, 1), the first row that a variate in it can select
    uniform: Floats  # one variate for each draw
    draws: Ints32  # the selected row indices


def draw_rows(
    weights: Floats, n_draws: int, random: np.random.RandomState | np.random.Generator, pool: ThreadPool
) -> tuple[Ints32, Floats]:
    """Return the indices of ``random.choice(len(weights), n_draws, p=weights)``, and each row's count."""
    cumulative, guide = np.empty(len(weights) + 4), np.zeros(2 * len(weights) + 2, np.int32)
    _build_guide_table(weights, cumulative, guide)
    uniform, draws = random.random(n_draws), np.empty(n_draws, np.int32)
    bootstrap = _Bootstrap(cumulative=cumulative, guide=guide, uniform=uniform, draws=draws)
    run_tasks(pool, _draw_rows_task, bootstrap, -(-n_draws // _CHUNK_DRAWS))
    return draws, _count_draws(draws, np.zeros(len(weights)))


@jit
def _build_guide_table(weights: Floats, cumulative: Floats, guide: Ints32) -> None:
    """Fill ``cumulative`` and ``guide``. A guided search takes one or two steps, and a binary one twenty."""
    total, first = 0.0, np.int32(0)
    for row in range(len(weights)):
        cumulative[row] = total = total + weights[row]
    for row in range(len(cumulative)):
        cumulative[row] = cumulative[row] / total if row < len(weights) else 2.0
    for row in range(len(weights)):
        guide[uint64(np.int64(cumulative[row] * (len(guide) - 2)) + 1)] = row + 1
    for interval in range(len(guide)):
        guide[interval] = first = max(first, guide[interval])


@kernel
def _draw_rows_task(bootstrap: _Bootstrap, _: int, chunk: int, thread: int) -> None:
    cumulative, uniform, draws = bootstrap.cumulative, bootstrap.uniform, bootstrap.draws
    start, stop = chunk * _CHUNK_DRAWS, min((chunk + 1) * _CHUNK_DRAWS, len(draws))
    # In separate loops without branches, the cache misses overlap.
    for i in range(start, stop):
        draws[i] = bootstrap.guide[np.int64(uniform[i] * (len(bootstrap.guide) - 2))]
    for i in range(start, stop):
        draws[i] += (cumulative[draws[i]] <= uniform[i]) + (cumulative[draws[i] + 1] <= uniform[i])
    for i in range(start, stop):
        while cumulative[draws[i]] <= uniform[i]:
            draws[i] += 1


@jit
def _count_draws(draws: Ints32, counts: Floats) -> Floats:
    for row in draws:
        counts[uint64(row)] += 1
    return counts


def subsample_weights(weights: Floats, fraction: float, seed: int, task: Task) -> Floats:
    """Keep each row's weight with probability ``fraction``, and zero the others, unless none would remain."""
    kept = np.empty(len(weights))
    n_kept = _keep_random_rows(weights, task.row_numbers, fraction * 2.0**62, seed, kept)
    return kept if task.team.total(n_kept) else weights


@jit
def _keep_random_rows(weights: Floats, indices: Ints | None, limit: float, seed: int, kept: Floats) -> int:
    """Fill ``kept`` and count its positive entries. Global ``indices`` make it independent of partitions."""
    n_kept, offset = 0, splitmix64(seed)
    for row in range(len(weights)):
        index = row if indices is None else indices[row]
        kept[row] = weights[row] if splitmix64(offset + index) < limit else 0.0
        n_kept += kept[row] > 0
    return n_kept
