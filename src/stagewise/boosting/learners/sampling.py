"""Fit a weak learner to a sample of the rows: by weight trimming, class undersampling or bootstrap.

The boosting algorithm still evaluates and reweights every row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.boosting.learners.base import Learner, LearnerResult
from stagewise.boosting.learners.selector import compute_error_reduction
from stagewise.boosting.learners.trimming import WeightTrimmer
from stagewise.boosting.problem import Problem
from stagewise.boosting.row_sampling import draw_rows
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.terms import SklearnEstimator
from stagewise.runtime.span import Floats, Ints32

_MAX_RANDOM_ATTEMPTS = 10


class SamplingLearner(Learner):
    """Wraps a learner so that it is fitted to a sample of the rows.

    If an estimator increases the error or is rejected, the next candidate is fitted without trimming, and
    to a new random sample.

    Parameters
    ----------
    trimmer : WeightTrimmer or None
        Removes the rows of lowest weight.
    labels : array of shape (n_rows,) or None
        Class indices, if the larger classes are to be undersampled.
    is_bootstrap : bool
        Whether to draw rows by weight, with replacement, instead of passing weights.
    """

    def __init__(
        self,
        learner: Learner,
        parallel: ParallelContext,
        trimmer: WeightTrimmer | None,
        labels: Ints32 | None,
        is_bootstrap: bool,
    ) -> None:
        self._learner, self._parallel, self._trimmer = learner, parallel, trimmer
        self._labels, self._is_bootstrap = labels, is_bootstrap
        self._is_random = is_bootstrap or labels is not None
        self.output_type, self.n_seeds = learner.output_type, learner.n_seeds + self._is_random

    def fit(self, problem: Problem, seeds: Sequence[int]) -> LearnerResult:
        return next(self.fit_candidates(problem, seeds))

    def fit_candidates(self, problem: Problem, seeds: Sequence[int]) -> Iterator[LearnerResult]:
        problem.steady = False  # the learner sees other rows in each round
        random: Any = np.random.default_rng([seeds[-1], problem.column]) if self._is_random else None
        for attempt in range(_MAX_RANDOM_ATTEMPTS if self._is_random else 2):
            sampled = problem
            if self._labels is not None:
                sampled = _replace_weights(sampled, self._undersample_classes(sampled.weights, random))
            trimmer = None if attempt else self._trimmer
            if trimmer:
                sampled = replace(sampled, weights=trimmer.trim(sampled.weights))
            if self._is_bootstrap:
                n_draws = int(np.count_nonzero(sampled.weights))
                draws, counts = draw_rows(sampled.weights, n_draws, random, self._parallel.pool)
                sampled = replace(_replace_weights(sampled, counts), draws=draws)
            estimator, readout = self._learner.fit(sampled, seeds[: self._learner.n_seeds])
            self.selected_index = self._learner.selected_index
            # An estimator may increase the error on the trimmed rows, which were the best fitted.
            if trimmer and self.output_type != "class":
                reduction = compute_error_reduction(problem, readout, self.output_type, self._parallel)
                if reduction <= 0:
                    continue
            if isinstance(estimator, SklearnEstimator):
                n_sampled = int(np.count_nonzero(sampled.weights))
                if n_sampled < np.count_nonzero(problem.weights):
                    # A confident error on a row outside the sample would give that row all the weight.
                    estimator.min_probability = 1 / (n_sampled + readout.table.shape[1])
            yield estimator, readout

    @cached_property
    def _class_rows(self) -> list[Any]:
        """The row indices of each class."""
        labels: Any = self._labels
        return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])

    def _undersample_classes(self, weights: Floats, random: np.random.Generator) -> Floats:
        """Return weights that keep the smallest class's row count in each class, and each class's total."""
        classes = self._class_rows
        if not weights.all():
            classes = [rows[weights[rows] > 0] for rows in classes]
        classes = [rows for rows in classes if len(rows)]
        size, result = min(map(len, classes)), np.zeros(len(weights))
        for rows in classes:
            kept = random.choice(rows, size, replace=False, shuffle=False)
            result[kept] = weights[kept] / weights[kept].sum() * weights[rows].sum()
        return result


def _replace_weights(problem: Problem, weights: Floats) -> Problem:
    """Return ``problem`` with other ``weights``, and any regression targets rescaled to match."""
    if problem.classes is not None:
        return replace(problem, weights=weights)
    values = problem.targets / np.where(weights > 0, problem.weights, 1.0)
    return replace(problem, targets=values * weights, weights=weights)
