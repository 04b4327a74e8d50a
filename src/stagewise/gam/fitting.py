"""Fit an additive model: main effects, then pairs on what those leave, then simplification."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.rule import Task
from stagewise.data.matrix import Matrix
from stagewise.gam.axes import create_axes, group_by_quantiles, merge_axis
from stagewise.gam.bagging import BaggedBooster, StageOptions, StageResult, TermData
from stagewise.gam.pairs import compute_derivatives, find_useful_pairs, select_pairs
from stagewise.gam.simplification import BaggedTerm, center_main_effect, merge_intervals, simplify_pair
from stagewise.model.additive import TermTable
from stagewise.runtime.span import Floats, Ints

# Randomised trees give smooth curves; greedy trees add the steps that those miss.
_MAIN_STAGES = StageOptions(0.2, 5.0, 2, 1, 0.5), StageOptions(0.1, 5.0, 2, 3, 2.0)
_PAIR_STAGES = (StageOptions(0.06, 15.0, 4, 3, 0.5),)
N_STAGES = len(_MAIN_STAGES) + 2 * len(_PAIR_STAGES)
_MAX_PAIR_INTERVALS = 64
_MAX_PAIRS, _PAIRS_PER_FEATURE = 100, 2
_MERGE_TOLERANCE = 1e-4  # the fraction of the loss that one merge in each term may add


class AdditiveFit(NamedTuple):
    """The intercept, with its standard deviation over the bags, and the terms."""

    intercept: Floats
    intercept_spread: Floats
    tables: list[TermTable]


def fit_additive_model(
    task: Task,
    data: TrainingData,
    encoded: Matrix,
    booster: BaggedBooster,
    interactions: str | int | Sequence[tuple[int, int]],
    monotone: Ints | None,
    on_stage_end: Callable[[], bool],
) -> AdditiveFit:
    """Return the model. If ``on_stage_end`` returns True, the remaining stages are skipped.

    ``encoded`` holds the training rows as prediction encodes them, whereas the target statistics in ``data``
    are cross-fitted. ``interactions`` is "auto", a number of pairs, or pairs of encoded columns.
    """
    matrix, directions = data.inputs.matrix, dict(enumerate([] if monotone is None else monotone.tolist()))
    mains = [
        TermData((axis,), (axis.assign_cells(matrix),), directions.get(axis.feature, 0))
        for axis in create_axes(data)
    ]
    scores = [np.tile(booster.baseline, (len(task.y), 1))] * booster.n_bags
    stage, is_stopped = _boost_stages(booster, mains, scores, _MAIN_STAGES, on_stage_end)
    effects = _create_terms(task, encoded, mains, stage.tables)
    main_scores, is_automatic = stage.scores, interactions == "auto"
    gradients, hessians = compute_derivatives(task, np.mean(main_scores, axis=0))

    if is_stopped:
        pairs = []
    elif isinstance(interactions, str | int):
        count = (
            interactions
            if isinstance(interactions, int)
            else min(_PAIRS_PER_FEATURE * len(mains), _MAX_PAIRS)
        )
        pairs = select_pairs(mains, effects, gradients, hessians, count)
    else:
        positions = {term.axes[0].feature: index for index, term in enumerate(mains)}
        pairs = [(positions[first], positions[second]) for first, second in interactions]
    groups = list(map(_coarsen_cells, effects))
    axes = {index: merge_axis(mains[index].axes[0], groups[index]) for pair in pairs for index in pair}
    cells = {index: groups[index][mains[index].cells[0]] for index in axes}

    def fit_pairs(pairs: list[tuple[int, int]]) -> tuple[list[BaggedTerm], StageResult, bool]:
        terms = [TermData((axes[i], axes[j]), (cells[i], cells[j])) for i, j in pairs]
        result, is_stopped = _boost_stages(booster, terms, main_scores, _PAIR_STAGES, on_stage_end)
        return _create_terms(task, encoded, terms, result.tables), result, is_stopped

    pair_terms: list[BaggedTerm] = []
    if pairs:
        pair_terms, stage, is_stopped = fit_pairs(pairs)
    # Useless pairs overfit first and so stop the stage early. Without them, the others are fitted further.
    if pairs and is_automatic and not is_stopped:
        is_useful = find_useful_pairs(task, matrix, pair_terms, stage.scores, booster.validation_rows)
        if any(is_useful) and not all(is_useful):
            pairs = list(compress(pairs, is_useful))
            pair_terms, stage, _ = fit_pairs(pairs)

    # A change in the raw scores of this mean square would about double the loss.
    unit = stage.loss * (2 / max(hessians.mean(), 1e-9) if task.n_classes else 1)
    tolerance = unit * _MERGE_TOLERANCE / max(len(mains) + len(pairs), 4)
    pair_terms = [
        simplify_pair(term, [effects[index] for index in pair], [groups[index] for index in pair], tolerance)
        for pair, term in zip(pairs, pair_terms, strict=True)
    ]
    if pairs and is_automatic:
        is_useful = find_useful_pairs(task, matrix, pair_terms, stage.scores, booster.validation_rows)
        pair_terms = list(compress(pair_terms, is_useful))
    pair_tables = sorted((term.summarize_bags() for term in pair_terms), key=lambda table: -table.variance)
    centered = [center_main_effect(merge_intervals(effect, 0, tolerance)[0]) for effect in effects]
    intercepts = booster.baseline + sum(mean for _, mean in centered)
    main_tables = [effect.summarize_bags() for effect, _ in centered]
    return AdditiveFit(intercepts.mean(axis=0), intercepts.std(axis=0), main_tables + pair_tables)


def _boost_stages(
    booster: BaggedBooster,
    terms: list[TermData],
    scores: list[Floats],
    stages: Sequence[StageOptions],
    on_stage_end: Callable[[], bool],
) -> tuple[StageResult, bool]:
    """Boost ``terms`` with each of ``stages`` in turn, and return their sums and whether to stop."""
    tables = [np.zeros(1)] * len(terms)
    for options in stages:
        result = booster.boost_terms(terms, scores, _adapt_options(options, len(scores[0])))
        scores, tables = result.scores, list(map(np.add, tables, result.tables, strict=True))
        if is_stopped := on_stage_end():
            break
    return result._replace(tables=tables), is_stopped


def _adapt_options(options: StageOptions, n_rows: int) -> StageOptions:
    """Return ``options`` for ``n_rows``. Few rows give noisy steps, so those are shorter and less greedy."""
    rate_factor, greedy_factor = min(max(math.sqrt(n_rows / 4000), 0.35), 2.0), min(n_rows / 2000, 1.0) ** 2
    return options._replace(
        learning_rate=options.learning_rate * rate_factor, greedy_ratio=options.greedy_ratio * greedy_factor
    )


def _create_terms(
    task: Task, encoded: Matrix, terms: list[TermData], tables: list[Floats]
) -> list[BaggedTerm]:
    """Return ``tables`` with the number and the weight of the ``encoded`` rows in each cell."""
    axes = {axis.feature: axis for term in terms for axis in term.axes}
    cells, results = {feature: axis.assign_cells(encoded) for feature, axis in axes.items()}, []
    for term, values in zip(terms, tables, strict=True):
        shape = values.shape[:-2]
        indices, size = (
            np.ravel_multi_index([cells[axis.feature] for axis in term.axes], shape),
            math.prod(shape),
        )
        counts, weights = np.bincount(indices, minlength=size), np.bincount(indices, task.weights, size)
        fit_weights = np.bincount(np.ravel_multi_index(term.cells, shape), task.weights, size)
        sums: list[Any] = [array.reshape(shape) for array in (counts, weights, fit_weights)]
        results.append(BaggedTerm(term.axes, values, *sums))
    return results


def _coarsen_cells(effect: BaggedTerm) -> Ints:
    """Return the cell in a pair of each of a main effect's cells."""
    return group_by_quantiles(
        effect.fit_weights, len(effect.weights) if effect.axes[0].edges is None else _MAX_PAIR_INTERVALS
    )
