"""Choose each feature's bins, from a sample of rows that depends on neither threads nor partitions.

Bin 0 holds the missing values, and bins 1 to ``n_bins`` the others in ascending order. A feature with at most
``max_bins`` distinct values gets one bin for each, however rare the value is.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.data.matrix import Matrix
from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.random import splitmix64
from stagewise.runtime.sorting import SortBuffers, create_sort_buffers, sort_by_key
from stagewise.runtime.span import Floats, Ints, slice_span
from stagewise.runtime.struct import Struct
from stagewise.runtime.threads import map_threads

MAX_BINS = 255
"""The most bins of non-missing values, so that a bin index fits in a byte."""

MAX_WIDE_BINS = 8 * MAX_BINS
"""The most bins for exact splits on many rows, where a bin of 255 is too large to search."""

SAMPLE_SIZE = 2**14
_BLOCK_SIZE = 2**15  # values sorted in one call: few enough that their run lengths stay in the cache
_TAIL_ANGLE = 0.25  # for exact splits, the outermost bins are about this fraction of the widest


class FeatureBins(Struct):
    """The bins of all features. Bin ``b`` of feature ``f`` is at ``starts[f] + b`` in the float arrays."""

    starts: Ints
    n_bins: Ints
    max_bins: Ints
    is_exact: bool  # whether `low` and `high` must bound every row's value, and not only the sample's
    low: Floats
    high: Floats
    edges: Floats  # a value belongs to the first bin whose edge is not below it
    most_frequent_bins: Ints
    most_frequent_fractions: Floats


class _ValueCounts(NamedTuple):
    """Some features' distinct values, ascending and without NaN. Feature ``i`` starts at ``starts[i]``."""

    values: Floats
    counts: Ints
    starts: Ints


class _SparseColumns(Struct):
    """The stored values of a CSC matrix, which `_sort_columns` sorts in place."""

    values: Floats
    starts: Ints
    buffers: SortBuffers


class _Block(Struct):
    """The `_ValueCounts` of the features that one call of `_bin_block` bins."""

    features: Ints
    values: Floats
    counts: Ints
    starts: Ints
    n_rows: int  # that were counted, including missing values
    is_complete: bool  # whether those are all the rows


def find_bins(
    X: Matrix,
    max_bins: Ints,
    is_exact: bool,
    parallel: ParallelContext,
    global_row_indices: Ints | None = None,
) -> FeatureBins:
    """Return at most ``max_bins[f]`` bins for each feature ``f`` of a dense or CSC matrix."""
    n_rows, n_features = parallel.total(X.shape[0]), X.shape[1]
    capacities = 1 + np.minimum(max_bins, n_rows if isinstance(X, np.ndarray) else np.diff(X.indptr) + 1)
    low, high, edges = np.zeros((3, capacities.sum()))
    bins = FeatureBins(
        starts=np.cumsum(capacities) - capacities,
        n_bins=np.zeros(n_features, np.int64),
        max_bins=max_bins,
        is_exact=is_exact,
        low=low,
        high=high,
        edges=edges,
        most_frequent_bins=np.zeros(n_features, np.int64),
        most_frequent_fractions=np.zeros(n_features),
    )

    def bin_features(features: Ints, counted: _ValueCounts, n_counted: int) -> None:
        is_complete = n_counted == n_rows
        block = _Block(features=features, **counted._asdict(), n_rows=n_counted, is_complete=is_complete)
        _bin_block(bins, block)

    if not isinstance(X, np.ndarray):
        bin_features(np.arange(n_features), _count_sparse_values(X), n_rows)
        return bins

    def bin_dense(matrix: NDArray[Any], features: Ints) -> Ints:
        """Bin ``features`` from the rows of ``matrix``, and return their numbers of distinct values."""
        n_counted = parallel.total(len(matrix))
        block_size = max(_BLOCK_SIZE // n_counted, 8 if n_counted < 64 * _BLOCK_SIZE else 1)

        def bin_block(block: Ints) -> Ints:
            counted = parallel.total(_count_dense_values(matrix, block), _merge_counts)
            bin_features(block, counted, n_counted)
            return np.diff(counted.starts)

        # Workers must reduce the blocks in the same order.
        n_threads = parallel.pool.size if parallel.communicator is None else 1
        blocks = [features[first : first + block_size] for first in range(0, len(features), block_size)]
        return np.concatenate([features[:0], *map_threads(bin_block, blocks, n_threads)])

    if n_rows > 1.25 * SAMPLE_SIZE:
        row_indices = np.arange(n_rows) if global_row_indices is None else global_row_indices
        is_selected = _select_sample(row_indices, SAMPLE_SIZE / n_rows, np.empty(len(X), np.bool_))
        sample = X[np.flatnonzero(is_selected)]
        # The sample may have missed the rare values of a feature that has few.
        bin_dense(X, np.flatnonzero(bin_dense(sample, np.arange(n_features)) <= max_bins))
    else:
        bin_dense(X, np.arange(n_features))
    return bins


@jit
def _select_sample(row_indices: Ints, fraction: float, is_selected: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Fill and return ``is_selected``, a mask of about ``fraction`` of the rows, by a hash of each index."""
    for i in range(len(row_indices)):
        is_selected[i] = splitmix64(row_indices[i]) < np.int64(fraction * 2.0**62)
    return is_selected


def _count_dense_values(X: NDArray[Any], features: Ints) -> _ValueCounts:
    """Return the distinct values and their counts in the ascending ``features`` of a dense matrix."""
    columns, step = np.empty((len(features), len(X)), X.dtype), 4096
    is_range = features[-1] - features[0] < len(features)
    selection = slice(features[0], features[-1] + 1) if is_range else features
    for start in range(0, len(X), step):  # transposing in blocks keeps the rows in the cache
        columns[:, start : start + step] = X[start : start + step, selection].T
    columns.sort()
    return _count_sorted_values(columns.ravel(), np.arange(len(features) + 1) * len(X), len(X))


def _count_sparse_values(X: Any) -> _ValueCounts:
    """Return the distinct values and their counts in each column of a CSC matrix, including zeros."""
    starts = X.indptr.astype(np.int64)
    buffers = create_sort_buffers(int(np.diff(starts).max()))
    columns = _SparseColumns(values=X.data.astype(np.float64), starts=starts, buffers=buffers)
    _sort_columns(columns)
    return _count_sorted_values(columns.values, starts, X.shape[0])


@kernel
def _sort_columns(columns: _SparseColumns) -> None:
    """Sort each column's stored values in place, with NaN last."""
    keys = columns.buffers.keys
    for feature in range(len(columns.starts) - 1):
        values, count = slice_span(columns.values, columns.starts[feature], columns.starts[feature + 1]), 0
        for i in range(len(values)):
            keys[count] = values[i]
            count += values[i] == values[i]
        sort_by_key(columns.buffers, count)
        for i in range(len(values)):
            values[i] = keys[i] if i < count else math.nan


def _count_sorted_values(values: NDArray[Any], starts: Ints, n_rows: int) -> _ValueCounts:
    """Count the distinct values of sorted columns. Column ``i`` begins at ``values[starts[i]]``."""
    size = len(values) + len(starts)
    counted = _ValueCounts(np.empty(size), np.empty(size, np.int64), np.zeros(len(starts), np.int64))
    _compress_runs(values, starts, n_rows, *counted)
    n_distinct = counted.starts[-1]
    return _ValueCounts(counted.values[:n_distinct], counted.counts[:n_distinct], counted.starts)


@jit
def _compress_runs(
    values: NDArray[Any], starts: Ints, n_rows: int, distinct: Floats, counts: Ints, distinct_starts: Ints
) -> None:
    """Run-length encode sorted columns, whose NaNs come last. Rows that a column lacks are zeros."""
    last = np.uint64(0)  # one past the current run
    for feature in range(len(starts) - 1):
        previous, count = math.nan, 0
        n_zeros = n_rows - (starts[feature + 1] - starts[feature])
        for i in range(np.uint64(starts[feature]), np.uint64(starts[feature + 1])):
            value = np.float64(values[i])
            if not value < 0:
                if value != value:
                    break
                if n_zeros:
                    distinct[last], counts[last] = 0.0, n_zeros
                    previous, count, n_zeros, last = 0.0, n_zeros, 0, last + np.uint64(1)
            last, count = last + np.uint64(value != previous), count * (value == previous) + 1
            distinct[last - np.uint64(1)], counts[last - np.uint64(1)], previous = value, count, value
        if n_zeros:
            distinct[last], counts[last], last = 0.0, n_zeros, last + np.uint64(1)
        distinct_starts[feature + 1] = last


def _merge_counts(first: _ValueCounts, second: _ValueCounts) -> _ValueCounts:
    """Return the combined counts of two workers, for the same features."""
    values, counts = [], []
    for i in range(len(first.starts) - 1):
        ranges = [(part, slice(*part.starts[i : i + 2])) for part in (first, second)]
        merged = np.concatenate([part.values[at] for part, at in ranges])
        distinct, inverse = np.unique(merged, return_inverse=True)
        values.append(distinct)
        counts.append(np.bincount(inverse, np.concatenate([part.counts[at] for part, at in ranges])))
    starts = np.cumsum([0, *map(len, values)])
    return _ValueCounts(np.concatenate(values), np.concatenate(counts).astype(np.int64), starts)


@inline
def compute_midpoint(low: float, high: float) -> float:
    """Return a threshold t with ``low <= t < high``, halfway between them if a float is."""
    middle = low / 2 + high / 2
    return middle if low <= middle < high else low


@inline
def _find_next_quantile(fraction: float, n_bins: int, is_exact: bool) -> float:
    """Return the fraction of the rows at which the bin that holds ``fraction`` ends."""
    if not is_exact:
        return (math.floor(fraction * n_bins + 1e-9) + 1) / n_bins
    # The bound on the gain inside a bin is loosest in the tails, so bins narrow there as sqrt(p (1 - p)).
    angle = math.acos((1 - 2 * fraction) * math.cos(_TAIL_ANGLE)) - _TAIL_ANGLE
    step = (math.pi - 2 * _TAIL_ANGLE) / n_bins
    angle = min(math.floor(angle / step + 1e-6) + 1, n_bins) * step + _TAIL_ANGLE
    return 0.5 - math.cos(angle) / (2 * math.cos(_TAIL_ANGLE))


@kernel
def _bin_block(bins: FeatureBins, block: _Block) -> None:
    """Give each frequent value a bin of its own, and divide the other values into bins by their quantiles."""
    for position in range(len(block.features)):
        feature, start, stop = block.features[position], block.starts[position], block.starts[position + 1]
        values, counts = slice_span(block.values, start, stop), slice_span(block.counts, start, stop)
        max_bins, first = bins.max_bins[feature], bins.starts[feature]
        total = largest = n_frequent = n_shared_rows = 0
        for i in range(len(counts)):
            total, largest = total + counts[i], max(largest, counts[i])
        min_frequent = 4 * (total - largest) // max_bins + 1 if max_bins >= 8 else total + 1
        min_frequent = 0 if len(counts) <= max_bins else min_frequent
        for i in range(len(counts)):
            n_frequent += counts[i] >= min_frequent
            n_shared_rows += counts[i] * (counts[i] < min_frequent)
        # Values outside the sample must not share a frequent value's bin, so bins for them go on both sides.
        needs_gaps = (bins.is_exact != 0) & (block.is_complete == 0) & (min_frequent > 0)
        n_shared_bins = max_bins - 2 * n_frequent - needs_gaps  # a frequent value can cut a shared bin in two

        n_bins, n_seen, bin_size, bin_stop, is_closed = 0, 0, 0, -1.0, True
        most_frequent_bin, most_frequent_size = 0, block.n_rows - total
        i = 0
        while i < len(counts):
            is_frequent, middle = counts[i] >= min_frequent, n_seen + counts[i] / 2
            if needs_gaps and is_frequent and is_closed:
                n_bins += 1
                bins.low[first + n_bins] = bins.high[first + n_bins] = np.nextafter(values[i], -math.inf)
            if is_closed or is_frequent or middle >= bin_stop:
                n_bins, bin_size = n_bins + 1, 0
                bins.low[first + n_bins] = values[i]
                if not is_frequent:
                    quantile = _find_next_quantile(middle / n_shared_rows, n_shared_bins, bins.is_exact)
                    bin_stop = quantile * n_shared_rows
            bin_size += counts[i]
            n_seen += counts[i] * (not is_frequent)
            is_closed = is_frequent
            i, limit = i + 1, 0 if is_frequent else math.ceil(2 * bin_stop)
            while i < len(counts) and counts[i] < min_frequent and 2 * n_seen + counts[i] < limit:
                bin_size, n_seen, i = bin_size + counts[i], n_seen + counts[i], i + 1
            bins.high[first + n_bins] = values[i - 1]
            if bin_size > most_frequent_size:
                most_frequent_bin, most_frequent_size = n_bins, bin_size
        if needs_gaps and is_closed:
            n_bins += 1
            bins.low[first + n_bins] = bins.high[first + n_bins] = math.inf
        bins.n_bins[feature], bins.most_frequent_bins[feature] = n_bins, most_frequent_bin
        bins.most_frequent_fractions[feature] = most_frequent_size / block.n_rows
        _set_edges(bins, first, n_bins, needs_gaps)


@kernel
def _set_edges(bins: FeatureBins, first: int, n_bins: int, covers_unseen: bool) -> None:
    """Put the edges between the bins. With ``covers_unseen``, widen ``low`` and ``high`` to the edges."""
    low, high, edges = bins.low, bins.high, bins.edges
    for i in range(first + 1, first + n_bins):
        edges[i] = compute_midpoint(high[i], low[i + 1])
        if covers_unseen and low[i] == high[i]:  # a frequent value keeps its bin to itself
            edges[i] = high[i]
        elif covers_unseen and low[i + 1] == high[i + 1]:
            edges[i] = np.nextafter(low[i + 1], -math.inf)
    edges[first], edges[first + n_bins] = -math.inf, math.inf
    for i in range(first + 1, first + n_bins + 1 if covers_unseen else 0):
        low[i], high[i] = np.nextafter(edges[i - 1], math.inf), edges[i]
