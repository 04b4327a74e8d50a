"""Probabilities and predicted classes match SciPy and NumPy."""

import numpy as np
from scipy.special import expit, softmax

from stagewise.model.probabilities import (
    compute_probabilities,
    compute_row_probabilities,
    predict_class_indices,
)


def test_probabilities_match_scipy():
    scores = np.random.default_rng(1).normal(size=(300, 5)) * np.logspace(-3, 3, 300)[:, None]
    np.testing.assert_allclose(compute_probabilities(scores, 5), softmax(scores, axis=1), rtol=1e-14)
    expected = expit(scores[:, :1] * [-1, 1])
    np.testing.assert_allclose(compute_probabilities(scores[:, :1], 2), expected, rtol=1e-14, atol=1e-300)
    rows = np.concatenate([compute_row_probabilities(score) for score in scores[:, 0].tolist()])
    np.testing.assert_array_equal(rows, compute_probabilities(scores[:, :1], 2))


def test_predicted_class_is_the_first_with_the_highest_score():
    scores = np.random.default_rng(2).choice([-np.inf, -1.0, 0.0, 2.0], (500, 5))
    np.testing.assert_array_equal(predict_class_indices(scores, 5), scores.argmax(axis=1))
