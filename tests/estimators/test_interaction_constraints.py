"""`interaction_cst`, checked against the features on each path of the fitted trees."""

import numpy as np
import pandas as pd
import pytest

import stagewise
from stagewise import GradientBoostingClassifier, GradientBoostingRegressor

X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 5)), columns=list("abcde"))
Y = X.sum(axis=1) + X.a * X.b * X.c + X.d * X.e


def collect_paths(model):
    """Return the set of features on each path from a root to a leaf."""

    def visit(tree, node, features):
        if tree.children_left[node] < 0:
            return {features}
        features = features | {tree.feature[node]}
        return visit(tree, tree.children_left[node], features) | visit(
            tree, tree.children_right[node], features
        )

    return set().union(*(visit(learner.tree_, 0, frozenset()) for learner in model.estimators_.ravel()))


@pytest.mark.parametrize(("name", "order"), [("no_interactions", 1), ("pairwise", 2), (None, 4)])
def test_named_constraint_limits_features_per_path(name, order):
    model = GradientBoostingClassifier(interaction_cst=name, max_depth=4, n_estimators=10).fit(X, Y > 0)
    assert max(map(len, collect_paths(model))) == order


@pytest.mark.parametrize("groups", [[[0, 1], (1, 2)], [{"a", "b"}, ["b", 2]], np.array([[0, 1], [1, 2]])])
def test_paths_stay_within_one_group(groups, tmp_path):
    model = GradientBoostingRegressor(interaction_cst=groups, max_depth=4, n_estimators=30).fit(X, Y)
    model.save(tmp_path / "model")
    paths = collect_paths(stagewise.load(tmp_path / "model"))
    assert {path for path in paths if len(path) > 1} == set(map(frozenset, [(0, 1), (1, 2), (3, 4)]))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"interaction_cst": "triples"}, "'interaction_cst' parameter"),
        ({"interaction_cst": [0, 1]}, "list of groups"),
        ({"interaction_cst": [[5]]}, "holds 5"),
        ({"interaction_cst": [["z"]]}, "holds 'z'"),
        ({"interaction_cst": [[0], [1, 2]], "estimator": stagewise.Linear()}, "only with the built-in tree"),
    ],
)
def test_invalid_constraints_are_rejected(parameters, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(**parameters).fit(X, Y)
