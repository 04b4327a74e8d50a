"""The SHAP values of a forest: prepares its trees, and divides the rows among threads."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from stagewise.analysis.shap_groups import LeafGroups, group_leaves
from stagewise.analysis.shap_patterns import MAX_PATTERN_ROWS, add_pattern_values
from stagewise.analysis.shap_traversal import BLOCK_ROWS, Rows, Trees, allocate_path, traverse_trees
from stagewise.data.matrix import Matrix
from stagewise.model.predictor.forest import Forest
from stagewise.model.predictor.layout import ROOT
from stagewise.runtime.cache import jit
from stagewise.runtime.simd import WIDTH
from stagewise.runtime.span import Floats, allocate_aligned
from stagewise.runtime.threads import map_threads

_TASK_ROWS = 8 * BLOCK_ROWS
_MIN_PATTERN_ROWS = 2048  # fewer rows share too few patterns
_MIN_PATTERN_NODES = 400  # per feature; fewer do not repay sorting the feature's values
_MAX_KEY_COUNT = 20_000  # larger groups save lookups, but have more patterns to traverse
_MAX_TILE_VALUES = 1 << 20  # bounds each thread's memory


class TreeExplainer:
    """Computes the SHAP values of a `Forest` whose trees add to ``score_count`` scores.

    Attributes
    ----------
    base_values : array of shape (score_count,)
        The trees' mean outputs, weighted by cover.
    """

    def __init__(self, forest: Forest, score_count: int) -> None:
        layout, covers, outputs, columns = forest.get_node_arrays()
        roots, self._features = layout.trees[:-1, ROOT].copy(), layout.features
        self.base_values = np.zeros(score_count)
        fractions, feature_counts, is_active = _compute_node_statistics(
            layout.nodes, covers, outputs, columns, self.base_values
        )
        point_counts = (np.maximum.reduceat(feature_counts, roots) + 1) // 2
        points, weights = np.zeros((2, point_counts.max() + 1, point_counts.max()))
        for count in np.unique(point_counts[point_counts > 0]):
            points[count, :count], weights[count, :count] = _compute_quadrature_rule(count)
        self._is_active = is_active.view(np.uint8)
        self._max_pattern_rows = min(MAX_PATTERN_ROWS, _MAX_TILE_VALUES // max(len(self._features), 1))
        self._level_count = int(layout.nodes["depth"].max()) + 1
        self._trees = Trees(
            nodes=layout.nodes,
            category_sets=layout.sets,
            outputs=np.ascontiguousarray(outputs),
            columns=columns,
            fractions=fractions,
            roots=roots,
            point_counts=point_counts,
            points=points,
            weights=weights,
        )

    def add_values(self, X: Matrix, score_indices: Sequence[int], values: Floats, n_threads: int) -> None:
        """Add to ``values``, shape (n_rows, n_features, len(score_indices))."""
        groups = self._group_leaves(X, score_indices)
        if groups:  # the more rows a task has, the more of them share a pattern
            task_count = n_threads * -(-X.shape[0] // (n_threads * self._max_pattern_rows))
            task_rows = max(-(-X.shape[0] // task_count), _MIN_PATTERN_ROWS // 2)
        else:  # a task of many blocks saves calls from Python, but there must be one for each thread
            task_rows = min(_TASK_ROWS, BLOCK_ROWS * (X.shape[0] // (4 * n_threads * BLOCK_ROWS) + 1))

        def explain_rows(start: int) -> None:
            block = X[start : start + task_rows][:, self._features]
            block = block if isinstance(block, np.ndarray) else block.toarray()
            row_count, path = len(block), allocate_path(self._level_count, self._trees.points.shape[1])
            padded_count = row_count + -row_count % WIDTH
            tile, block_values = allocate_aligned((2, len(self._features), padded_count), np.float64)
            tile[:, :row_count], rows = block.T, Rows(tile=tile, values=block_values)
            for index, score in enumerate(score_indices):
                block_values.fill(0)
                if groups:
                    add_pattern_values(self._trees, groups[index], path, rows, score)
                path.is_active = groups[index].is_remaining if groups else self._is_active[score]
                for first in range(0, padded_count, BLOCK_ROWS):
                    traverse_trees(
                        self._trees, path, rows, score, first, min(BLOCK_ROWS, padded_count - first)
                    )
                values[start : start + row_count, self._features, index] += block_values.T[:row_count]

        map_threads(explain_rows, range(0, X.shape[0], task_rows), n_threads)

    def _group_leaves(self, X: Matrix, score_indices: Sequence[int]) -> list[LeafGroups]:
        """Return the groups of each score, or none if traversing every row is faster.

        The groups fix the order of each sum, so they must not depend on the number of threads.
        """
        row_count = min(X.shape[0], self._max_pattern_rows)
        min_node_count = _MIN_PATTERN_NODES * len(self._features) * len(self._is_active)
        if row_count < _MIN_PATTERN_ROWS or not 0 < min_node_count <= np.count_nonzero(self._is_active):
            return []
        missing_counts = np.ravel((X != X).sum(axis=0))  # unlike np.isnan, this takes a sparse matrix
        has_missing = (missing_counts[self._features] > 0).view(np.uint8)
        return [
            group_leaves(self._trees, self._is_active[score], has_missing, min(row_count, _MAX_KEY_COUNT))
            for score in score_indices
        ]


@cache
def _compute_quadrature_rule(point_count: int) -> tuple[Floats, Floats]:
    """Return the points and weights of Gauss-Legendre quadrature on [0, 1]."""
    points, weights = np.polynomial.legendre.leggauss(point_count)
    return (points + 1) / 2, weights / 2


@jit
def _compute_node_statistics(
    nodes: Any, covers: Floats, outputs: Floats, columns: Any, base_values: Floats
) -> tuple[Floats, Any, Any]:
    """Add the trees' mean outputs to ``base_values``, and return three arrays over the nodes.

    They are each node's fraction of its parent's cover, the number of distinct features that its ancestors
    split on, and, with shape (n_scores, n_nodes), whether its subtree adds to each score.
    """
    fractions, root_fractions = np.ones(len(nodes)), np.ones(len(nodes))
    feature_counts, parents = np.zeros(len(nodes), np.int64), np.full(len(nodes), -1)
    is_active = np.zeros((len(base_values), len(nodes)), np.bool_)
    for node in range(len(nodes)):
        left = np.int64(nodes[node].left)
        if left == node:
            for k in range(outputs.shape[1]):
                base_values[columns[node] + k] += root_fractions[node] * outputs[node, k]
                is_active[columns[node] + k, node] = outputs[node, k] != 0
            continue
        total_cover, ancestor = covers[left] + covers[left + 1], parents[node]
        while ancestor >= 0 and nodes[ancestor].feature != nodes[node].feature:
            ancestor = parents[ancestor]
        for child in range(left, left + 2):
            fractions[child] = covers[child] / total_cover if total_cover > 0 else 0.5
            root_fractions[child] = root_fractions[node] * fractions[child]
            parents[child], feature_counts[child] = node, feature_counts[node] + (ancestor < 0)
    for k in range(len(is_active)):
        for node in range(len(nodes) - 1, -1, -1):
            left = np.int64(nodes[node].left)
            if left != node:
                is_active[k, node] = is_active[k, left] | is_active[k, left + 1]
    return fractions, feature_counts, is_active
