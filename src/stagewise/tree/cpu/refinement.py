"""Exact splits: the search inside the bins whose bound reaches the best split at an edge.

A node's rows in such a bin are listed in order of value and summed in a few chunks. The chunks' own bounds
rule out nearly all of them, and only the rest are searched row by row.
"""

import math

import numpy as np

from stagewise.data.binning import MAX_BINS, MAX_WIDE_BINS, compute_midpoint
from stagewise.data.dataset import WORD_ROWS, count_words, get_value
from stagewise.data.matrix import Matrix
from stagewise.runtime.atomic import atomic_add, atomic_load, compare_and_swap
from stagewise.runtime.kernel import call, kernel
from stagewise.runtime.simd import WIDTH, load, load_lanes, reduce_sum, splat, store, to_bits
from stagewise.runtime.sorting import sort_by_key
from stagewise.runtime.span import Float64Matrix, Floats, Ints, RowIndices, slice_span, to_int64
from stagewise.runtime.thread_pool import back_off
from stagewise.tree.cpu.histogram import get_job_histogram, get_layout
from stagewise.tree.cpu.partition import append_rows, get_column
from stagewise.tree.cpu.state import CpuState, ThreadBuffers
from stagewise.tree.cpu.statistics import WITHOUT_SQUARES, quantize_rows
from stagewise.tree.nodes import SQUARES
from stagewise.tree.parameters import GINI
from stagewise.tree.search import (
    MISSING_LEFT,
    copy_left_sums,
    find_missing_lanes,
    get_tolerance,
    offer_split,
    search_table,
    set_directions,
    sum_cell_weight,
)

MAX_CHUNKS, MAX_UNCHUNKED_ROWS, _MIN_CHUNK_ROWS = 32, 96, 16

_MIN_WIDE_ROWS_PER_FEATURE = 40_000

_NEW_VALUE = 1 << 31  # marks a sorted row whose value differs from the previous row's
_UNSORTED, _SORTING, _SORTED = range(3)


def choose_bin_counts(X: Matrix, n_classes: int, n_leaves: int) -> Ints:
    """Return each feature's number of bins for exact splits, in trees of about ``n_leaves``.

    Any number gives the same splits. More bins cost more at each node, and fewer cost more inside bins.
    Two-byte bins slow every feature's histogram, so only dense tables with many rows per feature use them.
    """
    n_rows, n_features = X.shape
    if isinstance(X, np.ndarray):
        n_stored = np.full(n_features, n_rows)
        is_wide = n_rows >= _MIN_WIDE_ROWS_PER_FEATURE * max(n_features, 5) * max(n_classes // 2, 1)
    else:
        n_stored, is_wide = np.bincount(X.indices, minlength=n_features), False
    counts = np.sqrt(25 * n_stored / ((n_classes or 1) * min(n_leaves, 256) ** 0.5))
    return counts.clip(10, MAX_WIDE_BINS if is_wide else MAX_BINS).astype(np.int64)


@kernel
def _sort_rows(
    state: CpuState,
    buffers: ThreadBuffers,
    feature: int,
    count: int,
    low: float,
    high: float,
    out: RowIndices,
) -> int:
    """Sort the first ``count`` items of the thread's sort buffers into ``out``, by value and marked.

    Rows outside ``low`` to ``high`` are left out. Returns the number of the others.
    """
    keys, rows, previous, size = buffers.sort_buffers.keys, buffers.sort_buffers.items, math.nan, 0
    for i in range(count):
        keys[i] = get_value(state.dataset.matrix, rows[i], feature)
    for i in range(count):
        key = keys[i]
        keys[size], rows[size], size = key, rows[i], size + ((low <= key) & (key <= high))
    sort_by_key(buffers.sort_buffers, size)
    for i in range(size):
        out[i], previous = rows[i] | _NEW_VALUE * (keys[i] != previous), keys[i]
    return size


@kernel
def _ensure_sorted(state: CpuState, buffers: ThreadBuffers, feature: int, byte: int, bin_offset: int) -> None:
    """Sort by value all rows that have ``byte`` in a feature's column, unless an earlier search has.

    ``bin_offset`` is that of the byte's first bin. Sorting is lazy because most fits never search most bins.
    """
    dataset, spin_count = state.dataset, 0
    while atomic_load(dataset.sort_states, bin_offset) != _SORTED:
        spin_count += 1
        if not compare_and_swap(dataset.sort_states, bin_offset, _UNSORTED, _SORTING):
            back_off(spin_count)
            continue
        column, rows, count = get_column(state, buffers, feature), buffers.sort_buffers.items, 0
        for first_row in range(0, dataset.n_rows, WORD_ROWS):
            count = append_rows(
                rows, count, first_row, to_bits(load_lanes(column, first_row, WORD_ROWS) == byte)
            )
        while count and rows[count - 1] >= dataset.n_rows:  # the column's padding
            count -= 1
        start = dataset.bin_starts[bin_offset]
        out = slice_span(dataset.sorted_rows, start, start + count)
        _sort_rows(state, buffers, feature, count, -math.inf, math.inf, out)
        atomic_add(dataset.sort_states, bin_offset, _SORTED - _SORTING)


@kernel
def _collect_rows(state: CpuState, buffers: ThreadBuffers, index: int, feature: int, bin_index: int) -> int:
    """List a node's rows in one bin by value, in the thread's block and ``value_ranks``. Return how many.

    A large node filters the bin's sorted rows. A small one searches and sorts its own.
    """
    dataset, row_sets, node_bitset = state.dataset, state.row_sets, buffers.node_bitset
    entries, bin_offset = row_sets.ranges[index], dataset.bins.starts[feature] + bin_index
    rows, ranks, size = buffers.block.rows, buffers.value_ranks, dataset.bin_sizes[bin_offset]
    count = rank = 0
    shift = dataset.columns.shifts[feature]
    byte = bin_index + (1 << shift) - 1 >> shift
    first_offset = bin_offset - bin_index + (byte - 1 << shift) + 1
    node_sort_cost = (entries.stop - entries.start) * 2 + 20 * (
        size << shift
    ) * entries.n_rows // dataset.n_rows
    sorts_node_rows = (
        node_sort_cost < size * (1 if dataset.sort_states[first_offset] == _SORTED else 4 << shift)
        and dataset.columns.dense_indices[feature] >= 0
    )
    if sorts_node_rows:
        column, size = get_column(state, buffers, feature), 0
        for entry in range(entries.start, entries.stop):
            word = to_int64(row_sets.word_indices[entry])
            mask = to_bits(load_lanes(column, WORD_ROWS * word, WORD_ROWS) == byte) & row_sets.masks[entry]
            size = append_rows(
                buffers.sort_buffers.items, size, WORD_ROWS * word, mask & row_sets.active[word]
            )
        low, high = dataset.bins.low[bin_offset], dataset.bins.high[bin_offset]
        size = _sort_rows(state, buffers, feature, size, low, high, rows)
        ordered = slice_span(rows, 0, size)
    else:
        _ensure_sorted(state, buffers, feature, byte, first_offset)
        start = dataset.bin_starts[bin_offset]
        ordered = slice_span(dataset.sorted_rows, start, start + size)
    if sorts_node_rows or entries.n_rows == dataset.n_rows:
        for i in range(size):
            rank += to_int64(ordered[i] >> 31)
            rows[i], ranks[i] = ordered[i] & (_NEW_VALUE - 1), rank
        return size
    if buffers.state[0].bitset_node != index:
        buffers.state[0].bitset_node = index
        for word in range(count_words(dataset.n_rows)):
            node_bitset[word] = 0
        for entry in range(entries.start, entries.stop):
            word = to_int64(row_sets.word_indices[entry])
            node_bitset[word] = row_sets.masks[entry] & row_sets.active[word]
    for i in range(size):
        row, rank = to_int64(ordered[i] & (_NEW_VALUE - 1)), rank + to_int64(ordered[i] >> 31)
        rows[count], ranks[count] = row, rank
        count += node_bitset[row >> 6] >> (row & 63) & 1
    return count


@kernel
def find_bin_extremum(
    state: CpuState, buffers: ThreadBuffers, index: int, feature: int, bin_index: int, out: Floats
) -> None:
    """Write the least and the greatest value that a node has in a bin, which must not be empty."""
    count = _collect_rows(state, buffers, index, feature, bin_index)
    out[0] = get_value(state.dataset.matrix, buffers.block.rows[0], feature)
    out[1] = get_value(state.dataset.matrix, buffers.block.rows[count - 1], feature)


@kernel
def _sum_rows(state: CpuState, buffers: ThreadBuffers, start: int, stop: int, table: Float64Matrix) -> None:
    """Write the cumulative sums of block rows ``start`` to ``stop``, from the sums in cell `WIDTH`."""
    context, block, nodes = buffers.searcher.context, buffers.block, state.nodes
    for j in range(context.state[0].n_statistics):
        statistic = context.statistics[j]
        cells = slice_span(table[statistic], WIDTH + 1, len(table[statistic]))
        running = to_int64(table[statistic, WIDTH])
        if statistic < nodes.n_classes:
            addends, labels = block.addends[0], block.statistics[0]
            for i in range(start, stop):  # a product, since a selection would become a branch
                cells[i - start] = running = running + addends[i] * (1 - min(labels[i] ^ statistic, 1))
        elif statistic != SQUARES or not nodes.has_squares:
            addends = block.addends[state.n_passes - nodes.n_statistics + statistic]
            for i in range(start, stop):
                cells[i - start] = running = running + addends[i]


@kernel
def _sum_chunks(
    state: CpuState, buffers: ThreadBuffers, count: int, chunk_rows: int, table: Float64Matrix
) -> None:
    """Write cumulative sums over chunks of the block's first ``count`` rows, like `_sum_rows`.

    ``chunk_rows`` is a multiple of `WIDTH`.
    """
    context = buffers.searcher.context
    block = buffers.block
    nodes = state.nodes
    n_chunks = -(-count // chunk_rows)
    for j in range(context.state[0].n_statistics):
        cells = table[context.statistics[j]]
        for chunk in range(n_chunks + WIDTH):
            cells[WIDTH + 1 + chunk] = 0.0
    for step in range(state.n_passes):
        addends, statistics = block.addends[step], block.statistics[step]
        if step == 0 and nodes.n_classes > 2:
            for first in range(chunk_rows):  # across the chunks, so that no addition waits for the last
                for chunk in range((count - first + chunk_rows - 1) // chunk_rows):
                    position = first + chunk * chunk_rows
                    table[statistics[position], WIDTH + 1 + chunk] += addends[position]
            continue
        store(addends, count, splat(0))
        for chunk in range(n_chunks):
            total, second = splat(0), splat(0)
            for i in range(chunk * chunk_rows, min((chunk + 1) * chunk_rows, count), WIDTH):
                total += load(addends, i)
                second += load(addends, i) & 0 - load(statistics, i)
            if step or not nodes.n_classes:
                table[statistics[0], WIDTH + 1 + chunk] = reduce_sum(total)
            else:
                table[0, WIDTH + 1 + chunk] = reduce_sum(total - second)
                table[1, WIDTH + 1 + chunk] = reduce_sum(second)
    for j in range(context.state[0].n_statistics):
        cells = table[context.statistics[j]]
        running = cells[WIDTH]
        for chunk in range(n_chunks + WIDTH):
            cells[WIDTH + 1 + chunk] = running = running + cells[WIDTH + 1 + chunk]


@kernel
def _may_reach_by_gini(buffers: ThreadBuffers, count: int, level: float) -> bool:
    """Return whether a split of the block's rows may reach a Gini gain of ``level``, for any class count.

    Each side's sum of squared class weights changes by one term for each row, where `compute_gains` would
    take a step for each class.
    """
    context, block, lefts = buffers.searcher.context, buffers.block, buffers.job_totals[2]
    totals, weight, n_classes = context.totals, context.state[0].weight, context.state[0].n_classes
    left = left_squares = right_squares = squares = 0.0
    for j in range(n_classes):
        k = context.statistics[j]
        lefts[k] = buffers.coarse_table[k, WIDTH]
        left, left_squares = left + lefts[k], left_squares + lefts[k] ** 2
        right_squares, squares = right_squares + (totals[k] - lefts[k]) ** 2, squares + totals[k] ** 2
    noise = 2.0**-48 * (count + n_classes) * weight
    score, right_squares, n_reaching = level + squares / weight - noise, right_squares + noise * weight, 0
    for i in range(count - 1):
        k, addend = block.statistics[0, i], float(block.addends[0, i])
        left_squares += addend * (2 * lefts[k] + addend)
        right_squares += addend * (addend - 2 * (totals[k] - lefts[k]))
        lefts[k], left = lefts[k] + addend, left + addend
        n_reaching += left_squares * (weight - left) + right_squares * left >= score * left * (weight - left)
    return n_reaching > 0


@kernel
def _search_bin(
    state: CpuState,
    leader: ThreadBuffers,
    buffers: ThreadBuffers,
    index: int,
    cell: int,
    missing_left: int,
    level: float,
) -> None:
    """Offer the best split inside the bin of ``cell``, in group ``index``, if it reaches ``level``."""
    layout = get_layout(state, leader)
    sums = get_job_histogram(state, leader)
    searcher = buffers.searcher
    job = leader.state[0]
    context = searcher.context
    coarse = buffers.coarse_table
    fine = buffers.fine_table
    offset = layout.groups[index].offset
    lane = (cell - offset) % WIDTH
    bin_index = (cell - offset) // WIDTH
    rows = buffers.block.rows
    ranks = buffers.value_ranks
    feature, rank = layout.features[index, lane], missing_left * MISSING_LEFT + bin_index
    count = _collect_rows(state, buffers, job.node, feature, bin_index)
    if ranks[0] == ranks[count - 1]:
        return
    flags = WITHOUT_SQUARES * (count <= MAX_UNCHUNKED_ROWS)
    quantize_rows(state, buffers.block, state.nodes.records[job.node], count, flags)
    for i in range(context.state[0].n_statistics):
        statistic = context.statistics[i]
        missing_right = 0.0 if missing_left else sums[statistic, offset + lane]
        coarse[statistic, WIDTH] = sums[statistic, cell - WIDTH] - missing_right
    n_classes, flagged, n_flagged = context.state[0].n_classes, buffers.flagged[1], 1
    if n_classes > 2 and state.parameters.criterion == GINI and not _may_reach_by_gini(buffers, count, level):
        return
    chunk_rows, flagged[0] = count, WIDTH + 1
    if count > (MAX_UNCHUNKED_ROWS if n_classes <= 2 else 2 * _MIN_CHUNK_ROWS):
        chunk_rows = max(-(-count // (MAX_CHUNKS * WIDTH)) * WIDTH, _MIN_CHUNK_ROWS)
        n_chunks = -(-count // chunk_rows)
        _sum_chunks(state, buffers, count, chunk_rows, coarse)
        store(context.levels, 0, splat(level))
        call(context.state[0].bound_kernel, (context, coarse, 0, WIDTH + 1, WIDTH + 1 + n_chunks, 1, flagged))
        n_flagged = context.state[0].n_flagged
    set_directions(searcher, layout.features[index], lane)
    best_gain, best_row, gains = -math.inf, -1, buffers.fine_gains
    for j in range(n_flagged):
        start = (flagged[j] - WIDTH - 1) * chunk_rows
        stop = min(start + chunk_rows, count - 1)  # the bin's edge, after the last row, has been tried
        if start >= stop:
            break
        for i in range(context.state[0].n_statistics):
            fine[context.statistics[i], WIDTH] = coarse[context.statistics[i], flagged[j] - 1]
        _sum_rows(state, buffers, start, stop, fine)
        if search_table(searcher, fine, stop - start + 1, gains) < level:
            continue
        for i in range(start, stop):
            gain = gains[i - start + 1]
            if (
                gain >= level
                and ranks[i] != ranks[i + 1]
                and (best_row < 0 or gain > best_gain + get_tolerance(context, best_gain))
            ):
                best_gain, best_row = gain, i
                copy_left_sums(context, fine, WIDTH + i - start + 1, 0, buffers.job_totals[2])
    if offer_split(context, leader.candidates, index, best_gain, feature, rank):
        candidate, matrix = leader.candidates.records[index], state.dataset.matrix
        candidate.lane, candidate.has_missing = lane, find_missing_lanes(context, sums, offset) >> lane & 1
        candidate.threshold = compute_midpoint(
            get_value(matrix, rows[best_row], feature), get_value(matrix, rows[best_row + 1], feature)
        )
        for statistic in range(state.nodes.n_statistics):
            leader.candidates.left_sums[index, statistic] = buffers.job_totals[2, statistic]
        if state.nodes.has_squares:  # which no gain needs, so they are summed only now
            quantize_rows(state, buffers.block, state.nodes.records[job.node], best_row + 1, 0)
            squares = 0
            for i in range(best_row + 1):
                squares += buffers.block.addends[SQUARES, i]
            leader.candidates.left_sums[index, SQUARES] = coarse[SQUARES, WIDTH] + squares


@kernel
def refine_group(
    state: CpuState, leader: ThreadBuffers, buffers: ThreadBuffers, index: int, lanes: int
) -> None:
    """Search the bins in ``lanes`` of group ``index`` that may hold a split better than the best edge."""
    layout = get_layout(state, leader)
    sums = get_job_histogram(state, leader)
    job = leader.state[0]
    context = buffers.searcher.context
    group = layout.groups[index]
    features = layout.features[index]
    bins = state.dataset.bins
    flagged = buffers.flagged[0]
    levels = buffers.lane_levels
    # A split of a later feature must beat the best; one of the same or an earlier feature need only tie.
    tolerance, start = get_tolerance(context, job.best_gain), group.offset + WIDTH
    for missing_left in range(2):
        if missing_left:
            lanes &= find_missing_lanes(context, sums, group.offset)
        if not lanes:
            return
        for lane in range(WIDTH):
            margin = tolerance if features[lane] > job.best_feature else -tolerance
            level = max(job.best_gain + margin, -1e150)
            levels[lane] = context.levels[lane] = level if lanes >> lane & 1 else 1e200
        offset, stop = 0 if missing_left else group.offset, group.offset + WIDTH * group.n_positions
        call(context.state[0].bound_kernel, (context, sums, offset, start, stop, WIDTH, flagged))
        for i in range(context.state[0].n_flagged):
            cell = to_int64(flagged[i])
            lane, bin_index = (cell - group.offset) % WIDTH, (cell - group.offset) // WIDTH
            if lanes >> lane & 1 and sum_cell_weight(context, sums, cell) > sum_cell_weight(
                context, sums, cell - WIDTH
            ):
                bin_offset = bins.starts[features[lane]] + bin_index
                if bins.low[bin_offset] < bins.high[bin_offset]:
                    _search_bin(state, leader, buffers, index, cell, missing_left, levels[lane])
