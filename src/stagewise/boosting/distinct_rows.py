"""Deterministic row samples and folds for calibration, selected by a hash of each row's values.

The selection needs no seed, does not depend on the row order or the class labels, and treats a row of
weight 3 like three duplicates of it.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from stagewise.data.duplicates import Hashes, find_copies, hash_rows
from stagewise.data.matrix import Matrix
from stagewise.data.splits import assign_folds_by_hash
from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats, Ints, Ints32
from stagewise.runtime.threads import map_threads

# Above this mean multiplicity, `find_copies` distinguishes duplicates from rows that are equal by chance.
_MAX_MEAN_MULTIPLICITY = 8
_ROWS_PER_THREAD = 100_000


class Sample(NamedTuple):
    """Row indices and inverse-probability weights, and the effective size of the set that they represent."""

    rows: Ints
    weights: Floats
    effective_size: float


class DistinctRows:
    """The rows of a feature matrix, with duplicates of the same class merged.

    Attributes
    ----------
    weights : array of shape (n_rows,)
        Sample weights relative to the largest. The first of a row's duplicates holds the weight of all.
    effective_size : float
        Kish's effective number of rows, (Σw)² / Σw², within each class, summed over the classes.
    """

    def __init__(
        self, matrix: Matrix, y: Ints32, weights: Floats, parallel: ParallelContext, n_threads: int = 1
    ) -> None:
        n_threads = min(n_threads, len(y) // _ROWS_PER_THREAD + 1)
        self._y, self._allreduce = y, parallel.total
        # Only a scikit-learn weak learner accepts an array that is not numeric.
        self._keys = hash_rows(matrix, n_threads) if matrix.dtype.kind in "biuf" else _draw_keys(len(y))
        self._n_classes = parallel.total(int(y.max()), max) + 1
        max_weight = parallel.total(weights.max(), max)
        self.weights = weights / max_weight
        # Duplicates on different workers are not merged, but get the same key and so the same fold.
        merge_shard = partial(_merge_shard, self._keys, y, self.weights, n_threads)
        n_distinct = sum(map_threads(merge_shard, range(n_threads), n_threads))
        if parallel.total(n_distinct * _MAX_MEAN_MULTIPLICITY - len(y)) < 0:
            self._keys[np.lexsort((y, self._keys))] = _draw_keys(len(y))
            self.weights = weights / max_weight
            first_copies = find_copies(matrix, y, n_threads) if parallel.communicator is None else None
            if first_copies is not None:
                self._keys = self._keys[first_copies]
                self.weights = np.bincount(first_copies, self.weights, len(y)).astype(np.float64)
        self.effective_size = _compute_effective_size(*self._sum_by_class(self.weights))

    def assign_folds(self, n_folds: int) -> Ints:
        """Return each row's fold index, which its duplicates share, or -1 if its class lies in one fold."""
        return assign_folds_by_hash(self._keys, self._y, n_folds, self._allreduce)

    def draw_sample(self, n_rows: int, mask: NDArray[np.bool_] | None = None) -> Sample:
        """Select about ``n_rows`` rows within ``mask``: half by weight, and half with balanced classes."""
        weights = self.weights if mask is None else self.weights * mask
        totals, squares = self._sum_by_class(weights)
        rates = n_rows / 2 * (1 / totals.sum() + 1 / np.maximum(np.count_nonzero(totals) * totals, 1e-290))
        if self._allreduce(np.count_nonzero(weights)) <= n_rows:
            rates[:] = 1e290
        rows = np.flatnonzero(_select_rows(self._keys, self._y, weights, rates, np.empty(len(weights), bool)))
        sample_weights = np.maximum(weights[rows], 1 / rates[self._y[rows]])  # weight / inclusion probability
        return Sample(rows, sample_weights / totals.sum(), _compute_effective_size(totals, squares))

    def _sum_by_class(self, weights: Floats) -> Floats:
        """Return the sums of ``weights`` and of their squares over all workers, shape (2, n_classes)."""
        return self._allreduce(_accumulate_by_class(self._y, weights, np.zeros((2, self._n_classes))))


def _compute_effective_size(sums: Floats, squares: Floats) -> float:
    return float((sums**2 / np.maximum(squares, 1e-300)).sum())


@jit
def _accumulate_by_class(y: Ints32, weights: Floats, sums: Floats) -> Floats:
    for row in range(len(y)):
        sums[0, uint64(y[row])] += weights[row]
        sums[1, uint64(y[row])] += weights[row] * weights[row]
    return sums


def _draw_keys(count: int) -> Hashes:
    return np.random.PCG64(0).random_raw(count)


def _merge_shard(keys: Hashes, y: Ints32, weights: Floats, n_shards: int, shard: int) -> int:
    """Merge the duplicates in one shard of the key range, and return its number of distinct rows."""
    rows = np.empty(_list_shard_rows(keys, n_shards, shard, np.empty(1, np.int32)) + 1, np.int32)
    rows = rows[: _list_shard_rows(keys, n_shards, shard, rows)]
    return _merge_rows(keys, y, weights, rows, np.zeros(1 << (2 * len(rows)).bit_length(), np.int32))


@jit
def _list_shard_rows(keys: Hashes, n_shards: int, shard: int, rows: Ints32) -> int:
    """Return the number of rows in ``shard``, and write as many of their indices as ``rows`` holds."""
    count = 0
    for row in range(len(keys)):
        rows[uint64(min(count, len(rows) - 1))] = row
        count += (keys[row] >> uint64(32)) * uint64(n_shards) >> uint64(32) == uint64(shard)
    return count


@jit
def _merge_rows(keys: Hashes, y: Ints32, weights: Floats, rows: Ints32, slots: Ints32) -> int:
    """Move the weight of each duplicate among ``rows`` to its first occurrence; count the distinct rows.

    ``slots`` is a zeroed open-addressing hash table, whose entries are a row index plus 1.
    """
    mask, n_distinct = uint64(len(slots) - 1), 0
    for row in rows:
        slot = keys[row] & mask
        while slots[slot] and (keys[slots[slot] - 1] != keys[row] or y[slots[slot] - 1] != y[row]):
            slot = (slot + uint64(1)) & mask
        if slots[slot]:
            weights[slots[slot] - 1] += weights[row]
            weights[row] = 0.0
        else:
            slots[slot] = row + 1
            n_distinct += 1
    return n_distinct


@jit
def _select_rows(keys: Hashes, y: Ints32, weights: Floats, rates: Floats, is_selected: Any) -> Any:
    """Fill and return ``is_selected``. A row's inclusion probability is its weight times its class's rate."""
    for row in range(len(keys)):
        is_selected[row] = (keys[row] >> uint64(11)) * 2.0**-53 < weights[row] * rates[y[row]]
    return is_selected
