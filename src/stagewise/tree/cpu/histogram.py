"""Accumulate rows, and convert the sums to histograms. `histogram_tasks` divides this among threads.

Rows are added to a thread's integer *accumulators*, a block of rows and a group of features at a time, so
that the sums stay in the level 1 cache. The accumulators are then turned into cumulative float sums.

A scalar addition takes one cycle, and a vector addition nearly two. So a narrow histogram *packs* a row's
gradient and hessian into the halves of one integer, and moves the sums to wide accumulators before either
half can overflow. Exact splits on gradients need three wide sums, and *interleave* them instead.

A *job* is the work on one node. Its state is in the buffers of one thread, the ``leader``.
"""

import numpy as np

from stagewise.data.dataset import Group, GroupLayout
from stagewise.runtime.kernel import call, inline, kernel
from stagewise.runtime.simd import (
    WIDTH,
    Vector,
    get_lane,
    load,
    load_lanes,
    maximum,
    reduce_sum,
    reinterpret,
    splat,
    store,
    take_strided,
    to_floats,
)
from stagewise.runtime.span import Float64Matrix, Floats, Ints, RowIndices, slice_span
from stagewise.tree.cpu.accumulation import WORD_STRIDE, gather_words
from stagewise.tree.cpu.partition import list_next_rows
from stagewise.tree.cpu.state import CpuState, ThreadBuffers
from stagewise.tree.cpu.statistics import ASCENDING, CHANGES, quantize_rows
from stagewise.tree.nodes import GRADIENT, WEIGHT, Node, get_histogram

_SIGN_BIT = -(2**63)
_MAX_PACKED_LOAD = 2**31 - 1


@inline
def get_layout(state: CpuState, leader: ThreadBuffers) -> GroupLayout:
    """Return the arrangement of the histogram of the job that ``leader`` leads."""
    return leader.layout if leader.state[0].is_direct else state.dataset.layout


@inline
def get_job_histogram(state: CpuState, leader: ThreadBuffers) -> Float64Matrix:
    """Return the histogram of the job that ``leader`` leads."""
    job = leader.state[0]
    if job.is_direct:
        return leader.histogram
    return get_histogram(state.nodes, state.nodes.records[job.node].histogram)


@inline
def _is_sparse(state: CpuState, leader: ThreadBuffers, index: int) -> bool:
    return index >= state.dataset.rows.n_dense_groups and not leader.state[0].is_direct


@inline
def _separates_classes(state: CpuState, leader: ThreadBuffers) -> bool:
    """Whether each block is to hold one of two classes, which halves the sums that the cache must hold."""
    job = leader.state[0]
    return state.separates_classes != 0 and not job.is_direct and state.row_sets.ranges[job.node].n_rows > 256


@kernel
def _accumulate_groups(
    state: CpuState,
    leader: ThreadBuffers,
    buffers: ThreadBuffers,
    sums: Ints,
    rows: RowIndices,
    addends: Ints,
    offsets: Ints,
) -> None:
    """Add one addend for each row to the accumulators ``sums`` of the thread's panel."""
    job, layout, table = buffers.state[0], get_layout(state, leader), state.dataset.rows
    if _is_sparse(state, leader, job.first_group):
        call(state.accumulate_entries, (table, sums, rows, addends, offsets))
        return
    is_consecutive, first_ungathered = rows[len(rows) - 1] - rows[0] == len(rows) - 1, 0
    for index in range(job.first_group, job.stop_group):
        group, words, accumulate = layout.groups[index], buffers.words, state.accumulate_words
        first_cell = group.offset - layout.groups[job.first_group].offset
        cells = slice_span(sums, (4 if state.is_interleaved else 1) * first_cell, len(sums))
        if leader.state[0].is_direct:
            call(state.recode_group, (state, buffers, index, rows))
            accumulate = state.accumulate_bytes
        elif is_consecutive and state.accumulate_columns:
            columns, features, first_row = state.dataset.columns, layout.features[index], np.int64(rows[0])
            addends = slice_span(addends, 0, len(rows))
            call(state.accumulate_columns, (cells, columns, features, first_row, addends, group.n_lanes))
            continue
        elif is_consecutive and table.row_stride == 1:
            words = slice_span(table.words, rows[0], len(table.words))
        else:
            word, stop_word = index * table.bits // 8, job.stop_group * table.bits // 8
            if word >= first_ungathered:
                gather_words(table, rows, word, min(stop_word - word, 4), words)
                first_ungathered = word + 4
            words = slice_span(words, (word + 4 - first_ungathered) * WORD_STRIDE, len(words))
        call(accumulate, (cells, words, len(rows), addends, offsets, group.n_lanes))


@inline
def _get_accumulator(state: CpuState, buffers: ThreadBuffers, statistic: int) -> Ints:
    return slice_span(buffers.accumulators, statistic * state.accumulator_size, len(buffers.accumulators))


@inline
def _count_panel_cells(layout: GroupLayout, first_group: int, stop_group: int) -> int:
    last = layout.groups[stop_group - 1]
    return last.offset + WIDTH * last.n_positions - layout.groups[first_group].offset


@kernel
def _spill_packed(state: CpuState, buffers: ThreadBuffers, n_cells: int) -> None:
    """Move the packed sums to the wide accumulators."""
    job, packed_index, totals = buffers.state[0], state.nodes.n_statistics, buffers.accumulated_totals
    packed = _get_accumulator(state, buffers, packed_index)
    gradients, weights = _get_accumulator(state, buffers, GRADIENT), _get_accumulator(state, buffers, WEIGHT)
    for cell in range(n_cells):
        halves = packed[cell]
        gradients[cell] += halves >> 32
        weights[cell] += halves & 0xFFFFFFFF
        packed[cell] = 0
    totals[GRADIENT] += totals[packed_index] >> 32
    totals[WEIGHT] += totals[packed_index] & 0xFFFFFFFF
    totals[packed_index], job.packed_load, job.has_spilled = 0, 0, True


@kernel
def accumulate_packed(state: CpuState, leader: ThreadBuffers, buffers: ThreadBuffers, count: int) -> None:
    """Add the block's first ``count`` packed addends, spilling the sums before either half overflows."""
    job, block, packed_index = buffers.state[0], buffers.block, state.nodes.n_statistics
    packed, start, stop = block.addends[0], 0, count
    while start < count:
        loads, totals = splat(0), splat(0)
        for i in range(start, stop, WIDTH):
            halves = reinterpret(load(packed, i), np.int32)
            magnitudes = reinterpret(maximum(halves, 0 - halves), np.int64)
            loads, totals = loads + (magnitudes >> 32) + (magnitudes & 0xFFFFFFFF), totals + load(packed, i)
        block_load = reduce_sum(loads)
        if block_load > _MAX_PACKED_LOAD:  # these rows hold much of the node's weight
            stop = start + max((stop - start) // (2 * WIDTH), 1) * WIDTH
            continue
        if job.packed_load + block_load > _MAX_PACKED_LOAD:
            n_cells = _count_panel_cells(get_layout(state, leader), job.first_group, job.stop_group)
            _spill_packed(state, buffers, n_cells)
        job.packed_load += block_load
        buffers.accumulated_totals[packed_index] += reduce_sum(totals)
        sums, rows = _get_accumulator(state, buffers, packed_index), slice_span(block.rows, start, stop)
        addends, no_offsets = slice_span(packed, start, len(packed)), slice_span(packed, 0, 0)
        _accumulate_groups(state, leader, buffers, sums, rows, addends, no_offsets)
        start, stop = stop, count


@kernel
def _accumulate_block(
    state: CpuState, leader: ThreadBuffers, buffers: ThreadBuffers, node: Node, count: int
) -> None:
    """Add the block's quantised rows to the thread's accumulators."""
    nodes, block, staging, first_pass = state.nodes, buffers.block, buffers.staging, 0
    rows, no_offsets = slice_span(block.rows, 0, count), slice_span(staging, 0, 0)
    if state.is_interleaved:
        for i in range(count):
            for statistic in range(4):
                staging[4 * i + statistic] = block.addends[statistic, i]
        _accumulate_groups(state, leader, buffers, buffers.accumulators, rows, staging, no_offsets)
        return
    if node.weight_step:
        call(state.accumulate_packed, (state, leader, buffers, count))
        first_pass = 2
    elif nodes.n_classes and not _separates_classes(state, leader):
        for i in range(count):
            staging[i] = block.statistics[0, i] * state.accumulator_size
        _accumulate_groups(state, leader, buffers, buffers.accumulators, rows, block.addends[0], staging)
        first_pass = 1
    for step in range(first_pass, state.n_passes):
        sums = _get_accumulator(state, buffers, block.statistics[step, 0])
        _accumulate_groups(state, leader, buffers, sums, rows, block.addends[step], no_offsets)


@kernel
def add_entries(
    state: CpuState, leader: ThreadBuffers, buffers: ThreadBuffers, start: int, stop: int
) -> None:
    """Quantise the job's rows in some entries and, if the thread has groups to build, accumulate them."""
    job, block, row_sets, classes = leader.state[0], buffers.block, state.row_sets, state.class_weights
    node, selected = state.nodes.records[job.node], classes.changed if job.is_update else row_sets.active
    has_groups = buffers.state[0].first_group < buffers.state[0].stop_group
    n_parts = 1 + _separates_classes(state, leader)
    while start < stop:
        # The first class's block sets where the second's stops, so both read the same cache lines.
        part_stop = stop
        for part in range(n_parts):
            position = start
            while position < part_stop:
                rows_to_list = classes.by_class[2 * job.is_update + part] if n_parts > 1 else selected
                position, count = list_next_rows(
                    row_sets, job.node, position, part_stop, rows_to_list, block.rows
                )
                part_stop = part_stop if part else position
                if count:
                    quantize_rows(state, block, node, count, ASCENDING | CHANGES * job.is_update)
                if count and has_groups:
                    _accumulate_block(state, leader, buffers, node, count)
        start = part_stop


@kernel
def _restore_omitted_bins(state: CpuState, sums: Ints, totals: Ints, index: int, stride: int) -> None:
    """Give each lane of a sparse group's most frequent bin what its other bins lack of the ``totals``."""
    layout, bins = state.dataset.layout, state.dataset.bins
    group = layout.groups[index]
    for first in range(0, WIDTH * stride, WIDTH):
        lane_sums = splat(0)
        for at in range(first, WIDTH * stride * group.n_positions, WIDTH * stride):
            lane_sums += load(sums, at)
        for i in range(WIDTH):
            lane, statistic = (first + i) // stride, (first + i) % stride
            omitted = bins.most_frequent_bins[layout.features[index, lane]] if lane < group.n_lanes else 0
            sums[stride * (WIDTH * omitted + lane) + statistic] += totals[statistic] - get_lane(lane_sums, i)


@inline
def _emit_sums(
    out: Floats, sibling: Floats, at: int, sums: Vector, is_first: bool, has_sibling: bool
) -> None:
    """Store ``sums`` in ``out`` if ``is_first``, or else add them; and subtract them from any sibling."""
    store(out, at, sums if is_first else sums + load(out, at))
    if has_sibling:
        store(sibling, at, load(sibling, at) - sums)


@kernel
def _emit_wide(sums: Ints, group: Group, out: Floats, sibling: Floats, factor: float, is_first: bool) -> None:
    """Turn a group's accumulators into cumulative sums times ``factor``, and zero them."""
    running, offset = splat(0), group.offset
    for at in range(0, WIDTH * group.n_positions, WIDTH):
        running += load(sums, at)
        store(sums, at, splat(0))
        _emit_sums(out, sibling, offset + at, to_floats(running) * factor, is_first, len(sibling) > 0)


@kernel
def _emit_packed(
    sums: Ints, group: Group, out: Float64Matrix, sibling: Float64Matrix, node: Node, is_first: bool
) -> None:
    """Unpack a group's packed accumulators into cumulative gradient and weight sums, and zero them."""
    running, offset, has_sibling = splat(0), group.offset, len(sibling[0]) > 0
    gradient_step, weight_step = node.gradient_step, node.weight_step
    for at in range(0, WIDTH * group.n_positions, WIDTH):
        running += load(sums, at)
        store(sums, at, splat(0))
        gradients = to_floats((running + _SIGN_BIT) >> 32) * gradient_step - 2.0**31 * gradient_step
        _emit_sums(out[GRADIENT], sibling[GRADIENT], offset + at, gradients, is_first, has_sibling)
        weights = to_floats(running & 0xFFFFFFFF) * weight_step
        _emit_sums(out[WEIGHT], sibling[WEIGHT], offset + at, weights, is_first, has_sibling)


@inline
def get_sibling_histogram(state: CpuState, leader: ThreadBuffers) -> Float64Matrix:
    """Return the histogram from which the job's is subtracted; it has no cells if there is none."""
    job = leader.state[0]
    pool_index = -1 if job.is_direct else state.nodes.records[job.node].sibling_histogram
    return get_histogram(state.nodes, pool_index) if pool_index >= 0 else state.no_histogram


@kernel
def finish_interleaved(
    state: CpuState, leader: ThreadBuffers, source: ThreadBuffers, index: int, is_first: bool
) -> None:
    """`finish_group` for interleaved accumulators."""
    layout = get_layout(state, leader)
    out = get_job_histogram(state, leader)
    sibling = get_sibling_histogram(state, leader)
    group, has_sibling = layout.groups[index], len(sibling[0]) > 0
    first_cell = group.offset - layout.groups[source.state[0].first_group].offset
    sums = slice_span(source.accumulators, 4 * first_cell, len(source.accumulators))
    if _is_sparse(state, leader, index):
        _restore_omitted_bins(state, sums, source.block.totals, index, 4)
    running = load_lanes(sums, 0, 32) & 0
    for at in range(0, WIDTH * group.n_positions, WIDTH):
        running += load_lanes(sums, 4 * at, 32)
        store(sums, 4 * at, running & 0)
        cell = group.offset + at
        _emit_sums(out[0], sibling[0], cell, to_floats(take_strided(running, 0)), is_first, has_sibling)
        _emit_sums(out[1], sibling[1], cell, to_floats(take_strided(running, 1)), is_first, has_sibling)
        _emit_sums(out[2], sibling[2], cell, to_floats(take_strided(running, 2)), is_first, has_sibling)
        if len(out) > 3:
            _emit_sums(out[3], sibling[3], cell, to_floats(take_strided(running, 3)), is_first, has_sibling)


@kernel
def finish_group(
    state: CpuState, leader: ThreadBuffers, source: ThreadBuffers, index: int, is_first: bool
) -> None:
    """Move a group from the accumulators of ``source`` to the job's histogram; subtract it from the sibling.

    With ``is_first`` the sums replace the histogram's, and otherwise they are added.
    """
    nodes, layout, job = state.nodes, get_layout(state, leader), leader.state[0]
    node = nodes.records[job.node]
    group = layout.groups[index]
    out = get_job_histogram(state, leader)
    sibling = get_sibling_histogram(state, leader)
    first_cell = group.offset - layout.groups[source.state[0].first_group].offset
    n_statistics = nodes.n_statistics
    for statistic in range(n_statistics, -1, -1):  # the packed sums first
        is_packed, is_spill = statistic == n_statistics, node.weight_step > 0 and statistic <= WEIGHT
        if (is_packed and not node.weight_step) or (is_spill and not source.state[0].has_spilled):
            continue
        if nodes.n_classes and not nodes.sums[job.node, statistic] > 0:
            continue
        start = statistic * state.accumulator_size + first_cell
        sums = slice_span(source.accumulators, start, len(source.accumulators))
        if _is_sparse(state, leader, index):
            totals = source.accumulated_totals if is_packed or is_spill else source.block.totals
            _restore_omitted_bins(state, sums, slice_span(totals, statistic, statistic + 1), index, 1)
        if is_packed:
            _emit_packed(sums, group, out, sibling, node, is_first)
        else:
            factor = 1.0 if not is_spill else node.weight_step if statistic == WEIGHT else node.gradient_step
            _emit_wide(sums, group, out[statistic], sibling[statistic], factor, is_first and not is_spill)


@kernel
def start_panel(buffers: ThreadBuffers, first_group: int, stop_group: int) -> None:
    """Set the range of groups that a thread accumulates next, and zero its totals."""
    job = buffers.state[0]
    job.first_group, job.stop_group = first_group, stop_group
    job.packed_load = job.has_spilled = 0
    for statistic in range(len(buffers.accumulated_totals)):
        buffers.accumulated_totals[statistic] = buffers.block.totals[statistic] = 0


@kernel
def add_totals(state: CpuState, leader: ThreadBuffers, source: ThreadBuffers, is_first: bool) -> None:
    """Move a thread's totals to the leader's ``job_totals``: wide ones in row 0, the histogram's in row 1."""
    nodes, node, narrow = state.nodes, state.nodes.records[leader.state[0].node], source.accumulated_totals
    for statistic in range(nodes.n_statistics):
        wide = total = float(source.block.totals[statistic])
        if node.weight_step and statistic == GRADIENT:
            total = (narrow[GRADIENT] + (narrow[nodes.n_statistics] >> 32)) * node.gradient_step
        elif node.weight_step and statistic == WEIGHT:
            total = (narrow[WEIGHT] + (narrow[nodes.n_statistics] & 0xFFFFFFFF)) * node.weight_step
        leader.job_totals[0, statistic] = wide + (0.0 if is_first else leader.job_totals[0, statistic])
        leader.job_totals[1, statistic] = total + (0.0 if is_first else leader.job_totals[1, statistic])
