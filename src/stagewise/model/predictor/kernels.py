"""The kernels that traverse trees.

A batch is processed in blocks of rows. The columns that the trees use are first copied into a tile, one
tile row per feature, so the later steps are the same for C, Fortran and sparse input. Each value is then
replaced by a one-byte bin index, so that one instruction compares a register of rows. Indices are unsigned
throughout, which avoids Numba's check for negative ones.
"""

from typing import Any

import numpy as np
from numpy import uint64 as u64

from stagewise.model.predictor.intrinsics import (
    BIN_STRIDE,
    BLOCK_ROWS,
    add_leaf_values,
    apply_splits,
    encode_category_membership,
    search_thresholds,
    traverse_complete_levels,
)
from stagewise.model.predictor.layout import (
    COMPLETE_DEPTH,
    DEPTH,
    FIRST_SPLIT,
    MAX_SIMD_SPLITS,
    ROOT,
    ROW_GROUP_SIZE,
    SEARCH_DEPTH,
    TABLE_START,
    TILE_ROW,
    Array,
    to_sort_key,
)
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import inline

_CACHE_LINE_SIZE = 64
_COPY_ROWS = 16  # rows transposed together, few enough to stay in the L1 cache at any stride
_MIN_KEY, _MAX_KEY = -(2**63), 2**63 - 1
_TREE_GROUP_SIZE = 32  # the trees that `predict_rows` traverses together


def allocate_workspace(
    dtype: np.dtype[Any], block_rows: int, feature_count: int, bin_row_count: int, sum_count: int
) -> tuple[Array, ...]:
    """Return the zeroed `tile`, `bins`, `leaf_ids`, `rounded` and `sums` of `predict_batch`.

    Each starts on a cache line, since a vector that straddles two loads at half the speed. All their sizes
    are multiples of a cache line, so they share one allocation.
    """
    stride = block_rows + _COPY_ROWS
    tile_size, bin_size = (feature_count + 1) * stride, (bin_row_count + 1) * BIN_STRIDE
    bins_start = tile_size * dtype.itemsize
    ids_start = bins_start + bin_size
    sums_start = ids_start + 5 * BLOCK_ROWS
    buffer = np.zeros(sums_start + 8 * sum_count * stride + 2 * _CACHE_LINE_SIZE, np.uint8)
    buffer = buffer[-buffer.ctypes.data % _CACHE_LINE_SIZE :]
    return (
        np.ndarray(tile_size, dtype, buffer),
        buffer[bins_start:ids_start],
        buffer[ids_start : ids_start + BLOCK_ROWS],
        np.ndarray(BLOCK_ROWS, np.float32, buffer, ids_start + BLOCK_ROWS),
        np.ndarray(sum_count * stride, np.float64, buffer, sums_start),
    )


@jit
def predict_batch(
    data: Array,
    strides: tuple[int, int],
    indices: Array | None,
    indptr: Any,
    rows: tuple[int, int, int],
    checked_columns: int,
    set_words: Array,
    nodes: Array,
    sets: Array,
    trees: Array,
    features: Array,
    tile_rows: Array,
    splits: Array,
    split_bins: Array,
    bin_offsets: Array,
    split_nodes: Array,
    leaf_nodes: Array,
    tables: Array,
    set_row_count: int,
    thresholds: Array,
    float64_thresholds: Array | None,
    outputs: Array,
    columns: Array,
    leaf_values: Array,
    leaf_columns: Array,
    tree_columns: Array,
    scores: Array,
    leaf_indices: Array,
    tile: Array,
    bins: Array,
    leaf_ids: Array,
    rounded: Array,
    sums: Array,
) -> bool:
    """Traverse `trees` for rows ``range(*rows)``, whose step is a multiple of `ROW_ALIGNMENT`.

    X is CSR if `indices` is given, and otherwise the flat `data` with its `strides`. If `leaf_indices` is
    not empty, ``leaf_indices[tree, row]`` receives each row's leaf. Otherwise the leaves' `outputs` are added
    to `scores`, which is faster given `leaf_values` and `leaf_columns`, the same by leaf id. `tree_columns`
    then holds the one score that each tree adds to, or -1.

    `thresholds` are float32, which is faster to search. Float64 `data` also needs `float64_thresholds`.
    Return False at the first infinity in a dense X of `checked_columns` columns. Zero disables the check.
    The arguments from `tile` on are those of `allocate_workspace`.
    """
    stride = u64(rows[2] + _COPY_ROWS)  # the padding spreads the tile's rows over the cache sets
    sum_count = u64(scores.shape[1] if len(leaf_values) else 0)
    leaves, active = np.empty(BLOCK_ROWS, np.int32), np.empty((2, BLOCK_ROWS), np.uint32)
    sum_offsets = np.empty(BLOCK_ROWS, np.uint32)
    for start in range(rows[0], rows[1], rows[2]):
        row_count = u64(min(rows[2], rows[1] - start))
        if indices is None:
            if _has_infinity(data, strides, start, row_count, checked_columns):
                return False
            _load_dense(data, strides, features, start, row_count, tile, stride)
        else:
            _load_sparse(data, indices, indptr, tile_rows, start, row_count, tile, stride, False)
        has_missing = False
        for i in range(len(tables)):
            values = tile[u64(tables[i, TILE_ROW]) * stride :]
            table_bins = bins[(set_row_count + 2 * i) * BIN_STRIDE :]
            table_start, depth = tables[i, TABLE_START], tables[i, SEARCH_DEPTH]
            for r in range(row_count):
                rounded[r] = values[r]
            has_nan, has_tie = search_thresholds(
                rounded, thresholds[table_start:], depth, table_bins, row_count
            )
            has_missing |= has_nan
            # Rounding is monotonic, so it can change a comparison only by making a tie.
            if float64_thresholds is not None and has_tie:
                search_thresholds(values, float64_thresholds[table_start:], depth, table_bins, row_count)
        # Without NaN, half of `bins` is unused and the rest fits in the L1 cache.
        offsets = bin_offsets[int(has_missing)]
        for k in range(sum_count):
            for r in range(row_count):
                sums[k * stride + r] = scores[u64(start) + r, k]
        for tree in range(u64(len(trees) - 1)):
            first, last = u64(trees[tree, FIRST_SPLIT]), u64(trees[tree + u64(1), FIRST_SPLIT])
            for i in range(first, last if set_row_count else first):
                node = nodes[split_nodes[i]]
                if node.category_set >= 0:
                    values, bitset = tile[node.tile_row * stride :], set_words[8 * node.category_set :]
                    encode_category_membership(
                        values, bitset, node.missing_right, bins[offsets[i] :], row_count
                    )
            depth = trees[tree, COMPLETE_DEPTH]
            traverse_complete_levels(offsets, split_bins, first, depth, bins, leaf_ids, row_count)
            remaining = first + u64((1 << depth) - 1)
            if remaining < last:
                apply_splits(offsets, splits, remaining, last, bins, leaf_ids, row_count)
            first_leaf = first + tree
            if sum_count and tree_columns[tree] >= 0:
                offset, leaf_count = u64(tree_columns[tree]) * stride, last - first + u64(1)
                add_leaf_values(leaf_values, first_leaf, leaf_count, leaf_ids, sums, offset, row_count)
            elif sum_count:
                for i in range(last - first + u64(1)):
                    sum_offsets[i] = u64(leaf_columns[first_leaf + i]) * stride
                for block in range(u64(0), row_count, u64(8)):
                    for r in range(u64(8)):  # a constant count unrolls the loop
                        leaf_id = leaf_ids[block + r]
                        sums[sum_offsets[leaf_id] + block + r] += leaf_values[first_leaf + leaf_id]
            else:
                for r in range(row_count):
                    leaves[r] = leaf_nodes[first_leaf + leaf_ids[r]]
                if last - first == MAX_SIMD_SPLITS:
                    _traverse_scalar(nodes, sets, tile, stride, row_count, leaves, active)
                if len(leaf_indices):
                    for r in range(row_count):
                        leaf_indices[tree, u64(start - rows[0]) + r] = leaves[r]
                else:
                    _add_outputs(scores, u64(start), row_count, leaves, outputs, columns)
        for k in range(sum_count):
            for r in range(row_count):
                scores[u64(start) + r, k] = sums[k * stride + r]
        if indices is not None:
            _load_sparse(data, indices, indptr, tile_rows, start, row_count, tile, stride, True)
    return True


@jit
def predict_rows(
    X: Array, nodes: Array, sets: Array, trees: Array, outputs: Array, columns: Array, scores: Array
) -> None:
    """Add to the `scores` of a few dense rows. A group of trees advances together, so their loads overlap."""
    leaves, tree_count = np.empty(_TREE_GROUP_SIZE, np.uint32), u64(len(trees) - 1)
    for r in range(u64(len(X))):
        for first in range(u64(0), tree_count, u64(_TREE_GROUP_SIZE)):
            size, depth = min(u64(_TREE_GROUP_SIZE), tree_count - first), 0
            for i in range(size):
                leaves[i], depth = trees[first + i, ROOT], max(depth, trees[first + i, DEPTH])
            for _ in range(depth):
                for i in range(size):
                    node = nodes[leaves[i]]
                    leaves[i] = node.left + u64(goes_right(node, sets, X[r, node.feature]))
            for i in range(size):
                for k in range(u64(outputs.shape[1])):
                    scores[r, u64(columns[leaves[i]]) + k] += outputs[leaves[i], k]


@jit
def predict_row(X: Array, packed: Array, total: float, scores: Array | None) -> float:
    """Add the outputs for ``X[0]`` of the trees of `pack_row_layout` to ``scores[0]``, or else to `total`.

    Return `total`, or NaN if the row holds an infinity.
    """
    has_infinity = False
    for j in range(u64(X.shape[1])):
        has_infinity |= np.abs(X[0, j]) == np.inf
    if has_infinity:
        return np.nan
    tree_count, feature_count, score_count = packed[0], packed[1], packed[2]
    # Integer comparisons have a third of the latency, and the two keys of a feature handle NaN.
    keys = np.empty(score_count + 2 * feature_count, np.int64)
    for i in range(u64(score_count)):
        keys[i] = _MIN_KEY
    for i in range(feature_count):
        value, index = np.float64(X[0, u64(packed[u64(3 + i)])]) + 0.0, score_count + 2 * i
        key = to_sort_key(np.float64(value).view(np.int64))
        keys[u64(index)] = key if value == value else _MIN_KEY
        keys[u64(index + 1)] = key if value == value else _MAX_KEY
    group = 3 + feature_count
    for first in range(0, tree_count, ROW_GROUP_SIZE):
        # Eight variables stay in registers, where an array would be stored and loaded at each level.
        a, b, c, d = _load_four(packed, group)
        e, f, g, h = _load_four(packed, group + 4)
        for _ in range(packed[u64(group + ROW_GROUP_SIZE)]):
            a, b = _find_child(keys, packed, a), _find_child(keys, packed, b)
            c, d = _find_child(keys, packed, c), _find_child(keys, packed, d)
            e, f = _find_child(keys, packed, e), _find_child(keys, packed, f)
            g, h = _find_child(keys, packed, g), _find_child(keys, packed, h)
        leaves = a, b, c, d, e, f, g, h
        for i in range(ROW_GROUP_SIZE):
            if first + i < tree_count:
                output = np.int64(packed[u64(leaves[i])]).view(np.float64)
                if scores is None:
                    total += output
                else:
                    scores[0, np.uint32(packed[u64(leaves[i] + 1)])] += output
        group += ROW_GROUP_SIZE + 1
    return total


@jit
def predict_packed_rows(X: Array, packed: Array, scores: Array) -> bool:
    """Add `predict_row` of each row to `scores`, and return whether X has no infinities."""
    is_finite = True
    for r in range(len(X)):
        is_finite &= predict_row(X[r : r + 1], packed, 0.0, scores[r : r + 1]) == 0
    return is_finite


@inline
def _load_four(array: Array, start: int) -> Any:
    return array[u64(start)], array[u64(start + 1)], array[u64(start + 2)], array[u64(start + 3)]


@inline
def _find_child(keys: Array, packed: Array, node: int) -> Any:
    word = packed[u64(node + 1)]
    return (word >> 32) + 2 * (keys[np.uint32(word)] > packed[u64(node)])


@inline
def _has_infinity(
    data: Array, strides: tuple[int, int], start: int, row_count: u64, column_count: int
) -> bool:
    """Check a block of rows in memory order, which also brings it into the cache."""
    is_found, is_fortran = False, strides[0] == 1
    size = row_count if is_fortran else row_count * u64(column_count)
    for j in range(column_count if is_fortran else 1):
        source = u64(start * strides[0] + j * strides[1])
        for i in range(size):
            is_found |= np.abs(data[source + i]) == data.dtype.type(np.inf)
    return is_found


@inline
def _load_dense(
    data: Array,
    strides: tuple[int, int],
    features: Array,
    start: int,
    row_count: u64,
    tile: Array,
    stride: u64,
) -> None:
    step = row_count if strides[0] == 1 else u64(_COPY_ROWS)
    for first in range(u64(0), row_count, step):
        size = min(step, row_count - first)
        for i in range(u64(len(features))):
            source = u64(start * strides[0] + features[i] * strides[1]) + first * u64(strides[0])
            if size == _COPY_ROWS:  # a constant count unrolls the loop
                for r in range(u64(_COPY_ROWS)):
                    tile[i * stride + first + r] = data[source + r * u64(strides[0])]
                continue
            for r in range(size):
                tile[i * stride + first + r] = data[source + r * u64(strides[0])]


@inline
def _load_sparse(
    data: Array,
    indices: Array,
    indptr: Array,
    tile_rows: Array,
    start: int,
    row_count: u64,
    tile: Array,
    stride: u64,
    erase: bool,
) -> None:
    """Write a block's entries into a tile of zeros, or `erase` them, which is faster than clearing it."""
    for r in range(row_count):
        row = u64(start) + r
        for entry in range(u64(indptr[row]), u64(indptr[row + u64(1)])):
            tile_row = tile_rows[u64(min(indices[entry], len(tile_rows) - 1))]
            if tile_row >= 0:
                tile[u64(tile_row) * stride + r] = 0 if erase else data[entry]


@inline
def _traverse_scalar(
    nodes: Array, sets: Array, tile: Array, stride: u64, row_count: u64, leaves: Array, active: Array
) -> None:
    """Advance each row from its node in `leaves` to a leaf, one level at a time, so that loads overlap."""
    rows, is_active = active[0], active[1]
    for r in range(row_count):
        rows[r], is_active[r] = r, nodes[u64(leaves[r])].left != leaves[r]
    while row_count:
        previous_count, row_count = row_count, u64(0)
        for i in range(previous_count):  # a separate loop, or each node load would wait for a store's address
            rows[row_count] = rows[i]
            row_count += u64(is_active[i])
        for i in range(row_count):
            node = nodes[u64(leaves[rows[i]])]
            child = node.left + u64(goes_right(node, sets, tile[node.tile_row * stride + rows[i]]))
            leaves[rows[i]], is_active[i] = child, nodes[child].left != child


@inline
def goes_right(node: Any, sets: Array, value: float) -> Any:
    """Return whether a row whose feature has this `value` goes to the right child of `node`."""
    if node.category_set < 0:
        return (value > node.threshold) | ((value != value) & (node.missing_right != 0))
    if value != value:
        return node.missing_right != 0
    code = u64(np.int64(value) & 255)
    return (sets[u64(node.category_set), code >> u64(6)] >> (code & u64(63))) & u64(1) == 0


@inline
def _add_outputs(
    scores: Array, start: u64, row_count: u64, leaves: Array, outputs: Array, columns: Array
) -> None:
    """Add the `outputs` at one estimator's `leaves` to the `scores` from row `start` on."""
    width = u64(outputs.shape[1])
    if scores.shape[1] == 1:
        for r in range(row_count):
            scores[start + r, 0] += outputs[u64(leaves[r]), 0]
        return
    if width == 1:
        for r in range(row_count):
            scores[start + r, u64(columns[u64(leaves[r])])] += outputs[u64(leaves[r]), 0]
        return
    for r in range(row_count):
        leaf = u64(leaves[r])
        column = u64(columns[leaf])
        for k in range(width):
            scores[start + r, column + k] += outputs[leaf, k]


@jit
def add_leaf_outputs(scores: Array, leaf_indices: Array, outputs: Array, columns: Array) -> None:
    """Add the `outputs` at ``leaf_indices[estimator, row]`` to `scores`."""
    for i in range(len(leaf_indices)):
        _add_outputs(scores, u64(0), u64(leaf_indices.shape[1]), leaf_indices[i], outputs, columns)


@jit
def rank_leaves(leaf_indices: Array, ranks: Array) -> Array:
    """Return the `ranks` of ``leaf_indices[tree, row]``, shape (n_rows, n_trees)."""
    result = np.empty((leaf_indices.shape[1], len(leaf_indices)), np.int32)
    for r in range(u64(len(result))):
        for tree in range(u64(len(leaf_indices))):
            result[r, tree] = ranks[u64(leaf_indices[tree, r])]
    return result


@jit
def select_medians(ranks: Array, weights: Array, values: Array, medians: Array) -> None:
    """For each sorted row of `ranks`, select the first value whose cumulative weight reaches a half."""
    cumulative = np.empty(ranks.shape[1])
    for r in range(len(ranks)):
        total = 0.0
        for i in range(len(cumulative)):
            total += weights[u64(ranks[r, i])]
            cumulative[i] = total
        index = 0
        for i in range(len(cumulative) - 1):
            index += cumulative[i] < 0.5 * total
        medians[r] = values[ranks[r, index]]
