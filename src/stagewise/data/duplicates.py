"""Row hashes, and the test that tells copies of a row from rows that are equal by chance.

Rows with equal features are copies if both of these hold:

- They are over ten times as frequent as independent columns would make them, and the table has
  more such rows than chance explains.
- Their targets agree. Correlated columns also make equal rows frequent, but the targets of separate
  observations differ.

A table of few-valued columns that was concatenated with itself fails the first condition. It is recognised
by its row counts, which are all multiples of the number of repetitions.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import float64, uint64
from numpy.typing import NDArray
from scipy import sparse

from stagewise.data.matrix import FLOAT_DTYPES, Matrix
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import inline
from stagewise.runtime.span import Floats, Ints
from stagewise.runtime.threads import map_threads

type Hashes = NDArray[np.uint64]

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_TARGET_BITS = np.uint64(16)  # the low bits of a row key hash the target, and the high bits the features
_BUCKET_BITS = 20  # of the hash table that counts (column, value) pairs
_MIN_EXCESS_RATIO = 10.0
_MAX_DISAGREEMENT_RATIO = 0.15  # of the probability that two random rows have different targets
_MIN_DISTINCT_ROWS = 20  # a row that is over 1/20 of a table is a frequent value, not a copy
_MIN_COPIED_FRACTION = 0.01
_SAMPLE_SIZE = 4096  # distinct rows, from which the count of chance repeats is estimated
_SKETCH_ELEMENTS = 1 << 17
_ROWS_PER_THREAD = 100_000


def hash_rows(matrix: Matrix, thread_count: int = 1) -> Hashes:
    """Return a hash of each row's values, shape (n_rows,).

    It does not depend on the other rows, the float width, the memory order or the sparse format.
    """
    hashes = np.empty(matrix.shape[0], np.uint64)
    chunk_count = min(thread_count, len(hashes) // _ROWS_PER_THREAD + 1)
    hash_chunk = partial(_hash_chunk, _flatten_matrix(matrix), hashes, chunk_count)
    map_threads(hash_chunk, range(chunk_count), chunk_count)
    return hashes


def find_copies(matrix: Matrix, y: NDArray[Any], thread_count: int = 1) -> Ints | None:
    """Return the index of each row's first copy, shape (n_rows,), or None if no row has a copy.

    ``y`` holds class indices or regression targets. A row without an earlier copy has its own index.

    Examples
    --------
    >>> find_copies(np.array([[0.3, 1.7], [2.9, 0.1], [0.3, 1.7]]), np.array([0, 1, 0])).tolist()
    [0, 1, 0]
    """
    if matrix.dtype.kind not in "biuf":  # an n-dimensional input that only a scikit-learn learner reads
        return None
    keys = _compute_keys(matrix, y, thread_count)
    sorted_keys = np.sort(keys)
    if (sorted_keys[1:] != sorted_keys[:-1]).all():
        return None
    order = np.argsort(keys, kind="stable")
    starts = _find_run_starts(sorted_keys)
    counts = np.diff(starts, append=len(keys))
    is_copied = _classify_repeats(matrix, order[starts], sorted_keys[starts], counts, len(keys))
    repetitions = _count_repetitions(counts)
    if repetitions == 1 and not is_copied.any():
        return None
    # In a table that was concatenated with itself, occurrence i of a row equals occurrence i + period.
    periods = np.repeat(np.where(is_copied, 1, counts // repetitions), counts)
    run_starts = np.repeat(starts, counts)
    first_copies = np.empty(len(keys), np.int64)
    first_copies[order] = order[run_starts + (np.arange(len(keys)) - run_starts) % periods]
    return first_copies


class RowSketch(NamedTuple):
    """The distinct rows of a partitioned table that have the smallest keys, with their counts.

    A row's copies have its key in every partition, so the merged sketch is the same for any partitioning.
    """

    keys: Hashes
    counts: Ints
    matrix: NDArray[Any]
    row_count: int

    @classmethod
    def from_rows(cls, matrix: NDArray[Any], y: NDArray[Any]) -> RowSketch:
        """Return the sketch of one partition."""
        return cls(_compute_keys(matrix, y), np.ones(len(y), np.int64), matrix, len(y))._compact_keys()

    @classmethod
    def merge(cls, sketches: Sequence[RowSketch]) -> RowSketch:
        """Return the sketch of the union of the partitions."""
        keys, counts, matrices, row_counts = zip(*sketches, strict=True)
        return cls(np.hstack(keys), np.hstack(counts), np.vstack(matrices), sum(row_counts))._compact_keys()

    def has_copies(self) -> bool:
        """Return whether the table's repeated rows are mostly copies, and at least 1% of its rows."""
        rows = np.arange(len(self.keys))
        is_copied = _classify_repeats(self.matrix, rows, self.keys, self.counts, self.row_count)
        repeated_count = self.counts[self.counts > 1].sum()
        min_count = max(repeated_count / 2, _MIN_COPIED_FRACTION * self.counts.sum())
        return bool(self.counts[is_copied].sum() >= min_count)

    def _compact_keys(self) -> RowSketch:
        """Return the sketch with equal keys merged, truncated to the 256 to 4,096 smallest keys."""
        keys, rows, inverse = np.unique(self.keys, return_index=True, return_inverse=True)
        size = min(max(_SKETCH_ELEMENTS // self.matrix.shape[1], 256), 4096)
        counts = np.bincount(inverse, self.counts).astype(np.int64)
        return RowSketch(keys[:size], counts[:size], self.matrix[rows[:size]], self.row_count)


def _compute_keys(matrix: Matrix, y: NDArray[Any], thread_count: int = 1) -> Hashes:
    """Return row keys in whose sorted order the rows with equal features are adjacent."""
    feature_hashes = hash_rows(matrix, thread_count)
    return (feature_hashes << _TARGET_BITS) | (hash_rows(y) >> (np.uint64(64) - _TARGET_BITS))


def _find_run_starts(values: NDArray[Any]) -> Ints:
    """Return the index of the first element of each run of equal ``values``."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1]))


def _count_repetitions(counts: Ints) -> int:
    """Return how many times the whole table occurs. Equal ``counts`` are a balanced design, and give 1."""
    has_evidence = len(counts) >= _MIN_DISTINCT_ROWS and len(np.unique(counts)) > 2
    return int(np.gcd.reduce(counts)) if has_evidence else 1


def _classify_repeats(
    matrix: Matrix, rows: Ints, keys: Hashes, counts: Ints, row_count: int
) -> NDArray[np.bool_]:
    """Return whether the occurrences of each distinct row are copies.

    ``rows`` indexes the distinct (features, target) rows of ``matrix`` in the order of their ``keys``.
    They may be a sample of a table of ``row_count`` rows.
    """
    starts = _find_run_starts(keys >> _TARGET_BITS)
    sizes = np.add.reduceat(counts, starts)  # of the sets of rows with equal features
    sample_step = len(sizes) // _SAMPLE_SIZE + 1
    is_sampled = np.arange(len(sizes)) % sample_step == 0
    log_probabilities = _compute_log_probabilities(
        _flatten_matrix(matrix), rows[starts], sizes, is_sampled | (sizes > 1)
    )
    expected_sizes = row_count * np.exp(log_probabilities)
    is_excessive = _MIN_EXCESS_RATIO * expected_sizes < sizes - 1
    is_excessive &= sizes <= max(row_count / _MIN_DISTINCT_ROWS, 3)
    # Among many improbable rows, a few still repeat by chance. Their count is about Poisson.
    is_improbable = is_sampled & (_MIN_EXCESS_RATIO * expected_sizes < 1)
    chance_count = sample_step * (sizes * expected_sizes)[is_improbable].sum() / 2
    is_excessive &= (sizes - 1)[is_excessive].sum() > 2 * chance_count + 3 * math.sqrt(chance_count)
    if is_excessive.any():
        equal_pairs = np.add.reduceat(counts * (counts - 1.0), starts)[is_excessive]
        disagreement = 1 - np.mean(equal_pairs / (sizes * (sizes - 1.0))[is_excessive])
        target_hashes = (keys % (np.uint64(1) << _TARGET_BITS)).astype(np.intp)
        target_fractions = np.bincount(target_hashes, counts) / counts.sum()
        is_excessive &= disagreement <= _MAX_DISAGREEMENT_RATIO * (1 - np.square(target_fractions).sum())
    return np.repeat(is_excessive, np.diff(starts, append=len(keys))) & (counts > 1)


class _FlatMatrix(NamedTuple):
    """A dense or CSR matrix as flat arrays. ``row_starts`` and ``columns`` are empty if it is dense."""

    values: Any
    columns: Any
    row_starts: Any
    column_count: int
    row_stride: int
    column_stride: int


def _flatten_matrix(matrix: Any) -> _FlatMatrix:
    """Return a CSR matrix, or an array of any dimension, as flat arrays of float values."""
    if sparse.issparse(matrix):
        return _FlatMatrix(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1], 0, 1)
    dense = np.asarray(matrix, None if matrix.dtype in FLOAT_DTYPES else np.float64)
    row_count, column_count = len(dense), math.prod(dense.shape[1:])
    is_column_major = dense.ndim == 2 and dense.flags.f_contiguous
    values = dense.ravel("F" if is_column_major else "C")
    strides = (1, row_count) if is_column_major else (column_count, 1)
    return _FlatMatrix(values, np.empty(0, np.int32), np.empty(0, np.int32), column_count, *strides)


@inline
def _get_entry_range(flat: _FlatMatrix, row: int) -> tuple[int, int]:
    """Return the start and stop of a row's entries: stored values if sparse, and columns if dense."""
    if len(flat.row_starts):
        return np.int64(flat.row_starts[row]), np.int64(flat.row_starts[row + 1])  # type: ignore[return-value]
    return 0, flat.column_count


@inline
def _get_entry(flat: _FlatMatrix, row: int, entry: int) -> tuple[int, float]:
    """Return the column index and the float64 value of an entry from `_get_entry_range`."""
    column = flat.columns[uint64(entry)] if len(flat.row_starts) else entry
    return column, float64(flat.values[uint64(row * flat.row_stride + entry * flat.column_stride)])


@inline
def _hash_entry(column: int, value: float) -> Any:
    """Return a 64-bit hash of a (column, value) pair. All NaNs have the same hash."""
    bits = np.float64(value).view(np.uint64) if value == value else uint64(1)
    bits = (bits ^ (bits >> uint64(32))) * uint64(_GOLDEN_RATIO) + uint64(column) * uint64(0x94D049BB133111EB)
    bits = (bits ^ (bits >> uint64(29))) * uint64(0xBF58476D1CE4E5B9)
    return bits ^ (bits >> uint64(32))


@jit
def _hash_chunk(flat: _FlatMatrix, hashes: Hashes, chunk_count: int, chunk: int) -> None:
    """Write the hashes of one chunk of rows. Zeros add nothing, so dense and sparse matrices agree."""
    for row in range(len(hashes) * chunk // chunk_count, len(hashes) * (chunk + 1) // chunk_count):
        total = uint64(0)
        start, stop = _get_entry_range(flat, row)
        for entry in range(start, stop):
            column, value = _get_entry(flat, row, entry)
            total += _hash_entry(column, value) * uint64(value != 0)
        hashes[row] = total


def _compute_log_probabilities(
    flat: _FlatMatrix, rows: Ints, sizes: Ints, is_requested: NDArray[np.bool_]
) -> Floats:
    """Return each row's log-probability under independent columns, or 0 unless it ``is_requested``."""
    order, total = np.argsort(rows), float(sizes.sum())  # sequential reads are several times faster
    value_counts, zero_counts = np.zeros(1 << _BUCKET_BITS), np.full(flat.column_count, total)
    _count_values(flat, rows[order], (sizes[order], value_counts, zero_counts))
    log_zero_counts, order = np.log(np.maximum(zero_counts, 1)), order[is_requested[order]]
    sums = np.full(len(order), (log_zero_counts - math.log(total)).sum())
    _add_log_ratios(flat, rows[order], (sizes[order], value_counts, log_zero_counts, sums))
    log_probabilities = np.zeros(len(rows))
    log_probabilities[order] = np.minimum(sums, 0.0)
    return log_probabilities


@inline
def _visit_nonzero_entries(flat: _FlatMatrix, rows: Ints, visit: Any, arrays: tuple[Any, ...]) -> None:
    """Call ``visit(arrays, index, column, value, bucket)`` for each nonzero value of each ``rows[index]``.

    The callback is inlined. A compiled generator would be several times slower.
    """
    for index in range(len(rows)):
        start, stop = _get_entry_range(flat, rows[index])
        for entry in range(start, stop):
            column, value = _get_entry(flat, rows[index], entry)
            if value != 0:
                visit(arrays, index, column, value, _hash_entry(column, value) >> uint64(64 - _BUCKET_BITS))


@inline
def _count_value(arrays: tuple[Any, ...], index: int, column: int, value: float, bucket: int) -> None:
    """Move a row's size from its column's count of zeros to the count of ``value``."""
    sizes, value_counts, zero_counts = arrays
    value_counts[bucket] += sizes[index]
    zero_counts[column] -= sizes[index]


@inline
def _add_log_ratio(arrays: tuple[Any, ...], index: int, column: int, value: float, bucket: int) -> None:
    """In a row's sum, replace the log-count of the column's zeros with the log-count of ``value``."""
    sizes, value_counts, log_zero_counts, sums = arrays
    count = value_counts[bucket]
    # A fractional value that occurs in no other row is continuous, unlike a category code.
    if count == sizes[index] and value > np.floor(value):
        count = 0.01
    sums[index] += math.log(count) - log_zero_counts[column]


@jit
def _count_values(flat: _FlatMatrix, rows: Ints, arrays: tuple[Any, ...]) -> None:
    _visit_nonzero_entries(flat, rows, _count_value, arrays)


@jit
def _add_log_ratios(flat: _FlatMatrix, rows: Ints, arrays: tuple[Any, ...]) -> None:
    _visit_nonzero_entries(flat, rows, _add_log_ratio, arrays)
