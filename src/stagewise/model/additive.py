"""The terms of an additive model, as lookup tables and as the equivalent trees."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.model.terms import Term
from stagewise.model.tree import NODE, FittedTree
from stagewise.runtime.span import Floats, Ints

_MIN_COVER = 1e-9  # of an empty cell, since SHAP values divide by covers


class Axis(NamedTuple):
    """The cells of one encoded column: intervals or categories, followed by one for missing values.

    Interval ``i`` holds the values above ``edges[i - 1]`` and up to ``edges[i]``. For a categorical column
    ``edges`` is None, and a category's cell is its code.
    """

    feature: int
    n_cells: int
    edges: Floats | None

    def assign_cells(self, matrix: Any) -> Ints:
        """Return each row's cell, shape (n_rows,)."""
        values = matrix[:, self.feature].astype(np.float64)
        cells = values if self.edges is None else np.searchsorted(self.edges, values)
        return np.where(np.isnan(values), self.n_cells - 1, cells).astype(np.int64)


class TermTable(NamedTuple):
    """A main effect or a pair. Its arrays have one dimension for each of its ``axes``.

    Attributes
    ----------
    values, spreads : arrays of shape (*n_cells, n_scores)
        The mean over the bags of each cell's contribution to the raw scores, and its standard deviation.
    row_counts, weights : arrays of shape n_cells
        The training rows in each cell, and the sum of their weights.
    """

    axes: tuple[Axis, ...]
    values: Floats
    spreads: Floats
    row_counts: Ints
    weights: Floats

    @property
    def variance(self) -> float:
        """The weighted mean square of the contributions, over the training rows."""
        return float(np.average((self.values**2).sum(axis=-1), weights=self.weights))

    def build_terms(self) -> list[Term]:
        """Return one tree for each score, which predicts the table's values."""
        return [Term(self._build_tree(score), "value", 1.0, score) for score in range(self.values.shape[-1])]

    def _build_tree(self, score: int) -> FittedTree:
        """Bisect ranges of cells until each range has one value. The missing values are split off first."""
        cells, covers = self.values[..., score], np.maximum(self.weights, _MIN_COVER * self.weights.mean())
        boxes, nodes, sets = [tuple(slice(0, axis.n_cells) for axis in self.axes)], [], list[Any]()
        sums = np.stack([covers, covers * cells, self.row_counts], axis=-1)
        values, totals = [], []
        for box in boxes:
            totals.append(total := sums[box].reshape(-1, 3).sum(axis=0))
            block = cells[box]
            if (block == block.flat[0]).all():
                values.append(block.flat[0])
                nodes.append((-1, 0, -1, 0, 0.0))
                continue
            dimension = int(np.argmax(block.shape))
            axis, start, stop = self.axes[dimension], box[dimension].start, box[dimension].stop
            middle = stop - 1 if stop == axis.n_cells else (start + stop) // 2
            values.append(total[1] / total[0])
            if axis.edges is None:
                nodes.append((axis.feature, len(boxes), len(sets), 0, 0.0))
                sets.append(np.packbits(np.arange(256) < middle, bitorder="little").view("<u8"))
            else:
                threshold = np.inf if stop == axis.n_cells else axis.edges[middle - 1]
                nodes.append((axis.feature, len(boxes), -1, 0, threshold))
            for side in slice(start, middle), slice(middle, stop):
                boxes.append((*box[:dimension], side, *box[dimension + 1 :]))
        return _create_tree(nodes, np.array(values), np.array(totals), sets)


def _create_tree(splits: list[Any], values: Floats, totals: Floats, sets: list[Any]) -> FittedTree:
    """Return a tree from each node's first five `NODE` fields, its value, and its weight and row count."""
    nodes = np.zeros(len(splits), NODE)
    for name, column in zip(NODE.names or (), zip(*splits, strict=True), strict=False):
        nodes[name] = column
    nodes["weight"] = nodes["cover"] = totals[:, 0]
    nodes["n_rows"], nodes["impurity"] = totals[:, 2], np.nan
    squares, left = totals[:, 0] * values**2, nodes["left"]
    gains = squares[left] + squares[np.minimum(left + 1, len(left) - 1)] - squares
    nodes["gain"] = np.where(left > 0, np.maximum(gains, 0), 0)
    return FittedTree(nodes, values[:, None], np.array(sets, np.uint64).reshape(-1, 4))
