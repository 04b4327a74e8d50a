"""Changes to a grown tree: its covers, new values in its leaves, and pruning."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.tree import FittedTree
from stagewise.runtime.cache import jit
from stagewise.runtime.span import Floats, Ints, Ints32


@jit
def set_covers(nodes: NDArray[Any], leaf_weights: Floats) -> None:
    """Set each node's cover from the sample weight in each leaf, shape (n_nodes, 1)."""
    for index in range(len(nodes) - 1, -1, -1):
        left = nodes[index].left
        nodes[index].cover = nodes[left].cover + nodes[left + 1].cover if left else leaf_weights[index, 0]


def set_leaf_values(tree: FittedTree, steps: Floats, monotone: Ints | None) -> None:
    """Set the leaf values to ``steps``, shape (n_nodes,), clipped to satisfy ``monotone`` if given."""
    nodes, values = tree.nodes, tree.values[:, 0]
    np.copyto(values, steps, where=nodes["feature"] < 0)
    if monotone is None:
        return
    splits = [(node, left) for node, left in enumerate(nodes["left"].tolist()) if left]
    for node, left in reversed(splits):
        child_weights = nodes["weight"][left : left + 2]
        values[node] = child_weights @ values[left : left + 2] / child_weights.sum()
    lower, upper = np.full(len(nodes), -np.inf), np.full(len(nodes), np.inf)
    for node, left in splits:
        lower[left : left + 2], upper[left : left + 2] = lower[node], upper[node]
        if direction := monotone[nodes["feature"][node]]:
            middle = min(max((values[left] + values[left + 1]) / 2, lower[node]), upper[node])
            upper[left + (direction < 0)] = lower[left + (direction > 0)] = middle
    values.clip(lower, upper, out=values)


def prune_tree(tree: FittedTree, min_gain: float) -> tuple[FittedTree, Ints32]:
    """Remove each split whose gain, and every descendant's, is below ``min_gain``.

    Returns the pruned tree, and the index in it of the node that replaces each old node, shape (n_nodes,).
    """
    nodes = tree.nodes.copy()
    left_children = nodes["left"].tolist()
    keeps_split = ((nodes["feature"] >= 0) & (nodes["gain"] >= min_gain)).tolist()
    for node in reversed(range(len(left_children))):
        if left := left_children[node]:
            keeps_split[node] = keeps_split[node] or keeps_split[left] or keeps_split[left + 1]
    replacements = list(range(len(left_children)))
    for node, left in enumerate(left_children):
        if left and not keeps_split[node]:
            replacements[left] = replacements[left + 1] = replacements[node]
    is_kept = np.equal(replacements, np.arange(len(left_children)))
    new_indices = (np.cumsum(is_kept, dtype=np.int32) - 1)[replacements]
    is_leaf = np.logical_not(keeps_split)
    nodes["left"] = new_indices[nodes["left"]]
    leaf_fields = {"feature": -1, "left": 0, "category_set": -1, "missing_left": 0, "threshold": 0, "gain": 0}
    for name, value in leaf_fields.items():
        nodes[name][is_leaf] = value
    return replace(tree, nodes=nodes[is_kept], values=tree.values[is_kept]), new_indices
