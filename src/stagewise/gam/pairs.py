"""Selection of pairs: ranking by FAST (Lou, Caruana, Gehrke and Hooker 2013), and a test after fitting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from stagewise.boosting.rule import Task
from stagewise.gam.axes import group_by_quantiles
from stagewise.gam.bagging import TermData
from stagewise.gam.simplification import BaggedTerm, center_main_effect
from stagewise.model.probabilities import compute_probabilities
from stagewise.runtime.span import Floats, Ints

_N_RANKING_CELLS, _MAX_ROWS = 9, 100_000
_MAX_RANKED_FEATURES, _MAX_PAIR_CATEGORIES = 64, 64
_MIN_Z_SCORE = 0.3  # of a pair's gain on the validation rows
_MIN_FRACTION_OF_BEST = 0.02  # of the best pair's gain
_MIN_RELATIVE_GAIN = 2e-5  # of the gain that the residuals would allow


def compute_derivatives(task: Task, scores: Floats) -> tuple[Floats, Floats]:
    """Return the weighted negative gradients and hessians at ``scores``, each (n_scores, n_rows)."""
    if not task.n_classes:
        return (task.y - scores.T) * task.weights, task.weights[None]
    probabilities = compute_probabilities(scores, task.n_classes).T[-task.n_scores :]
    is_true = task.y == np.arange(task.n_classes)[-task.n_scores :, None]
    return (is_true - probabilities) * task.weights, probabilities * (1 - probabilities) * task.weights


def select_pairs(
    mains: list[TermData], effects: list[BaggedTerm], gradients: Floats, hessians: Floats, count: int
) -> list[tuple[int, int]]:
    """Return the ``count`` most promising pairs of the main effects that vary and have no constraint."""
    eligible = [
        index
        for index, ((axis,), _, _, weights, _) in enumerate(effects)
        if not mains[index].direction
        and np.count_nonzero(weights) > 1
        and (axis.edges is not None or axis.n_cells <= _MAX_PAIR_CATEGORIES)
    ]
    if not count or len(eligible) < 2:
        return []
    variances = {index: center_main_effect(effects[index])[0].summarize_bags().variance for index in eligible}
    eligible, cells = sorted(sorted(eligible, key=lambda index: -variances[index])[:_MAX_RANKED_FEATURES]), []
    for index in eligible:
        (axis,), values, _, _, weights = effects[index]
        order = np.arange(axis.n_cells)
        if axis.edges is None:  # categories are ordered by their main effect
            order[:-1] = np.argsort(values[:-1, :, -1].mean(axis=1), kind="stable")
        cells.append(
            group_by_quantiles(weights[order], _N_RANKING_CELLS - 1)[np.argsort(order)][mains[index].cells[0]]
        )
    return [
        (eligible[first], eligible[second])
        for first, second in _rank_pairs(cells, gradients, hessians)[:count]
    ]


def _rank_pairs(cells: Sequence[Ints], gradients: Floats, hessians: Floats) -> list[tuple[int, int]]:
    """Return the pairs of indices into ``cells``, by the gain of their best split into four quadrants.

    Each of ``cells`` has an ordered cell below `_N_RANKING_CELLS` for each row. ``gradients`` and
    ``hessians``, each of shape (n_scores, n_rows), are those of the model of main effects.
    """
    rows, n_features = slice(None, None, len(cells[0]) // _MAX_ROWS + 1), len(cells)
    indices = np.column_stack([column[rows] for column in cells]) + _N_RANKING_CELLS * np.arange(n_features)
    starts, shape = np.arange(len(indices) + 1) * n_features, (len(indices), n_features * _N_RANKING_CELLS)
    indicators = sparse.csr_array((np.ones(indices.size), indices.ravel(), starts), shape)

    def sum_quadrants(values: Floats) -> Floats:
        """Return the sums of ``values``, shape (4, n_features, n_cells, n_features, n_cells)."""
        sums = (indicators.T @ (indicators * values[rows, None])).toarray()
        lower = sums.reshape(2 * (n_features, _N_RANKING_CELLS)).cumsum(axis=1).cumsum(axis=3)
        first, second, total = lower[..., -1:], lower[:, -1:], lower[:, -1:, :, -1:]
        return np.array([lower, first - lower, second - lower, total - first - second + lower])

    gains = sum(
        (sum_quadrants(gradient) ** 2 / (sum_quadrants(hessian) + 10 * hessian.mean() + 1e-12)).sum(axis=0)
        for gradient, hessian in zip(gradients, hessians, strict=True)
    )
    first, second = np.triu_indices(n_features, 1)
    order = np.argsort(-np.max(gains, axis=(1, 3))[first, second], kind="stable")
    return list(zip(first[order].tolist(), second[order].tolist(), strict=True))


def find_useful_pairs(
    task: Task, matrix: Any, pairs: list[BaggedTerm], scores: list[Floats], validation_rows: list[Ints]
) -> list[bool]:
    """Return whether, without each of ``pairs``, the loss on the bags' validation rows is clearly higher.

    ``scores`` are each bag's raw scores for the rows of ``matrix``, with all the pairs.
    """
    rows = np.concatenate(validation_rows)
    bags = np.repeat(np.arange(len(scores)), list(map(len, validation_rows)))
    held_out_scores = [values[indices] for values, indices in zip(scores, validation_rows, strict=True)]
    held_out = replace(task, y=task.y[rows], weights=task.weights[rows])
    gradients, hessians = compute_derivatives(held_out, np.concatenate(held_out_scores))
    min_gain = _MIN_RELATIVE_GAIN * float((gradients**2).sum() / (2 * hessians.mean() + 1e-300))
    matrix, totals, errors = matrix[rows], [], []
    for pair in pairs:
        values = pair.values[*(axis.assign_cells(matrix) for axis in pair.axes), bags].T
        gains = (values * (gradients + hessians * values / 2)).sum(axis=0)  # by row, to second order
        totals.append(float(gains.sum()))
        errors.append(float(np.linalg.norm(gains)))
    min_gain = max(min_gain, _MIN_FRACTION_OF_BEST * max(totals))
    return [total > max(min_gain, _MIN_Z_SCORE * error) for total, error in zip(totals, errors, strict=True)]
