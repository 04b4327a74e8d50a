"""The memory of the CPU backend, and how a step's nodes are divided among the threads."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.dataset import Dataset, GroupLayout
from stagewise.runtime.kernel import call, kernel
from stagewise.runtime.sorting import SortBuffers
from stagewise.runtime.span import (
    Bytes,
    Float64Matrix,
    Floats,
    Int64Matrix,
    Ints,
    Ints32,
    RowIndices,
    UInt8Matrix,
)
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import SHARED, ThreadPool, parallel_for
from stagewise.tree.nodes import NodeTable
from stagewise.tree.parameters import TreeParameters
from stagewise.tree.search import Candidates, Searcher

BLOCK_ROWS = 2048
"""Rows handled at a time: few enough to stay in the cache, and enough to repay loading a group's bins."""

MAX_RANKED_ROWS = 128
"""The most rows that are ranked by comparing all pairs."""

MIN_SHARED_COST = 12_000
"""Less work than this, in nanoseconds, does not repay moving its data between cores."""

ROW_RANGE = np.dtype([(name, np.int64) for name in ("start", "stop", "n_rows", "n_routed_rows")], align=True)

# What a thread has added to its accumulators, and the job that it leads.
THREAD_STATE = np.dtype(
    [
        ("is_used", np.int64),
        ("has_spilled", np.int64),
        ("packed_load", np.int64),  # a bound on both halves of any packed sum
        ("column_feature", np.int64),  # whose bins are in `ThreadBuffers.column`, or -1
        ("bitset_node", np.int64),  # whose rows are in `ThreadBuffers.node_bitset`, or -1
        ("node", np.int64),
        ("is_direct", np.int64),
        ("is_update", np.int64),  # whether the root's histogram follows from the previous root's
        ("first_group", np.int64),
        ("stop_group", np.int64),
        ("n_tasks", np.int64),
        ("stamp", np.int64),  # marks the features selected for the node
        ("best_feature", np.int64),
        ("best_gain", np.float64),
    ],
    align=True,
)


class RowSets(Struct):
    """Each node's rows, as a sparse bit set: ascending word indices, each with a nonzero mask of 64 rows."""

    ranges: Annotated[NDArray[Any], ROW_RANGE]  # by node: its entries, and this worker's numbers of rows
    word_indices: RowIndices
    masks: Ints
    active: Ints  # dense bit set of the rows of positive weight
    bit_positions: Bytes  # for each byte, the positions of its set bits, in eight entries


class Targets(Struct):
    """What the current tree is fitted to: ``labels`` or ``gradients``, with ``weights``."""

    labels: Ints32
    gradients: Floats
    weights: Floats


class ClassWeights(Struct):
    """One sequence of class problems: each row's weight, and the root histogram that they gave."""

    # Two rows, used in turn, of weights divided by `factors`. Their lowest bits hold the label.
    packed: Float64Matrix
    label_mask: int
    changed: Ints  # dense bit set of the rows whose packed weight differs from the last tree's
    by_class: Int64Matrix  # dense bit sets: the active rows of each of two classes, then the changed ones
    factors: Floats  # for class 0 and for the other classes; then the last root's `weight_scale`, or 0
    counters: Ints
    root_histogram: Float64Matrix  # of this worker's rows; empty if it is not kept


# `ClassWeights.counters`
CURRENT, N_CHANGED = range(2)


class RowBlock(Struct):
    """Rows and their integer statistics. In pass p, row i adds ``addends[p, i]`` to ``statistics[p, i]``."""

    rows: RowIndices
    values: Float64Matrix
    addends: Int64Matrix
    statistics: Int64Matrix
    totals: Ints  # of all blocks since it was cleared, by statistic


class ThreadBuffers(Struct):
    """One thread's memory."""

    state: Annotated[NDArray[Any], THREAD_STATE]  # one element
    block: RowBlock
    searcher: Searcher
    candidates: Candidates
    # Histograms
    job_totals: Float64Matrix  # by statistic: the job's wide totals, its histogram's, and a spare row
    accumulators: Ints  # the cells of each statistic, then those of the packed sums; zero between builds
    accumulated_totals: Ints  # of the narrow sums, in the same order
    staging: Ints  # packed or interleaved addends
    # Partitions
    column: Bytes
    spare_word_indices: RowIndices
    spare_masks: Ints
    # Direct search
    feature_order: Ints
    feature_stamps: Ints
    layout: GroupLayout
    histogram: Float64Matrix
    words: Ints  # one group's bins for the block's rows
    word_bytes: Bytes  # the same memory
    ranks: UInt8Matrix  # by recoded group, then (row, lane)
    thresholds: Float64Matrix  # by group and lane, for random splits
    upper_limits: Float64Matrix
    keys: Floats
    # Refinement
    node_bitset: Ints
    value_ranks: Ints32
    flagged: Annotated[Ints32, 2]
    lane_levels: Floats
    coarse_table: Float64Matrix
    fine_table: Float64Matrix
    fine_gains: Floats
    sort_buffers: SortBuffers


class CpuState(Struct):
    """What the backend's steps receive."""

    pool: ThreadPool
    dataset: Dataset
    parameters: TreeParameters
    nodes: NodeTable
    row_sets: RowSets
    targets: Targets
    class_weights: ClassWeights
    threads: list[ThreadBuffers]
    leaves: Ints32  # each row's node in the fitted tree
    no_histogram: Float64Matrix  # of no cells
    chunk_results: Float64Matrix
    costs: Floats  # of each node in the batch, in nanoseconds
    queue: Ints
    max_direct_rows: int
    n_passes: int  # of a `RowBlock`
    accumulator_size: int  # the cells of one statistic
    is_interleaved: bool  # whether a row's statistics are added with one vector instruction
    separates_classes: bool
    # Kernels that are compiled only when needed; otherwise 0
    quantize_rows: int
    measure_chunk: int
    accumulate_words: int
    accumulate_bytes: int  # for a direct search
    accumulate_columns: int
    accumulate_entries: int
    accumulate_packed: int
    select_categories: int
    finish_group: int
    arrange_features: int
    recode_group: int
    rank_values: int
    draw_thresholds: int
    search_categories: int
    search_random: int
    refine_group: int
    find_bin_extremum: int


@kernel
def _run_node_task(state: CpuState, step: int, task: int, thread: int) -> None:
    call(step, (state, state.queue[task], thread))


@kernel
def schedule_nodes(state: CpuState, step: int, count: int) -> None:
    """Call ``step(state, node, thread)`` for each node of the batch, given their ``costs``.

    A node that would keep the other threads waiting gets them all, with a ``thread`` of SHARED. Each of the
    others runs on one thread, which spares the threads from merging their sums.
    """
    costs, n_threads, total, n_queued = state.costs, state.pool.size, 0.0, 0
    for i in range(count):
        total += costs[i]
    for i in range(count):
        if n_threads > 1 and costs[i] > MIN_SHARED_COST and costs[i] * n_threads > 0.6 * total:
            call(step, (state, state.nodes.batch[i], SHARED))
            costs[i] = 0.0
        else:
            state.queue[n_queued], n_queued = state.nodes.batch[i], n_queued + 1
    total = 0.0
    for i in range(count):
        total += costs[i]
    parallel_for(
        state.pool, _run_node_task, state, step, n_queued, SHARED if total > MIN_SHARED_COST / 3 else 0
    )
