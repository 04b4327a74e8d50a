"""The derived features that AutoBoost proposes, as functions that fit them to a fold's training rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from stagewise.boosting.category_encoding import CategoryEncoder, standardize_targets
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.rule import Task
from stagewise.data import derived
from stagewise.data.columns import DictionaryColumn
from stagewise.data.schema import Schema
from stagewise.data.splits import Split
from stagewise.runtime.span import Floats

type Encoding = tuple[Sequence[derived.DerivedFeature], list[Floats]]
"""Fitted features, and their values for the training rows. Those never depend on the row's own target."""

type Encoder = Callable[[Floats], Encoding]
"""Fits features to the rows of positive weight. It returns the same columns for any weights."""

_MIN_ENCODED_CATEGORIES = 32  # with fewer, trees do as well with the categories themselves
_MAX_DATE_DIFFERENCES = 6
_MIN_TEXT_VALUES, _MIN_MEAN_TOKENS, _TEXT_SAMPLE_SIZE = 32, 1.5, 500
_MAX_VOCABULARY = 50_000
_RIDGE_PENALTIES = 0.3, 1.5, 8.0


def create_fixed_encoder(features: Sequence[derived.DerivedFeature], matrix: Any) -> Encoder:
    """Return the encoder of ``features`` that do not depend on the targets, leaving out constant ones."""
    values = derived.compute_derived_values(features, derived.SourceColumns(matrix, {}))
    varying = [
        index for index, column in enumerate(values) if np.fmin.reduce(column) < np.fmax.reduce(column)
    ]
    encoding = [features[index] for index in varying], [values[index] for index in varying]
    return lambda weights: encoding


def list_calendar_features(schema: Schema, sources: Sequence[int]) -> list[derived.DerivedFeature]:
    """Return the calendar parts of the date columns among ``sources``, and the time between pairs of them."""
    dates = [index for index in sources if schema.get_type(index).kind == "date"]
    differences = [derived.Arithmetic(later, "-", earlier) for earlier, later in combinations(dates, 2)]
    parts = [derived.CalendarPart(index, part) for index in dates for part in derived.CALENDAR_PARTS]
    return [*parts, *differences[:_MAX_DATE_DIFFERENCES]]


def list_arithmetic_features(sources: Sequence[int]) -> list[derived.DerivedFeature]:
    """Return the difference, product and ratio of each pair of the columns ``sources``."""
    pairs = combinations(sources, 2)
    return [
        derived.Arithmetic(first, operator, second)
        for first, second in pairs
        for operator in derived.OPERATORS
    ]


def create_category_encoder(task: Task, data: TrainingData, splits: list[Split], has_slopes: bool) -> Encoder:
    """Return the encoder of target statistics and frequencies, for all columns of many categories."""
    schema = data.schema
    sources = [index for index in schema.categories if schema.count_codes(index) > _MIN_ENCODED_CATEGORIES]
    if not sources:
        return create_fixed_encoder([], data.inputs.matrix)
    encoder = CategoryEncoder(task, data, sources, splits, has_slopes)

    def fit_encoding(weights: Floats) -> Encoding:
        (statistics, values), (counts, count_values) = (
            encoder.fit_features(weights),
            encoder.fit_counts(weights),
        )
        return [*statistics, *counts], [*values, *count_values]

    return fit_encoding


def find_text_columns(schema: Schema) -> list[int]:
    """Return the categorical columns that have many distinct values, typically of several words each."""

    def is_text(values: list[str]) -> bool:
        sample = values[:: len(values) // _TEXT_SAMPLE_SIZE + 1]
        n_words = sum(
            any(map(str.isalpha, token)) for value in sample for token in derived.split_tokens(value)
        )
        return len(values) >= _MIN_TEXT_VALUES and n_words >= _MIN_MEAN_TOKENS * len(sample)

    return [index for index, codes in schema.categories.items() if is_text(list(codes))]


def drop_unique_texts(schema: Schema, matrix: Any) -> Schema:
    """Return ``schema`` without the free texts that occur once in ``matrix``, so that a model omits them."""
    categories = dict(schema.categories)
    free_text = tuple(
        index for index in find_text_columns(schema) if index in schema.high_cardinality_columns
    )
    for index in free_text:
        n_codes = schema.count_codes(index)
        counts = np.bincount(
            derived.get_category_indices(derived.SourceColumns(matrix, {}), index, n_codes), minlength=n_codes
        )
        categories[index] = {text: code for text, code in categories[index].items() if counts[code] > 1}
    return replace(schema, categories=categories, free_text=free_text)


class TextEncoder:
    """Fits a `TextScore` of the column ``source``: ridge regression on its IDF-weighted terms."""

    def __init__(self, task: Task, source: int, text: DictionaryColumn, splits: list[Split]) -> None:
        self._source, self._indices, self._splits = source, text.indices, splits
        self._targets, self._weight_unit = standardize_targets(task), task.weights.mean()
        terms, frequencies = list(map(derived.extract_terms, text.dictionary)), Counter[str]()
        for text_terms in terms:
            frequencies.update(text_terms)
        ranked = sorted((-count, term) for term, count in frequencies.items() if count > 1)[:_MAX_VOCABULARY]
        self._vocabulary = tuple(term for _, term in ranked)
        term_indices = {term: index for index, term in enumerate(self._vocabulary)}
        self._terms, self._term_counts = derived.build_term_matrix(terms, term_indices)
        idf = 1 + np.log(len(terms) / -np.array([count for count, _ in ranked], np.float64))
        self._term_scales = idf / np.sqrt((self._terms**2 @ idf**2).mean() or 1.0)  # rows of unit mean norm
        self._design = self._terms @ sparse.diags_array(self._term_scales)
        train, validation = splits[0]
        self._penalty = min(
            _RIDGE_PENALTIES, key=lambda penalty: self._score_penalty(penalty, task, train, validation)
        )

    def __call__(self, weights: Floats) -> Encoding:
        if not self._vocabulary:
            return [], []
        feature = derived.TextScore(self._source, self._vocabulary, self._fit_weights(weights, self._penalty))
        values = self._compute_values(np.zeros_like(feature.weights), slice(None))
        for train, validation in self._splits:
            if (weights * validation).any():
                values[validation] = self._compute_values(
                    self._fit_weights(weights * train, self._penalty), validation
                )
        return [feature], [values]

    def _compute_values(self, term_weights: Floats, rows: Any) -> Floats:
        return derived.expand_text_scores(self._terms @ term_weights, self._term_counts, self._indices[rows])

    def _score_penalty(self, penalty: float, task: Task, train: Any, validation: Any) -> float:
        """Return the squared error on one split."""
        scores = self._compute_values(self._fit_weights(task.weights * train, penalty), validation)[:, :-1]
        errors = np.nan_to_num(scores) - self._targets.T[validation]
        return float(task.weights[validation] @ (errors**2).sum(axis=1))

    def _fit_weights(self, weights: Floats, penalty: float) -> Floats:
        """Return each term's weight for each output. Rows of the same text are pooled first."""
        codes, weights, size = self._indices + 1, weights / self._weight_unit, len(self._term_counts) + 1
        roots = np.sqrt(np.bincount(codes, weights, size)[1:])
        rows = np.flatnonzero(roots)
        design = sparse.diags_array(roots[rows]) @ self._design[rows]
        solutions = np.zeros((len(self._targets), len(self._vocabulary)))
        for solution, target in zip(solutions, self._targets, strict=True) if design.nnz else ():
            response = np.bincount(codes, weights * target, size)[1:][rows] / roots[rows]
            solution[:] = lsqr(design, response, np.sqrt(penalty), atol=1e-3, btol=1e-3, iter_lim=40)[0]
        return np.ascontiguousarray((solutions * self._term_scales).T)
