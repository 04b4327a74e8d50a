"""Which rows are in which node.

A node's rows are a sparse bit set (`RowSets`). Splitting it compares 64 bytes of a column at a time, so a
large node costs a fraction of a nanosecond for each row, and only the smaller child's rows are ever listed.
Rows of zero weight are routed like the others, and masked out when rows are listed.
"""

import math

import numpy as np

from stagewise.data.binning import MAX_BINS
from stagewise.data.dataset import WORD_ROWS, count_words, expand_column, get_value
from stagewise.runtime.kernel import call, inline, kernel
from stagewise.runtime.simd import (
    WIDTH,
    convert,
    count_trailing_zeros,
    from_bits,
    load,
    load_lanes,
    permute,
    popcount,
    reinterpret,
    store,
    to_bits,
    where,
)
from stagewise.runtime.span import Bytes, Ints, RowIndices, slice_span, to_int64
from stagewise.runtime.thread_pool import SHARED, get_chunk_bounds, parallel_for
from stagewise.tree.cpu.state import BLOCK_ROWS, CpuState, RowSets, ThreadBuffers

_ROWS_PER_LABEL_TASK = 8192


@inline
def get_column(state: CpuState, buffers: ThreadBuffers, feature: int) -> Bytes:
    """Return every row's bin of a feature. For a very sparse one, that overwrites the thread's ``column``."""
    columns = state.dataset.columns
    if columns.dense_indices[feature] >= 0:
        return columns.dense[columns.dense_indices[feature]]
    if buffers.state[0].column_feature != feature:
        buffers.state[0].column_feature = feature
        expand_column(columns, feature, buffers.column)
    return buffers.column


@kernel
def reset_root(row_sets: RowSets, n_rows: int) -> None:
    """Assign every row to node 0."""
    root, n_words = row_sets.ranges[0], count_words(n_rows)
    for word in range(n_words):
        row_sets.word_indices[word], row_sets.masks[word] = word, -1
    if n_rows % WORD_ROWS:
        row_sets.masks[n_words - 1] = (1 << n_rows % WORD_ROWS) - 1
    root.start, root.stop, root.n_routed_rows = 0, n_words, n_rows


@inline
def append_rows(rows: RowIndices, count: int, first_row: int, mask: int) -> int:
    """Append a mask's rows to ``rows[:count]``, and return the new count. Branchless for 0 or 1 rows."""
    rows[count], count, mask = first_row + count_trailing_zeros(mask), count + (mask != 0), mask & (mask - 1)
    while mask:
        rows[count], count, mask = first_row + count_trailing_zeros(mask), count + 1, mask & (mask - 1)
    return count


@kernel
def list_rows(
    row_sets: RowSets, start: int, stop: int, selected: Ints, density: float, rows: RowIndices
) -> int:
    """List the ``selected`` rows of the entries from ``start`` on, until ``stop`` or about `BLOCK_ROWS`.

    Returns the next entry << 32 | the number of rows. A loop over a word's bits would be mispredicted, so
    they are written from a table or, at a low ``density`` of rows for each entry, a fixed number at a time.
    """
    word_indices = row_sets.word_indices
    masks = row_sets.masks
    bit_positions = row_sets.bit_positions
    count = 0
    while start < stop and count < BLOCK_ROWS:
        mask = masks[start] & selected[word_indices[start]]
        first_row = WORD_ROWS * to_int64(word_indices[start])
        start, n_bits = start + 1, popcount(mask)
        if density > 5 or n_bits > 8:
            for shift in range(0, WORD_ROWS, 8):
                byte = mask >> shift & 255
                store(rows, count, convert(load(bit_positions, 8 * byte), np.uint32) + first_row)
                count, first_row = count + popcount(byte), first_row + 8
            continue
        for i in range(4):
            rows[count + i], mask = first_row + count_trailing_zeros(mask), mask & (mask - 1)
        if density > 2.5 or n_bits > 4:
            for i in range(4, 8):
                rows[count + i], mask = first_row + count_trailing_zeros(mask), mask & (mask - 1)
        count += n_bits
    return start << 32 | count


@inline
def list_next_rows(
    row_sets: RowSets, index: int, start: int, stop: int, selected: Ints, rows: RowIndices
) -> tuple[int, int]:
    """Call `list_rows` for some entries of node ``index``. Return the next entry and the number of rows."""
    entries = row_sets.ranges[index]
    result = list_rows(row_sets, start, stop, selected, entries.n_rows / (entries.stop - entries.start), rows)
    return result >> 32, result & 0xFFFFFFFF


@kernel
def select_categories(state: CpuState, buffers: ThreadBuffers, index: int, column: Bytes) -> None:
    """Write the rows of each of a node's entries that a split on categories sends left to ``spare_masks``."""
    row_sets, sets, left_masks = state.row_sets, state.nodes.category_sets[index], buffers.spare_masks
    start, stop = row_sets.ranges[index].start, row_sets.ranges[index].stop
    left_set = (
        0 - load_lanes(sets, 4, 4) - 1 if state.nodes.records[index].missing_left else load_lanes(sets, 0, 4)
    )
    words = reinterpret(left_set, np.uint32)
    for entry in range(start, stop):
        first_row, mask = WORD_ROWS * to_int64(row_sets.word_indices[entry]), 0
        for shift in range(0, WORD_ROWS, WIDTH):
            bins = convert(load(column, first_row + shift), np.uint32)
            mask |= to_bits((permute(words, bins >> 5) >> (bins & 31) & 1) == 1) << shift
        left_masks[entry - start] = mask & row_sets.masks[entry]


@kernel
def _select_below(state: CpuState, buffers: ThreadBuffers, index: int, column: Bytes) -> None:
    """Write the rows that a threshold split sends left to ``spare_masks``, for each of a node's entries."""
    row_sets = state.row_sets
    bins = state.dataset.bins
    node = state.nodes.records[index]
    left_masks = buffers.spare_masks
    feature, threshold = node.feature, node.threshold
    start, stop = row_sets.ranges[index].start, row_sets.ranges[index].stop
    word_indices = slice_span(row_sets.word_indices, start, stop)
    masks = slice_span(row_sets.masks, start, stop)
    # The bins from `lowest` to `highest` go left. An exact split may also divide the next one, by value.
    first, n_bins = bins.starts[feature], bins.n_bins[feature]
    lowest, highest, step = 1 - node.missing_left, 0, 1024
    while step:
        highest += step * (highest + step <= n_bins and bins.high[first + highest + step] <= threshold)
        step >>= 1
    shift = state.dataset.columns.shifts[feature]
    is_divided = highest < n_bins and (
        bins.low[first + highest + 1] <= threshold or highest >> shift << shift < highest
    )
    highest = highest >> shift if highest < n_bins else MAX_BINS
    any_left = -to_int64(highest >= lowest)
    for i in range(len(masks)):
        indices = load_lanes(column, WORD_ROWS * to_int64(word_indices[i]), WORD_ROWS)
        left_masks[i] = to_bits(indices - lowest <= highest - lowest) & masks[i] & any_left
    if not is_divided:
        return
    # Listing those rows first lets the cache misses on their values overlap.
    positions, i = buffers.block.rows, 0
    while i < len(masks):
        count = 0
        while i < len(masks) and count < BLOCK_ROWS:
            indices = load_lanes(column, WORD_ROWS * to_int64(word_indices[i]), WORD_ROWS)
            count = append_rows(positions, count, WORD_ROWS * i, to_bits(indices == highest + 1) & masks[i])
            i += 1
        for j in range(count):
            entry, bit = to_int64(positions[j]) // WORD_ROWS, to_int64(positions[j]) % WORD_ROWS
            value = get_value(state.dataset.matrix, WORD_ROWS * to_int64(word_indices[entry]) + bit, feature)
            left_masks[entry] |= to_int64(value <= threshold) << bit


@kernel
def _partition_task(state: CpuState, _: int, task: int, thread: int) -> None:
    """Divide the rows of node ``batch[task]`` between its children, and count them.

    The left child's entries overwrite the node's. The right child's start after one entry per left row.
    """
    nodes = state.nodes
    row_sets = state.row_sets
    buffers = state.threads[thread]
    index = state.nodes.batch[task]
    node, entries, active = nodes.records[index], row_sets.ranges[index], row_sets.active
    column, start = get_column(state, buffers, node.feature), entries.start
    if math.isnan(node.threshold):
        call(state.select_categories, (state, buffers, index, column))
    else:
        _select_below(state, buffers, index, column)
    word_indices = slice_span(row_sets.word_indices, start, entries.stop)
    masks = slice_span(row_sets.masks, start, entries.stop)
    spare_word_indices, spare_masks = buffers.spare_word_indices, buffers.spare_masks
    n_left = n_routed_left = n_left_entries = n_right_entries = 0
    for i in range(len(masks)):
        n_routed_left += popcount(spare_masks[i])
    for i in range(len(masks) if entries.n_rows < entries.n_routed_rows else 0):
        n_left += popcount(spare_masks[i] & active[word_indices[i]])
    n_left = n_left if entries.n_rows < entries.n_routed_rows else n_routed_left
    for i in range(len(masks)):
        word, mask, left = word_indices[i], masks[i], spare_masks[i]
        word_indices[n_left_entries], masks[n_left_entries] = word, left
        spare_word_indices[n_right_entries], spare_masks[n_right_entries] = word, mask ^ left
        n_left_entries, n_right_entries = n_left_entries + (left != 0), n_right_entries + (left != mask)
    right_start = start + n_routed_left
    for i in range(n_right_entries):
        row_sets.word_indices[right_start + i] = spare_word_indices[i]
    for i in range(n_right_entries):
        row_sets.masks[right_start + i] = spare_masks[i]
    left_entries, right_entries = row_sets.ranges[node.left_child], row_sets.ranges[node.left_child + 1]
    left_entries.start, left_entries.stop = start, start + n_left_entries
    right_entries.start, right_entries.stop = right_start, right_start + n_right_entries
    left_entries.n_rows, right_entries.n_rows = n_left, entries.n_rows - n_left
    left_entries.n_routed_rows = n_routed_left
    right_entries.n_routed_rows = entries.n_routed_rows - n_routed_left
    for child in range(node.left_child, node.left_child + 2):
        nodes.records[child].n_rows = row_sets.ranges[child].n_rows
        nodes.records[child].n_routed_rows = row_sets.ranges[child].n_routed_rows


@kernel
def partition_rows(state: CpuState, count: int) -> None:
    """Run the backend's `partition_rows` step, with one task for each node: one is too small to divide."""
    total = 0
    for i in range(count):
        entries = state.row_sets.ranges[state.nodes.batch[i]]
        total += 40 + entries.stop - entries.start
    parallel_for(state.pool, _partition_task, state, 0, count, SHARED if total > 1500 else 0)


@inline
def _find_entry(row_sets: RowSets, index: int, word: int) -> int:
    """Return a node's first entry at or past ``word``."""
    start, stop = row_sets.ranges[index].start, row_sets.ranges[index].stop
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if row_sets.word_indices[middle] < word else (start, middle)
    return start


@kernel
def _label_task(state: CpuState, n_nodes: int, task: int, thread: int) -> None:
    """Write the leaf's `output_index` for each row in one chunk of the words."""
    row_sets = state.row_sets
    leaves = state.leaves
    records = state.nodes.records
    job = state.threads[0].state[0]
    first_word, stop_word = get_chunk_bounds(count_words(state.dataset.n_rows), task, job.n_tasks)
    largest_label = records[job.node].output_index  # of the largest leaf, whose rows then need no visit
    for row in range(WORD_ROWS * first_word, WORD_ROWS * stop_word):
        leaves[row] = largest_label
    for index in range(n_nodes):
        if records[index].left_child or index == job.node:
            continue
        entries, label = row_sets.ranges[index], records[index].output_index
        start, stop = entries.start, entries.stop
        if job.n_tasks > 1:
            start, stop = _find_entry(row_sets, index, first_word), _find_entry(row_sets, index, stop_word)
        is_dense = entries.n_routed_rows > 6 * (entries.stop - entries.start)
        for entry in range(start, stop):
            first_row, mask = WORD_ROWS * to_int64(row_sets.word_indices[entry]), row_sets.masks[entry]
            if is_dense:
                for row in range(first_row, first_row + WORD_ROWS, WIDTH):
                    # An addition: a blend would become a masked store, which is slow on some processors.
                    labels = load(leaves, row)
                    store(leaves, row, labels + where(from_bits(mask), labels & 0 | label - largest_label, 0))
                    mask >>= WIDTH
                continue
            lowest = count_trailing_zeros(mask)
            while mask:  # four stores for each branch; spare ones repeat the lowest row
                for _ in range(4):
                    leaves[first_row + (count_trailing_zeros(mask) if mask else lowest)] = label
                    mask &= mask - 1


@kernel
def assign_leaves(state: CpuState, n_nodes: int) -> None:
    """Run the backend's `assign_leaves` step: write each row's leaf to ``state.leaves``."""
    job, ranges, largest = state.threads[0].state[0], state.row_sets.ranges, -1
    for index in range(n_nodes):
        if not state.nodes.records[index].left_child and ranges[index].n_routed_rows > largest:
            job.node, largest = index, ranges[index].n_routed_rows
    n_rows = state.dataset.n_rows
    # A task's labels stay in the cache from leaf to leaf, but each task must search every leaf's entries.
    job.n_tasks = max(min(n_rows // _ROWS_PER_LABEL_TASK, max(n_rows // (256 * n_nodes), state.pool.size)), 1)
    parallel_for(state.pool, _label_task, state, n_nodes, job.n_tasks, SHARED)
