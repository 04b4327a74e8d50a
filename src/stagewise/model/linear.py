"""The fitted linear weak learner of one feature, and prediction with a sum of them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.data.matrix import Matrix, get_column_values
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats

_BLOCK_SIZE = 1 << 13  # elements of X per block of rows, which stays in cache while every term reads it
_SPARSE_BLOCK_SIZE = 1 << 20  # elements of a sparse X that are converted to dense at a time


@dataclass(slots=True)
class LinearTerm:
    """Predicts ``intercept + slope * (x - feature_mean)``.

    ``x`` is the feature's value, and a missing one counts as ``feature_mean``, the training mean. If there is
    a ``category`` (a code, or else -1), ``x`` is 1 for that category and 0 for any other or none.
    """

    feature: int
    category: int
    feature_mean: float
    slope: float
    intercept: float
    gain: float

    def __reduce__(self) -> tuple[Any, ...]:
        """Return a constructor call, since skops cannot restore slots."""
        return LinearTerm, astuple(self)

    def predict(self, X: Matrix) -> Floats:
        """Return the prediction for each row of X, shape (n_rows,)."""
        x = get_column_values(X, self.feature)
        x = x if self.category < 0 else (x == self.category).astype(np.float64)
        x -= self.feature_mean
        x[np.isnan(x)] = 0.0
        return self.intercept + self.slope * x


_MERGED_TERM = np.dtype(
    [
        ("feature", np.uint64),
        ("column", np.uint64),
        ("category", np.int64),
        ("feature_mean", np.float64),
        ("slope", np.float64),
        ("intercept", np.float64),
    ]
)


class LinearPredictor:
    """Predicts the sum of `terms`, each a `LinearTerm` with its weight and the index of its score.

    Terms that differ only in slope and intercept are merged first, so the cost is proportional to the number
    of features in use, not to the number of rounds.
    """

    def __init__(self, terms: Sequence[tuple[LinearTerm, float, int]]) -> None:
        self._terms = terms
        self._n_features = max(term.feature for term, _, _ in terms) + 1
        self._n_scores = max(column for _, _, column in terms) + 1

    def add_scores(self, X: Matrix, scores: Floats, first: int, last: int | None, n_threads: int) -> None:
        """Add ``terms[first:last]`` to `scores`. Reading X dominates the cost, so `n_threads` is ignored."""
        n_rows, n_features = X.shape
        if n_features < self._n_features or len(scores) != n_rows or scores.shape[1] < self._n_scores:
            raise ValueError(
                f"The linear terms need {self._n_features} features and {self._n_scores} scores per row. "
                f"Got X of shape {X.shape} and scores of shape {scores.shape}."
            )
        terms = self._merged_terms if not first and last is None else _merge_terms(self._terms[first:last])
        if isinstance(X, np.ndarray):
            _add_terms(X, terms, scores)
            return
        terms = terms.copy()
        features, terms["feature"] = np.unique(terms["feature"], return_inverse=True)
        X, block_rows = X[:, features.astype(np.intp)], _SPARSE_BLOCK_SIZE // (len(features) + 1) + 1
        for start in range(0, n_rows, block_rows):
            _add_terms(X[start : start + block_rows].toarray(), terms, scores[start : start + block_rows])

    @cached_property
    def _merged_terms(self) -> Any:
        return _merge_terms(self._terms)


def _merge_terms(terms: Sequence[tuple[LinearTerm, float, int]]) -> Any:
    """Return `_MERGED_TERM` records, with the weighted slopes and intercepts of like `terms` summed."""
    sums: dict[tuple[int, int, int, float], tuple[float, float]] = {}
    for term, weight, column in terms:
        key = term.feature, column, term.category, term.feature_mean
        slope, intercept = sums.get(key, (0.0, 0.0))
        sums[key] = slope + weight * term.slope, intercept + weight * term.intercept
    return np.array([key + coefficients for key, coefficients in sums.items()], _MERGED_TERM)


@jit
def _add_terms(X: Any, terms: Any, scores: Floats) -> None:
    block_rows = max(_BLOCK_SIZE // (len(terms) + 1), 16)
    for start in range(0, len(X), block_rows):
        for term in terms:
            feature, column, category = term.feature, term.column, term.category
            feature_mean, slope, intercept = term.feature_mean, term.slope, term.intercept
            for r in range(np.uint64(start), np.uint64(min(start + block_rows, len(X)))):
                x = np.float64(X[r, feature]) if category < 0 else np.float64(X[r, feature] == category)
                scores[r, column] += intercept + slope * (x - feature_mean if x == x else 0.0)
