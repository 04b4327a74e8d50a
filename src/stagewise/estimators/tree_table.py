"""The nodes of an ensemble's trees as a pandas data frame."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.categories import SHARED_CODE
from stagewise.data.schema import Schema
from stagewise.data.temporal import TEMPORAL_KINDS, decode_seconds
from stagewise.model.ensemble import Ensemble
from stagewise.model.terms import SklearnEstimator, Term
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats


def build_tree_table(ensemble: Ensemble, schema: Schema, classes: Any, scale: float) -> Any:
    """Return one row for each node, with the ensemble's scores times ``scale`` as the values.

    ``classes`` names the scores if there are several. docs/explanations.md describes the columns.
    """
    trees = list(map(_get_tree, ensemble.terms))
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("trees_to_dataframe needs pandas. Install it with: pip install pandas") from error

    nodes, sizes = np.concatenate([tree.nodes for tree in trees]), [len(tree.nodes) for tree in trees]
    roots, is_leaf = np.repeat(np.cumsum(sizes) - sizes, sizes), nodes["feature"] < 0
    node_indices, left = np.arange(len(nodes)) - roots, nodes["left"].astype(np.int64)
    parents, depths = _find_parents_and_depths(roots + left, is_leaf, np.unique(roots))
    rounds = np.repeat(np.arange(1, len(ensemble) + 1), list(map(len, ensemble.rounds)))
    decision_types, thresholds, categories = _describe_splits(nodes, trees, schema)
    values = _compute_values(ensemble) * scale
    value_names = ["value"] if values.shape[1] == 1 else [f"value_{label}" for label in classes]
    mask_integers = pd.arrays.IntegerArray
    return pd.DataFrame(
        {
            "tree_index": np.repeat(np.arange(len(trees)), sizes),
            "round": rounds.repeat(sizes),
            "node_index": node_indices,
            "node_depth": depths,
            "parent_index": mask_integers(parents - roots, parents < 0),
            "left_child": mask_integers(left, is_leaf.copy()),
            "right_child": mask_integers(left + 1, is_leaf.copy()),
            "split_feature": np.array([*schema.get_encoded_names(), None], object)[nodes["feature"]],
            "feature_index": mask_integers(nodes["feature"].astype(np.int64), is_leaf.copy()),
            "decision_type": decision_types,
            "threshold": thresholds,
            "categories": categories,
            "missing_direction": np.array(["right", "left", None])[
                np.where(is_leaf, 2, nodes["missing_left"])
            ],
            "split_gain": np.where(is_leaf, np.nan, nodes["gain"]),
            **dict(zip(value_names, np.where(is_leaf, values.T, np.nan), strict=True)),
            "tree_weight": (ensemble.steps * scale).repeat(sizes),
            "cover": nodes["cover"],
            "count": nodes["n_rows"],
        }
    )


def _get_tree(term: Term) -> FittedTree:
    """Return the weak learner of ``term``, or raise ValueError if it is not a built-in tree."""
    if isinstance(term.member, FittedTree):
        return term.member
    name = type(term.member.estimator).__name__ if isinstance(term.member, SklearnEstimator) else "Linear"
    raise ValueError(f"trees_to_dataframe needs Tree learners, but this model has a {name}.")


def _find_parents_and_depths(left: Any, is_leaf: Any, roots: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each node's parent, or -1, and its depth. ``left`` and ``roots`` index all trees' nodes."""
    parents, depths, level = np.full(len(left), -1, np.int64), np.zeros(len(left), np.int64), roots
    while len(splits := level[~is_leaf[level]]):
        level = np.concatenate([left[splits], left[splits] + 1])
        parents[level], depths[level] = np.tile(splits, 2), depths[splits[0]] + 1
    return parents, depths


def _compute_values(ensemble: Ensemble) -> Floats:
    """Return each node's output, shape (n_nodes, n_scores). The first tree's includes the baseline."""
    blocks = []
    for term in ensemble.terms:
        predictions = _get_tree(term).values
        if ensemble.median:
            blocks.append(predictions)
            continue
        outputs, columns = term.outputs(predictions)
        blocks.append(np.zeros((len(outputs), len(ensemble.baseline))))
        np.put_along_axis(blocks[-1], columns[:, None] + np.arange(outputs.shape[1]), outputs, axis=1)
    if not ensemble.median:
        blocks[0] += ensemble.baseline
    return np.concatenate(blocks)


def _describe_splits(nodes: Any, trees: list[FittedTree], schema: Schema) -> tuple[NDArray[Any], ...]:
    """Return the columns ``decision_type``, ``threshold`` and ``categories`` of all trees' ``nodes``."""
    is_numeric = (nodes["feature"] >= 0) & (nodes["category_set"] < 0)
    has_threshold = is_numeric & (nodes["threshold"] < np.inf)
    decision_types, categories = np.full((2, len(nodes)), None, object)
    decision_types[is_numeric], decision_types[has_threshold] = "not missing", "<="
    thresholds = np.where(has_threshold, nodes["threshold"], np.nan)
    for feature, column_type in schema.types.items():
        if (
            column_type.kind in TEMPORAL_KINDS
            and (rows := has_threshold & (nodes["feature"] == feature)).any()
        ):
            thresholds = thresholds.astype(object, copy=False)
            thresholds[rows] = decode_seconds(nodes["threshold"][rows], column_type.kind)

    @cache
    def list_categories(feature: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the spellings that a split can distinguish from an unseen category, and their codes."""
        is_shared, codes = feature in schema.high_cardinality_columns, schema.categories[feature]
        names = [name for name, code in codes.items() if not is_shared or code < SHARED_CODE]
        return np.array(names, object), np.array([codes[name] for name in names], np.intp)

    sets = np.concatenate(
        [tree.category_sets[tree.nodes["category_set"][tree.nodes["category_set"] >= 0]] for tree in trees]
    )
    for index, words in zip(np.flatnonzero(nodes["category_set"] >= 0), sets.astype("<u8"), strict=True):
        goes_left, feature = (
            np.unpackbits(words.view(np.uint8), bitorder="little"),
            int(nodes["feature"][index]),
        )
        # Listing the side that an unseen category does not take makes the condition hold for it too.
        is_shared = feature in schema.high_cardinality_columns
        unseen_goes_left = goes_left[SHARED_CODE] if is_shared else nodes["missing_left"][index]
        names, codes = list_categories(feature)
        decision_types[index] = "not in" if unseen_goes_left else "in"
        categories[index] = names[goes_left[codes] != unseen_goes_left].tolist()
    return decision_types, thresholds, categories
