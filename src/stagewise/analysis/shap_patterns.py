"""SHAP values of many rows, computed once for each distinct pattern of split decisions.

The values of a group of leaves depend on a row only through its pattern: its side at each split above them.
Many rows share a pattern, so `traverse_tree` runs on one row of each, and the others look their values up.

A pattern's key is a mixed-radix number. A numeric feature's digit counts the group's thresholds below the
row's value, with 0 reserved for NaN if the feature has any. Each categorical split has a binary digit.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from stagewise.analysis.shap_groups import LeafGroups
from stagewise.analysis.shap_traversal import BLOCK_ROWS, Path, Rows, Trees, traverse_tree
from stagewise.model.predictor.kernels import goes_right
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.simd import WIDTH, Vector, concatenate, load, load_lanes, store, take_strided, where
from stagewise.runtime.span import Bytes, Float64Matrix, Floats, Ints, allocate_aligned, slice_span, to_int64
from stagewise.runtime.struct import Struct

MAX_PATTERN_ROWS = 1 << 15
"""The most rows that `add_pattern_values` takes, so that ranks and pattern indices fit in 16 bits."""

_KEY_LANES = 64
_GROUPS_PER_CALL = 256  # a kernel receives no Ctrl-C

UInts16 = NDArray[np.uint16]


class _Ranks(Struct):
    """The rows' features as 16-bit ranks, which a vector compares four times as fast as floats."""

    ranks: Annotated[UInts16, 2]  # (n_features, n_rows): 0 if missing, and otherwise from 1
    values: Float64Matrix  # (feature, rank), with NaN at rank 0
    counts: Ints  # by feature: the number of ranks, including 0


class _Patterns(Struct):
    """The workspace for one group."""

    features: Ints  # the distinct features of the group's splits
    comparisons: Annotated[Ints, 2]  # the feature, threshold rank and key increment of each numeric split
    keys_by_rank: UInts16  # what the splits of one categorical feature add to the key
    keys: UInts16  # by row: its key, and later the index of its pattern
    indices_by_key: UInts16  # 1 more than the pattern's index, or 0
    distinct_keys: UInts16
    first_rows: UInts16  # by pattern
    rows: Rows  # one for each pattern
    table: Floats  # by pattern: the values of four features


def add_pattern_values(trees: Trees, groups: LeafGroups, path: Path, rows: Rows, score: int) -> None:
    """Add the SHAP values of the leaves in ``groups``, for one ``score``, to ``rows.values``."""
    (feature_count, row_count), ranks = rows.tile.shape, _rank_features(rows.tile)
    tile, values = allocate_aligned((2, feature_count, row_count), np.float64)
    keys_by_rank, keys, distinct_keys, first_rows = allocate_aligned((4, ranks.ranks.shape[1]), np.uint16)
    patterns = _Patterns(
        features=np.empty(feature_count, np.int64),
        comparisons=np.empty((np.diff(groups.starts).max(initial=0) + feature_count, 3), np.int64),
        keys_by_rank=keys_by_rank,
        keys=keys,
        indices_by_key=np.zeros(groups.max_key_count, np.uint16),
        distinct_keys=distinct_keys,
        first_rows=first_rows,
        rows=Rows(tile=tile, values=values),
        table=allocate_aligned(4 * row_count, np.float64),
    )
    path.is_active = np.zeros(len(trees.nodes), np.uint8)
    for first in range(0, len(groups.trees), _GROUPS_PER_CALL):
        stop = min(first + _GROUPS_PER_CALL, len(groups.trees))
        _explain_groups(trees, path, rows, ranks, groups, patterns, score, row_count, first, stop)


def _rank_features(tile: Float64Matrix) -> _Ranks:
    """Return the ranks of ``tile``, shape (n_features, n_rows), with rows padded to whole vectors."""
    feature_count, row_count = tile.shape
    ranks = allocate_aligned((feature_count, _KEY_LANES * (row_count // _KEY_LANES + 1)), np.uint16)
    values, counts = np.full((feature_count, row_count + 1), np.nan), np.empty(feature_count, np.int64)
    for feature, is_present in enumerate(~np.isnan(tile)):
        distinct_values, indices = np.unique(tile[feature, is_present], return_inverse=True)
        ranks[feature, :row_count][is_present] = indices + 1
        counts[feature] = len(distinct_values) + 1
        values[feature, 1 : counts[feature]] = distinct_values
    return _Ranks(ranks=ranks, values=values, counts=counts)


@kernel
def _explain_groups(
    trees: Trees,
    path: Path,
    rows: Rows,
    ranks: _Ranks,
    groups: LeafGroups,
    patterns: _Patterns,
    score: int,
    row_count: int,
    first: int,
    stop: int,
) -> None:
    """Add the SHAP values of the groups from ``first`` to ``stop`` to ``rows.values``."""
    for group in range(first, stop):
        nodes = slice_span(groups.nodes, groups.starts[group], groups.starts[group + 1])
        features = slice_span(patterns.features, 0, _list_features(trees, nodes, patterns.features))
        _compute_keys(trees, ranks, patterns, nodes, features, groups.has_missing, row_count)
        pattern_count = _index_patterns(patterns, row_count)
        for j in range(len(features)):
            source, target = rows.tile[features[j]], patterns.rows.tile[features[j]]
            table = patterns.rows.values[features[j]]
            for index in range(pattern_count):
                target[index], table[index] = source[patterns.first_rows[index]], 0.0
        for i in range(len(nodes)):
            path.is_active[nodes[i]] = 1
        for start in range(0, pattern_count, BLOCK_ROWS):
            block_rows = min(BLOCK_ROWS, pattern_count - start)
            traverse_tree(trees, path, patterns.rows, groups.trees[group], score, start, block_rows)
        for i in range(len(nodes)):
            path.is_active[nodes[i]] = 0
        for j in range(0, len(features), 4):
            _add_four_features(
                rows, patterns, slice_span(features, j, min(j + 4, len(features))), pattern_count, row_count
            )


@inline
def _add_four_features(
    rows: Rows, patterns: _Patterns, features: Ints, pattern_count: int, row_count: int
) -> None:
    """Add the values of each row's pattern to ``rows.values``, for up to four ``features``.

    The features are interleaved, so that a row takes one vector load in place of four scalar ones.
    """
    table, indices, last = patterns.table, patterns.keys, len(features) - 1
    for j in range(4):
        source = patterns.rows.values[features[min(j, last)]]
        for index in range(pattern_count):
            table[4 * index + j] = source[index] if j <= last else 0.0
    a, b = rows.values[features[0]], rows.values[features[min(1, last)]]
    c, d = rows.values[features[min(2, last)]], rows.values[features[last]]
    for r in range(0, row_count, WIDTH):
        values = concatenate(_load_four_rows(table, indices, r), _load_four_rows(table, indices, r + 4))
        store(a, r, load(a, r) + take_strided(values, 0))
        store(b, r, load(b, r) + take_strided(values, 1))
        store(c, r, load(c, r) + take_strided(values, 2))
        store(d, r, load(d, r) + take_strided(values, 3))


@inline
def _load_four_rows(table: Floats, indices: UInts16, r: int) -> Vector:
    return concatenate(
        concatenate(load_lanes(table, 4 * indices[r], 4), load_lanes(table, 4 * indices[r + 1], 4)),
        concatenate(load_lanes(table, 4 * indices[r + 2], 4), load_lanes(table, 4 * indices[r + 3], 4)),
    )


@inline
def _list_features(trees: Trees, nodes: Ints, features: Ints) -> int:
    """Write the distinct features that ``nodes`` split on to ``features``, and return their number."""
    count = 0
    for i in range(len(nodes)):
        node, j = trees.nodes[nodes[i]], 0
        while j < count and features[j] != node.tile_row:
            j += 1
        if j == count and node.left != nodes[i]:
            features[count], count = node.tile_row, count + 1
    return count


@inline
def _compute_keys(
    trees: Trees,
    ranks: _Ranks,
    patterns: _Patterns,
    nodes: Ints,
    features: Ints,
    has_missing: Bytes,
    row_count: int,
) -> None:
    """Write each row's key for the splits among ``nodes`` to ``patterns.keys``."""
    keys, keys_by_rank, comparisons = patterns.keys, patterns.keys_by_rank, patterns.comparisons
    for r in range(len(keys)):
        keys[r] = 0
    stride, comparison_count = 1, 0
    for j in range(len(features)):
        feature, first_stride, first_comparison = features[j], stride, comparison_count
        values = slice_span(ranks.values[feature], 0, ranks.counts[feature])
        for i in range(len(nodes)):
            split = trees.nodes[nodes[i]]
            if split.tile_row != feature or split.left == nodes[i]:
                continue
            if split.category_set < 0:
                comparisons[comparison_count, 1] = _find_rank(values, split.threshold)
                comparison_count += 1
                continue
            for rank in range(len(values)):
                increment = stride if goes_right(split, trees.category_sets, values[rank]) else 0
                keys_by_rank[rank] = increment + (keys_by_rank[rank] if stride > first_stride else 0)
            stride *= 2
        feature_ranks = ranks.ranks[feature]
        for r in range(row_count if stride > first_stride else 0):
            keys[r] += keys_by_rank[feature_ranks[r]]
        if comparison_count > first_comparison and has_missing[feature]:
            comparisons[comparison_count, 1], comparison_count = 0, comparison_count + 1
        for i in range(first_comparison, comparison_count):
            comparisons[i, 0], comparisons[i, 2] = feature, stride
        stride *= comparison_count - first_comparison + 1
    for r in range(0, row_count, _KEY_LANES):
        key = load_lanes(keys, r, _KEY_LANES)
        for i in range(comparison_count):
            is_above = load_lanes(ranks.ranks[comparisons[i, 0]], r, _KEY_LANES) > comparisons[i, 1]
            key = where(is_above, key + comparisons[i, 2], key)
        store(keys, r, key)


@inline
def _find_rank(values: Floats, threshold: float) -> int:
    """Return the highest rank whose value is at most ``threshold``, or 0."""
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if values[middle] <= threshold else (low, middle)
    return low


@inline
def _index_patterns(patterns: _Patterns, row_count: int) -> int:
    """Replace each row's key by its pattern's index, fill in ``first_rows``, and return the pattern count."""
    keys, indices_by_key, count = patterns.keys, patterns.indices_by_key, 0
    for r in range(row_count):
        key = keys[r]
        if not indices_by_key[key]:
            patterns.distinct_keys[count], patterns.first_rows[count] = key, r
            count += 1
            indices_by_key[key] = count
        keys[r] = to_int64(indices_by_key[key]) - 1
    for index in range(count):
        indices_by_key[patterns.distinct_keys[index]] = 0
    return count
