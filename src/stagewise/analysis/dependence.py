"""Partial dependence (Friedman, 2001) of any model's output on the user's columns.

A column is only ever set to values that are copied from other rows. Its dtype therefore stays valid for any
weak learner, and the features that are derived from it can be recomputed.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from stagewise.analysis.performance import Performance
from stagewise.data.categories import UNSEEN_CODE, normalize_text
from stagewise.data.derived import CalendarPart, SourceColumns, TextScore
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.matrix import get_column_values
from stagewise.estimators.members import compute_importances
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import resolve_thread_count

type Indices = NDArray[np.intp]

_SAMPLE_SIZE, _SKLEARN_SAMPLE_SIZE = 500, 100  # scikit-learn learners predict much more slowly
_MAX_GRID_POINTS, _MAX_CATEGORIES = 32, 10
_MAX_PERMUTED_COLUMNS = 100
_MAX_BATCH_ELEMENTS = 1 << 22
_MIN_CALENDAR_FRACTION = 0.2  # of a date's importance, for a calendar part to be listed separately
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class PartialDependence(NamedTuple):
    """The mean output of a model when one column is set to each of ``values``.

    Attributes
    ----------
    name : str
    kind : str
        "number", "date", "time", "duration" or "category".
    values : array of shape (n_values,)
        Numbers, seconds (since 1970 for dates) or category names.
    average : array of shape (n_values, n_outputs)
        The mean probability of each class, or the mean prediction in a single column.
    missing : array of shape (n_outputs,) or None
        The same for a missing value, if any row has one.
    """

    name: str
    kind: str
    values: NDArray[Any]
    average: Floats
    missing: Floats | None


class DependenceEstimator:
    """Estimates partial dependence on a sample of the rows of ``analysis``.

    Attributes
    ----------
    calendar_parts : dict
        The model's calendar features by name, such as ``weekday of order_time``.
    mean_output : array of shape (n_outputs,)
        The mean output on the unchanged sample.
    """

    def __init__(self, analysis: Performance) -> None:
        self._analysis, self._model, self._schema = analysis, analysis.model, analysis.model.schema_
        derived, matrix = self._schema.derived or (), analysis.source_matrix
        self.calendar_parts = {
            item.get_name(analysis.feature_names): item for item in derived if isinstance(item, CalendarPart)
        }
        reads_table = self._model.passes_raw_input_ or any(isinstance(item, TextScore) for item in derived)
        self._sources = FeatureMatrix(analysis.inputs.table if reads_table else matrix, matrix)
        self._rows = np.flatnonzero(analysis.sample_weights)
        self._sample, self._weights = self._select_sample()
        self._sample_outputs = self._predict_outputs(self._sources.take(self._sample), self._sample)
        self.mean_output = np.average(self._sample_outputs, axis=0, weights=self._weights)

    def _select_sample(self) -> tuple[Indices, Floats]:
        """Return row indices and their weights.

        A systematic sample in order of prediction keeps the few high probabilities of a rare class.
        """
        size = _SKLEARN_SAMPLE_SIZE if self._model.passes_raw_input_ else _SAMPLE_SIZE
        weights = self._analysis.sample_weights
        if len(self._rows) <= size:
            return self._rows, weights[self._rows]
        scores = self._compute_scores(self._analysis.inputs, slice(None))
        order = np.lexsort((scores.max(axis=1), scores.argmax(axis=1)))
        totals = weights[order].cumsum()
        return order[np.searchsorted(totals, (np.arange(size) + 0.5) / size * totals[-1])], np.ones(size)

    def _compute_scores(self, inputs: FeatureMatrix, rows: Indices | slice) -> Floats:
        """Return the raw scores of ``inputs``, with the offsets of the analysed ``rows``."""
        scores = self._model.ensemble_.compute_scores(inputs, resolve_thread_count(self._model.n_jobs))
        return scores if self._analysis.offsets is None else scores + self._analysis.offsets[rows]

    def _predict_outputs(self, sources: FeatureMatrix, rows: Indices) -> Floats:
        return self._analysis.transform_scores(
            self._compute_scores(sources.append_derived(self._schema), rows)
        )

    def _predict_replaced(self, column: int, groups: list[Indices]) -> Floats:
        """Return the sample's outputs with ``column`` copied from random rows of each of ``groups``.

        The shape is (n_groups, n_sample_rows, n_outputs).
        """
        random, outputs = np.random.default_rng(0), []
        rows = np.tile(self._sample, len(groups))
        replacements = np.concatenate([random.choice(group, len(self._sample)) for group in groups])
        batch_size = max(_MAX_BATCH_ELEMENTS // self._schema.n_encoded_features, _SAMPLE_SIZE)
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            target, source = self._sources.take(rows[batch]), self._sources.take(replacements[batch])
            table = matrix = _replace_column(target.matrix, source.matrix, column)
            if target.table is not target.matrix:
                table = _replace_column(target.table, source.table, column)
            outputs.append(self._predict_outputs(FeatureMatrix(table, matrix), rows[batch]))
        return np.concatenate(outputs).reshape(len(groups), len(self._sample), -1)

    def compute_dependence(self, feature: int | str) -> PartialDependence:
        """Return the partial dependence on a column, by index, or on one of `calendar_parts`, by name."""
        part = self.calendar_parts[feature] if isinstance(feature, str) else None
        column = part.source if part else int(feature)
        values = get_column_values(self._sources.matrix, column)[self._rows]
        name, kind = self._analysis.feature_names[column], str(self._schema.get_type(column).kind)
        if part:
            name, kind = str(feature), "number"
            values = np.floor(replace(part, source=0).compute_values(SourceColumns(values[:, None], {})))
        is_missing = np.isnan(values)
        rows, values = self._rows[~is_missing], values[~is_missing]
        if column in self._schema.categories:
            kind, (grid, groups) = "category", _group_categories(values, self._schema.categories[column])
        else:
            has_calendar = any(item.source == column for item in self.calendar_parts.values())
            grid, groups = _group_numbers(values, uses_intervals=has_calendar)
        if part and part.part == "weekday":
            kind, grid = "category", np.array(_WEEKDAYS, object)[grid.astype(np.intp)]
        groups = [rows[group] for group in groups] + [self._rows[is_missing]] * bool(is_missing.any())
        average = np.average(self._predict_replaced(column, groups), axis=1, weights=self._weights)
        missing = average[-1] if is_missing.any() else None
        return PartialDependence(name, kind, grid, average[: len(grid)], missing)

    @cached_property
    def leading_features(self) -> list[int | str]:
        """The columns that the model uses, the most important first. A date's calendar parts follow it."""
        importances = self._analysis.importances
        if importances is None:
            importances = self._compute_permutation_effects()
        order = np.argsort(-importances, kind="stable")[: np.count_nonzero(importances)].tolist()
        parts_by_column: dict[int, list[str]] = {}
        if self.calendar_parts and self._analysis.importances is not None:
            model, names = self._model, self._schema.get_encoded_names()
            gains = compute_importances(model.ensemble_, len(names), "vote" in model.history_)
            for name, part in self.calendar_parts.items():
                if gains[names.index(name)] >= _MIN_CALENDAR_FRACTION * importances[part.source]:
                    parts_by_column.setdefault(part.source, []).append(name)
        return [feature for column in order for feature in (column, *parts_by_column.get(column, ()))]

    def _compute_permutation_effects(self) -> Floats:
        """Return the mean absolute change in output from randomising each of the first columns."""
        columns = range(min(self._schema.n_features, _MAX_PERMUTED_COLUMNS))
        outputs = (self._predict_replaced(column, [self._rows])[0] for column in columns)
        return np.array([np.abs(output - self._sample_outputs).mean() for output in outputs])


def _replace_column(target: Any, source: Any, column: int) -> Any:
    """Return the array, sparse matrix or data frame ``target`` with ``column`` taken from ``source``."""
    if sparse.issparse(target):
        return sparse.hstack([target[:, :column], source[:, [column]], target[:, column + 1 :]], "csr")
    if isinstance(target, np.ndarray):
        target[:, column] = source[:, column]
        return target
    target, source = (nw.maybe_reset_index(nw.from_native(x, eager_only=True)) for x in (target, source))
    return target.with_columns(source[:, column]).to_native()


def _group_numbers(values: Floats, uses_intervals: bool) -> tuple[Floats, list[Indices]]:
    """Return a grid of ``values``, and for each grid point the indices of the values that represent it.

    The grid spans the 1st to the 99th percentile. With ``uses_intervals``, each point represents an interval
    instead, so that a date's weekday and hour average out.
    """
    grid = np.unique(values)
    if len(grid) > _MAX_GRID_POINTS:
        if uses_intervals:
            groups = np.array_split(np.argsort(values, kind="stable"), _MAX_GRID_POINTS // 2)
            return np.array([np.median(values[group]) for group in groups]), groups
        # Quantiles resolve the dense regions, and evenly spaced points the tails.
        quantiles = np.quantile(values, np.linspace(0.01, 0.99, _MAX_GRID_POINTS // 2), method="nearest")
        if quantiles[0] == quantiles[-1]:  # a nearly constant column varies only in its tails
            quantiles = np.quantile(grid, np.linspace(0, 1, _MAX_GRID_POINTS // 2), method="nearest")
        evenly_spaced = np.linspace(quantiles[0], quantiles[-1], _MAX_GRID_POINTS // 2)
        grid = np.union1d(quantiles, grid[np.searchsorted(grid, evenly_spaced)])
    return grid, [np.flatnonzero(values == value) for value in grid]


def _group_categories(values: Floats, codes: dict[str, int]) -> tuple[NDArray[Any], list[Indices]]:
    """Return the names of the most frequent categories, then "(other)", and their indices in ``values``."""
    present, counts = np.unique(values[values < UNSEEN_CODE], return_counts=True)
    frequent = present[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]].astype(np.intp)
    names = [get_category_name(group) for group in find_spellings(codes, frequent)]
    groups = [np.flatnonzero(values == code) for code in frequent]
    if len(others := np.flatnonzero(~np.isin(values, frequent))):
        names, groups = [*names, "(other)"], [*groups, others]
    return np.array(names, object), groups


def find_spellings(codes: dict[str, int], selected: Indices) -> list[list[str]]:
    """Return the spellings in ``codes`` of each of the ``selected`` category codes."""
    spellings: dict[int, list[str]] = {code: [] for code in selected.tolist()}
    for spelling, code in codes.items():
        if code in spellings:
            spellings[code].append(spelling)
    return list(spellings.values())


def get_category_name(spellings: list[str]) -> str:
    """Return the name of a code. In a version 1 model file, different categories can share one."""
    is_shared = len({normalize_text(spelling).lower() for spelling in spellings}) > 1
    return "(rare)" if is_shared else spellings[-1]
