"""The cells in which an additive model is fitted: fine ones for main effects, and coarser ones for pairs."""

import math

import numpy as np

from stagewise.boosting.learners.base import TrainingData
from stagewise.data.binning import MAX_BINS, find_bins
from stagewise.data.categories import MAX_CATEGORIES
from stagewise.model.additive import Axis
from stagewise.runtime.span import Floats, Ints


def create_axes(data: TrainingData) -> list[Axis]:
    """Return an axis for each encoded column. A high-cardinality one is replaced by its target statistics."""
    schema, matrix = data.schema, data.inputs.matrix
    bins = find_bins(matrix, np.full(matrix.shape[1], MAX_BINS), False, data.parallel)
    axes = []
    for feature in range(matrix.shape[1]):
        if feature in schema.high_cardinality_columns:
            continue
        if feature in schema.categories:
            axes.append(Axis(feature, min(schema.count_codes(feature), MAX_CATEGORIES) + 1, None))
            continue
        first = bins.starts[feature] + 1
        last = first + max(bins.n_bins[feature] - 1, 0)
        gaps = zip(bins.high[first:last].tolist(), bins.low[first + 1 : last + 1].tolist(), strict=True)
        edges = np.array([_round_midpoint(*gap) for gap in gaps], np.float64)
        axes.append(Axis(feature, len(edges) + 2, edges))
    return axes


def _round_midpoint(low: float, high: float) -> float:
    """Return a threshold of few digits between two adjacent values, well away from both."""
    middle = low / 2 + high / 2
    gap = high / 2 - low / 2
    rounded = round(middle, -math.floor(math.log10(gap))) if gap > 0 else low
    return rounded if low <= rounded < high else low


def group_by_quantiles(weights: Floats, max_groups: int) -> Ints:
    """Return each cell's group, for runs of about equal ``weights``. Missing values stay apart."""
    present = weights[:-1]
    if len(present) <= max_groups:
        return np.arange(len(weights))
    quantiles = (present.cumsum() - present / 2) / (present.sum() or 1.0)
    groups = np.unique(np.minimum(np.floor(quantiles * max_groups), max_groups - 1), return_inverse=True)[1]
    return np.append(groups, groups[-1] + 1)


def merge_axis(axis: Axis, groups: Ints) -> Axis:
    """Return the numeric ``axis`` with each run of equal ``groups`` as one interval."""
    if axis.edges is None:
        return axis
    return Axis(axis.feature, int(groups[-1]) + 1, axis.edges[np.diff(groups[:-1]) > 0])
