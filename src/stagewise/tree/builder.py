"""The Python interface to the grower: it allocates memory once, and grows one tree for each call."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stagewise.data.dataset import Dataset
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.tree import NODE as FITTED_NODE
from stagewise.model.tree import FittedTree
from stagewise.runtime.kernel import kernel
from stagewise.runtime.simd import WIDTH
from stagewise.runtime.span import Ints, allocate_aligned
from stagewise.runtime.struct import Struct
from stagewise.runtime.thread_pool import ThreadPool, run_tasks
from stagewise.runtime.threads import run_interruptibly
from stagewise.tree.backend import NodeReducer
from stagewise.tree.cpu.backend import CpuBackend, find_max_direct_rows
from stagewise.tree.export import N_CATEGORY_SETS, TreeOutput
from stagewise.tree.grower import Grower, grow_tree
from stagewise.tree.nodes import N_MAGNITUDES, NODE, NodeTable
from stagewise.tree.parameters import TreeParameters

_NO_SETS = np.empty((0, 4), np.uint64)
_MAX_BLOCK_VALUES = 2**22  # in one allocation for fitted trees
_MAX_POOL_BYTES = 2**28  # past this, waiting nodes release their histograms
_MAX_UNINTERRUPTED_CELLS = 3e8  # a tree that may add more could keep Ctrl-C waiting


class TreeBuilder:
    """Grows trees on one dataset. Load the targets into ``backend``, then call `grow`.

    Parameters
    ----------
    n_classes : int
        0 to fit gradients.
    is_bootstrap : bool
        Whether each weight is a number of copies of its row.
    """

    def __init__(
        self,
        dataset: Dataset,
        parameters: TreeParameters,
        parallel: ParallelContext,
        n_classes: int,
        is_bootstrap: bool,
    ) -> None:
        n_rows, communicator = parallel.total(dataset.n_rows), parallel.communicator
        has_squares, is_counted = not n_classes and dataset.bins.is_exact, parameters.min_samples_leaf > 1
        n_statistics = (n_classes or 2 + has_squares) + is_counted
        max_leaves = min(2 ** min(parameters.max_depth, 32), parameters.max_leaves or n_rows, n_rows)
        n_cells = dataset.n_cells | WIDTH  # an odd number of cache lines
        histogram_bytes = 8 * n_statistics * n_cells
        # A batch gives each thread a few nodes that fit in its cache or, between workers, saves round trips.
        nodes_per_thread = 1 if parallel.pool.size == 1 else int(np.clip(2**19 // histogram_bytes, 2, 16))
        batch_size = 64 if communicator else parallel.pool.size * nodes_per_thread
        batch_size = max(min(batch_size, max_leaves // 4, _MAX_POOL_BYTES // (4 * histogram_bytes)), 1)
        batch_size = 1 if parameters.max_leaves else batch_size
        n_waiting = min(
            parameters.max_leaves or batch_size * parameters.max_depth,
            max_leaves // 4,
            _MAX_POOL_BYTES // (2 * histogram_bytes),
            4096,
        )
        n_histograms = 2 * batch_size + n_waiting + 1 if parameters.max_depth > 1 else 1
        n_nodes, n_sets = 2 * max_leaves, 2 * max_leaves if dataset.is_categorical.any() else 0
        nodes = NodeTable(
            records=allocate_aligned(n_nodes, NODE),
            sums=allocate_aligned((n_nodes, n_statistics), np.float64),
            left_sums=allocate_aligned((n_nodes, n_statistics), np.float64),
            magnitudes=allocate_aligned((n_nodes, N_MAGNITUDES), np.float64),
            category_sets=allocate_aligned((n_sets, 8), np.int64),
            batch=allocate_aligned(2 * batch_size + 1, np.int64),
            histograms=allocate_aligned((n_histograms * n_statistics, n_cells), np.float64),
            n_classes=n_classes,
            n_statistics=n_statistics,
            count_index=n_statistics - 1 if is_counted else -1,
            has_squares=has_squares,
            is_bootstrap=is_bootstrap,
            weight_factors=np.ones(max(n_statistics, 2) + 1),
        )
        # Other workers need a node's histogram, so none can search its own rows directly.
        max_direct_rows = 0 if communicator else find_max_direct_rows(dataset, parameters, n_statistics)
        self.backend = CpuBackend(
            dataset,
            parameters,
            nodes,
            parallel.pool,
            max_direct_rows,
            batch_size,
            parallel.total(dataset.n_rows, max),
        )
        cancelled = allocate_aligned(1, np.int64)
        self._reducer = communicator and NodeReducer(communicator, nodes, cancelled)
        self._output = TreeOutput(
            bins=dataset.bins,
            order=np.empty(n_nodes, np.int64),
            nodes=np.empty(0, FITTED_NODE),
            values=np.empty((0, n_classes or 1)),
            category_sets=np.empty((n_sets, 4), np.int64),
            counters=allocate_aligned(2, np.int64),
        )
        self.grower = Grower(
            parameters=parameters,
            nodes=nodes,
            backend=self.backend.interface,
            reducer=self._reducer.address if self._reducer else 0,
            output=self._output,
            unsearched=allocate_aligned(2 * batch_size + 2, np.int64),
            splittable=allocate_aligned(n_nodes, np.int64),
            free_histograms=allocate_aligned(n_histograms + 1, np.int64),
            cancelled=cancelled,
        )
        n_cells_added = (
            n_rows * (dataset.cells_per_row + 20) * min(parameters.max_depth, 30) * (1 + n_statistics / 4)
        )
        self.is_slow = not communicator and n_cells_added > _MAX_UNINTERRUPTED_CELLS
        self._max_nodes, self._has_sets, self._n_stored, self._capacity = n_nodes, bool(n_sets), 0, 0
        self._grow_tree = grow_tree.entry_point

    def grow(self, seed: int) -> FittedTree:
        """Return a tree. Each row's leaf is then in ``backend.leaves``."""
        self.reserve_output()
        if self.is_slow:
            return self.take_tree(run_interruptibly(partial(self._grow_tree, self.grower, seed), self.cancel))
        n_nodes = self._grow_tree(self.grower, seed)
        if self._reducer:
            self._reducer.raise_error()
        return self.take_tree(n_nodes)

    def cancel(self) -> None:
        """From another thread, end the growth at the next batch of nodes."""
        self.grower.cancelled[0] = True

    def reserve_output(self) -> None:
        """Reserve storage for a tree of the largest size. Trees share blocks, so that none is copied."""
        if self._n_stored + self._max_nodes > self._capacity:
            output, width = self._output, self._output.values.shape[1]
            n_spare = min(max(2 * self._capacity, 256), _MAX_BLOCK_VALUES // (width + 8))
            self._capacity = self._max_nodes + n_spare
            output.nodes = np.empty(self._capacity, FITTED_NODE)
            output.values = np.empty((self._capacity, width))
            self._n_stored = output.counters[:] = 0

    def take_tree(self, n_nodes: int) -> FittedTree:
        """Return the tree that `grow_tree` has just written."""
        output, start = self._output, self._n_stored
        self._n_stored = stop = start + n_nodes
        sets = _NO_SETS
        if self._has_sets:
            sets = output.category_sets[: output.counters[N_CATEGORY_SETS]].astype(np.uint64)
        return FittedTree(output.nodes[start:stop], output.values[start:stop], sets)


class _Batch(Struct):
    """The arguments of `_grow_task`, with one grower and one seed for each tree."""

    growers: list[Grower]
    seeds: Ints  # replaced by the trees' numbers of nodes


@kernel
def _grow_task(batch: _Batch, _: int, index: int, thread: int) -> None:
    batch.seeds[index] = grow_tree(batch.growers[index], batch.seeds[index])


class MultiOutputBuilder:
    """Grows one tree on each thread. The trees share no sums, so that is faster than sharing each tree."""

    def __init__(self, builders: list[TreeBuilder], pool: ThreadPool) -> None:
        self.builders, self._pool = builders, pool
        growers = [builder.grower for builder in builders]
        self._batch = _Batch(growers=growers, seeds=np.zeros(len(builders), np.int64))

    def grow(self, seeds: Sequence[int]) -> list[FittedTree]:
        """Return a tree from each of the first ``len(seeds)`` builders, whose targets must be loaded."""
        builders, results = self.builders[: len(seeds)], self._batch.seeds
        for index, builder in enumerate(builders):
            results[index] = seeds[index]
            builder.reserve_output()
        work = partial(run_tasks, self._pool, _grow_task, self._batch, len(seeds))
        if builders[0].is_slow and _grow_task.address:  # compiled here, where an interrupt can be raised
            run_interruptibly(work, self._cancel)
        else:
            work()
        return [
            builder.take_tree(n_nodes) for builder, n_nodes in zip(builders, results.tolist(), strict=False)
        ]

    def _cancel(self) -> None:
        for builder in self.builders:
            builder.cancel()
