"""The built-in tree as a learner."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stagewise import L2BoostRegressor, Tree
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.factory import create_learner
from stagewise.boosting.problem import Problem
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.distributed.communicator import start_parallel_context


def test_residual_stumps_match_li_hang_example_8_2():
    schema, inputs = FeatureMatrix.from_training_data(np.arange(1.0, 11)[:, None], False)
    residuals = np.array([5.56, 5.70, 5.91, 6.40, 6.80, 7.05, 8.90, 8.70, 9.00, 9.05])
    thresholds, losses = [], []
    with start_parallel_context(1) as parallel:
        learner = create_learner(Tree(), TrainingData(inputs, schema, None, parallel), "number")
        for _ in range(6):
            tree, readout = learner.fit(Problem(residuals, np.ones(10)), [0])
            residuals = residuals - readout.table[readout.cells, 0]
            thresholds.append(tree.nodes["threshold"][0])
            losses.append(residuals @ residuals)
    assert thresholds == [6.5, 3.5, 6.5, 4.5, 6.5, 2.5]
    assert_allclose(losses, [1.930008, 0.800675, 0.478008, 0.305559, 0.228915, 0.172178], rtol=0, atol=5e-7)


@pytest.mark.parametrize(("max_categories", "expected"), [(1, "a"), (2, "ab"), (None, "abc")])
def test_max_categories_limits_separated_categories(max_categories, expected):
    means = dict(zip("abcdefgh", [12.0, 11, 10, 0, 0.1, 0.2, 0.3, 0.4], strict=True))
    X, y = [[name] for name in means] * 5, list(means.values()) * 5
    model = L2BoostRegressor(Tree(max_categories=max_categories), n_estimators=1, learning_rate=1.0).fit(X, y)
    predictions = model.predict(X[:8])
    assert "".join(np.array(list(means))[predictions == predictions.max()]) == expected
