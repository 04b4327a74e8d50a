"""Path-dependent TreeSHAP: exact Shapley values of trees, with absent features averaged by cover.

The Shapley weights are Beta integrals: a feature's value is its expected marginal contribution when each
other feature is present with probability t, integrated over t in [0, 1]. That is a polynomial in t, which
Gauss-Legendre quadrature integrates exactly from half as many points as a path has distinct features.

At a split, let f be the right child's fraction of the cover, z the fraction of the cover that passes the
earlier splits on the same feature, and F = z (1 − t) + t. For a row, let s be 0 if it fails one of those
splits, and otherwise 1 − f if it goes right or −f if it goes left. Then

    p = f + s t / F                             is the probability of the right child,
    P                                           is the product of such probabilities above the split,
    G = G_left + p (G_right − G_left)           is the expected output below it, and
    s ∫₀¹ P (G_right − G_left) z / F² dt        is what the split adds to its feature's value.

One traversal passes P down the tree and G back up, for a block of rows, which vectorises. Every G is a convex
combination of leaf outputs, so depth costs no precision.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.predictor.kernels import goes_right
from stagewise.model.predictor.layout import PREDICTOR_NODE
from stagewise.runtime.kernel import inline, kernel
from stagewise.runtime.simd import WIDTH, load, multiply_add, splat, store, where
from stagewise.runtime.span import (
    Bytes,
    Float64Matrix,
    Floats,
    Ints,
    Ints32,
    allocate_aligned,
    to_int64,
)
from stagewise.runtime.struct import Struct

BLOCK_ROWS = 128  # a multiple of WIDTH; more rows would not lower the cost per row


class Trees(Struct):
    """The nodes of all trees, and a quadrature rule for each tree."""

    nodes: Annotated[NDArray[Any], PREDICTOR_NODE]
    category_sets: Annotated[NDArray[np.uint64], 2]
    outputs: Float64Matrix
    columns: Ints32
    fractions: Floats
    roots: Ints
    point_counts: Ints
    points: Float64Matrix  # (point count, point)
    weights: Float64Matrix


class Path(Struct):
    """The splits from the root, at depth 1, to the current one. Depth 0 stands for no earlier split.

    The arrays are indexed by depth first. P and G hold all points of one vector of rows, then of the next.
    """

    is_active: Bytes  # by node, not depth: whether its subtree has a leaf to explain
    nodes: Ints
    next_children: Ints  # 0 or 1 for the child to visit next, and 2 after both
    z: Floats
    slopes: Float64Matrix  # by point: t / F
    weights: Float64Matrix  # by point: the quadrature weight times z / F²
    directions: Float64Matrix  # by row: 1 for right, -1 for left, 0 if the row fails an earlier split
    s: Float64Matrix
    probabilities: Float64Matrix  # P
    expectations: Float64Matrix  # G of a child, at index 2 * depth + side; all 1 at index 0


class Rows(Struct):
    """Features and their SHAP values, each of shape (n_features, n_rows). WIDTH divides n_rows."""

    tile: Float64Matrix
    values: Float64Matrix


def allocate_path(level_count: int, point_count: int) -> Path:
    """Return one thread's workspace for trees of ``level_count`` levels. The caller sets ``is_active``."""
    nodes, next_children = np.zeros((2, level_count), np.int64)
    slopes, weights = np.zeros((2, level_count, point_count))
    directions, s = allocate_aligned((2, level_count, BLOCK_ROWS), np.float64)
    probabilities = allocate_aligned((level_count, point_count * BLOCK_ROWS), np.float64)
    expectations = allocate_aligned((2 * level_count, point_count * BLOCK_ROWS), np.float64)
    directions[0] = probabilities[:2] = expectations[0] = 1
    return Path(
        is_active=np.empty(0, np.uint8),
        nodes=nodes,
        next_children=next_children,
        z=np.ones(level_count),
        slopes=slopes,
        weights=weights,
        directions=directions,
        s=s,
        probabilities=probabilities,
        expectations=expectations,
    )


@kernel
def traverse_tree(
    trees: Trees, path: Path, rows: Rows, tree: int, score: int, first: int, row_count: int
) -> None:
    """Add a tree's SHAP values for one ``score`` to ``rows.values``, for ``row_count`` rows from ``first``.

    The traversal is depth first. A subtree that is not in ``path.is_active`` counts as a leaf of output 0.
    """
    nodes, is_active, point_count = trees.nodes, path.is_active, trees.point_counts[tree]
    depth, path.nodes[1], path.next_children[1] = 1, trees.roots[tree], 0
    while depth:
        side = path.next_children[depth]
        if side == 0:
            _enter_split(trees, path, rows, depth, point_count, first, row_count)
        if side == 2:
            _leave_split(trees, path, rows, score, depth, point_count, first, row_count)
            depth -= 1
            continue
        child, path.next_children[depth] = to_int64(nodes[path.nodes[depth]].left) + side, side + 1
        if is_active[child] and nodes[child].left != child:
            _compute_child_probabilities(path, depth, side, trees.fractions[child], point_count, row_count)
            depth += 1
            path.nodes[depth], path.next_children[depth] = child, 0


@kernel
def traverse_trees(trees: Trees, path: Path, rows: Rows, score: int, first: int, row_count: int) -> None:
    """Call `traverse_tree` for every tree that has an active split."""
    for tree in range(len(trees.roots)):
        if trees.point_counts[tree] and path.is_active[trees.roots[tree]]:
            traverse_tree(trees, path, rows, tree, score, first, row_count)


@inline
def _enter_split(
    trees: Trees, path: Path, rows: Rows, depth: int, point_count: int, first: int, row_count: int
) -> None:
    """Compute the ``z``, ``slopes``, ``weights``, ``directions`` and ``s`` of the split at ``depth``."""
    split, previous = trees.nodes[path.nodes[depth]], depth - 1
    while previous and trees.nodes[path.nodes[previous]].tile_row != split.tile_row:
        previous -= 1
    z = path.z[depth] = path.z[previous] * trees.fractions[path.nodes[previous + 1]] if previous else 1.0
    for q in range(point_count):
        t = trees.points[point_count, q]
        reciprocal = 1 / (z * (1 - t) + t)
        path.slopes[depth, q] = t * reciprocal
        path.weights[depth, q] = trees.weights[point_count, q] * z * reciprocal * reciprocal

    features, directions, s = rows.tile[split.tile_row], path.directions[depth], path.s[depth]
    threshold, missing_direction = split.threshold, 1.0 if split.missing_right else -1.0
    is_categorical = split.category_set >= 0
    for r in range(row_count if is_categorical else 0):
        directions[r] = 1.0 if goes_right(split, trees.category_sets, features[first + r]) else -1.0
    f, previous_directions = trees.fractions[split.left + 1], path.directions[previous]
    path_direction = -1.0 if path.next_children[previous] == 1 else 1.0
    for r in range(0, row_count, WIDTH):
        if is_categorical:
            direction = load(directions, r)
        else:
            x = load(features, first + r)
            direction = where(x <= threshold, -1.0, where(x > threshold, 1.0, missing_direction))
        is_passed = load(previous_directions, r) == path_direction
        store(directions, r, where(is_passed, direction, 0.0))
        store(s, r, where(is_passed, where(direction > 0.0, 1 - f, -f), 0.0))


@inline
def _compute_child_probabilities(
    path: Path, depth: int, side: int, fraction: float, point_count: int, row_count: int
) -> None:
    """Compute P of the child on ``side`` of the split at ``depth``. It has ``fraction`` of the cover."""
    slopes, parent, child = path.slopes[depth], path.probabilities[depth], path.probabilities[depth + 1]
    for r in range(0, row_count, WIDTH):
        s = load(path.s[depth], r) * (2.0 * side - 1)
        for q in range(point_count):
            index = r * point_count + q * WIDTH
            store(child, index, load(parent, index) * multiply_add(s, slopes[q], fraction))


@inline
def _leave_split(
    trees: Trees,
    path: Path,
    rows: Rows,
    score: int,
    depth: int,
    point_count: int,
    first: int,
    row_count: int,
) -> None:
    """Compute G of the split at ``depth`` from its children's, and add its contribution to the values."""
    split = trees.nodes[path.nodes[depth]]
    left_child, values = to_int64(split.left), rows.values[split.tile_row]
    left_index, left_scale = _find_expectation(trees, path, score, left_child, 2 * depth)
    right_index, right_scale = _find_expectation(trees, path, score, left_child + 1, 2 * depth + 1)
    lefts, rights = path.expectations[left_index], path.expectations[right_index]
    results = path.expectations[2 * depth - 3 + path.next_children[depth - 1] if depth > 1 else 1]
    slopes, weights, probabilities = path.slopes[depth], path.weights[depth], path.probabilities[depth]
    f = trees.fractions[left_child + 1]
    for r in range(0, row_count, WIDTH):
        s, integral = load(path.s[depth], r), splat(0.0)
        for q in range(point_count):
            index = r * point_count + q * WIDTH
            left = load(lefts, index) * left_scale
            difference = load(rights, index) * right_scale - left
            integral = multiply_add(load(probabilities, index) * weights[q], difference, integral)
            store(results, index, multiply_add(multiply_add(s, slopes[q], f), difference, left))
        store(values, first + r, multiply_add(s, integral, load(values, first + r)))


@inline
def _find_expectation(trees: Trees, path: Path, score: int, node: int, index: int) -> tuple[int, float]:
    """Return an index into `Path.expectations` and a factor, whose product is G of ``node``.

    A split has its own ``index``. A leaf scales the row of ones, which saves filling a row with its output.
    """
    if not path.is_active[node]:
        return 0, 0.0
    if trees.nodes[node].left == node:
        return 0, trees.outputs[node, score - trees.columns[node]]
    return index, 1.0
