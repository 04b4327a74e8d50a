"""Fixtures shared by the tests of the model package."""

import numpy as np
import pytest

from stagewise.model.tree import NODE, FittedTree


def _convert_tree(estimator):
    """Return a scikit-learn tree as a `FittedTree`, renumbered so that siblings are adjacent."""
    source = estimator.tree_
    order = [0]
    nodes = np.zeros(source.node_count, NODE)
    nodes["feature"] = nodes["category_set"] = -1
    cost = source.impurity * source.weighted_n_node_samples
    for node, source_index in zip(nodes, order, strict=False):
        left, right = source.children_left[source_index], source.children_right[source_index]
        if left >= 0:
            node["feature"], node["left"] = source.feature[source_index], len(order)
            node["threshold"], node["missing_left"] = (
                source.threshold[source_index],
                source.missing_go_to_left[source_index],
            )
            node["gain"] = cost[source_index] - cost[left] - cost[right]
            order += [left, right]
    nodes["impurity"], nodes["n_rows"] = source.impurity[order], source.n_node_samples[order]
    nodes["weight"] = nodes["cover"] = source.weighted_n_node_samples[order]
    return FittedTree(nodes, source.value[order, 0], np.empty((0, 4), np.uint64))


@pytest.fixture
def convert_sklearn_tree():
    return _convert_tree
