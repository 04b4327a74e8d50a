"""The built-in linear weak learner: componentwise least squares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from stagewise.boosting.learners.base import Learner, TrainingData
from stagewise.boosting.problem import Problem
from stagewise.data.categories import MAX_CATEGORIES
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import Readout, predict_leaves
from stagewise.runtime.span import Floats


class Linear(BaseEstimator):
    """Componentwise least squares as a weak learner: each round fits the best single feature.

    The sum is a linear model, sparse if boosting stops early. Missing values are imputed with the
    feature's mean, and categorical features are one-hot encoded.

    Examples
    --------
    >>> from stagewise import L2BoostRegressor, Linear
    >>> X, y = [[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 7]
    >>> L2BoostRegressor(Linear(), n_estimators=200).fit(X, y).coef_.round(3)
    array([2., 0.])
    """


class LinearLearner(Learner):
    """Fits `Linear`. Features are scaled into [-1, 1], and then centred unless that would lose sparsity."""

    output_type, n_seeds = "number", 0

    def __init__(self, training: TrainingData) -> None:
        self._inputs, X = training.inputs, training.inputs.matrix
        weights = np.ones(X.shape[0]) if training.weights is None else training.weights
        weights = weights / weights.max()
        numeric = np.flatnonzero(~training.is_categorical)
        if isinstance(X, np.ndarray):
            block, means, scales, offsets = _standardize_dense(X[:, numeric], weights)
        else:
            block, means, scales, offsets = _standardize_sparse(X, weights)
        # Each column of the design matrix is a feature index with a category code, or with -1 if numeric.
        self._blocks, self._columns = [block], [(int(feature), -1) for feature in numeric]
        for feature in training.schema.categories:
            rows = np.flatnonzero(~np.isnan(X[:, feature]))
            n_codes = min(training.schema.count_codes(feature), MAX_CATEGORIES)
            ones = np.ones(len(rows)), (rows, X[rows, feature].astype(np.intp))
            self._blocks.append(sparse.csc_array(ones, shape=(X.shape[0], n_codes)))
            self._columns += [(feature, code) for code in range(n_codes)]
        padding = 0, len(self._columns) - len(numeric)
        frequencies = [weights @ indicators / weights.sum() for indicators in self._blocks[1:]]
        self._feature_means = np.concatenate([means, *frequencies])
        self._scales = np.pad(scales, padding, constant_values=1)
        self._offsets = np.pad(offsets, padding)
        self._weights: Any = None

    def fit(self, problem: Problem, seeds: Sequence[int]) -> tuple[LinearTerm, Readout]:
        if not self._columns:
            raise ValueError("Linear() has nothing to fit: every column is a category with no values.")
        if not np.array_equal(problem.weights, self._weights):
            self._set_weights(problem.weights.copy())
        gradients = np.where(problem.weights > 0, problem.targets, 0.0) / self._total_weight
        mean = gradients.sum()
        covariances = self._multiply_columns(gradients, 1) - self._means * mean
        gains = covariances**2 / self._variances
        best = int(gains.argmax())
        slope = covariances[best] / self._variances[best] / self._scales[best]
        column_mean = self._offsets[best] - self._feature_means[best] + self._means[best] * self._scales[best]
        intercept = mean + problem.offset - slope * column_mean
        statistics = self._feature_means[best], slope, intercept, gains[best] * self._total_weight
        estimator = LinearTerm(*self._columns[best], *map(float, statistics))
        return estimator, predict_leaves(estimator, self._inputs)

    def _set_weights(self, weights: Floats) -> None:
        """Cache each column's weighted mean and variance. An infinite variance excludes a constant column."""
        self._weights, self._total_weight = weights, weights.sum()
        normalized = weights / self._total_weight
        self._means, squares = self._multiply_columns(normalized, 1), self._multiply_columns(normalized, 2)
        variances = squares - self._means**2
        self._variances = np.where(variances > 1e-12 * squares, variances, np.inf)

    def _multiply_columns(self, factors: Floats, power: int) -> Floats:
        """Return ``factors @ design_matrix**power``, shape (n_columns,)."""
        return np.concatenate([factors @ (block if power == 1 else block**power) for block in self._blocks])


def _standardize_dense(X: Any, weights: Floats) -> tuple[Any, Floats, Floats, Floats]:
    """Return the standardised ``X`` and, in its units, the feature means, scales and subtracted offsets."""
    block = X.astype(np.float64, order="F")
    is_present = ~np.isnan(block)
    block[~is_present] = 0.0
    scales = np.abs(block).max(axis=0)
    scales[scales == 0] = 1.0
    block /= scales
    means = weights @ block / np.maximum(weights @ is_present, 1e-300)
    block -= means
    block *= is_present
    block[np.abs(block) < 1e-15] = 0.0  # or rounding would give a constant column a slope
    return block, means * scales, scales, means * scales


def _standardize_sparse(X: Any, weights: Floats) -> tuple[Any, Floats, Floats, Floats]:
    """Return the same as `_standardize_dense`, but centre only the columns that store every row."""
    block, n_features = X.astype(np.float64).tocsc(), X.shape[1]
    columns, missing = np.repeat(np.arange(n_features), np.diff(block.indptr)), np.isnan(block.data)
    block.data[missing] = 0.0
    scales = abs(block).max(axis=0).toarray().ravel()
    scales[scales == 0] = 1.0
    block.data /= scales[columns]
    missing_weights = np.bincount(columns[missing], weights[block.indices[missing]], n_features)
    means = weights @ block / np.maximum(weights.sum() - missing_weights, 1e-300)
    block.data[missing] = means[columns[missing]]
    offsets = means * (np.diff(block.indptr) == X.shape[0])
    block.data -= offsets[columns]
    block.data[np.abs(block.data) < 1e-15] = 0.0
    return block, means * scales, scales, offsets * scales
