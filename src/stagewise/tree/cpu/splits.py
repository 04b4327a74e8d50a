"""A node's best split: select its features, search their bins' edges, refine, and set the threshold."""

import math

from stagewise.data.binning import compute_midpoint
from stagewise.runtime.kernel import address_of, call, inline, kernel
from stagewise.runtime.random import splitmix64
from stagewise.runtime.simd import WIDTH, load, store
from stagewise.runtime.span import Float64Matrix, slice_span
from stagewise.runtime.thread_pool import SHARED, get_chunk_bounds, parallel_for
from stagewise.tree.cpu.direct import draw_bin, find_ranked_threshold
from stagewise.tree.cpu.histogram import get_job_histogram, get_layout
from stagewise.tree.cpu.histogram_tasks import sum_job_rows
from stagewise.tree.cpu.state import CpuState, ThreadBuffers, schedule_nodes
from stagewise.tree.interactions import list_allowed_features
from stagewise.tree.nodes import (
    HAS_SPLIT,
    NEEDS_RESCALING,
    TOTAL_CELL,
    WEIGHT,
    get_gain_unit,
    get_weight_unit,
    sum_weight,
)
from stagewise.tree.search import (
    MISSING_LEFT,
    find_best_group,
    get_tolerance,
    load_node_context,
    search_edges,
    sum_cell_weight,
)

_MIN_NARROW_GAIN = 2.0**13  # in units of the gain that rounding to narrow steps gives by itself


@inline
def _selects_features(state: CpuState, leader: ThreadBuffers) -> bool:
    """Return whether a node searches only some features, which are then marked in ``feature_stamps``."""
    parameters = state.parameters
    return parameters.max_features < len(leader.feature_order) or len(parameters.interaction_sources) > 0


@inline
def _get_selected_lanes(state: CpuState, leader: ThreadBuffers, index: int) -> int:
    """Return the bit set of the lanes of group ``index`` whose features were drawn for the node."""
    layout = get_layout(state, leader)
    lanes = (1 << layout.groups[index].n_lanes) - 1
    if not leader.state[0].is_direct and _selects_features(state, leader):
        for lane in range(layout.groups[index].n_lanes):
            lanes ^= (leader.feature_stamps[layout.features[index, lane]] != leader.state[0].stamp) << lane
    return lanes


@kernel
def _find_filled_bin(
    buffers: ThreadBuffers, sums: Float64Matrix, first_cell: int, start: int, stop: int, weight: float
) -> int:
    """Return the first bin from ``start`` on whose cumulative weight exceeds ``weight``, or ``stop``."""
    while start < stop:
        middle = (start + stop) >> 1
        is_past = sum_cell_weight(buffers.searcher.context, sums, first_cell + WIDTH * middle) > weight
        start, stop = (start, middle) if is_past else (middle + 1, stop)
    return start


@kernel
def search_random(
    state: CpuState, leader: ThreadBuffers, buffers: ThreadBuffers, index: int, lanes: int
) -> None:
    """Offer one random edge for each of the ``lanes`` of a group in a histogram from the pool."""
    layout = get_layout(state, leader)
    sums = get_job_histogram(state, leader)
    context = buffers.searcher.context
    group = layout.groups[index]
    table = buffers.coarse_table
    bins = state.dataset.bins
    node = state.nodes.records[leader.state[0].node]
    for lane in range(WIDTH):
        first_cell, stop = group.offset + lane, group.n_positions
        last_left = stop - 1
        if lanes >> lane & 1:
            feature = layout.features[index, lane]
            missing_weight = sum_cell_weight(context, sums, first_cell)
            total_weight = sum_cell_weight(context, sums, first_cell + WIDTH * (stop - 1))
            lowest = _find_filled_bin(buffers, sums, first_cell, 1, stop, missing_weight)
            highest = _find_filled_bin(buffers, sums, first_cell, 1, stop, total_weight - 0.5)
            leader.thresholds[index, lane] = math.inf
            if lowest < highest:
                last_left = draw_bin(bins, node, feature, lowest, highest)
                leader.thresholds[index, lane] = bins.edges[bins.starts[feature] + last_left]
        for i in range(context.state[0].n_statistics):
            cells, out = sums[context.statistics[i]], table[context.statistics[i]]
            out[WIDTH + lane] = cells[first_cell]
            out[2 * WIDTH + lane] = cells[first_cell + WIDTH * last_left]
            out[3 * WIDTH + lane] = cells[first_cell + WIDTH * (stop - 1)]  # separates the missing values
    search_edges(
        buffers.searcher, leader.candidates, index, WIDTH, 3, layout.features[index], table, lanes, -math.inf
    )


@kernel
def _search_task(state: CpuState, leader_thread: int, task: int, thread: int) -> None:
    """Find the best split between bins, or between categories, in each group of one chunk of groups."""
    leader, buffers = state.threads[leader_thread], state.threads[thread]
    layout = get_layout(state, leader)
    sums = get_job_histogram(state, leader)
    job = leader.state[0]
    searcher, candidates = buffers.searcher, leader.candidates
    if thread != leader_thread:
        load_node_context(searcher, job.node, sums, TOTAL_CELL)
    min_gain = -math.inf  # a group below it cannot tie with the best, and need not locate its split
    for index in range(*get_chunk_bounds(layout.n_groups[0], task, job.n_tasks)):
        group, candidate = layout.groups[index], candidates.records[index]
        lanes = _get_selected_lanes(state, leader, index)
        candidate.gain = -math.inf
        candidate.feature = len(leader.feature_order)
        features, offset = layout.features[index], group.offset
        numeric_lanes = lanes & group.numeric_lanes
        if numeric_lanes and state.parameters.is_random and not group.is_recoded:
            call(state.search_random, (state, leader, buffers, index, numeric_lanes))
        elif numeric_lanes:
            search_edges(
                searcher,
                candidates,
                index,
                offset,
                group.n_positions,
                features,
                sums,
                numeric_lanes,
                min_gain,
            )
        for lane in range(WIDTH if lanes & ~group.numeric_lanes else 0):
            if (lanes & ~group.numeric_lanes) >> lane & 1:
                n_bins = state.dataset.bins.n_bins[features[lane]]
                arguments = (searcher, candidates, index, features[lane], sums, offset + lane, n_bins)
                call(state.search_categories, arguments)
        min_gain = max(min_gain, candidate.gain - 4 * get_tolerance(searcher.context, candidate.gain))


@kernel
def _refine_task(state: CpuState, leader_thread: int, task: int, thread: int) -> None:
    """Search inside the bins of several values, in each group of one chunk of groups."""
    leader, buffers = state.threads[leader_thread], state.threads[thread]
    layout, job = get_layout(state, leader), leader.state[0]
    if thread != leader_thread:
        load_node_context(buffers.searcher, job.node, get_job_histogram(state, leader), TOTAL_CELL)
    for index in range(*get_chunk_bounds(layout.n_groups[0], task, job.n_tasks)):
        lanes = layout.groups[index].mixed_lanes & _get_selected_lanes(state, leader, index)
        if lanes and not layout.groups[index].is_recoded:
            call(state.refine_group, (state, leader, buffers, index, lanes))


@kernel
def _find_edge_threshold(state: CpuState, leader: ThreadBuffers, index: int) -> float:
    """Return a candidate's threshold: halfway between the node's values, or else between their bins."""
    layout = get_layout(state, leader)
    sums = get_job_histogram(state, leader)
    bins = state.dataset.bins
    job = leader.state[0]
    candidate = leader.candidates.records[index]
    group = layout.groups[index]
    context = leader.searcher.context
    feature = candidate.feature
    position = candidate.rank % MISSING_LEFT
    first_cell = group.offset + candidate.lane
    if state.parameters.is_random:
        return leader.thresholds[index, candidate.lane] if position == 1 else math.inf
    if group.is_recoded:
        n_rows = state.row_sets.ranges[job.node].n_rows
        return find_ranked_threshold(state, leader, index, candidate.lane, position, n_rows)
    weight = sum_cell_weight(context, sums, first_cell + WIDTH * position)
    following = _find_filled_bin(leader, sums, first_cell, position + 1, group.n_positions, weight)
    if following == group.n_positions or weight == sum_cell_weight(context, sums, first_cell):
        return math.inf if following == group.n_positions else -math.inf
    first, extrema = bins.starts[feature], leader.lane_levels
    if not bins.is_exact:
        return bins.edges[first + (position + following - 1) // 2]
    low, high = bins.high[first + position], bins.low[first + following]
    if bins.low[first + position] < low:
        call(state.find_bin_extremum, (state, leader, job.node, feature, position, extrema))
        low = extrema[1]
    if high < bins.high[first + following]:
        call(state.find_bin_extremum, (state, leader, job.node, feature, following, extrema))
        high = extrema[0]
    return compute_midpoint(low, high)


@kernel
def _search_features(state: CpuState, index: int, thread: int) -> int:
    """Search ``max_features`` random features at a time, until some have a split. Return the best group."""
    leader = state.threads[max(thread, 0)]
    node = state.nodes.records[index]
    n_selected = state.parameters.max_features
    n_threads = state.pool.size
    job = leader.state[0]
    order = leader.feature_order
    context = leader.searcher.context
    seed = node.seed
    best = 0
    job.node, job.is_update, job.is_direct = index, False, node.n_rows <= state.max_direct_rows
    is_selective = _selects_features(state, leader)
    if is_selective:
        order = slice_span(order, 0, list_allowed_features(state.parameters, state.nodes, index, order))
    for first in range(0, len(order), n_selected):
        stop, job.stamp = min(first + n_selected, len(order)), job.stamp + 1
        for i in range(first, stop if is_selective else 0):
            seed = splitmix64(seed)
            other = i + (seed >> 30) * (len(order) - i) // 2**32
            order[i], order[other] = order[other], order[i]
            leader.feature_stamps[order[i]] = job.stamp
        if job.is_direct:
            call(state.arrange_features, (state, leader, index, slice_span(order, first, stop)))
            sum_job_rows(state, max(thread, 0))
            for statistic in range(state.nodes.n_statistics):
                leader.histogram[statistic, TOTAL_CELL] = leader.job_totals[1, statistic]
        load_node_context(leader.searcher, index, get_job_histogram(state, leader), TOTAL_CELL)
        n_groups = get_layout(state, leader).n_groups[0]
        task_thread = max(thread, 0) if job.is_direct else thread
        is_small = state.dataset.n_cells * state.nodes.n_statistics < 16_000
        job.n_tasks = 1 if task_thread != SHARED or is_small else min(n_groups, 2 * n_threads)
        parallel_for(state.pool, _search_task, state, max(thread, 0), job.n_tasks, task_thread)
        best = find_best_group(context, leader.candidates, n_groups)
        if state.refine_group:
            job.best_gain = leader.candidates.records[best].gain
            job.best_feature = leader.candidates.records[best].feature
            job.n_tasks = 1 if task_thread != SHARED else min(n_groups, 16 * n_threads)
            parallel_for(state.pool, _refine_task, state, max(thread, 0), job.n_tasks, task_thread)
            best = find_best_group(context, leader.candidates, n_groups)
        if leader.candidates.records[best].gain > -math.inf:
            break
    return best


@kernel
def _find_split(state: CpuState, index: int, thread: int) -> None:
    """Search node ``index`` and, if its best split passes the limits on gain, write it to the node.

    The status becomes `NEEDS_RESCALING` instead if narrow sums are too imprecise for that split.
    """
    nodes, parameters, leader = state.nodes, state.parameters, state.threads[max(thread, 0)]
    best = _search_features(state, index, thread)
    node = nodes.records[index]
    context = leader.searcher.context
    candidate = leader.candidates.records[best]
    left_sums = leader.candidates.left_sums[best]
    unit = get_gain_unit(nodes, node)
    if node.weight_step and candidate.gain > -math.inf:
        # Narrow sums cannot be trusted with a gain near their rounding noise, or a side of very light rows.
        weight, search = context.totals[WEIGHT], context.state[0]
        noise = node.n_rows * node.gradient_step * (node.gradient_step / weight)
        lighter = min(left_sums[WEIGHT], weight - left_sums[WEIGHT]) + search.l2
        if abs(candidate.gain) < _MIN_NARROW_GAIN * noise or lighter < 2 * node.n_rows * node.weight_step:
            node.status = NEEDS_RESCALING
            return
    tolerance = get_tolerance(context, candidate.gain)
    if (candidate.gain - tolerance) * unit <= parameters.min_gain:
        return
    if parameters.min_impurity_decrease:
        root_weight = sum_weight(nodes, nodes.sums[0]) * get_weight_unit(nodes, nodes.records[0])
        if (candidate.gain + tolerance) * unit < parameters.min_impurity_decrease * root_weight:
            return
    node.status, node.feature, node.gain = HAS_SPLIT, candidate.feature, max(candidate.gain, 0.0) * unit
    node.missing_left = candidate.rank >= MISSING_LEFT
    node.has_missing = candidate.has_missing
    node.threshold = candidate.threshold
    for statistic in range(nodes.n_statistics):
        nodes.left_sums[index, statistic] = left_sums[statistic]
    if state.dataset.is_categorical[node.feature]:
        store(nodes.category_sets[index], 0, load(leader.candidates.category_sets[best], 0))
    elif math.isnan(node.threshold):
        node.threshold = _find_edge_threshold(state, leader, best)


@kernel
def find_splits(state: CpuState, count: int) -> None:
    """Run the backend's `find_splits` step, scheduling the nodes by their estimated nanoseconds."""
    dataset, nodes = state.dataset, state.nodes
    for i in range(count):
        n_rows = nodes.records[nodes.batch[i]].n_rows
        if n_rows <= state.max_direct_rows:  # on one thread, however long it takes
            state.costs[i] = min(500 + 3 * n_rows * state.parameters.max_features, 10_000)
        else:
            state.costs[i] = 0.3 * dataset.n_cells * nodes.n_statistics + (state.refine_group != 0) * (
                0.4 * dataset.n_cells * nodes.n_statistics + 2 * n_rows
            )
    schedule_nodes(state, address_of(_find_split), count)
