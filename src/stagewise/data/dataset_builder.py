"""Build a `Dataset` from a matrix: assign each value its bin, and arrange the features in groups."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.binning import MAX_BINS, FeatureBins, find_bins
from stagewise.data.dataset import (
    FIRST_CELL,
    GROUP,
    WORD_ROWS,
    BinColumns,
    Dataset,
    GroupLayout,
    MatrixView,
    WideColumns,
    expand_column,
)
from stagewise.data.matrix import Matrix
from stagewise.data.transposition import transpose_bins
from stagewise.distributed.communicator import ParallelContext
from stagewise.runtime.kernel import kernel
from stagewise.runtime.simd import WIDTH, load_lanes, popcount, to_bits
from stagewise.runtime.span import Float64Matrix, Floats, Floats32, Ints, allocate_aligned, slice_span
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import run_tasks

_TILE_ROWS, _TILE_FEATURES = 2048, 64

_LEVEL_STARTS, _FIRST_KEY = (0, 2048, 2176), 2192  # in a buffer of float32 edges, then values

_MIN_COLUMN_DENSITY = 1 / 64  # a sparse feature with fewer stored values does not get a byte in every row

_DENSE_CELL_COST, _SPARSE_ENTRY_COST, _SPARSE_ROW_COST = 0.35, 1.0, 3.0  # in a histogram, nanoseconds


def build_dataset(
    X: Matrix,
    is_categorical: NDArray[np.bool_],
    max_bins: Ints,
    is_exact: bool,
    parallel: ParallelContext,
    global_row_indices: Ints | None = None,
) -> Dataset:
    """Bin ``X`` into at most ``max_bins[f]`` bins of each numeric feature ``f``.

    With ``is_exact``, the dataset also supports splits between any two values.
    """
    by_column = X if isinstance(X, np.ndarray) else X.tocsc()
    bins = find_bins(
        by_column, np.where(is_categorical, MAX_BINS, max_bins), is_exact, parallel, global_row_indices
    )
    matrix = _view_matrix(X)
    columns, wide_columns = _assign_bins(by_column, matrix, bins, parallel)
    is_mixed = (np.logical_or.reduceat(bins.low < bins.high, bins.starts) | (columns.shifts > 0)) & is_exact

    savings = _DENSE_CELL_COST - _SPARSE_ENTRY_COST * (1 - bins.most_frequent_fractions)
    is_sparse = (savings > 0) & ~is_categorical & (columns.shifts == 0)
    is_sparse = is_sparse & (savings[is_sparse].sum() > _SPARSE_ROW_COST) | (columns.dense_indices < 0)
    layout, n_dense_groups = _arrange_groups(bins.n_bins, is_sparse, is_categorical, is_mixed)
    rows = transpose_bins(columns, wide_columns, bins, layout, n_dense_groups, X.shape[0], parallel)

    bin_sizes = np.zeros(len(bins.low) * is_mixed.any(), np.int64)
    mixed_features = np.flatnonzero(is_mixed)
    counter = _BinCounter(
        bins=bins,
        columns=columns,
        wide_columns=wide_columns,
        features=mixed_features,
        n_rows=X.shape[0],
        sizes=bin_sizes,
    )
    if len(mixed_features):
        run_tasks(parallel.pool, _count_bins_task, counter, len(mixed_features))
    last_group = layout.groups[-1]
    sparse_cost = _SPARSE_ROW_COST * is_sparse.any() + _SPARSE_ENTRY_COST * len(rows.entry_cells) / X.shape[0]
    return Dataset(
        n_rows=X.shape[0],
        n_cells=int(last_group["offset"] + WIDTH * last_group["n_positions"]),
        cells_per_row=float(np.count_nonzero(~is_sparse) + sparse_cost / _DENSE_CELL_COST),
        bins=bins,
        is_categorical=is_categorical.astype(np.int64),
        is_mixed=is_mixed.astype(np.int64),
        layout=layout,
        columns=columns,
        rows=rows,
        matrix=matrix,
        bin_starts=np.cumsum(bin_sizes) - bin_sizes,
        bin_sizes=bin_sizes,
        sort_states=np.zeros(len(bin_sizes), np.int64),
        sorted_rows=np.empty(bin_sizes.sum(), np.uint32),
    )


def _view_matrix(X: Matrix) -> MatrixView:
    """Return a dense or CSR matrix as the flat arrays that kernels read. The values are not copied."""
    if isinstance(X, np.ndarray):
        data, strides = X.ravel("K"), (X.shape[1], 1) if X.flags.c_contiguous else (1, X.shape[0])
        row_starts, column_indices = np.empty(0, np.int64), np.empty(0, np.int32)
    else:
        data, strides = np.ascontiguousarray(X.data), (0, 0)
        row_starts, column_indices = X.indptr.astype(np.int64), np.ascontiguousarray(X.indices, np.int32)
    return MatrixView(
        float32=data if data.dtype == np.float32 else np.empty(0, np.float32),
        float64=data if data.dtype == np.float64 else np.empty(0),
        row_stride=strides[0],
        column_stride=strides[1],
        row_starts=row_starts,
        column_indices=column_indices,
    )


def _arrange_groups(
    n_bins: Ints, is_sparse: NDArray[np.bool_], is_categorical: NDArray[np.bool_], is_mixed: NDArray[np.bool_]
) -> tuple[GroupLayout, int]:
    """Group features of similar bin counts, the dense ones first. Also return the number of dense groups."""
    order = np.argsort(-n_bins, kind="stable")
    dense, others = order[~is_sparse[order]], order[is_sparse[order]]
    padding = np.full(WIDTH, -1)
    features = np.concatenate(
        [dense, padding[: -len(dense) % WIDTH], others, padding[: -len(others) % WIDTH]]
    )
    features = features.reshape(-1, WIDTH)
    is_used, lane_bits = features >= 0, 1 << np.arange(WIDTH)
    groups = np.zeros(len(features), GROUP)
    groups["n_positions"] = n_positions = n_bins[features[:, 0]] + 1
    groups["offset"] = FIRST_CELL + WIDTH * (np.cumsum(n_positions) - n_positions)
    groups["n_lanes"] = is_used.sum(axis=1)
    groups["numeric_lanes"] = (is_used & ~is_categorical[features]) @ lane_bits
    groups["mixed_lanes"] = (is_used & is_mixed[features]) @ lane_bits
    layout = GroupLayout(groups=groups, features=features, n_groups=np.array([len(groups)]))
    return layout, -(-len(dense) // WIDTH)


class _BinAssigner(Struct):
    """The arguments of the tasks that map values to bin indices."""

    bins: FeatureBins
    columns: BinColumns
    wide_columns: WideColumns  # every feature's full bin indices, if some have a shift; otherwise empty
    matrix: MatrixView
    n_rows: int
    entry_values: Floats
    values: Float64Matrix  # this and the next two are buffers, by thread
    keys: Annotated[Floats32, 2]
    indices: WideColumns


def _assign_bins(
    X: Any, matrix: MatrixView, bins: FeatureBins, parallel: ParallelContext
) -> tuple[BinColumns, WideColumns]:
    """Return the bin indices of a dense or CSC matrix."""
    (n_rows, n_features), is_dense, n_threads = X.shape, isinstance(X, np.ndarray), parallel.pool.size
    has_column = (
        np.ones(n_features, np.bool_) if is_dense else np.diff(X.indptr) >= n_rows * _MIN_COLUMN_DENSITY
    )
    n_padded_rows = -(-n_rows // WORD_ROWS) * WORD_ROWS
    columns = BinColumns(
        dense=allocate_aligned((int(has_column.sum()), n_padded_rows), np.uint8),
        dense_indices=np.where(has_column, np.cumsum(has_column) - 1, -1),
        entry_starts=np.empty(0, np.int64) if is_dense else X.indptr.astype(np.int64),
        entry_rows=np.empty(0, np.int32) if is_dense else X.indices.astype(np.int32, copy=False),
        entry_bins=np.empty(0 if is_dense else X.nnz, np.uint8),
        zero_bins=np.zeros(n_features, np.int64),
        shifts=np.searchsorted(MAX_BINS << np.arange(4), bins.n_bins),
    )
    assigner = _BinAssigner(
        bins=bins,
        columns=columns,
        wide_columns=np.empty((n_features * columns.shifts.any(), n_padded_rows), np.uint16),
        matrix=matrix,
        n_rows=n_rows,
        entry_values=np.empty(0) if is_dense else X.data.astype(np.float64, copy=False),
        values=allocate_aligned((n_threads, _TILE_ROWS + WIDTH), np.float64),
        keys=allocate_aligned((n_threads, _FIRST_KEY + _TILE_ROWS + 16), np.float32),
        indices=allocate_aligned((n_threads, _TILE_ROWS + 32), np.uint16),
    )
    n_blocks = -(-n_features // _TILE_FEATURES)
    if is_dense:
        run_tasks(parallel.pool, _assign_tile_task, assigner, -(-n_rows // _TILE_ROWS) * n_blocks, n_blocks)
    else:
        run_tasks(parallel.pool, _assign_entries_task, assigner, n_blocks)
    return columns, assigner.wide_columns


@kernel
def _search_edges(assigner: _BinAssigner, feature: int, values: Floats, thread: int) -> None:
    """Write the bins of up to a tile of ``values`` to the thread's ``indices``.

    Two or three 16-way float32 comparisons replace a binary search. Rounding can only make the result too
    low, which a comparison with the float64 edge then corrects.
    """
    first = assigner.bins.starts[feature]
    n_bins = assigner.bins.n_bins[feature]
    keys = assigner.keys[thread]
    out = assigner.indices[thread]
    edges = slice_span(assigner.bins.edges, first, first + n_bins + 1)
    center = edges[n_bins // 2] if n_bins > 1 else 0.0  # large values with small differences keep more digits
    n_levels = 1 + (n_bins >= 16) + (n_bins >= 256)
    for level in range(n_levels):
        step = 1 << 4 * level
        for i in range((n_bins // step | 15) + 1):
            keys[_LEVEL_STARTS[level] + i] = (
                edges[step * (i + 1) - 1] - center if step * (i + 1) <= n_bins else math.inf
            )
    for i in range(len(values)):
        keys[_FIRST_KEY + i], out[i] = values[i] - center, 0
    for level in range(n_levels - 1, -1, -1):  # NaN is above no edge, so it gets bin 0
        for i in range(len(values)):
            block = 16 * np.int64(out[i])
            is_below = load_lanes(keys, _LEVEL_STARTS[level] + block, 16) < keys[_FIRST_KEY + i]
            out[i] = block + popcount(to_bits(is_below))
    for i in range(len(values)):
        while edges[out[i]] < values[i]:
            out[i] += 1


@kernel
def _assign_tile_task(assigner: _BinAssigner, n_blocks: int, task: int, thread: int) -> None:
    """Write the bin indices of one tile of a dense matrix: `_TILE_ROWS` by `_TILE_FEATURES` values."""
    start, first_feature = task // n_blocks * _TILE_ROWS, task % n_blocks * _TILE_FEATURES
    values = slice_span(assigner.values[thread], 0, min(_TILE_ROWS, assigner.n_rows - start))
    indices = assigner.indices[thread]
    matrix, columns = assigner.matrix, assigner.columns
    for feature in range(first_feature, min(first_feature + _TILE_FEATURES, len(columns.dense))):
        first = start * matrix.row_stride + feature * matrix.column_stride
        stride = matrix.row_stride
        shift = columns.shifts[feature]
        for i in range(len(values)):
            index = first + i * stride
            values[i] = matrix.float32[index] if len(matrix.float32) else matrix.float64[index]
        _search_edges(assigner, feature, values, thread)
        column = columns.dense[feature]
        for i in range(len(values)):
            column[start + i] = np.int32(indices[i]) + np.int32((1 << shift) - 1) >> shift
        for i in range(len(values) if len(assigner.wide_columns) else 0):
            assigner.wide_columns[feature, start + i] = indices[i]


@kernel
def _assign_entries_task(assigner: _BinAssigner, _: int, task: int, thread: int) -> None:
    """Write the bin indices of the stored values, and of zero, for a block of a CSC matrix's features."""
    bins, columns = assigner.bins, assigner.columns
    for feature in range(task * _TILE_FEATURES, min((task + 1) * _TILE_FEATURES, len(bins.n_bins))):
        for start in range(columns.entry_starts[feature], columns.entry_starts[feature + 1], _TILE_ROWS):
            stop = min(start + _TILE_ROWS, columns.entry_starts[feature + 1])
            _search_edges(assigner, feature, slice_span(assigner.entry_values, start, stop), thread)
            for i in range(stop - start):
                columns.entry_bins[start + i] = assigner.indices[thread, i]
        for i in range(bins.n_bins[feature]):
            columns.zero_bins[feature] += bins.edges[bins.starts[feature] + i] < 0
        if columns.dense_indices[feature] >= 0:
            expand_column(columns, feature, columns.dense[columns.dense_indices[feature]])
        else:
            bins.most_frequent_bins[feature] = columns.zero_bins[feature]


class _BinCounter(Struct):
    """The arguments of `_count_bins_task`."""

    bins: FeatureBins
    columns: BinColumns
    wide_columns: WideColumns
    features: Ints
    n_rows: int
    sizes: Ints


@kernel
def _count_bins_task(counter: _BinCounter, _: int, task: int, thread: int) -> None:
    """Count the rows in each of a feature's bins that may have to be sorted."""
    feature, bins, columns = counter.features[task], counter.bins, counter.columns
    first, index = bins.starts[feature], columns.dense_indices[feature]
    sizes = slice_span(counter.sizes, first, first + bins.n_bins[feature] + 1)
    if columns.shifts[feature]:  # the bins that share a byte value are sorted together
        for row in range(counter.n_rows):
            sizes[counter.wide_columns[feature, row]] += 1
        sizes[0] = 0
        return
    if index >= 0:
        indices = slice_span(columns.dense[index], 0, counter.n_rows)
    else:
        indices = slice_span(
            columns.entry_bins, columns.entry_starts[feature], columns.entry_starts[feature + 1]
        )
        sizes[columns.zero_bins[feature]] = counter.n_rows - len(indices)
    for i in range(len(indices)):
        sizes[indices[i]] += 1
    for i in range(len(sizes)):
        sizes[i] *= bins.low[first + i] < bins.high[first + i]
