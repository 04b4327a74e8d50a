"""The warning for a fit in which no tree has a split."""

import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import stagewise as sw

X = np.arange(30.0)[:, None]


def test_warning_names_the_tree_limit():
    with pytest.warns(ConvergenceWarning, match="No tree has a split.*min_samples_leaf=20"):
        sw.L2BoostRegressor(sw.Tree(min_samples_leaf=20)).fit(X, X[:, 0])


def test_warning_names_constant_features():
    with pytest.warns(ConvergenceWarning, match="features are constant"):
        sw.L2BoostRegressor().fit(0 * X, X[:, 0])


def test_constant_target_has_no_warning():
    with warnings.catch_warnings(action="error"):
        assert sw.L2BoostRegressor().fit(X, np.full(30, 2.0)).predict(X[:1]) == pytest.approx(2)
