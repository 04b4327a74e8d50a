"""Divide the building of histograms among threads.

A *panel* is a range of feature groups that are accumulated together. With at least two panels for each
thread, or little work, each task builds one panel from all of a node's rows. Otherwise each task accumulates
a chunk of the rows, and the threads' sums are then merged.
"""

from stagewise.runtime.kernel import address_of, call, inline, kernel
from stagewise.runtime.simd import WIDTH, load, store
from stagewise.runtime.thread_pool import SHARED, get_chunk_bounds, parallel_for
from stagewise.tree.cpu.histogram import (
    add_entries,
    add_totals,
    get_layout,
    get_sibling_histogram,
    start_panel,
)
from stagewise.tree.cpu.state import MIN_SHARED_COST, N_CHANGED, CpuState, ThreadBuffers, schedule_nodes
from stagewise.tree.nodes import TOTAL_CELL, get_histogram

PANEL_GROUPS = 16
"""The dense groups in a panel. Their accumulators fit in the level 2 cache."""


@inline
def _get_panel(state: CpuState, leader: ThreadBuffers, panel: int) -> tuple[int, int]:
    """Return a panel's first and stop group. Sparse groups share a panel; no histogram means no groups."""
    job, n_groups = leader.state[0], get_layout(state, leader).n_groups[0]
    if not job.is_direct and state.nodes.records[job.node].histogram < 0:
        return 0, 0
    n_dense = n_groups if job.is_direct else state.dataset.rows.n_dense_groups
    if PANEL_GROUPS * panel < n_dense:
        return PANEL_GROUPS * panel, min(PANEL_GROUPS * (panel + 1), n_dense)
    return n_dense, n_groups


@kernel
def _panel_task(state: CpuState, leader_thread: int, panel: int, thread: int) -> None:
    """Build one panel from all of the job's rows."""
    leader, buffers = state.threads[leader_thread], state.threads[thread]
    first_group, stop_group = _get_panel(state, leader, panel)
    entries = state.row_sets.ranges[leader.state[0].node]
    start_panel(buffers, first_group, stop_group)
    add_entries(state, leader, buffers, entries.start, entries.stop)
    for index in range(first_group, stop_group):
        call(state.finish_group, (state, leader, buffers, index, 1))
    if panel == 0:
        add_totals(state, leader, buffers, True)


@kernel
def _rows_task(state: CpuState, panel: int, task: int, thread: int) -> None:
    """Accumulate one panel for one chunk of the rows of thread 0's job."""
    leader, buffers = state.threads[0], state.threads[thread]
    entries = state.row_sets.ranges[leader.state[0].node]
    if not buffers.state[0].is_used:
        buffers.state[0].is_used = True
        start_panel(buffers, *_get_panel(state, leader, panel))
    start, stop = get_chunk_bounds(entries.stop - entries.start, task, leader.state[0].n_tasks)
    add_entries(state, leader, buffers, entries.start + start, entries.start + stop)


@kernel
def _merge_task(state: CpuState, panel: int, task: int, thread: int) -> None:
    """Add every thread's accumulators to the histogram, for one chunk of a panel's groups."""
    leader = state.threads[0]
    first_group, stop_group = _get_panel(state, leader, panel)
    start, stop = get_chunk_bounds(stop_group - first_group, task, leader.state[0].n_tasks)
    for index in range(first_group + start, first_group + stop):
        is_first = 1
        for other in range(len(state.threads)):
            if state.threads[other].state[0].is_used:
                call(state.finish_group, (state, leader, state.threads[other], index, is_first))
                is_first = 0


@kernel
def sum_job_rows(state: CpuState, thread: int) -> None:
    """Build the histogram and ``job_totals`` of the job that ``thread`` leads (thread 0 if SHARED)."""
    leader, n_threads, dataset = state.threads[max(thread, 0)], state.pool.size, state.dataset
    job, n_panels = leader.state[0], 1
    while _get_panel(state, leader, n_panels - 1)[1] not in (0, get_layout(state, leader).n_groups[0]):
        n_panels += 1
    n_rows = (
        state.class_weights.counters[N_CHANGED] if job.is_update else state.row_sets.ranges[job.node].n_rows
    )
    row_cost = n_rows * (2 + 0.35 * dataset.cells_per_row * (_get_panel(state, leader, 0)[1] > 0))
    if thread != SHARED or n_panels >= 2 * n_threads or row_cost < MIN_SHARED_COST * n_panels:
        parallel_for(state.pool, _panel_task, state, max(thread, 0), n_panels, thread)
        return
    for panel in range(n_panels):
        for other in range(n_threads):
            state.threads[other].state[0].is_used = False
        job.n_tasks = n_threads * (4 if row_cost > 400_000 * n_threads else 1)
        parallel_for(state.pool, _rows_task, state, panel, job.n_tasks, SHARED)
        first_group, stop_group = _get_panel(state, leader, panel)
        job.n_tasks = min(stop_group - first_group, n_threads)
        parallel_for(state.pool, _merge_task, state, panel, job.n_tasks, SHARED)
        is_first = True
        for other in range(0 if panel else n_threads):
            if state.threads[other].state[0].is_used:
                add_totals(state, leader, state.threads[other], is_first)
                is_first = False


@kernel
def _build_node(state: CpuState, index: int, thread: int) -> None:
    """Write the sums of node ``index`` and its histogram, if it has one. ``thread`` may be SHARED."""
    nodes, classes, leader = state.nodes, state.class_weights, state.threads[max(thread, 0)]
    node, job = nodes.records[index], leader.state[0]
    # Where few weights have changed, the root's histogram is the previous root's plus the changes.
    is_kept = index == 0 and len(classes.root_histogram) > 0 and node.histogram >= 0
    job.node, job.is_direct = index, False
    job.is_update = (
        is_kept
        and classes.factors[2] == node.weight_scale
        and classes.counters[N_CHANGED] < 0.7 * state.row_sets.ranges[0].n_rows
    )
    sum_job_rows(state, thread)
    if index == 0 and nodes.n_classes:
        classes.factors[2] = node.weight_scale if is_kept else 0.0
    sibling = get_sibling_histogram(state, leader)
    for statistic in range(nodes.n_statistics):
        nodes.sums[index, statistic] = leader.job_totals[0, statistic]
        if node.histogram < 0:
            continue
        out = get_histogram(nodes, node.histogram)[statistic]
        out[TOTAL_CELL] = leader.job_totals[1, statistic]
        if len(sibling[0]):
            sibling[statistic, TOTAL_CELL] -= out[TOTAL_CELL]
        if is_kept:
            previous, is_update = classes.root_histogram[statistic], job.is_update
            for cell in range(0, state.dataset.n_cells, WIDTH):
                sums = load(out, cell) + load(previous, cell) if is_update else load(out, cell)
                store(out, cell, sums)
                store(previous, cell, sums)
            nodes.sums[index, statistic] = out[TOTAL_CELL]


@kernel
def build_histograms(state: CpuState, count: int) -> None:
    """Run the backend's `build_histograms` step, scheduling the nodes by their estimated nanoseconds."""
    dataset, nodes = state.dataset, state.nodes
    for i in range(count):
        has_histogram = nodes.records[nodes.batch[i]].histogram >= 0
        n_rows = state.row_sets.ranges[nodes.batch[i]].n_rows
        n_cells = n_rows * dataset.cells_per_row + dataset.n_cells * nodes.n_statistics
        state.costs[i] = 100 + 2 * n_rows + has_histogram * 0.35 * n_cells
    schedule_nodes(state, address_of(_build_node), count)
