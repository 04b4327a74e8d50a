"""Prediction from an additive model's tables, with one search for each feature instead of each tree."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.additive import Axis, TermTable
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats, Ints
from stagewise.runtime.threads import map_threads

MIN_LOOKUP_ROWS = 4096  # fewer rows do not repay building the arrays below
_FEATURE_COST = 14  # of finding a feature's cell, in levels of a numeric tree
_BLOCK_ROWS, _MAX_CHUNK_VALUES, _MIN_THREAD_ROWS = 512, 1 << 18, 1 << 15


def is_lookup_faster(tables: Sequence[TermTable]) -> bool:
    """Return whether `compute_table_scores` beats the equivalent trees, whose cost follows their depth."""
    tree_cost = sum(
        math.log2(table.weights.size) * (3 if any(axis.edges is None for axis in table.axes) else 1)
        for table in tables
    )
    return tree_cost > _FEATURE_COST * sum(len(table.axes) == 1 for table in tables)


def compute_table_scores(
    tables: Sequence[TermTable], intercept: Floats, matrix: NDArray[Any], n_threads: int
) -> Floats:
    """Return ``intercept`` plus the sum of ``tables`` for each encoded row, shape (n_rows, n_scores)."""
    edges_by_feature: dict[int, list[Floats]] = {}
    for axis in (axis for table in tables for axis in table.axes):
        edges_by_feature.setdefault(axis.feature, []).append(_get_edges(axis))
    positions = {feature: index for index, feature in enumerate(edges_by_feature)}
    unions = [np.unique(np.concatenate(edges)) for edges in edges_by_feature.values()]
    sizes = np.array([1 << len(union).bit_length() for union in unions])
    edges = np.full((len(unions), sizes.max()), np.inf)
    for row, union in zip(edges, unions, strict=True):
        row[: len(union)] = union

    # For each term and axis: the feature, and the offset in `values` for each cell of that feature's union.
    features, offsets = (
        np.zeros((len(tables), 2), np.int64),
        np.zeros((len(tables), 2, sizes.max() + 1), np.int64),
    )
    start = 0
    for index, table in enumerate(tables):
        stride = 1
        for dimension, axis in reversed(list(enumerate(table.axes))):
            features[index, dimension] = position = positions[axis.feature]
            cells = np.append(np.searchsorted(_get_edges(axis), edges[position]), axis.n_cells - 1)
            offsets[index, dimension] = stride * cells
            stride *= axis.n_cells
        offsets[index, 0] += start
        start += stride
    values = np.concatenate([table.values.reshape(-1, len(intercept)) for table in tables], dtype=np.float64)
    scores, chunk_rows = (
        np.tile(intercept, (len(matrix), 1)),
        max(_MAX_CHUNK_VALUES // len(unions), _BLOCK_ROWS),
    )

    def add_chunk(first: int) -> None:
        rows = slice(first, first + chunk_rows)
        columns = np.ascontiguousarray(matrix[rows].T[list(positions)], np.float64)
        _add_table_values(columns, edges, sizes, features, offsets, values, scores[rows])

    map_threads(add_chunk, range(0, len(matrix), chunk_rows), min(n_threads, len(matrix) // _MIN_THREAD_ROWS))
    return scores


def _get_edges(axis: Axis) -> Floats:
    """Return the edges of an axis's intervals, which for categories lie between their codes."""
    return np.arange(0.5, axis.n_cells - 2, dtype=np.float64) if axis.edges is None else axis.edges


@jit
def _add_table_values(
    columns: Floats, edges: Floats, sizes: Ints, features: Ints, offsets: Ints, values: Floats, scores: Floats
) -> None:
    """Add to ``scores``. Row j of ``edges`` is padded with infinity to ``sizes[j]``, a power of two."""
    cells, missing_cell = np.empty((len(columns), _BLOCK_ROWS), np.uint32), edges.shape[1]
    for first in range(0, len(scores), _BLOCK_ROWS):
        block = scores[first : first + _BLOCK_ROWS]
        for feature in range(len(columns)):
            column, found, feature_edges = columns[feature, first:], cells[feature], edges[feature]
            found[:], step = 0, sizes[feature] >> 1
            while step:  # all rows take each step of the binary search together, which needs no branch
                for row in range(len(block)):
                    found[row] += step * (feature_edges[np.uint64(found[row] + step - 1)] < column[row])
                step >>= 1
            for row in range(len(block)):
                found[row] = missing_cell if np.isnan(column[row]) else found[row]
        for term in range(len(features)):
            first_cells, second_cells = cells[features[term, 0]], cells[features[term, 1]]
            first_offsets, second_offsets = offsets[term, 0], offsets[term, 1]
            for score in range(block.shape[1]):
                for row in range(len(block)):
                    index = np.uint64(first_offsets[first_cells[row]] + second_offsets[second_cells[row]])
                    block[row, score] += values[index, score]
