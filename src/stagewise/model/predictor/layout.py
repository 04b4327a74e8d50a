"""The memory layouts in which the prediction kernels read trees."""

from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stagewise.model.predictor.intrinsics import (
    BIN_STRIDE,
    MAX_BIN,
    MAX_COMPLETE_DEPTH,
    MAX_SEARCH_DEPTH,
    MIN_BIN,
    ROW_ALIGNMENT,
)
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import inline

type Array = NDArray[Any]

PREDICTOR_NODE = np.dtype(
    [
        ("threshold", np.float64),
        ("feature", np.uint32),
        ("tile_row", np.uint32),  # the row of the tile that holds the feature
        ("left", np.uint32),  # counted from the first tree's root; a leaf points to itself
        ("category_set", np.int32),
        ("missing_right", np.int32),  # -1 or 0, to serve as a mask
        ("depth", np.int32),
    ],
    align=True,
)
"""The fields of a node that prediction reads. At a leaf every row goes left, and so stays there."""

# Columns of `NodeLayout.trees`, which has an extra row to mark the end of the last tree.
ROOT, FIRST_SET, FIRST_SPLIT, DEPTH, COMPLETE_DEPTH = range(5)
TREE_FIELD_COUNT = 5
# Columns of `SimdLayout.splits`.
SPLIT_BIN, SOURCE, TARGET = range(3)
# Columns of `SimdLayout.tables`.
TILE_ROW, TABLE_START, SEARCH_DEPTH = range(3)

MAX_SIMD_SPLITS = 255  # a leaf id must fit in a byte
ROW_GROUP_SIZE = 8  # the trees that `predict_row` traverses together

_MAX_TABLE_SIZE = (1 << MAX_SEARCH_DEPTH) - 1
_TABLE_PADDING = 1 << MAX_SEARCH_DEPTH  # `search_thresholds` reads a short table as if it were full
_REPEAT_BYTE = 0x01010101


class NodeLayout(NamedTuple):
    """Consecutive trees as linked nodes, for scalar traversal."""

    nodes: Array
    sets: NDArray[np.uint64]
    trees: NDArray[np.int64]
    features: NDArray[np.int32]  # the column of X in each row of the tile
    tile_rows: NDArray[np.int32]  # the inverse, or -1; the last entry stands for all later columns


class SimdLayout(NamedTuple):
    """Up to `MAX_SIMD_SPLITS` splits of each tree, breadth first, for SIMD traversal.

    The first `COMPLETE_DEPTH` levels of a tree are padded to a complete tree, with splits that send every
    row left. A threshold table holds up to 255 thresholds of one feature. The buffer of bin indices has one
    row for each categorical split of a tree, which the next tree reuses, and then two rows for each table.
    """

    splits: NDArray[np.uint32]
    split_bins: NDArray[np.int8]
    bin_offsets: NDArray[np.uint32]  # shape (2, n_splits): for a block without NaN, and for one with NaN
    split_nodes: NDArray[np.uint32]
    leaf_nodes: NDArray[np.uint32]  # by leaf id; those of tree t start at its `FIRST_SPLIT` plus t
    tables: NDArray[np.int64]
    set_row_count: int


def build_layouts(
    fitted_nodes: Array, sets: Array, starts: Array
) -> tuple[NodeLayout, SimdLayout, NDArray[np.float64]]:
    """Return both layouts of consecutive trees, and the contents of the threshold tables.

    `starts` has the shape of `NodeLayout.trees`, with only `ROOT` and `FIRST_SET` filled in.
    """
    feature_count, trees = int(fitted_nodes["feature"].max(initial=-1)) + 1, starts.copy()
    trees[:, ROOT] -= starts[0, ROOT]
    nodes, features = np.zeros(len(fitted_nodes), PREDICTOR_NODE), np.empty(feature_count, np.int32)
    tile_rows = np.full(feature_count + 1, -1, np.int32)
    capacity = len(nodes) + ROW_ALIGNMENT  # padding at most doubles the splits of a tree
    splits, bin_offsets = np.zeros((capacity, 3), np.uint32), np.zeros((2, capacity), np.uint32)
    split_nodes, leaf_nodes = np.empty(capacity, np.uint32), np.zeros(capacity + len(trees), np.uint32)
    tile_row_count = _link_nodes(fitted_nodes, trees, tile_rows, nodes, features)
    set_row_count = _order_splits(nodes, trees, splits, bin_offsets, split_nodes, leaf_nodes)
    split_nodes = split_nodes[: trees[-1, FIRST_SPLIT]]
    order = nodes["threshold"].take(split_nodes).argsort()
    tables = np.zeros((tile_row_count + len(order) // _MAX_TABLE_SIZE, 3), np.int64)
    thresholds = np.full(4 * len(order) + _TABLE_PADDING, np.inf)
    open_tables, maxima = np.full(tile_row_count, -1), np.empty(len(tables))
    table_count, threshold_count = _build_threshold_tables(
        nodes, split_nodes, order, set_row_count, splits, bin_offsets, tables, thresholds, open_tables, maxima
    )
    split_bins = splits[:, SPLIT_BIN].astype(np.int8)
    return (
        NodeLayout(nodes, sets, trees, features[:tile_row_count], tile_rows),
        SimdLayout(
            splits, split_bins, bin_offsets, split_nodes, leaf_nodes, tables[:table_count], set_row_count
        ),
        thresholds[: threshold_count + _TABLE_PADDING],
    )


def pack_row_layout(layout: NodeLayout, outputs: Array, columns: Array) -> NDArray[np.int64]:
    """Return numeric trees with one output per node as one array, since each argument costs a call 0.1 µs.

    The array holds the numbers of trees, used features and scores; the features; the roots and the maximum
    depth of each group of `ROW_GROUP_SIZE` trees; and the nodes. A node is its threshold's `to_sort_key` and
    ``left << 32 | key_index``. A row's keys are one minimum per score, and then two per feature: with NaN as
    the minimum, and as the maximum. A leaf has its output in place of a threshold and its score's key, so a
    row stays there.
    """
    nodes, trees, score_count = layout.nodes, layout.trees[:-1], int(columns.max()) + 1
    group_starts = np.arange(0, len(trees), ROW_GROUP_SIZE)
    groups = np.empty((len(group_starts), ROW_GROUP_SIZE + 1), np.int64)
    header_size = 3 + len(layout.features) + groups.size
    groups[:, :-1] = header_size + 2 * np.resize(trees[:, ROOT], (len(groups), ROW_GROUP_SIZE))
    groups[:, -1] = np.maximum.reduceat(trees[:, DEPTH], group_starts)
    left, body = nodes["left"].astype(np.int64), np.empty((len(nodes), 2), np.int64)
    is_leaf, threshold_bits = left == np.arange(len(nodes)), (nodes["threshold"] + 0.0).view(np.int64)
    key_indices = np.where(is_leaf, columns, score_count + 2 * nodes["tile_row"] - nodes["missing_right"])
    body[:, 0] = np.where(
        is_leaf, outputs[:, 0].view(np.int64), cast(Any, to_sort_key).py_func(threshold_bits)
    )
    body[:, 1] = (header_size + 2 * left) << 32 | key_indices
    counts = len(trees), len(layout.features), score_count
    return np.concatenate([counts, layout.features, groups.ravel(), body.ravel()])


@inline
def to_sort_key(bits: Any) -> Any:
    """Return an int64 that orders like the float64 with these `bits`, which must not be NaN or -0.0."""
    return bits ^ ((bits >> 63) & 0x7FFF_FFFF_FFFF_FFFF)


@jit
def _link_nodes(fitted_nodes: Array, trees: Array, tile_rows: Array, nodes: Array, features: Array) -> int:
    """Fill in `nodes`, `features`, `tile_rows` and each tree's `DEPTH`. Return the number of tile rows."""
    tile_row_count = 0
    for tree in range(len(trees) - 1):
        root = trees[tree, ROOT]
        for j in range(root, trees[tree + 1, ROOT]):
            fitted, node = fitted_nodes[j], nodes[j]
            node.threshold, node.left, node.category_set = np.inf, j, -1
            if fitted.feature < 0:
                continue
            if tile_rows[fitted.feature] < 0:
                tile_rows[fitted.feature], features[tile_row_count] = tile_row_count, fitted.feature
                tile_row_count += 1
            node.feature, node.tile_row = fitted.feature, tile_rows[fitted.feature]
            node.left, node.threshold = root + fitted.left, fitted.threshold
            node.missing_right = 0 if fitted.missing_left else -1
            depth = nodes[node.left].depth = nodes[node.left + 1].depth = node.depth + 1
            if depth > trees[tree, DEPTH]:
                trees[tree, DEPTH] = depth
            if fitted.category_set >= 0:
                node.category_set = trees[tree, FIRST_SET] + fitted.category_set
    return tile_row_count


@jit
def _order_splits(
    nodes: Array, trees: Array, splits: Array, bin_offsets: Array, queue: Array, leaf_nodes: Array
) -> int:
    """List each tree's splits in `queue` and number its leaves. Return the `set_row_count`."""
    end = set_row_count = 0
    for tree in range(len(trees) - 1):
        first, leaves = end, end + tree
        leaf_nodes[leaves], depth = trees[tree, ROOT], 0
        while depth < MAX_COMPLETE_DEPTH:
            width, split_count = 1 << depth, 0
            for leaf_id in range(width):
                node_index = queue[end + leaf_id] = leaf_nodes[leaves + leaf_id]
                split_count += nodes[node_index].left != node_index
            # A split in a complete level costs half as much as one that is applied by itself.
            if depth and 2 * split_count < width:
                break
            for leaf_id in range(width):
                node_index = queue[end + leaf_id]
                left = nodes[node_index].left
                leaf_nodes[leaves + 2 * leaf_id] = left
                leaf_nodes[leaves + 2 * leaf_id + 1] = left + (left != node_index)
                splits[end + leaf_id, SPLIT_BIN] = MAX_BIN * _REPEAT_BYTE if left == node_index else 0
            end, depth = end + width, depth + 1
        trees[tree, COMPLETE_DEPTH], is_growing = depth, True
        while is_growing:  # one level per pass, so that a truncated tree takes every row about equally deep
            is_growing = False
            for source in range(end - first + 1):
                node_index, target = leaf_nodes[leaves + source], end - first + 1
                left = nodes[node_index].left
                if left != node_index and target <= MAX_SIMD_SPLITS:
                    splits[end, SOURCE], splits[end, TARGET] = source * _REPEAT_BYTE, target * _REPEAT_BYTE
                    leaf_nodes[leaves + source], leaf_nodes[leaves + target] = left, left + 1
                    queue[end], is_growing = node_index, True
                    end += 1
        trees[tree + 1, FIRST_SPLIT], set_count = end, 0
        for i in range(first, end):
            if nodes[queue[i]].category_set >= 0:
                bin_offsets[0, i] = bin_offsets[1, i] = set_count * BIN_STRIDE
                set_count += 1
        if set_count > set_row_count:
            set_row_count = set_count
    return set_row_count


@jit
def _build_threshold_tables(
    nodes: Array,
    split_nodes: Array,
    order: Array,
    set_row_count: int,
    splits: Array,
    bin_offsets: Array,
    tables: Array,
    thresholds: Array,
    open_tables: Array,
    maxima: Array,
) -> tuple[int, int]:
    """Assign the numeric splits, in `order` of threshold, to tables. Return the table and entry counts."""
    table_count = entry_count = 0
    for i in order:  # in this pass, TABLE_START counts a table's thresholds
        node = nodes[split_nodes[i]]
        if node.category_set >= 0 or node.left == split_nodes[i]:
            continue
        table = open_tables[node.tile_row]
        if table < 0 or maxima[table] != node.threshold:
            if table < 0 or tables[table, TABLE_START] == _MAX_TABLE_SIZE:
                table = open_tables[node.tile_row] = table_count
                table_count += 1
            tables[table, TILE_ROW], maxima[table] = node.tile_row, node.threshold
            tables[table, TABLE_START] += 1
        bin_offsets[0, i] = (set_row_count + 2 * table) * BIN_STRIDE
        bin_offsets[1, i] = (set_row_count + 2 * table - node.missing_right) * BIN_STRIDE
        splits[i, SPLIT_BIN] = ((tables[table, TABLE_START] - 1 + MIN_BIN) & 255) * _REPEAT_BYTE
    for table in range(table_count):
        while tables[table, TABLE_START] >> tables[table, SEARCH_DEPTH]:
            tables[table, SEARCH_DEPTH] += 1
        tables[table, TABLE_START] = entry_count
        entry_count += 2 << tables[table, SEARCH_DEPTH]
    for i in order:
        node = nodes[split_nodes[i]]
        if node.category_set < 0 and node.left != split_nodes[i]:
            table = (bin_offsets[0, i] // BIN_STRIDE - set_row_count) >> 1
            start = tables[table, TABLE_START]
            index = (1 << tables[table, SEARCH_DEPTH]) + ((splits[i, SPLIT_BIN] - MIN_BIN) & 255)
            # Dropping the trailing ones and one more bit maps a sorted index to a breadth-first one.
            tree_index = index // (2 * (~index & (index + 1)))
            thresholds[start + index] = thresholds[start + tree_index] = node.threshold
    return table_count, entry_count
