"""The operators that compute an ensemble's raw scores: the sum or the weighted median of its terms."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.model.ensemble import Ensemble
from stagewise.model.linear import LinearTerm
from stagewise.model.onnx.graph import Graph, to_tensor
from stagewise.model.onnx.inputs import MISSING_CODE, Features
from stagewise.model.terms import SklearnEstimator, Term
from stagewise.model.tree import NODE, FittedTree
from stagewise.runtime.span import Floats, Ints32

_BLOCK_ROWS = 48  # intermediate values stay in cache, and onnxruntime sums the trees of so few rows in order
_BRANCH_LEQ, _SUM, _NO_TRANSFORM = 0, 1, 0  # attribute values of TreeEnsemble

# The root of an ONNX tree must be a split, so a constant is a stump with two equal leaves.
_STUMP_NODES = np.zeros(3, NODE)
_STUMP_NODES["feature"], _STUMP_NODES["left"], _STUMP_NODES["category_set"] = [0, -1, -1], [1, 0, 0], -1
_NO_SETS = np.empty((0, 4), np.uint64)


class _ScalarTree(NamedTuple):
    """A tree with one output per leaf: a row in leaf ``j`` adds ``outputs[j]`` to score ``columns[j]``."""

    nodes: NDArray[Any]
    category_sets: NDArray[np.uint64]
    outputs: Floats
    columns: Ints32


def add_scores(graph: Graph, features: Features, ensemble: Ensemble) -> str:
    """Return the equivalent of `Ensemble.compute_scores`, shape (n_rows, n_scores)."""
    trees = [term.member for term in ensemble.terms if isinstance(term.member, FittedTree)]
    # A median needs an intermediate column for each term, and each categorical split needs one too.
    if ensemble.median or any(len(tree.category_sets) for tree in trees):
        return _add_block_loop(graph, features, ensemble)
    return _add_block_scores(graph, features, ensemble)


def _add_block_loop(graph: Graph, features: Features, ensemble: Ensemble) -> str:
    """Return `_add_block_scores` of all rows, computed `_BLOCK_ROWS` at a time to bound memory use."""
    zero, one, score_count = np.int64(0), np.int64(1), len(ensemble.baseline)
    shape = graph.add("Shape", features.matrix, end=1)
    row_count = graph.add("Squeeze", shape)
    last_row = graph.add("Sub", row_count, one)
    block_size = graph.add("Clip", row_count, one, np.int64(_BLOCK_ROWS))
    block_count = graph.add("Div", graph.add("Add", last_row, block_size), block_size)
    offsets = graph.add("Range", zero, block_size, one)

    def add_block(body: Graph, index: str) -> str:
        # Every iteration must return the same shape, so the last block is padded with the last row.
        rows = body.add("Min", body.add("Add", body.add("Mul", index, block_size), offsets), last_row)
        codes = {feature: body.add("Gather", column, rows) for feature, column in features.codes.items()}
        block = Features(body.add("Gather", features.matrix, rows), features.width, codes)
        return _add_block_scores(body, block, ensemble)

    blocks = graph.add_loop(block_count, add_block, score_count)
    padded = graph.add("Reshape", blocks, np.array([-1, score_count], np.int64))
    return graph.add("Slice", padded, np.zeros(1, np.int64), shape)


def _add_block_scores(graph: Graph, features: Features, ensemble: Ensemble) -> str:
    if not ensemble.median:
        return _add_sum(graph, features, ensemble.baseline, ensemble.terms)
    # Each term adds to a separate column, which gives the predictions of all weak learners.
    terms = [Term(term.member, "value", 1.0, column) for column, term in enumerate(ensemble.terms)]
    return _add_weighted_median(graph, _add_sum(graph, features, np.zeros(len(terms)), terms), ensemble.steps)


def _add_weighted_median(graph: Graph, predictions: str, weights: Floats) -> str:
    """Return the equivalent of `compute_weighted_median`, shape (n_rows, 1)."""
    count = np.array([len(weights)], np.int64)
    ascending, order = graph.add_multi_output("TopK", 2, predictions, count, largest=0)
    cumulative = graph.add("CumSum", graph.add("Gather", weights, order), np.int64(1))
    half = graph.add("Mul", graph.select_columns(cumulative, [-1]), 0.5)
    reaches_half = graph.cast(graph.add("GreaterOrEqual", cumulative, half), np.int32)
    return graph.add("GatherElements", ascending, graph.add("ArgMax", reaches_half, axis=1), axis=1)


def _add_sum(graph: Graph, features: Features, baseline: Floats, terms: list[Term]) -> str:
    """Return `baseline` plus the outputs of `terms`, shape (n_rows, n_scores)."""
    # The baseline comes first, as in `Ensemble.compute_scores`, so that rounding and ties are the same.
    trees = [_make_constant_tree(value, column) for column, value in enumerate(baseline) if value]
    linear = []
    for term in terms:
        if isinstance(term.member, SklearnEstimator):
            raise ValueError(
                f"The weak learner {type(term.member.estimator).__name__} cannot be exported to ONNX. "
                "Fit the model with Tree or Linear as its estimator, or a list of them."
            )
        if isinstance(term.member, LinearTerm):
            linear.append((term.member, term.step, term.column))
        else:
            trees += _make_scalar_trees(term.member, *term.outputs(term.member.values))
    total = _add_trees(graph, features, trees or [_make_constant_tree(0.0, 0)], len(baseline))
    if not linear:
        return total
    return graph.add("Add", total, _add_linear_terms(graph, features, linear, len(baseline)))


def _add_linear_terms(
    graph: Graph, features: Features, terms: list[tuple[LinearTerm, float, int]], n_scores: int
) -> str:
    """Return the sum of `terms`, each with its weight and score index, as one matrix product."""
    # Folding the feature means into the intercepts would lose the low digits of a timestamp.
    rows: dict[tuple[int, int, float], int] = {}
    slopes, intercepts = np.zeros((len(terms), n_scores)), np.zeros(n_scores)
    for term, weight, column in terms:
        row = rows.setdefault((term.feature, term.category, term.feature_mean), len(rows))
        slopes[row, column] += weight * term.slope
        intercepts[column] += weight * term.intercept
    feature_indices, categories, means = map(np.array, zip(*rows, strict=True))
    x = graph.select_columns(features.matrix, feature_indices)
    if (categories >= 0).any():
        matches = graph.cast(graph.add("Equal", x, categories.astype(np.float64)), np.float64)
        x = graph.add("Where", categories >= 0, matches, x)
    x = graph.add("Sub", x, means.astype(np.float64))
    x = graph.add("Where", graph.add("IsNaN", x), 0.0, x)
    return graph.add("Gemm", x, slopes[: len(rows)], intercepts)


def _make_constant_tree(value: float, column: int) -> _ScalarTree:
    return _ScalarTree(_STUMP_NODES, _NO_SETS, np.full(3, value), np.full(3, column, np.int32))


def _make_scalar_trees(tree: FittedTree, outputs: Floats, columns: Ints32) -> list[_ScalarTree]:
    """Return a copy of `tree` for each column of `outputs`, since an ONNX leaf adds to only one score."""
    if tree.nodes["feature"][0] < 0:
        return [_make_constant_tree(value, columns[0] + k) for k, value in enumerate(outputs[0])]
    return [
        _ScalarTree(tree.nodes, tree.category_sets, values, columns + k) for k, values in enumerate(outputs.T)
    ]


def _add_trees(graph: Graph, features: Features, trees: list[_ScalarTree], n_scores: int) -> str:
    """Return the sum of `trees` as one ``TreeEnsemble`` operator, shape (n_rows, n_scores)."""
    # np.concatenate would compare the record types of every pair, which costs more than the copy.
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), NODE)
    roots = np.cumsum([0, *(len(tree.nodes) for tree in trees)])[:-1]
    first_sets = np.cumsum([0, *(len(tree.category_sets) for tree in trees)])
    is_leaf = nodes["feature"] < 0
    # ONNX has separate index spaces for splits and leaves.
    node_ids = np.where(is_leaf, np.cumsum(is_leaf), np.cumsum(~is_leaf)) - 1
    splits = nodes[~is_leaf]
    tree_indices = np.searchsorted(roots, np.flatnonzero(~is_leaf), side="right") - 1
    left = roots[tree_indices] + splits["left"]

    has_set = splits["category_set"] >= 0
    sets = np.concatenate([tree.category_sets for tree in trees])
    sets = sets[first_sets[tree_indices[has_set]] + splits["category_set"][has_set]]
    matrix, columns = _add_split_indicators(graph, features, splits[has_set], sets)
    splits["feature"][has_set] = columns
    splits["threshold"][has_set] = 0.5
    return graph.add(
        "TreeEnsemble",
        matrix,
        n_targets=n_scores,
        aggregate_function=_SUM,
        post_transform=_NO_TRANSFORM,
        tree_roots=node_ids[roots],
        nodes_modes=to_tensor(np.full(len(splits), _BRANCH_LEQ, np.uint8)),
        nodes_featureids=splits["feature"],
        nodes_splits=to_tensor(splits["threshold"]),
        nodes_missing_value_tracks_true=splits["missing_left"],
        nodes_truenodeids=node_ids[left],
        nodes_trueleafs=is_leaf[left].view(np.uint8),
        nodes_falsenodeids=node_ids[left + 1],
        nodes_falseleafs=is_leaf[left + 1].view(np.uint8),
        leaf_targetids=np.concatenate([tree.columns for tree in trees])[is_leaf],
        leaf_weights=to_tensor(np.concatenate([tree.outputs for tree in trees])[is_leaf]),
    )


def _add_split_indicators(
    graph: Graph, features: Features, splits: NDArray[Any], sets: NDArray[np.uint64]
) -> tuple[str, Ints32]:
    """Append an indicator column for each distinct categorical split, with 0 for left and 1 for right.

    Return the matrix and each split's column index. ``TreeEnsemble`` has a set-membership test, but
    onnxruntime copies the subtree below it for each category, which is exponential in the depth.
    """
    goes_left = np.unpackbits(sets.astype("<u8").view(np.uint8), axis=1, bitorder="little")
    goes_left[:, MISSING_CODE] = splits["missing_left"] != 0
    keys = np.packbits(goes_left, axis=1).view("V32")[:, 0]
    indicators, columns, width = [], np.empty(len(splits), np.int32), features.width
    for feature in np.unique(splits["feature"]).tolist():
        indices = np.flatnonzero(splits["feature"] == feature)
        _, distinct, inverse = np.unique(keys[indices], return_index=True, return_inverse=True)
        indicators.append(graph.add("Gather", 1 - goes_left[indices[distinct]].T, features.codes[feature]))
        columns[indices] = width + inverse
        width += len(distinct)
    if not indicators:
        return features.matrix, columns
    appended = graph.cast(graph.concatenate_columns(indicators), np.float64)
    return graph.concatenate_columns([features.matrix, appended]), columns
