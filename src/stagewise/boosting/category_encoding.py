"""Target statistics for columns of many categories.

A category's effect is a ridge estimate ``G / (H + penalty)``, with G and H its rows' sums of weighted targets
and of weights. The penalty is the ratio of the noise variance to the variance between categories (empirical
Bayes), so rare categories shrink to 0, the value of an unseen one. There are three statistics:

- the *mean target*, less the overall mean;
- the *effect*: the same for the residuals of a small pilot model of the other columns, which removes their
  noise. The effects of all columns are fitted jointly, by backfitting;
- a *slope*: how the effect of one numeric column differs by category.

A statistic is kept only if its variance between categories is significant. Training rows get values that are
fitted without their own fold (cross-fitting), so a model cannot read a row's target from its features.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.boosting.algorithms.l2 import L2Boost
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import Tree, TreeLearner
from stagewise.boosting.loop import run_boosting
from stagewise.boosting.rule import Task
from stagewise.data.derived import CategoryStatistic, SourceColumns, get_category_indices, standardize_column
from stagewise.data.duplicates import RowSketch, hash_rows
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.splits import Split, assign_folds_by_hash
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats, Ints

N_ENCODING_FOLDS = 5
_MAX_OUTPUTS = 16  # only the heaviest classes get statistics
_MAX_MULTIPLIERS = 32
_MIN_Z_SCORE, _MIN_SLOPE_Z_SCORE = 3.0, 4.5
_PILOT_TREE = Tree(3, min_weight_fraction_leaf=0.005, max_bins=64, max_categories=8)
_PILOT_PHASES, _PILOT_PHASE_ROUNDS, _PILOT_LEARNING_RATE = 2, 8, 0.5


class _Statistic(NamedTuple):
    """A selected statistic of the column ``source``. A ``multiplier`` of -1 stands for the constant 1."""

    source: int
    penalty: float
    multiplier: int = -1


def standardize_targets(task: Task) -> Floats:
    """Return the target, or indicators of the classes, with mean 0 and variance 1: (n_outputs, n_rows)."""
    weights = task.weights / task.team.total(task.weights.sum())
    targets = task.y.reshape(len(task.y), -1).T.astype(np.float64)
    if task.y.ndim == 1 and task.n_classes > 2:
        class_weights = task.team.total(np.bincount(task.y, weights, task.n_classes))
        targets = task.y == np.argsort(-class_weights, kind="stable")[:_MAX_OUTPUTS, None]
    targets = targets[:_MAX_OUTPUTS] - task.team.total(targets[:_MAX_OUTPUTS] @ weights)[:, None]
    deviations = np.sqrt(task.team.total(targets**2 @ weights))
    return np.ascontiguousarray(targets / np.where(deviations > 0, deviations, 1.0)[:, None])


def split_rows_by_hash(data: TrainingData, y: Any) -> list[Split]:
    """Return folds for cross-fitting that keep copies of a row together, for any partitioning of the rows."""
    matrix: Any = data.inputs.matrix
    sketch = data.parallel.total(RowSketch.from_rows(matrix, y), lambda *pair: RowSketch.merge(pair))
    indices = np.arange(len(y)) if data.global_row_indices is None else data.global_row_indices
    hashes: Any = hash_rows(matrix) if sketch.has_copies() else indices
    folds = assign_folds_by_hash(hashes, np.zeros(len(y), np.int32), N_ENCODING_FOLDS, data.parallel.total)
    return [Split(folds != fold, folds == fold) for fold in range(N_ENCODING_FOLDS)]


class CategoryEncoder:
    """Selects statistics of the columns ``sources`` on all rows of ``task``, and fits them to any subset.

    Parameters
    ----------
    data : TrainingData
        Its matrix holds the source columns, with full category codes.
    splits : list of Split
        A row's training values are fitted on the ``train`` rows of the split that holds it out.
    has_slopes : bool
        Whether the model may have interactions between a category and a numeric column.
    """

    def __init__(
        self, task: Task, data: TrainingData, sources: Sequence[int], splits: list[Split], has_slopes: bool
    ) -> None:
        self._task, self._splits, self._targets = task, splits, standardize_targets(task)
        schema, matrix = data.schema, np.asarray(data.inputs.matrix)
        self._columns = SourceColumns(matrix, {})
        self._n_codes = {source: schema.count_codes(source) for source in sources}
        self._codes = {
            source: get_category_indices(self._columns, source, self._n_codes[source]) for source in sources
        }
        self._standardizations, self._designs = {-1: (0.0, 1.0)}, {-1: np.ones(len(matrix))}
        others = matrix.copy(order="K")
        others[:, sources] = np.nan
        self._pilot_data = replace(data, inputs=FeatureMatrix(others, others), datasets={})

        weights = self._normalize_weights(task.weights)
        multipliers = np.flatnonzero(~schema.is_categorical)[:_MAX_MULTIPLIERS].tolist()
        self._means: list[list[_Statistic]] = []  # these three have an entry for each output
        self._effects: list[list[_Statistic]] = []
        self._residuals: list[Floats] = []
        for target in self._targets:
            means = [self._test_statistic(source, -1, target, weights) for source in sources]
            self._means.append(list(filter(None, means)))
            self._residuals.append(self._subtract_pilot(self._means[-1], target, weights))
            tested = [-1, *multipliers] if has_slopes and len(self._targets) == 1 else [-1]
            self._effects.append(self._select_effects(sources, tested, self._residuals[-1], weights))

    def fit_features(self, weights: Floats) -> tuple[list[CategoryStatistic], list[Floats]]:
        """Return the features fitted to the rows of positive ``weights``, and their cross-fitted values."""
        uses_all_rows, weights = bool(weights.all()), self._normalize_weights(weights)
        features, values = [], []
        for output, target in enumerate(self._targets):
            means, effects, residuals = self._means[output], self._effects[output], self._residuals[output]
            if effects and not uses_all_rows:
                residuals = self._subtract_pilot(means, target, weights)
            jobs = [("mean target", [mean], target) for mean in means] + [("effect", effects, residuals)]
            for name, statistics, response in jobs:
                values += list(self._cross_fit(statistics, response, weights))
                for (source, _, multiplier), table in zip(
                    statistics, self._fit_tables(statistics, response, weights)[0], strict=True
                ):
                    features.append(
                        CategoryStatistic(
                            source, name, table, multiplier, *self._standardizations[multiplier]
                        )
                    )
        return features, values

    def fit_counts(self, weights: Floats) -> tuple[list[CategoryStatistic], list[Floats]]:
        """`fit_features` for each category's fraction of the rows. A row does not count itself."""
        features, values, is_counted = [], [], weights > 0
        for source, codes in self._codes.items():
            if np.bincount(codes)[: self._n_codes[source]].max(initial=0) < 3:  # an identifier
                continue
            counts = np.bincount(codes[is_counted], minlength=self._n_codes[source] + 1)
            counts[-1] = 0
            features.append(CategoryStatistic(source, "frequency", counts / is_counted.sum()))
            values.append(np.maximum(counts[codes] - 1, 0) / is_counted.sum())
        return features, values

    def _normalize_weights(self, weights: Floats) -> Floats:
        """Return ``weights`` in units of the task's mean weight, which are the units of the penalties."""
        total, n_rows = self._task.team.total(np.array([self._task.weights.sum(), len(weights)]))
        return weights / (total / n_rows)

    def _get_design(self, multiplier: int, weights: Floats) -> Floats:
        """Return the standardised column ``multiplier``, and record how it was standardised."""
        if multiplier in self._designs:
            return self._designs[multiplier]
        values = self._columns.get_values(multiplier)
        weights, present = weights * ~np.isnan(values), np.nan_to_num(values)
        weights = weights / max(self._task.team.total(weights.sum()), 1e-300)
        center = self._task.team.total(weights @ present)
        scale = 1.25 * self._task.team.total(
            weights @ np.abs(present - center)
        )  # a robust standard deviation
        self._standardizations[multiplier] = float(center), float(scale) or 1.0
        return standardize_column(values, *self._standardizations[multiplier])

    def _test_statistic(
        self, source: int, multiplier: int, response: Floats, weights: Floats
    ) -> _Statistic | None:
        """Return a statistic if it varies significantly between the categories, or else None.

        Only the products of different rows' residuals in one category carry information: their expectation
        is the variance between categories.
        """
        design, moments = self._get_design(multiplier, weights), np.zeros((self._n_codes[source] + 1, 5))
        _sum_moments(self._codes[source], response, weights, design, moments)
        gradient, hessian, squares, fourth_powers, hessian_squares = self._task.team.total(moments)[:-1].T
        factors = 1 / (hessian + hessian.mean() + 1e-300)
        covariance = factors @ (gradient**2 - squares)
        noise = math.sqrt(max(2 * factors**2 @ (squares**2 - fourth_powers), 0.0))
        if not covariance > max((_MIN_Z_SCORE if multiplier < 0 else _MIN_SLOPE_Z_SCORE) * noise, 1e-9):
            return None
        variance = covariance / (factors @ (hessian**2 - hessian_squares))
        penalty = (squares.sum() / variance - hessian_squares.sum()) / hessian.sum()
        self._designs[multiplier] = design
        return _Statistic(source, max(penalty, 0.05), multiplier)

    def _select_effects(
        self, sources: Sequence[int], multipliers: Sequence[int], residuals: Floats, weights: Floats
    ) -> list[_Statistic]:
        """Return the significant effects and slopes. Each is tested on what the earlier ones leave."""
        selected = []
        for multiplier in multipliers:
            for source in sources:
                if statistic := self._test_statistic(source, multiplier, residuals, weights):
                    selected.append(statistic)
                    residuals = self._fit_tables([statistic], residuals, weights)[1]
        return selected

    def _fit_tables(
        self, statistics: Sequence[_Statistic], response: Floats, weights: Floats
    ) -> tuple[list[Floats], Floats]:
        """Fit ``statistics`` jointly to ``response``. Return each one's values by code, and the residuals."""
        tables, residuals = [np.zeros(self._n_codes[source] + 1) for source, *_ in statistics], response
        for _ in range(1 if len(statistics) == 1 else 3):
            for (source, penalty, multiplier), table in zip(statistics, tables, strict=True):
                codes, design, moments = (
                    self._codes[source],
                    self._designs[multiplier],
                    np.zeros((len(table), 2)),
                )
                _sum_moments(codes, residuals, weights, design, moments)
                gradient, hessian = self._task.team.total(moments).T
                step = (gradient - penalty * table) / (hessian + penalty)
                step[-1] = 0.0
                table += step
                residuals = residuals - step[codes] * design
        return tables, residuals

    def _cross_fit(self, statistics: Sequence[_Statistic], response: Floats, weights: Floats) -> Floats:
        """Return each row's value of each statistic, fitted without its fold: (n_statistics, n_rows)."""
        values = np.zeros((len(statistics), len(response)))
        for train, validation in self._splits if statistics else ():
            rows, tables = (
                np.flatnonzero(validation),
                self._fit_tables(statistics, response, weights * train)[0],
            )
            for out, (source, _, multiplier), table in zip(values, statistics, tables, strict=True):
                out[rows] = table[self._codes[source][rows]] * self._designs[multiplier][rows]
        return values

    def _subtract_pilot(self, means: list[_Statistic], target: Floats, weights: Floats) -> Floats:
        """Return ``target`` less a model of the other columns, which is fitted in turn with the ``means``."""
        learner = TreeLearner(_PILOT_TREE, self._pilot_data, "number")
        for _ in range(_PILOT_PHASES):
            residuals = self._fit_tables(means, target, weights)[1]
            random = np.random.RandomState(0)
            task = Task(residuals, None, weights, "number", _PILOT_LEARNING_RATE, random, self._task.team)
            rule = L2Boost(task, "mean")
            run_boosting(rule, learner, self._pilot_data.inputs, _PILOT_PHASE_ROUNDS)
            target = target - rule.buffer.scores[0]
        return target - self._task.team.total(weights @ target) / self._task.team.total(weights.sum())


@jit
def _sum_moments(codes: Ints, response: Floats, weights: Floats, design: Floats, moments: Floats) -> None:
    """Add each row's g and h to its category's ``moments``, and g², g⁴ and h² if those have five columns."""
    for row in range(len(codes)):
        code, factor = np.uint64(codes[row]), weights[row] * design[row]
        gradient, hessian = factor * response[row], factor * design[row]
        moments[code, 0] += gradient
        moments[code, 1] += hessian
        if moments.shape[1] > 2:
            moments[code, 2] += gradient**2
            moments[code, 3] += gradient**4
            moments[code, 4] += hessian**2
