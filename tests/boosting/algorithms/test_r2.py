"""AdaBoost.R2 treats a row of zero weight as absent."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from stagewise import AdaBoostRegressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("learner", [None, Ridge()])
def test_zero_weight_equals_removed_row(learner, early_stopping):
    random = np.random.default_rng(0)
    X, weights = random.random((200, 2)), random.integers(0, 3, 200)
    y, kept = 3 * X[:, 0] + X[:, 1] ** 2, weights > 0
    model = AdaBoostRegressor(learner, n_estimators=10, early_stopping=early_stopping, random_state=0)
    expected = model.fit(X[kept], y[kept], weights[kept]).predict(X)
    assert_allclose(model.fit(X, y, weights).predict(X), expected)
