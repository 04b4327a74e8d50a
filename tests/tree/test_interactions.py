"""Interaction constraints, checked on every path of deep trees."""

import numpy as np
import pytest

from stagewise import Tree
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import TreeLearner
from stagewise.boosting.problem import InteractionConstraints, Penalty, Problem
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.distributed.communicator import ParallelContext

MANY_GROUPS = (*[(9,)] * 70, (0, 1, 2), (2, 3), tuple(range(4, 9)))


def list_path_features(nodes, index=0, path=frozenset()):
    if nodes["feature"][index] < 0:
        return [path]
    path, left = path | {int(nodes["feature"][index])}, nodes["left"][index]
    return list_path_features(nodes, left, path) + list_path_features(nodes, left + 1, path)


@pytest.mark.parametrize("tree", [Tree(8), Tree(8, max_bins=32, max_features=3)], ids=["exact", "sampled"])
@pytest.mark.parametrize(("max_order", "groups"), [(1, ()), (2, ()), (0, MANY_GROUPS)])
def test_paths_use_all_that_the_constraints_allow_and_no_more(tree, max_order, groups):
    X = np.random.default_rng(0).normal(size=(3000, 10))
    schema, inputs = FeatureMatrix.from_training_data(X, False)
    learner = TreeLearner(tree, TrainingData(inputs, schema, None, ParallelContext()), "number")
    penalty = Penalty(interactions=InteractionConstraints(max_order, groups))
    problem = Problem(X.sum(axis=1) + X[:, 2], np.ones(len(X)), penalty=penalty)
    paths = [path for seed in range(5) for path in list_path_features(learner.fit(problem, [seed])[0].nodes)]
    if groups:
        assert all(any(path <= set(group) for group in groups) for path in paths)
    assert max(map(len, paths)) == max_order or (groups and max(map(len, paths)) >= 3)
