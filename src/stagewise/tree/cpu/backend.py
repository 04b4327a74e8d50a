"""Allocate the CPU backend's memory, choose its kernels, and load each tree's targets."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.data.dataset import FIRST_CELL, GROUP, WORD_ROWS, Dataset, GroupLayout
from stagewise.runtime.kernel import Kernel, link_kernels
from stagewise.runtime.simd import WIDTH
from stagewise.runtime.sorting import create_sort_buffers
from stagewise.runtime.span import Floats, Ints, allocate_aligned
from stagewise.runtime.struct import address
from stagewise.runtime.thread_pool import ThreadPool
from stagewise.tree.backend import TreeBackend
from stagewise.tree.cpu import (
    accumulation,
    direct,
    histogram,
    histogram_tasks,
    partition,
    refinement,
    splits,
    statistics,
)
from stagewise.tree.cpu.state import (
    BLOCK_ROWS,
    MAX_RANKED_ROWS,
    ROW_RANGE,
    THREAD_STATE,
    ClassWeights,
    CpuState,
    RowBlock,
    RowSets,
    Targets,
    ThreadBuffers,
)
from stagewise.tree.nodes import NodeTable
from stagewise.tree.parameters import TreeParameters
from stagewise.tree.search import (
    create_candidates,
    create_searcher,
    search_categories,
    select_criterion_kernels,
)

_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_BIT_POSITIONS = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint8).ravel()
_ROW_COUNTS = np.geomspace(2, 2**31, 121)
_MIN_SEPARATED_CELLS = 7  # in a row, for listing each class apart to pay
_MAX_KEPT_BYTES = 2**30  # of the packed weights and root histograms of all outputs
_STEPS: dict[str, Kernel[..., Any]] = {
    "measure_rows": statistics.measure_rows,
    "build_histograms": histogram_tasks.build_histograms,
    "find_splits": splits.find_splits,
    "partition_rows": partition.partition_rows,
    "assign_leaves": partition.assign_leaves,
}


def find_max_direct_rows(dataset: Dataset, parameters: TreeParameters, n_statistics: int) -> int:
    """Return the number of rows up to which a direct search is cheaper than a histogram from the pool."""
    if parameters.is_random and dataset.bins.is_exact:  # which needs the rows' values
        return dataset.n_rows
    if len(dataset.columns.dense) < len(dataset.is_mixed):
        return 0
    n_features, n_lanes = len(dataset.is_mixed), -(-parameters.max_features // WIDTH) * WIDTH
    n_rows = _ROW_COUNTS
    n_positions, is_mixed = dataset.n_cells / len(dataset.layout.groups) / WIDTH, dataset.is_mixed.any()
    # Estimated nanoseconds. A pooled histogram sums about a third of the rows, and subtracts the rest.
    cell_cost = min(n_statistics, 8) * (0.6 if is_mixed else 0.35)
    searched = min(1.0, parameters.max_features / len(dataset.layout.groups))
    pooled = n_rows * 0.15 * dataset.cells_per_row + dataset.n_cells * cell_cost * (0.4 + 0.6 * searched)
    unranked = n_rows * 0.9 + n_positions * cell_cost
    if parameters.is_random:
        lane_cost = n_rows * 2.0 + 20
    elif is_mixed:
        ranked = n_rows * (2.5 + 0.05 * n_rows + 0.6 * cell_cost)
        lane_cost = np.where(n_rows <= direct.MAX_ROWS_RANKED_BY_VALUE, ranked, unranked)
        pooled += 30 * n_features
    else:
        ranked = n_rows * (1.0 + 0.008 * n_rows + cell_cost)
        lane_cost = np.minimum(np.where(n_rows <= MAX_RANKED_ROWS, ranked, np.inf), unranked)
    if dataset.rows.bits > 8:  # the columns then lack the bins, and only ranks can be used
        lane_cost[n_rows > direct.MAX_ROWS_RANKED_BY_VALUE] = np.inf
    is_cheaper = np.append(n_lanes * lane_cost + 2 * n_rows < pooled, False)
    return int(np.append(0, n_rows)[is_cheaper.argmin()])


class CpuBackend:
    """Holds the rows of one worker, and runs the grower's steps on a pool's threads.

    Attributes
    ----------
    interface : TreeBackend
    leaves : array of shape (n_rows,)
        Each row's node in the latest tree.
    """

    def __init__(
        self,
        dataset: Dataset,
        parameters: TreeParameters,
        nodes: NodeTable,
        pool: ThreadPool,
        max_direct_rows: int,
        batch_size: int,
        max_worker_rows: int,
    ) -> None:
        self._max_worker_rows = max_worker_rows  # all workers must keep the same sequences, which set units
        n_rows, n_words = dataset.n_rows, -(-dataset.n_rows // WORD_ROWS)
        kernels = _select_kernels(dataset, parameters, nodes, max_direct_rows > 0)
        criterion_kernels = select_criterion_kernels(parameters, nodes, kernels["refine_group"] is not None)
        required = *kernels.values(), *criterion_kernels, *_STEPS.values()
        if unlinked := [kernel for kernel in required if kernel and not kernel.is_linked]:
            link_kernels(unlinked)  # together, so that several compile at once
        criterion_addresses = np.array([kernel.address if kernel else 0 for kernel in criterion_kernels])
        sizes = _compute_buffer_sizes(dataset, parameters, max_direct_rows > 0)
        leaves = allocate_aligned(n_words * WORD_ROWS, np.int32)
        self._class_weights: dict[int, tuple[Any, ClassWeights]] = {}
        self._state = CpuState(
            pool=pool,
            dataset=dataset,
            parameters=parameters,
            nodes=nodes,
            row_sets=RowSets(
                ranges=allocate_aligned(len(nodes.records), ROW_RANGE),
                word_indices=np.empty(n_rows + 1, np.uint32),
                masks=np.empty(n_rows + 1, np.int64),
                active=allocate_aligned(n_words, np.int64),
                bit_positions=_BIT_POSITIONS,
            ),
            targets=Targets(labels=np.empty(0, np.int32), gradients=np.empty(0), weights=np.empty(0)),
            class_weights=_create_class_weights(0, nodes, 0),
            threads=[
                _create_thread_buffers(dataset, parameters, nodes, sizes, criterion_addresses)
                for _ in range(pool.size)
            ],
            leaves=leaves,
            no_histogram=np.empty((nodes.n_statistics, 0)),
            chunk_results=allocate_aligned(
                (n_rows // statistics.CHUNK_ROWS + 1, statistics.N_CHUNK_RESULTS), np.float64
            ),
            costs=allocate_aligned(len(nodes.batch), np.float64),
            queue=allocate_aligned(len(nodes.batch), np.int64),
            max_direct_rows=max_direct_rows,
            n_passes=_count_passes(nodes),
            accumulator_size=sizes.accumulator,
            is_interleaved=nodes.has_squares,
            separates_classes=nodes.n_classes == 2 and dataset.cells_per_row >= _MIN_SEPARATED_CELLS,
            **{name: kernel.address if kernel else 0 for name, kernel in kernels.items()},
        )
        self.leaves = leaves[:n_rows]
        self.interface = TreeBackend(
            state=address(self._state),
            max_direct_rows=max_direct_rows,
            batch_size=batch_size,
            allows_narrow=kernels["accumulate_packed"] is not None,
            **{name: step.address for name, step in _STEPS.items()},
        )

    def set_gradients(self, gradients: Floats, weights: Floats) -> None:
        """Fit the next tree to ``gradients`` with hessians or sample ``weights``, each of shape (n_rows,)."""
        targets = self._state.targets
        if gradients is not targets.gradients:
            targets.gradients = gradients
        if weights is not targets.weights:
            targets.weights = weights

    def set_labels(
        self, labels: Any, weights: Floats, sequence: int, factors: tuple[float, float] | None
    ) -> None:
        """Fit the next tree to class indices ``labels`` with ``weights``, each of shape (n_rows,).

        ``factors`` is a hint: most weights of class 0, and of the other classes, are those of the last tree
        of the same ``sequence`` times these. Only the other rows are then added to the root's histogram.
        """
        state, targets = self._state, self._state.targets
        if labels is not targets.labels:
            targets.labels = labels
        if weights is not targets.weights:
            targets.weights = weights
        size = 16 * self._max_worker_rows + state.nodes.n_statistics * 8 * state.dataset.n_cells
        is_too_large = (sequence + 1) * size > max(_MAX_KEPT_BYTES, size)
        if factors is None or state.nodes.count_index >= 0 or is_too_large:
            sequence, factors = -1, None
        last_labels, classes = self._class_weights.get(sequence) or (None, None)
        if classes is None:
            n_cells = state.dataset.n_cells * (sequence >= 0)
            classes = _create_class_weights(len(self.leaves), state.nodes, n_cells)
        if classes is not state.class_weights:
            state.class_weights = classes
        if labels is not last_labels:
            self._class_weights[sequence] = labels, classes
            classes.packed.fill(0)
            classes.factors[:] = 1, 1, 0
        elif factors is not None:
            first, other = classes.factors.item(0) * factors[0], classes.factors.item(1) * factors[1]
            if 1e-30 < first < 1e30 and 0.25 < other / first < 4:
                classes.factors[0], classes.factors[1] = first, other
            else:
                classes.factors[:] = 1, 1, 0


def _select_kernels(
    dataset: Dataset, parameters: TreeParameters, nodes: NodeTable, has_direct: bool
) -> dict[str, Any]:
    """Return the kernels that `CpuState` holds by address, or None for those that this fit never calls."""
    stride, is_narrow = 4 if nodes.has_squares else 1, not (nodes.n_classes or dataset.bins.is_exact)
    is_refined = dataset.is_mixed.any() and not parameters.is_random
    has_categories = dataset.is_categorical.any()
    measure_gradients = statistics.measure_squares if nodes.has_squares else statistics.measure_gradients
    quantize_rows = statistics.quantize_classes if nodes.n_classes else statistics.quantize_gradients
    candidates = {
        "quantize_rows": (True, quantize_rows),
        "measure_chunk": (True, statistics.measure_classes if nodes.n_classes else measure_gradients),
        "finish_group": (True, histogram.finish_interleaved if nodes.has_squares else histogram.finish_group),
        "accumulate_words": (True, accumulation.ACCUMULATE_WORDS[stride, dataset.rows.bits]),
        "accumulate_bytes": (has_direct, accumulation.ACCUMULATE_WORDS[stride, 8]),
        "accumulate_columns": (is_narrow and dataset.rows.row_stride > 1, accumulation.accumulate_columns),
        "accumulate_entries": (len(dataset.rows.entry_starts), accumulation.ACCUMULATE_ENTRIES[stride]),
        "accumulate_packed": (is_narrow, histogram.accumulate_packed),
        "select_categories": (has_categories, partition.select_categories),
        "search_categories": (has_categories, search_categories),
        "arrange_features": (has_direct, direct.arrange_features),
        "recode_group": (has_direct, direct.recode_group),
        "rank_values": (has_direct and is_refined, direct.rank_values),
        "draw_thresholds": (parameters.is_random, direct.draw_thresholds),
        "search_random": (parameters.is_random, splits.search_random),
        "refine_group": (is_refined, refinement.refine_group),
        "find_bin_extremum": (is_refined, refinement.find_bin_extremum),
    }
    return {name: kernel if is_needed else None for name, (is_needed, kernel) in candidates.items()}


class _BufferSizes(NamedTuple):
    """The sizes of a thread's buffers that depend on the dataset's bins."""

    n_direct_groups: int
    n_positions: int  # in any group
    accumulator: int  # the cells of one statistic
    bin_rows: int  # the most in a bin that may be searched


def _compute_buffer_sizes(dataset: Dataset, parameters: TreeParameters, has_direct: bool) -> _BufferSizes:
    """Return sizes that suffice for every node. ``has_direct`` is whether any is searched directly."""
    groups, n_dense_groups = dataset.layout.groups, dataset.rows.n_dense_groups
    n_direct_groups = (-(-parameters.max_features // WIDTH) + 1) * has_direct
    n_positions = max(int(dataset.bins.n_bins.max()), direct.MAX_ROWS_RANKED_BY_VALUE) + 1
    dense_cells = (
        min(max(n_dense_groups, n_direct_groups), histogram_tasks.PANEL_GROUPS) * WIDTH * n_positions
    )
    sparse_cells = (
        dataset.n_cells - int(groups["offset"][n_dense_groups]) if n_dense_groups < len(groups) else 0
    )
    # An odd number of cache lines keeps the statistics from competing for the same cache sets.
    accumulator = max(dense_cells, sparse_cells) | WIDTH
    return _BufferSizes(n_direct_groups, n_positions, accumulator, int(dataset.bin_sizes.max(initial=0)))


def _count_passes(nodes: NodeTable) -> int:
    """Return how many addends a row adds: one for each statistic, except that the classes share one."""
    return nodes.n_statistics - max(nodes.n_classes - 1, 0)


def _create_class_weights(n_rows: int, nodes: NodeTable, n_cells: int) -> ClassWeights:
    """Allocate a sequence's state. With ``n_cells`` of 0, the root's histogram is not kept."""
    n_words = -(-n_rows // WORD_ROWS)
    return ClassWeights(
        packed=allocate_aligned((2, n_words * WORD_ROWS), np.float64),
        label_mask=2 ** (nodes.n_classes - 1).bit_length() - 1,
        changed=allocate_aligned(n_words, np.int64),
        by_class=allocate_aligned((4, n_words), np.int64),
        factors=np.array([1.0, 1.0, 0.0]),
        counters=np.zeros(2, np.int64),
        root_histogram=allocate_aligned((nodes.n_statistics * (n_cells > 0), n_cells), np.float64),
    )


def _create_thread_buffers(
    dataset: Dataset,
    parameters: TreeParameters,
    nodes: NodeTable,
    sizes: _BufferSizes,
    criterion_addresses: Ints,
) -> ThreadBuffers:
    """Allocate one thread's memory for all the trees of a fit."""
    n_statistics = nodes.n_statistics
    n_words = -(-dataset.n_rows // WORD_ROWS)
    n_features = len(dataset.is_mixed)
    n_direct_groups, n_positions, accumulator_size, bin_size = sizes
    shift = int(dataset.columns.shifts.max())
    block_size = (max(BLOCK_ROWS, bin_size) // WORD_ROWS + 3) * WORD_ROWS + WIDTH
    n_groups = max(len(dataset.layout.groups), n_direct_groups)
    chunk_size = max(bin_size // refinement.MAX_CHUNKS + WIDTH, refinement.MAX_UNCHUNKED_ROWS) + 4 * WIDTH
    pass_statistics = allocate_aligned((_count_passes(nodes), block_size), np.int64)
    pass_statistics[:] = np.arange(n_statistics)[-len(pass_statistics) :, None]
    state = allocate_aligned(1, THREAD_STATE)
    words = allocate_aligned(4 * accumulation.WORD_STRIDE, np.int64)
    state["column_feature"] = -1
    dataset_order = dataset.layout.features.ravel()
    return ThreadBuffers(
        state=state,
        block=RowBlock(
            rows=allocate_aligned(block_size, np.uint32),
            values=allocate_aligned((2, block_size), np.float64),
            addends=allocate_aligned((4, block_size), np.int64),
            statistics=pass_statistics,
            totals=allocate_aligned(n_statistics + 1, np.int64),
        ),
        searcher=create_searcher(parameters, nodes, n_positions, criterion_addresses),
        candidates=create_candidates(n_groups, n_statistics),
        job_totals=allocate_aligned((3, n_statistics), np.float64),
        accumulators=allocate_aligned((n_statistics + 1) * accumulator_size, np.int64),
        accumulated_totals=allocate_aligned(n_statistics + 1, np.int64),
        staging=allocate_aligned(4 * (BLOCK_ROWS + 2 * WORD_ROWS), np.int64),
        column=allocate_aligned(n_words * WORD_ROWS * (len(dataset.columns.dense) < n_features), np.uint8),
        spare_word_indices=allocate_aligned(n_words + 1, np.uint32),
        spare_masks=allocate_aligned(n_words + 1, np.int64),
        feature_order=dataset_order[dataset_order >= 0],
        feature_stamps=allocate_aligned(n_features, np.int64),
        layout=GroupLayout(
            groups=allocate_aligned(n_direct_groups, GROUP),
            features=allocate_aligned((n_direct_groups, WIDTH), np.int64),
            n_groups=allocate_aligned(1, np.int64),
        ),
        histogram=allocate_aligned(
            (n_statistics, (FIRST_CELL + n_direct_groups * WIDTH * n_positions) | WIDTH), np.float64
        ),
        words=words,
        word_bytes=words.view(np.uint8),
        ranks=allocate_aligned((n_direct_groups, WIDTH * (MAX_RANKED_ROWS + WIDTH)), np.uint8),
        thresholds=allocate_aligned((n_groups, WIDTH), np.float64),
        upper_limits=allocate_aligned((n_direct_groups, WIDTH), np.float64),
        keys=allocate_aligned(WIDTH * (MAX_RANKED_ROWS + 1), np.float64),
        node_bitset=allocate_aligned(n_words, np.int64),
        value_ranks=allocate_aligned(block_size, np.int32),
        flagged=allocate_aligned((2, WIDTH * n_positions), np.int32),
        lane_levels=allocate_aligned(WIDTH, np.float64),
        coarse_table=allocate_aligned((n_statistics, chunk_size), np.float64),
        fine_table=allocate_aligned((n_statistics, chunk_size), np.float64),
        fine_gains=allocate_aligned(chunk_size, np.float64),
        sort_buffers=create_sort_buffers(min(bin_size << shift, dataset.n_rows) + WORD_ROWS),
    )
