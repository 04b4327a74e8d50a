"""From the rows' targets to integer statistics, and the magnitudes that set their scales."""

import math
from typing import Any

import numpy as np

from stagewise.data.dataset import WORD_ROWS
from stagewise.runtime.kernel import address_of, call, inline, kernel
from stagewise.runtime.simd import (
    WIDTH,
    Vector,
    absolute,
    convert,
    load,
    load_lanes,
    maximum,
    minimum,
    popcount,
    reduce_max,
    reduce_sum,
    reinterpret,
    round_to_ints,
    splat,
    store,
    to_bits,
    where,
)
from stagewise.runtime.span import Floats, RowIndices, slice_span
from stagewise.runtime.thread_pool import SHARED, parallel_for, run_tasks_at
from stagewise.tree.cpu.partition import list_next_rows, reset_root
from stagewise.tree.cpu.state import CURRENT, N_CHANGED, CpuState, RowBlock
from stagewise.tree.nodes import (
    GRADIENT,
    MAX_GRADIENT,
    MAX_NEGATED_WEIGHT,
    MAX_WEIGHT,
    N_MAGNITUDES,
    SQUARES,
    WEIGHT,
    Node,
)

CHUNK_ROWS = 8192
"""The rows in one task of a pass over the root. Float sums depend on it, so it ignores the thread count."""

N_ACTIVE_ROWS, N_CHANGED_ROWS, N_CHUNK_RESULTS = range(N_MAGNITUDES, N_MAGNITUDES + 3)

_MIN_NORMAL = 2.0**-1022  # a smaller weight has no bits to spare for a label, and counts as 0
HAS_SQUARES = False  # true in a variant of `measure_gradients`

type Magnitudes = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


@kernel
def _gather(source: Floats, rows: RowIndices, out: Floats) -> None:
    """Write ``source[rows]`` and a vector of zeros. In a separate loop, the cache misses overlap."""
    for i in range(len(rows)):
        out[i] = source[rows[i]]
    store(out, len(rows), splat(0.0))


@inline
def _select_rows(source: Floats, rows: RowIndices, is_ascending: int, buffer: Floats) -> Floats:
    """Return ``source[rows]``, zero-padded to whole vectors, and not copied if the rows are consecutive."""
    if is_ascending and rows[len(rows) - 1] - rows[0] == len(rows) - 1 and len(rows) % WIDTH == 0:
        return slice_span(source, rows[0], rows[0] + len(rows))
    _gather(source, rows, buffer)
    return buffer


@inline
def _select_word(source: Any, first_row: int, buffer: Any) -> Any:
    """Return 64 elements of ``source`` from ``first_row``, copied and zero-padded if they pass its end."""
    if first_row + WORD_ROWS <= len(source):
        return slice_span(source, first_row, first_row + WORD_ROWS)
    for i in range(WORD_ROWS):
        buffer[i] = source[first_row + i] if first_row + i < len(source) else 0
    return buffer


@inline
def _start_magnitudes() -> Magnitudes:
    return splat(0.0), splat(0.0), splat(0.0), splat(0.0), splat(0.0), splat(math.inf)


@inline
def _add_magnitudes(
    magnitudes: Magnitudes, gradient: Vector, weight: Vector, has_squares: bool
) -> Magnitudes:
    """Return the running sums and extremes, updated with one vector of rows of which some may weigh 0."""
    gradients, weights, squares, max_gradient, max_weight, min_weight = magnitudes
    gradient = where(weight > 0.0, absolute(gradient), 0.0)
    if has_squares:
        squares += where(weight > 0.0, gradient * (gradient / weight), 0.0)
    min_weight = minimum(where(weight > 0.0, weight, math.inf), min_weight)
    max_gradient, max_weight = maximum(gradient, max_gradient), maximum(weight, max_weight)
    return gradients + gradient, weights + weight, squares, max_gradient, max_weight, min_weight


@inline
def _write_magnitudes(magnitudes: Magnitudes, out: Floats) -> None:
    """Reduce the running ``magnitudes`` over their lanes, into a row of `NodeTable.magnitudes`."""
    out[GRADIENT] = reduce_sum(magnitudes[0])
    out[WEIGHT] = reduce_sum(magnitudes[1])
    out[SQUARES] = reduce_sum(magnitudes[2])
    out[MAX_GRADIENT], out[MAX_WEIGHT] = reduce_max(magnitudes[3]), reduce_max(magnitudes[4])
    out[MAX_NEGATED_WEIGHT] = reduce_max(0.0 - magnitudes[5])


@kernel
def measure_gradients(state: CpuState, _: int, chunk: int, thread: int) -> None:
    """Measure a chunk of the root's gradients, and mark its rows of positive weight."""
    targets = state.targets
    buffers = state.threads[thread].block.values
    magnitudes = _start_magnitudes()
    n_active = 0
    stop = min((chunk + 1) * CHUNK_ROWS, len(targets.weights))
    for first_row in range(chunk * CHUNK_ROWS, stop, WORD_ROWS):
        gradients = _select_word(targets.gradients, first_row, buffers[GRADIENT])
        weights, active = _select_word(targets.weights, first_row, buffers[WEIGHT]), 0
        for i in range(0, WORD_ROWS, WIDTH):
            magnitudes = _add_magnitudes(magnitudes, load(gradients, i), load(weights, i), HAS_SQUARES)
            active |= to_bits(load(weights, i) > 0.0) << i
        state.row_sets.active[first_row // WORD_ROWS], n_active = active, n_active + popcount(active)
    _write_magnitudes(magnitudes, state.chunk_results[chunk])
    state.chunk_results[chunk, N_ACTIVE_ROWS] = n_active


measure_squares = measure_gradients.using("squares", HAS_SQUARES=True)


@inline
def _unpack_weight(packed: Vector, label_mask: int) -> Vector:
    return reinterpret(reinterpret(packed, np.int64) & ~label_mask, np.float64)


@kernel
def measure_classes(state: CpuState, _: int, chunk: int, thread: int) -> None:
    """Pack a chunk of the root's weights with their labels, measure them, and mark the rows that changed.

    A weight that has only been multiplied by its class's factor keeps its packed value, bit for bit.
    """
    targets, classes, buffers = state.targets, state.class_weights, state.threads[thread]
    current = classes.packed[classes.counters[CURRENT]]
    previous = classes.packed[1 - classes.counters[CURRENT]]
    label_mask, first_scale, other_scale = classes.label_mask, 1 / classes.factors[0], 1 / classes.factors[1]
    tolerance = (label_mask + 256) * 2.0**-52 * (len(classes.root_histogram) > 0)
    total, min_weight = splat(0.0), splat(math.inf)
    n_active = n_changed = 0
    stop = min((chunk + 1) * CHUNK_ROWS, len(targets.weights))
    for first_row in range(chunk * CHUNK_ROWS, stop, WORD_ROWS):
        labels = _select_word(targets.labels, first_row, buffers.value_ranks)
        weights = _select_word(targets.weights, first_row, buffers.block.values[WEIGHT])
        active = changed = 0
        for i in range(0, WORD_ROWS, WIDTH):
            label, old = convert(load(labels, i), np.int64), load(previous, first_row + i)
            weight = load(weights, i) * where(label == 0, first_scale, other_scale)
            is_active = weight >= _MIN_NORMAL
            bits = reinterpret(weight, np.int64) & ~label_mask | label
            packed = where(is_active, reinterpret(bits, np.float64), 0.0)
            is_changed = absolute(packed - old) > packed * tolerance
            store(current, first_row + i, where(is_changed, packed, old))
            total, min_weight = total + weight, minimum(where(is_active, weight, math.inf), min_weight)
            active, changed = active | to_bits(is_active) << i, changed | to_bits(is_changed) << i
        word = first_row // WORD_ROWS
        state.row_sets.active[word], classes.changed[word] = active, changed
        n_active, n_changed = n_active + popcount(active), n_changed + popcount(changed)
        if state.separates_classes:
            second = to_bits(load_lanes(labels, 0, WORD_ROWS) == 1)
            classes.by_class[0, word], classes.by_class[1, word] = active & ~second, active & second
            classes.by_class[2, word], classes.by_class[3, word] = changed & ~second, changed & second
    results = state.chunk_results[chunk]
    results[WEIGHT], results[MAX_NEGATED_WEIGHT] = reduce_sum(total), reduce_max(0.0 - min_weight)
    results[N_ACTIVE_ROWS], results[N_CHANGED_ROWS] = n_active, n_changed


@kernel
def _measure_root(state: CpuState) -> None:
    """Read the new targets on all threads, and write the root's magnitudes, rows and row counts."""
    nodes, classes, n_rows = state.nodes, state.class_weights, state.dataset.n_rows
    n_chunks, results, magnitudes = -(-n_rows // CHUNK_ROWS), state.chunk_results, nodes.magnitudes[0]
    if nodes.n_classes:
        classes.counters[CURRENT] ^= 1
        nodes.records[0].weight_scale = classes.factors[2]
        nodes.weight_factors[1] = classes.factors[1] / classes.factors[0]
        nodes.weight_factors[nodes.n_statistics] = classes.factors[0]
    run_tasks_at(state.pool, state.measure_chunk, address_of(state), 0, n_chunks, SHARED)
    for chunk in range(1, n_chunks):
        for column in range(N_CHUNK_RESULTS):
            is_maximum, value = MAX_GRADIENT <= column < N_MAGNITUDES, results[chunk, column]
            results[0, column] = max(results[0, column], value) if is_maximum else results[0, column] + value
    for column in range(N_MAGNITUDES):
        magnitudes[column] = results[0, column]
    reset_root(state.row_sets, n_rows)
    nodes.records[0].n_rows = state.row_sets.ranges[0].n_rows = int(results[0, N_ACTIVE_ROWS])
    nodes.records[0].n_routed_rows, classes.counters[N_CHANGED] = n_rows, results[0, N_CHANGED_ROWS]
    for thread in range(len(state.threads)):
        state.threads[thread].state[0].bitset_node = -1


@kernel
def _measure_node_task(state: CpuState, _: int, task: int, thread: int) -> None:
    """Write the magnitudes of node ``batch[task]``, which is to be rescaled."""
    index = state.nodes.batch[task]
    block = state.threads[thread].block
    row_sets = state.row_sets
    classes = state.class_weights
    start, stop, magnitudes = row_sets.ranges[index].start, row_sets.ranges[index].stop, _start_magnitudes()
    weights = classes.packed[classes.counters[CURRENT]] if state.nodes.n_classes else state.targets.weights
    while start < stop:
        start, count = list_next_rows(row_sets, index, start, stop, row_sets.active, block.rows)
        rows = slice_span(block.rows, 0, count)
        _gather(weights, rows, block.values[WEIGHT])
        _gather(weights if state.nodes.n_classes else state.targets.gradients, rows, block.values[GRADIENT])
        for i in range(0, count, WIDTH):
            gradient, weight = load(block.values[GRADIENT], i), load(block.values[WEIGHT], i)
            magnitudes = _add_magnitudes(magnitudes, gradient, weight, state.nodes.has_squares)
    _write_magnitudes(magnitudes, state.nodes.magnitudes[index])


@kernel
def measure_rows(state: CpuState, count: int) -> None:
    """Run the backend's `measure_rows` step: write the magnitudes of the batch's ``count`` nodes."""
    if state.nodes.batch[0] == 0:
        _measure_root(state)
    else:
        parallel_for(state.pool, _measure_node_task, state, 0, count, SHARED)


@inline
def _quantize_weight(weight: Vector, scale: float) -> Vector:
    """Return ``weight * scale`` as integers. A row of positive weight counts for at least one unit."""
    return round_to_ints(where(weight > 0.0, maximum(weight * scale, 1.0), 0.0))


@kernel
def _count_rows(state: CpuState, block: RowBlock, count: int) -> None:
    """Fill in the last pass, which counts the rows or their copies."""
    addends, total = block.addends[state.n_passes - 1], 0
    for i in range(count):
        addends[i] = state.targets.weights[block.rows[i]] if state.nodes.is_bootstrap else 1.0
        total += addends[i]
    block.totals[state.nodes.count_index] += total


# Flags of the quantising kernels: the rows ascend; take their change since the last tree; skip `SQUARES`.
ASCENDING, CHANGES, WITHOUT_SQUARES = 1, 2, 4


@kernel
def quantize_gradients(state: CpuState, block: RowBlock, node: Node, count: int, flags: int) -> None:
    """Write the statistics of the block's first ``count`` rows, and add them to its totals.

    For a narrow histogram only the totals are wide, and each row has one addend: its gradient and its weight
    in the node's steps, in the upper and the lower half.
    """
    rows, totals = slice_span(block.rows, 0, count), block.totals
    gradients = _select_rows(state.targets.gradients, rows, flags & ASCENDING, block.values[GRADIENT])
    weights = _select_rows(state.targets.weights, rows, flags & ASCENDING, block.values[WEIGHT])
    gradient_addends, weight_addends = block.addends[GRADIENT], block.addends[WEIGHT]
    gradient_scale, weight_scale, is_narrow = node.gradient_scale, node.weight_scale, node.weight_step > 0
    gradient_factor, weight_factor = gradient_scale / node.gradient_step, weight_scale / node.weight_step
    gradient_total, weight_total = splat(0), splat(0)
    for i in range(0, count, WIDTH):  # a row counts for at least one unit of weight
        gradient, weight = load(gradients, i), load(weights, i)
        gradient_units = round_to_ints(gradient * gradient_scale)
        weight_units = round_to_ints(maximum(weight * weight_scale, 1.0))
        gradient_total, weight_total = gradient_total + gradient_units, weight_total + weight_units
        if is_narrow:
            steps = round_to_ints(gradient * gradient_factor) << 32
            store(gradient_addends, i, steps + round_to_ints(maximum(weight * weight_factor, 1.0)))
        else:
            store(gradient_addends, i, gradient_units)
            store(weight_addends, i, weight_units)
    store(gradient_addends, count, splat(0))
    totals[GRADIENT] += reduce_sum(gradient_total)
    totals[WEIGHT] += reduce_sum(weight_total) - -count % WIDTH
    if state.nodes.has_squares and not flags & WITHOUT_SQUARES:
        total, scale = splat(0), node.squares_scale
        for i in range(0, count, WIDTH):  # rounded up, so that the bounds that use them hold
            gradient, weight = load(gradients, i), load(weights, i)
            squares = round_to_ints(where(weight > 0.0, gradient * (gradient / weight) * scale + 1.0, 0.0))
            store(block.addends[SQUARES], i, squares)
            total += squares
        totals[SQUARES] += reduce_sum(total)
    if state.nodes.count_index >= 0:
        _count_rows(state, block, count)


@kernel
def quantize_classes(state: CpuState, block: RowBlock, node: Node, count: int, flags: int) -> None:
    """Write the weights and labels of the block's first ``count`` rows, and add them to its totals."""
    nodes = state.nodes
    classes = state.class_weights
    rows = slice_span(block.rows, 0, count)
    totals = block.totals
    addends = block.addends[0]
    labels = block.statistics[0]
    label_mask = classes.label_mask
    scale = node.weight_scale
    packed = classes.packed[classes.counters[CURRENT]]
    current = _select_rows(packed, rows, flags & ASCENDING, block.values[0])
    if flags & CHANGES:
        _gather(classes.packed[1 - classes.counters[CURRENT]], rows, block.values[1])
    total, second_total = splat(0), splat(0)
    for i in range(0, count, WIDTH):
        bits = reinterpret(load(current, i), np.int64)
        addend = _quantize_weight(_unpack_weight(load(current, i), label_mask), scale)
        if flags & CHANGES:  # a row of zero weight, now or before, has no label there
            addend -= _quantize_weight(_unpack_weight(load(block.values[1], i), label_mask), scale)
            bits |= reinterpret(load(block.values[1], i), np.int64)
        store(addends, i, addend)
        store(labels, i, bits & label_mask)
        total, second_total = total + addend, second_total + (addend & 0 - (bits & 1))
    if nodes.n_classes == 2:
        totals[0] += reduce_sum(total - second_total)
        totals[1] += reduce_sum(second_total)
    for i in range(0 if nodes.n_classes == 2 else count):
        totals[labels[i]] += addends[i]
    if nodes.count_index >= 0:
        _count_rows(state, block, count)


@inline
def quantize_rows(state: CpuState, block: RowBlock, node: Node, count: int, flags: int) -> None:
    """Call `quantize_classes` or `quantize_gradients`."""
    call(state.quantize_rows, (state, block, node, count, flags))
