"""Factories of small synthetic datasets."""

import numpy as np
import pytest
from sklearn.datasets import make_classification, make_friedman1


def _quantize_features(X):
    """Round to well-separated values that are exact in float32, the dtype of scikit-learn's trees."""
    return np.round(X * 4096) / 4096


@pytest.fixture
def make_classification_data():
    """Return a factory of ``(X, y, weights)`` with noisy labels. Random weights prevent tied splits."""

    def make_data(n_classes=2, n_rows=400, n_features=6, seed=0):
        X, y = make_classification(
            n_rows,
            n_features,
            n_informative=4,
            n_redundant=0,
            n_classes=n_classes,
            flip_y=0.2,
            random_state=seed,
        )
        return _quantize_features(X), y, np.random.default_rng(seed).uniform(0.5, 2, n_rows)

    return make_data


@pytest.fixture
def make_regression_data():
    """Return a factory of ``(X, y, weights)`` with a noisy regression target and random weights."""

    def make_data(n_rows=400, n_features=6, seed=0):
        X, y = make_friedman1(n_rows, n_features, noise=1.0, random_state=seed)
        return _quantize_features(X), y, np.random.default_rng(seed).uniform(0.5, 2, n_rows)

    return make_data
