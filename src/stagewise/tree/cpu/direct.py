"""Direct search: a histogram of only the features that a node tries, built from its own rows.

That is cheaper than a histogram from the pool when few features are tried, or when the node has fewer rows
than a feature has bins. In that case the bins are *recoded* as the rows' ranks within the node, which also
makes the search exact. For a random split they are recoded as the side of the threshold.
"""

import math

import numpy as np

from stagewise.data.binning import FeatureBins, compute_midpoint
from stagewise.data.dataset import FIRST_CELL, get_value
from stagewise.runtime.kernel import call, inline, kernel
from stagewise.runtime.random import splitmix64
from stagewise.runtime.simd import WIDTH, convert, load, load_lanes, reinterpret, splat, store, where
from stagewise.runtime.span import Bytes, Ints, RowIndices, to_int64
from stagewise.tree.cpu.partition import get_column, list_next_rows
from stagewise.tree.cpu.state import MAX_RANKED_ROWS, CpuState, ThreadBuffers
from stagewise.tree.nodes import Node

MAX_ROWS_RANKED_BY_VALUE = 64


@inline
def draw_threshold(node: Node, feature: int, low: float, high: float) -> float:
    """Return a uniform random threshold from ``low`` up to ``high``, which follows from the node's seed."""
    fraction = splitmix64(node.seed + feature) / 2.0**62
    threshold = low * (1 - fraction) + high * fraction
    return threshold if low <= threshold < high else low


@kernel
def draw_bin(bins: FeatureBins, node: Node, feature: int, lowest: int, highest: int) -> int:
    """Return the last bin that goes left of a random threshold across the bins ``lowest`` to ``highest``."""
    first = bins.starts[feature]
    threshold, step = draw_threshold(node, feature, bins.low[first + lowest], bins.high[first + highest]), 128
    while step:
        lowest += step * (lowest + step < highest and bins.low[first + lowest + step] <= threshold)
        step >>= 1
    return lowest


@inline
def _get_key(state: CpuState, column: Bytes, row: int, feature: int) -> float:
    """Return a row's value of a feature, or the least value of its bin if that is as good."""
    dataset = state.dataset
    if dataset.is_mixed[feature]:
        return get_value(dataset.matrix, row, feature)
    return dataset.bins.low[dataset.bins.starts[feature] + column[row]] if column[row] else math.nan


@kernel
def draw_thresholds(state: CpuState, buffers: ThreadBuffers, index: int) -> None:
    """Draw a threshold for each lane of the recoded groups, from the range of the node's rows."""
    layout, row_sets, bins, rows = buffers.layout, state.row_sets, state.dataset.bins, buffers.block.rows
    node, lows, highs = state.nodes.records[index], buffers.thresholds, buffers.upper_limits
    for group in range(layout.n_groups[0]):
        store(lows[group], 0, splat(math.inf))
        store(highs[group], 0, splat(-math.inf))
    start, stop = row_sets.ranges[index].start, row_sets.ranges[index].stop
    while start < stop:
        start, count = list_next_rows(row_sets, index, start, stop, row_sets.active, rows)
        for group in range(layout.n_groups[0]):
            for lane in range(layout.groups[group].n_lanes * layout.groups[group].is_recoded):
                feature, low, high = layout.features[group, lane], lows[group, lane], highs[group, lane]
                column, lowest, highest = get_column(state, buffers, feature), 255, 0
                for i in range(count if bins.is_exact else 0):
                    key = _get_key(state, column, rows[i], feature)
                    low, high = key if key < low else low, key if key > high else high
                for i in range(0 if bins.is_exact else count):
                    lowest = min(lowest, (to_int64(column[rows[i]]) - 1) & 255)
                    highest = max(highest, to_int64(column[rows[i]]))
                lows[group, lane], highs[group, lane] = (
                    (min(low, lowest + 1.0), max(high, float(highest))) if highest else (low, high)
                )
    for group in range(layout.n_groups[0]):
        for lane in range(layout.groups[group].n_lanes * layout.groups[group].is_recoded):
            feature, low, high = layout.features[group, lane], lows[group, lane], highs[group, lane]
            if low > high:
                continue
            if bins.is_exact:
                lows[group, lane] = draw_threshold(node, feature, low, high)
            else:
                highs[group, lane] = last_left = draw_bin(bins, node, feature, int(low), int(high))
                lows[group, lane] = bins.edges[bins.starts[feature] + last_left] if low < high else math.inf


@kernel
def arrange_features(state: CpuState, buffers: ThreadBuffers, index: int, features: Ints) -> None:
    """Arrange ``features`` in the thread's layout, for a direct search of node ``index``."""
    dataset, layout, n_rows = state.dataset, buffers.layout, state.row_sets.ranges[index].n_rows
    n_groups, offset = 0, FIRST_CELL
    for is_categorical in range(2 if state.search_categories else 1):  # categories cannot be recoded
        first_group, lane = n_groups, 0
        for i in range(len(features)):
            feature = features[i]
            if dataset.is_categorical[feature] != is_categorical:
                continue
            n_groups += lane == 0
            group = layout.groups[n_groups - 1]
            if lane == 0:
                group.n_positions = group.mixed_lanes = 0
            layout.features[n_groups - 1, lane], group.n_lanes = feature, lane + 1
            group.n_positions = max(group.n_positions, dataset.bins.n_bins[feature] + 1)
            group.mixed_lanes |= dataset.is_mixed[feature] << lane
            lane = (lane + 1) % WIDTH
        for i in range(first_group, n_groups):
            group = layout.groups[i]
            group.numeric_lanes = 0 if is_categorical else (1 << group.n_lanes) - 1
            is_ranked = (
                n_rows <= MAX_ROWS_RANKED_BY_VALUE
                if group.mixed_lanes
                else n_rows <= min(MAX_RANKED_ROWS, 0.7 * group.n_positions - 8)
            )
            group.is_recoded = not is_categorical and (is_ranked or state.parameters.is_random != 0)
            if group.is_recoded:
                group.n_positions = 3 if state.parameters.is_random else n_rows + 1
            group.offset, offset = offset, offset + WIDTH * group.n_positions
    layout.n_groups[0] = n_groups
    if state.parameters.is_random:
        call(state.draw_thresholds, (state, buffers, index))


@kernel
def rank_values(state: CpuState, buffers: ThreadBuffers, index: int, rows: RowIndices) -> None:
    """Write the ranks of ``rows`` by value, in each lane of group ``index``."""
    keys, ranks = buffers.keys, buffers.ranks[index]
    for lane in range(WIDTH):
        feature = buffers.layout.features[index, min(lane, buffers.layout.groups[index].n_lanes - 1)]
        column = get_column(state, buffers, feature)
        for i in range(len(rows)):
            keys[WIDTH * i + lane] = _get_key(state, column, rows[i], feature)
    for i in range(0, WIDTH * len(rows), 2 * WIDTH):  # two rows at once halve the loads
        first, second, first_rank, second_rank = load(keys, i), load(keys, i + WIDTH), splat(1), splat(1)
        for j in range(0, WIDTH * len(rows), WIDTH):
            first_rank += where(load(keys, j) < first, splat(1), 0)
            second_rank += where(load(keys, j) < second, splat(1), 0)
        store(ranks, i, convert(where(first == first, first_rank, 0), np.uint8))
        store(ranks, i + WIDTH, convert(where(second == second, second_rank, 0), np.uint8))


@kernel
def recode_group(state: CpuState, buffers: ThreadBuffers, index: int, rows: RowIndices) -> None:
    """Write the positions of ``rows`` in group ``index`` of the thread's layout to its ``words``.

    A rank is 1 plus the number of smaller keys, and 0 for a missing value. For a few keys, comparing all
    pairs without a branch is faster than sorting.
    """
    group = buffers.layout.groups[index]
    words = buffers.words
    ranks = buffers.ranks[index]
    is_random = state.parameters.is_random
    if group.is_recoded and group.mixed_lanes and not is_random:
        call(state.rank_values, (state, buffers, index, rows))
    else:
        positions = buffers.word_bytes
        for i in range(len(rows)):
            words[i] = 0
        for lane in range(group.n_lanes):
            feature = buffers.layout.features[index, lane]
            column = get_column(state, buffers, feature)
            if not (group.is_recoded and is_random):
                for i in range(len(rows)):
                    positions[WIDTH * i + lane] = column[rows[i]]
            elif state.dataset.bins.is_exact:
                for i in range(len(rows)):
                    key = _get_key(state, column, rows[i], feature)
                    positions[WIDTH * i + lane] = (key == key) + (key > buffers.thresholds[index, lane])
            else:
                last_left = buffers.upper_limits[index, lane]
                for i in range(len(rows)):
                    bin_index = column[rows[i]]
                    positions[WIDTH * i + lane] = (bin_index > 0) + (bin_index > max(last_left, 0.0))
        if is_random or not group.is_recoded:
            return
        for i in range(0, len(rows), WIDTH):  # eight rows of eight lanes at once
            row_bins = reinterpret(load(words, i), np.uint8)
            rank = (row_bins & 0) + 1
            for j in range(len(rows)):
                rank += where(reinterpret(splat(words[j]), np.uint8) < row_bins, (row_bins & 0) + 1, 0)
            store(ranks, WIDTH * i, where(row_bins == 0, row_bins, rank))
    for i in range(0, len(rows), WIDTH):
        store(words, i, reinterpret(load_lanes(ranks, WIDTH * i, 64), np.int64))


@kernel
def find_ranked_threshold(
    state: CpuState, buffers: ThreadBuffers, index: int, lane: int, position: int, count: int
) -> float:
    """Return the threshold after rank ``position`` in a lane of a ranked group of ``count`` rows."""
    feature = buffers.layout.features[index, lane]
    ranks = buffers.ranks[index]
    rows = buffers.block.rows
    bins = state.dataset.bins
    row_sets, node_index = state.row_sets, buffers.state[0].node
    entries = row_sets.ranges[node_index]
    # The refinement of another group may have overwritten the block's rows.
    list_next_rows(row_sets, node_index, entries.start, entries.stop, row_sets.active, rows)
    last_left, first_right, left_row, right_row = 0, 256, -1, -1
    for i in range(count):
        rank = to_int64(ranks[WIDTH * i + lane])
        if last_left < rank <= position:
            last_left, left_row = rank, to_int64(rows[i])
        if position < rank < first_right:
            first_right, right_row = rank, to_int64(rows[i])
    if left_row < 0 or right_row < 0:
        return math.inf if right_row < 0 else -math.inf
    column = get_column(state, buffers, feature)
    if bins.is_exact:
        low = _get_key(state, column, left_row, feature)
        return compute_midpoint(low, _get_key(state, column, right_row, feature))
    middle_bin = (to_int64(column[left_row]) + to_int64(column[right_row]) - 1) // 2
    return bins.edges[bins.starts[feature] + middle_bin]
