"""Narrow sums and updated histograms, against plain float64 histograms that are built from scratch.

Features are small integers, so each value has its own bin in both implementations.
"""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import expit, logit

from stagewise import AdaBoostClassifier, GradientBoostingClassifier, GradientBoostingRegressor, Tree
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import TreeLearner
from stagewise.boosting.problem import Problem
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.predictor.forest import find_leaves

BIN_COUNT, MAX_DEPTH = 32, 3


class Limits(NamedTuple):
    l2: float
    min_child_weight: float


def generate_table(row_count, feature_count=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, BIN_COUNT, (row_count, feature_count)).astype(np.float64)
    return rng, X, np.sin(X[:, 1] / 4) + (X[:, 2] > 20) + X[:, 3] / BIN_COUNT


def compute_gains(X, gradients, hessians, limits):
    """Return the gain of each split ``X[:, feature] <= bin``, by feature and bin."""
    histograms = np.array(
        [
            [np.bincount(column, sums, BIN_COUNT) for column in X.T.astype(int)]
            for sums in (gradients, hessians)
        ]
    )
    left_gradient, left = histograms.cumsum(axis=2)[..., :-1]
    right_gradient, right = histograms[..., ::-1].cumsum(axis=2)[..., -2::-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = left_gradient**2 / (left + limits.l2) + right_gradient**2 / (right + limits.l2)
    gains = scores - gradients.sum() ** 2 / (hessians.sum() + limits.l2)
    return np.where(np.minimum(left, right) >= max(limits.min_child_weight, 1e-300), gains, -np.inf)


def grow_reference_tree(X, gradients, hessians, limits, depth=0):
    """Return each row's leaf value."""
    values = np.full(len(X), gradients.sum() / (hessians.sum() + limits.l2))
    if depth < MAX_DEPTH and (gains := compute_gains(X, gradients, hessians, limits)).max() > 0:
        feature, threshold = np.unravel_index(gains.argmax(), gains.shape)
        for rows in map(np.flatnonzero, (X[:, feature] <= threshold, X[:, feature] > threshold)):
            values[rows] = grow_reference_tree(X[rows], gradients[rows], hessians[rows], limits, depth + 1)
    return values


def fit_with_reference(X, y, weights, limits, learning_rate, round_count):
    """Return the training rows' scores from Newton boosting, and from `grow_reference_tree`."""
    is_binary = y.dtype == bool
    model = (GradientBoostingClassifier if is_binary else GradientBoostingRegressor)(
        n_estimators=round_count,
        learning_rate=learning_rate,
        max_depth=MAX_DEPTH,
        l2_regularization=limits.l2,
        min_child_weight=limits.min_child_weight,
    ).fit(X, y, weights)
    mean = np.average(y, weights=weights)
    scores = np.full(len(y), logit(mean) if is_binary else mean)
    for _ in range(round_count):
        means = expit(scores) if is_binary else scores
        hessians = weights * means * (1 - means) if is_binary else weights
        scores += learning_rate * grow_reference_tree(X, weights * (y - means), hessians, limits)
    return (model.decision_function if is_binary else model.predict)(X), scores


def compute_error_ratio(actual, expected, y):
    return np.mean((actual - y) ** 2) / np.mean((expected - y) ** 2)


@pytest.mark.usefixtures("growth_timeout")
class TestNarrowSums:
    @pytest.mark.parametrize(("learning_rate", "round_count", "seed_count"), [(0.1, 170, 1), (1.0, 8, 12)])
    @pytest.mark.parametrize("l2", [0.0, 1.0])
    @pytest.mark.parametrize("shifted", ["one row", "half of the rows"])
    def test_error_matches_reference_with_target_outliers_of_1e6(
        self, shifted, l2, learning_rate, round_count, seed_count
    ):
        """At learning rate 1, one near-tie changes the error by several percent, so seeds are averaged."""
        ratios = []
        for seed in range(seed_count):
            rng, X, signal = generate_table(5000, seed=seed)
            X[:, 0] = np.arange(5000) == 7 if shifted == "one row" else X[:, 0] >= BIN_COUNT // 2
            y = signal + 0.3 * rng.normal(size=5000) + 1e6 * X[:, 0]
            actual, expected = fit_with_reference(
                X, y, np.ones(5000), Limits(l2, 1.0), learning_rate, round_count
            )
            is_small = X[:, 0] == 0
            ratios.append(compute_error_ratio(actual[is_small], expected[is_small], y[is_small]))
        assert np.mean(ratios) == pytest.approx(1, abs=0.01 if seed_count == 1 else 0.03)

    @pytest.mark.parametrize("l2", [0.0, 1.0])
    def test_error_matches_reference_with_one_weight_of_1e9(self, l2):
        rng, X, signal = generate_table(5000)
        y, weights = signal + 0.3 * rng.normal(size=5000), np.where(np.arange(5000) == 7, 1e9, 1.0)
        actual, expected = fit_with_reference(X, y, weights, Limits(l2, 1.0), 0.3, 20)
        assert compute_error_ratio(actual, expected, y) == pytest.approx(1, abs=0.01)

    @pytest.mark.parametrize("limits", [Limits(1.0, 1.0), Limits(1.0, 1e-3)], ids=str)
    @pytest.mark.parametrize("is_sorted", [False, True])
    def test_loss_matches_reference_with_class_frequency_of_1_in_3000(self, is_sorted, limits):
        rng, X, signal = generate_table(30_000)
        signal += 0.3 * rng.normal(size=30_000)
        order = np.argsort(signal) if is_sorted else np.arange(30_000)
        X, y = X[order], signal[order] >= np.sort(signal)[-10]
        actual, expected = (
            np.logaddexp(0, np.where(y, -scores, scores)).mean()
            for scores in fit_with_reference(X, y, np.ones(30_000), limits, 0.3, 20)
        )
        assert actual == pytest.approx(expected, rel=0.01)

    def test_tree_matches_reference_when_root_gain_is_below_rounding_noise(self):
        X = np.tile([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], (1250, 1))
        y = (X[:, 0] != X[:, 1]) + 1e-5 * X[:, 0]  # the gain is far below the noise of narrow sums
        actual, expected = fit_with_reference(X, y, np.ones(5000), Limits(0.0, 1.0), 1.0, 1)
        np.testing.assert_allclose(actual, expected, atol=1e-9)

    def test_tree_matches_reference_when_child_weight_is_at_rescaling_limit(self):
        """The root's step is 1. Rounding the heavy side up leaves the light side under 256 steps a row."""
        _, X, signal = generate_table(8192)
        X[:, 0] = np.arange(8192) >= 3000
        y, weights = np.where(X[:, 0], signal, -3.0), np.where(X[:, 0], 256.1, 250_000.51)
        training = TrainingData(FeatureMatrix(X, X), Schema(4), None, ParallelContext())
        learner = TreeLearner(Tree(MAX_DEPTH, max_bins=255), training, "number")
        readout = learner.fit(Problem(weights * y, weights), [0])[1]
        expected = grow_reference_tree(X, weights * y, weights, Limits(0.0, 0.0))
        np.testing.assert_allclose(readout.table[readout.cells, 0], expected, atol=1e-6)


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R", "gentle"])
def test_3000_rounds_agree_with_weights_recomputed_from_the_scores(algorithm):
    rng, X, signal = generate_table(1000, 8)
    y = signal + rng.normal(size=1000) > 1
    model = AdaBoostClassifier(n_estimators=3000, algorithm=algorithm, probability="posterior").fit(X, y)
    assert len(model) == 3000
    signs, scores, errors = np.where(y, 1.0, -1.0), np.zeros(1000), []
    for term in model.ensemble_.terms:
        tree, weights = term.member, np.exp(-signs * scores / 2)
        weights /= weights.sum()
        leaves, root = find_leaves(tree, X), tree.nodes[0]
        errors.append(weights[tree.values.argmax(axis=1)[leaves] != y].sum())
        # For two classes, the decrease in Gini impurity is half of that in the squared error of the signs.
        gains = compute_gains(X, signs * weights, weights, Limits(0.0, 0.0)) / 2
        assert abs(gains[root["feature"], int(root["threshold"])] - gains.max()) < 1e-12
        assert abs(root["gain"] - gains.max()) < 1e-12
        scores += term.outputs(tree.values)[0][leaves, 0]
    np.testing.assert_allclose(model.history_["error"], errors, rtol=1e-10)
