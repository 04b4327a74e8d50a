"""Make fitted terms readable: merge near-equal intervals, and move what is additive out of the pairs."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.gam.axes import merge_axis
from stagewise.model.additive import Axis, TermTable
from stagewise.runtime.span import Floats, Ints


class BaggedTerm(NamedTuple):
    """A term's ``values``, shape (*n_cells, n_bags, n_scores), with its cells' row counts and weights.

    ``fit_weights`` differ from ``weights`` for target statistics: they are those of the cross-fitted values,
    which are distributed like those of new rows.
    """

    axes: tuple[Axis, ...]
    values: Floats
    row_counts: Ints
    weights: Floats
    fit_weights: Floats

    def summarize_bags(self) -> TermTable:
        """Return the mean and the standard deviation over the bags."""
        return TermTable(
            self.axes, self.values.mean(axis=-2), self.values.std(axis=-2), self.row_counts, self.weights
        )


def merge_intervals(term: BaggedTerm, dimension: int, tolerance: float) -> tuple[BaggedTerm, Ints]:
    """Merge adjacent intervals of one axis while that adds under ``tolerance`` to the mean squared error.

    Also return the new cell of each old one. A merged value is a weighted mean, so a monotonic term stays so.
    """
    axis, total_weight = term.axes[dimension], term.weights.sum()
    values, counts, row_weights, weights = (np.moveaxis(array, dimension, 0) for array in term[1:])
    groups = np.arange(axis.n_cells)
    while axis.edges is not None and len(values) > 2:
        means, masses = values[:-1].mean(axis=-2), weights[:-1] + 1e-9 * weights.mean()
        pair_weights = masses[1:] * masses[:-1] / (masses[1:] + masses[:-1])
        costs = (
            (pair_weights * (np.diff(means, axis=0) ** 2).sum(axis=-1))
            .reshape(len(means) - 1, -1)
            .sum(axis=1)
        )
        # Each pass merges every pair that costs less than both of its neighbours.
        padded = np.pad(costs, 1, constant_values=np.inf)
        tie_breaks = np.arange(len(padded)) % 2
        padded = padded + 1e-12 * tolerance * total_weight * tie_breaks
        is_merged = (
            (costs <= tolerance * total_weight) & (padded[1:-1] < padded[:-2]) & (padded[1:-1] <= padded[2:])
        )
        if not is_merged.any():
            break
        is_start = np.concatenate([[True], ~is_merged, [True]])
        starts, masses = np.flatnonzero(is_start), (weights + 1e-9 * weights.mean())[..., None, None]
        values = np.add.reduceat(values * masses, starts) / np.add.reduceat(masses, starts)
        counts, row_weights, weights = (
            np.add.reduceat(sums, starts) for sums in (counts, row_weights, weights)
        )
        groups = (is_start.cumsum() - 1)[groups]
    axes = (*term.axes[:dimension], merge_axis(axis, groups), *term.axes[dimension + 1 :])
    arrays: list[Any] = [np.moveaxis(array, 0, dimension) for array in (values, counts, row_weights, weights)]
    return BaggedTerm(axes, *arrays), groups


def simplify_pair(
    term: BaggedTerm, effects: list[BaggedTerm], groups: list[Ints], tolerance: float
) -> BaggedTerm:
    """Merge a pair's intervals, and move its additive part into its two main ``effects``, in place.

    ``groups`` has, for each of those, the pair's cell of each of its own cells.
    """
    cell_maps = []
    for dimension, cells in enumerate(groups):
        term, merged = merge_intervals(term, dimension, tolerance)
        cell_maps.append(merged[cells])
    term, additive_parts = _purify_pair(term)
    for effect, cell_map, part in zip(effects, cell_maps, additive_parts, strict=True):
        effect.values[:] += part[cell_map]
    return term


def _purify_pair(term: BaggedTerm) -> tuple[BaggedTerm, list[Floats]]:
    """Return a pair less its best additive fit, and that fit on each axis (Lengerich and others 2020).

    What remains has a weighted mean of 0 in every row and column, and is 0 in those without training rows.
    """
    weights, n_first = term.weights / term.weights.sum(), term.axes[0].n_cells
    marginals = np.concatenate([weights.sum(axis=1), weights.sum(axis=0)])
    gram = np.diag(marginals)
    gram[:n_first, n_first:], gram[n_first:, :n_first] = weights, weights.T
    weighted = term.values * weights[..., None, None]
    sums = np.concatenate([weighted.sum(axis=1), weighted.sum(axis=0)])
    effects = np.linalg.lstsq(gram, sums.reshape(len(sums), -1), rcond=1e-12)[0].reshape(sums.shape)
    first, second = np.split(effects, [n_first])
    values = term.values - first[:, None] - second
    values[marginals[:n_first] == 0] = values[:, marginals[n_first:] == 0] = 0.0
    return term._replace(values=values), [first, second]


def center_main_effect(term: BaggedTerm) -> tuple[BaggedTerm, Floats]:
    """Return a main effect less its mean, and that mean by bag. Unseen missing values or codes get 0."""
    mean = np.average(term.values, axis=0, weights=term.weights)
    is_unseen = term.weights == 0
    is_unseen[:-1] &= term.axes[0].edges is None
    if len(term.values) == 2 and is_unseen[-1]:  # a constant term is exactly 0
        is_unseen[:] = True
    return term._replace(values=np.where(is_unseen[:, None, None], 0.0, term.values - mean)), mean
