"""Prediction with any number of trees."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stagewise.data.matrix import Matrix
from stagewise.model.predictor import kernels
from stagewise.model.predictor.intrinsics import BLOCK_ROWS, ROW_ALIGNMENT
from stagewise.model.predictor.layout import (
    DEPTH,
    FIRST_SET,
    FIRST_SPLIT,
    ROOT,
    TREE_FIELD_COUNT,
    NodeLayout,
    build_layouts,
    pack_row_layout,
)
from stagewise.model.tree import NODE, FittedTree
from stagewise.runtime.cache import DiskCache
from stagewise.runtime.threads import map_threads

_MIN_THREAD_COST = 1 << 22  # about half a millisecond of work, several times the cost of starting a thread
_MIN_BLOCK_ROWS = 16  # fewer rows are faster one by one than padded to a block
_MAX_TILE_SIZE = 1 << 18
_MAX_MEDIAN_LEAVES = 1 << 17
_MAX_STAGED_LEAVES = 1 << 22
_MAX_STAGED_TREES = 32  # a stage of more trees is faster with its own `TreePredictor`

_NO_OUTPUTS, _NO_COLUMNS, _NO_LEAVES = np.empty((0, 1)), np.empty(0, np.int32), np.empty((0, 1), np.int32)
_NO_LEAF_TABLES = np.empty(0), _NO_COLUMNS, _NO_COLUMNS
_SET_PADDING = np.zeros((1, 4), np.uint64)  # a set is loaded as a whole register, which may be twice its size


class _ScalarFallback:
    """Sends small jobs to `kernels.predict_rows` while `kernels.predict_batch` would have to be compiled.

    A cost is a number of rows times tree levels. Both kernels give the same scores, bit for bit.
    """

    max_job_cost = 2_000_000
    remaining_cost = 1_000_000_000  # takes about as long as compiling, which then pays off

    @cached_property
    def is_enabled(self) -> bool:
        """Whether the fallback applies. The disk cache is checked once per process."""
        return not DiskCache(cast(Any, kernels.predict_batch).py_func).has_entries()

    def disable(self) -> None:
        """Use `kernels.predict_batch` for all later jobs."""
        self.is_enabled = False

    def try_reserve(self, job_cost: int, chunk_cost: int) -> bool:
        """Return whether a chunk of a job should use the scalar kernel, and if so count its cost."""
        self.remaining_cost -= chunk_cost
        if job_cost > self.max_job_cost or self.remaining_cost < 0:
            self.disable()
        return self.is_enabled


scalar_fallback = _ScalarFallback()


class TreePredictor:
    """Consecutive trees in the kernels' layouts, with the `outputs` and score `columns` of their nodes."""

    def __init__(
        self,
        nodes: NDArray[Any],
        sets: NDArray[np.uint64],
        starts: NDArray[np.int64],
        outputs: NDArray[np.float64] = _NO_OUTPUTS,
        columns: NDArray[np.int32] = _NO_COLUMNS,
    ) -> None:
        self.layout, self._simd_layout, self._thresholds = build_layouts(nodes, sets, starts)
        self.n_features, self.n_trees = len(self.layout.tile_rows) - 1, len(starts) - 1
        self.outputs, self.columns = outputs, columns
        self._last_workspace: dict[tuple[int, ...], tuple[NDArray[Any], ...]] = {}
        tile_row_count, split_count = len(self.layout.features), len(self._simd_layout.split_nodes)
        register_count = _MAX_TILE_SIZE // (ROW_ALIGNMENT * (tile_row_count + 1)) + 1
        self.block_rows = min(BLOCK_ROWS, ROW_ALIGNMENT * register_count)
        leaf_nodes = self._simd_layout.leaf_nodes[: split_count + self.n_trees]
        self._needs_scalar_traversal = bool((self.layout.nodes["left"][leaf_nodes] != leaf_nodes).any())
        tree_cost = 32 if self._needs_scalar_traversal else 1
        self._row_cost = 4 * tile_row_count + self.n_trees * tree_cost + split_count // 32

    @cached_property
    def row_layout(self) -> NDArray[np.int64] | None:
        """The trees for `kernels.predict_row`, or None if it does not support them."""
        if len(self.layout.sets) > len(_SET_PADDING) or self.outputs.shape[1] > 1 or not self.n_trees:
            return None
        return pack_row_layout(self.layout, self.outputs, self.columns)

    @cached_property
    def _thresholds_by_itemsize(self) -> dict[int, tuple[NDArray[np.float32], NDArray[np.float64] | None]]:
        """The `thresholds` and `float64_thresholds` of `kernels.predict_batch`, for each float type of X."""
        with np.errstate(over="ignore", under="ignore"):
            nearest = self._thresholds.astype(np.float32)
            # Rounded down, so that a float32 value compares as it would in float64.
            lower = np.where(nearest > self._thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        return {4: (lower, None), 8: (nearest, self._thresholds)}

    @cached_property
    def _leaf_tables(self) -> tuple[NDArray[Any], ...]:
        """The `leaf_values`, `leaf_columns` and `tree_columns` of `kernels.predict_batch`, if they apply."""
        if self.outputs.shape[1] > 1 or self._needs_scalar_traversal or not self.n_trees:
            return _NO_LEAF_TABLES
        leaf_nodes, bounds = self._simd_layout.leaf_nodes, self.layout.trees[:, FIRST_SPLIT]
        columns, bounds = self.columns.take(leaf_nodes), bounds + np.arange(len(bounds))
        low, high = (bound.reduceat(columns, bounds)[:-1] for bound in (np.minimum, np.maximum))
        return self.outputs[:, 0].take(leaf_nodes), columns, np.where(low == high, low, np.int32(-1))

    def add_scores(
        self, X: Matrix, scores: NDArray[np.float64], n_threads: int, check_finite: bool = False
    ) -> bool:
        """Add the outputs of each row's leaves to `scores`. Return False if `check_finite` fails."""
        n_rows, n_features = X.shape
        if n_rows < _MIN_BLOCK_ROWS and n_features >= (self.n_features or 1) and isinstance(X, np.ndarray):
            if self.row_layout is not None:
                return kernels.predict_packed_rows(X, self.row_layout, scores)
            nodes, sets, trees = self.layout[:3]
            kernels.predict_rows(X, nodes, sets, trees, self.outputs, self.columns, scores)
            return not (check_finite and np.isinf(X).any())
        targets = *self._leaf_tables, scores, _NO_LEAVES
        predict_chunk = partial(self._predict_batch, X, targets, check_finite)
        return all(self.map_chunks(predict_chunk, n_rows, n_threads, n_features if check_finite else 0))

    def find_leaves(self, X: Matrix, start: int, stop: int) -> NDArray[np.int32]:
        """Return the leaves of ``X[start:stop]``, shape (n_trees, n_rows)."""
        leaf_indices = np.empty((self.n_trees, stop - start), np.int32)
        self._predict_batch(X, (*_NO_LEAF_TABLES, _NO_OUTPUTS, leaf_indices), False, start, stop)
        return leaf_indices

    def _predict_batch(self, X: Matrix, targets: Any, check_finite: bool, start: int, stop: int) -> bool:
        n_rows, n_features = X.shape
        if n_features < self.n_features:
            raise ValueError(f"X has {n_features} features, but the trees need {self.n_features}.")
        scores, leaf_indices = targets[-2:]
        if scalar_fallback.is_enabled and isinstance(X, np.ndarray) and n_features:
            row_cost = self.n_trees * max(int(self.layout.trees[:, DEPTH].max()), 1) + self.n_features
            if scalar_fallback.try_reserve(n_rows * row_cost, (stop - start) * row_cost):
                self._predict_scalar(X[start:stop], scores[start:stop], leaf_indices)
                return not (check_finite and np.isinf(X[start:stop]).any())
        if isinstance(X, np.ndarray):
            data, indices, indptr = X.ravel("A"), None, None
            strides = (1, n_rows) if X.flags.f_contiguous else (n_features, 1)
        else:
            data, indices, indptr = X.data, X.indices, X.indptr
            strides = (0, 0)
        rows = start, stop, min(self.block_rows, ROW_ALIGNMENT * ((stop - start) // ROW_ALIGNMENT + 1))
        thresholds = self._thresholds_by_itemsize[data.itemsize]
        source: Any = data, strides, indices, indptr, rows, n_features if check_finite else 0
        trees: Any = self.layout.sets.view(np.uint32).ravel(), *self.layout, *self._simd_layout, *thresholds
        sum_count = scores.shape[1] if len(targets[0]) else 0
        # Allocation would slow a small batch, so the last workspace is reused. `pop` gives it to one thread.
        key = data.itemsize, rows[2], sum_count, indices is None
        if (workspace := self._last_workspace.pop(key, None)) is None:
            bin_row_count = self._simd_layout.set_row_count + 2 * len(self._simd_layout.tables)
            workspace = kernels.allocate_workspace(
                data.dtype, rows[2], len(self.layout.features), bin_row_count, sum_count
            )
        is_finite = kernels.predict_batch(
            *source, *trees, *(self.outputs, self.columns, *targets, *workspace)
        )
        self._last_workspace = {key: workspace}
        return is_finite

    def _predict_scalar(self, X: NDArray[Any], scores: NDArray[np.float64], leaf_indices: Any) -> None:
        """Do the work of `kernels.predict_batch` with one specialisation of `kernels.predict_rows`."""
        X = np.ascontiguousarray(X[:, : self.n_features or 1], np.float64)
        nodes, sets, trees = self.layout[:3]
        if not len(leaf_indices):
            kernels.predict_rows(X, nodes, sets, trees, self.outputs, self.columns, scores)
            return
        # Each tree adds the index of its leaf to a score of its own.
        node_indices = np.arange(len(nodes), dtype=np.float64).reshape(-1, 1)
        tree_indices = np.arange(self.n_trees, dtype=np.int32).repeat(np.diff(trees[:, ROOT]))
        scores = np.zeros((len(X), self.n_trees))
        kernels.predict_rows(X, nodes, sets, trees, node_indices, tree_indices, scores)
        leaf_indices[:] = scores.T

    def map_chunks[Result](
        self, job: Callable[[int, int], Result], n_rows: int, n_threads: int, extra_row_cost: int = 0
    ) -> list[Result]:
        """Return ``job(start, stop)`` for one chunk of rows per thread. Small inputs use fewer threads."""
        count = max(min(n_threads, n_rows * (self._row_cost + extra_row_cost) // _MIN_THREAD_COST), 1)
        return map_threads(lambda i: job(n_rows * i // count, n_rows * (i + 1) // count), range(count), count)


class Forest:
    """Trees and what their leaves add to a row's scores.

    A row that ends in node ``j`` does ``scores[row, columns[j] : columns[j] + width] += outputs[j]``.
    Results are the same, bit for bit, for any thread count, batch of rows and layout of X.

    Parameters
    ----------
    trees : sequence of FittedTree
    outputs : array of shape (total_nodes, width)
    columns : array of shape (total_nodes,)
        Both follow the trees' nodes, concatenated.
    """

    def __init__(
        self, trees: Sequence[FittedTree], outputs: NDArray[np.float64], columns: NDArray[np.int32]
    ) -> None:
        # np.concatenate would compare the record types of every pair, which costs more than the copy.
        self._nodes = np.frombuffer(bytearray().join(tree.nodes.tobytes() for tree in trees), NODE)
        self._sets = np.concatenate(
            [*(tree.category_sets for tree in trees if len(tree.category_sets)), _SET_PADDING]
        )
        self._starts = np.zeros((len(trees) + 1, TREE_FIELD_COUNT), np.int64)
        self._starts[1:, ROOT] = np.cumsum([len(tree.nodes) for tree in trees])
        self._starts[1:, FIRST_SET] = np.cumsum([len(tree.category_sets) for tree in trees])
        self._outputs = np.require(outputs, np.float64, ["C", "A", "W"])
        self._columns = np.require(columns, np.int32, ["C", "A", "W"])
        if not len(self._nodes) == len(outputs) == len(columns) or self._columns.min(initial=0) < 0:
            raise ValueError(
                f"Each of the {len(self._nodes)} nodes needs an output and a column of 0 or more."
            )
        self.n_outputs = int(self._columns.max(initial=0)) + outputs.shape[1]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("predictor", "_ranking")}

    def add_scores(
        self,
        X: Matrix,
        scores: NDArray[np.float64],
        first: int = 0,
        last: int | None = None,
        n_threads: int = 1,
    ) -> None:
        """Add the outputs of ``trees[first:last]`` to `scores`, shape (n_rows, n_outputs), in place."""
        self._check_shapes(X, scores)
        predictor = self.predictor if not first and last is None else self._slice_trees(first, last)
        predictor.add_scores(X, scores, n_threads)

    def add_checked_scores(self, X: NDArray[Any], scores: NDArray[np.float64], n_threads: int) -> bool:
        """Call `add_scores` on a dense X that may hold infinities. If it does, return False."""
        self._check_shapes(X, scores)
        return self.predictor.add_scores(X, scores, n_threads, check_finite=True)

    def add_staged_scores(
        self, X: Matrix, scores: NDArray[np.float64], ends: Sequence[int], n_threads: int = 1
    ) -> Iterator[NDArray[np.float64]]:
        """Add the trees up to each of the increasing indices `ends`, and yield `scores` after each.

        Short stages take their leaves from a batch of trees, so that X is not read again for each.
        """
        self._check_shapes(X, scores)
        first = low = high = 0
        n_rows = X.shape[0]
        max_trees = _MAX_STAGED_LEAVES // max(n_rows, 1)
        for last in ends:
            if last > high and last - first <= min(_MAX_STAGED_TREES, max_trees // 2):
                low, high = first, min(first + max_trees, ends[-1])
                predictor = self._slice_trees(low, high)
                leaf_indices = predictor.find_leaves(X, 0, n_rows)
            if first < last <= high:
                kernels.add_leaf_outputs(
                    scores, leaf_indices[first - low : last - low], predictor.outputs, predictor.columns
                )
            else:
                self.add_scores(X, scores, first, last, n_threads)
            yield scores
            first = last

    def compute_weighted_median(
        self, X: Matrix, weights: NDArray[np.float64], last: int | None = None, n_threads: int = 1
    ) -> NDArray[np.float64]:
        """Return each row's weighted median of the outputs of ``trees[:last]``, as AdaBoost.R2 predicts.

        That is the lowest output at which the running sum of the `weights` reaches half of their total.
        """
        predictor = self._slice_trees(0, last)
        if not 0 < predictor.n_trees <= len(weights):
            raise ValueError(
                f"A median needs trees and a weight for each, got {predictor.n_trees} and {len(weights)}."
            )
        ranks, values, tree_indices = self._ranking
        # Clipping covers the trees past `last`, which no row reaches and which may have no weight.
        weight_by_rank = np.asarray(weights, np.float64).take(tree_indices, mode="clip")
        medians = np.empty(X.shape[0])
        chunk = ROW_ALIGNMENT * max(
            _MAX_MEDIAN_LEAVES // (ROW_ALIGNMENT * predictor.n_trees), predictor.block_rows // ROW_ALIGNMENT
        )

        def compute_chunk(start: int, stop: int) -> None:
            for low in range(start, stop, chunk):
                high = min(low + chunk, stop)
                # NumPy sorts plain integers with vector instructions, many times faster than it argsorts.
                row_ranks = kernels.rank_leaves(predictor.find_leaves(X, low, high), ranks)
                row_ranks.sort()
                kernels.select_medians(row_ranks, weight_by_rank, values, medians[low:high])

        predictor.map_chunks(compute_chunk, len(medians), n_threads)
        return medians

    def get_node_arrays(
        self,
    ) -> tuple[NodeLayout, NDArray[np.float64], NDArray[np.float64], NDArray[np.int32]]:
        """Return the trees' layout, and each node's cover, output and column."""
        return self.predictor.layout, self._nodes["cover"].copy(), self._outputs, self._columns

    def _check_shapes(self, X: Matrix, scores: NDArray[np.float64]) -> None:
        if len(scores) != X.shape[0] or scores.shape[1] < self.n_outputs:
            raise ValueError(f"scores has shape {scores.shape}, but needs ({X.shape[0]}, {self.n_outputs}).")

    @cached_property
    def predictor(self) -> TreePredictor:
        """The predictor of all the trees."""
        return TreePredictor(self._nodes, self._sets, self._starts, self._outputs, self._columns)

    @cached_property
    def _ranking(self) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.intp]]:
        """Each node's rank by its output; then the output and the tree of each rank."""
        order = np.argsort(self._outputs[:, 0], kind="stable")
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        return ranks, self._outputs[order, 0], np.searchsorted(self._starts[1:, ROOT], order, side="right")

    def _slice_trees(self, first: int, last: int | None) -> TreePredictor:
        """Return a predictor for ``trees[first:last]``, which reads only their columns."""
        if first == 0 and (last is None or last >= len(self)):
            return self.predictor
        first, last, _ = slice(first, last).indices(len(self))
        starts = self._starts[first : max(first, last) + 1]
        nodes = slice(starts[0, ROOT], starts[-1, ROOT])
        return TreePredictor(
            self._nodes[nodes], self._sets, starts, self._outputs[nodes], self._columns[nodes]
        )


def find_leaves(tree: FittedTree, X: Matrix) -> NDArray[np.int32]:
    """Return the index of each row's leaf in `tree`, shape (n_rows,)."""
    return make_leaf_finder(tree)(X)


def make_leaf_finder(tree: FittedTree) -> Callable[[Matrix], NDArray[np.int32]]:
    """Return `find_leaves` for one `tree`, whose layouts are built only once."""
    starts = np.zeros((2, TREE_FIELD_COUNT), np.int64)
    starts[1, ROOT] = len(tree.nodes)
    predictor = TreePredictor(tree.nodes, np.concatenate([tree.category_sets, _SET_PADDING]), starts)
    return lambda X: predictor.find_leaves(X, 0, X.shape[0])[0]
