"""Conversion between an `Ensemble` and flat arrays: one array per field, with all trees concatenated."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.ensemble import Ensemble
from stagewise.model.intervals import IntervalModel
from stagewise.model.linear import LinearTerm
from stagewise.model.serialization.container import Arrays
from stagewise.model.serialization.spec import (
    ARRAY_DTYPES,
    ATTRIBUTE_NAMES,
    LINEAR_KIND,
    LINKS,
    SKLEARN_KIND,
    TREE_KIND,
)
from stagewise.model.terms import SklearnEstimator, Term
from stagewise.model.tree import NODE, FittedTree


def serialize_ensemble(ensemble: Ensemble) -> Arrays:
    """Return the arrays of `ARRAY_DTYPES`. They omit the estimators of `list_sklearn_estimators`."""
    terms = ensemble.terms
    trees = [term.member for term in terms if isinstance(term.member, FittedTree)]
    linear_terms = [term.member for term in terms if isinstance(term.member, LinearTerm)]
    nodes = np.frombuffer(b"".join(tree.nodes.tobytes() for tree in trees), NODE)
    kinds = {FittedTree: TREE_KIND, LinearTerm: LINEAR_KIND, SklearnEstimator: SKLEARN_KIND}
    columns: dict[str, Any] = {
        "score.baseline": ensemble.baseline,
        "round.n_terms": list(map(len, ensemble.rounds)),
        "term.kind": [kinds[type(term.member)] for term in terms],
        "term.link": [LINKS.index(term.link) for term in terms],
        "term.step": ensemble.steps,
        "term.column": [term.column for term in terms],
        "term.learner": [term.learner for term in terms],
        "tree.n_nodes": [len(tree.nodes) for tree in trees],
        "tree.width": [tree.values.shape[1] for tree in trees],
        "tree.n_sets": [len(tree.category_sets) for tree in trees],
        "tree.seed": [tree.seed for tree in trees],
        "value.number": np.frombuffer(b"".join(tree.values.tobytes() for tree in trees), np.float64),
        "set.word": np.frombuffer(b"".join(tree.category_sets.tobytes() for tree in trees), np.uint64),
        **{f"node.{key}": nodes[key] for key in ARRAY_DTYPES["node"]},
    }
    for key, attribute in ATTRIBUTE_NAMES["line"].items():
        columns[f"line.{key}"] = [getattr(linear, attribute) for linear in linear_terms]
    return {
        f"{section}.{key}": np.ascontiguousarray(columns[f"{section}.{key}"], dtype)
        for section, dtypes in ARRAY_DTYPES.items()
        for key, dtype in dtypes.items()
    }


def list_sklearn_estimators(ensemble: Ensemble) -> list[SklearnEstimator]:
    """Return the weak learners of `ensemble` that have no array form, in the order of their terms."""
    return [term.member for term in ensemble.terms if isinstance(term.member, SklearnEstimator)]


def deserialize_ensemble(
    arrays: Arrays, sklearn_estimators: list[SklearnEstimator], median: bool
) -> Ensemble:
    """Invert `serialize_ensemble`. Untrusted `arrays` must first pass `checks.check_ensemble_arrays`."""
    estimators: dict[int, Any] = {
        TREE_KIND: iter(_deserialize_trees(arrays)),
        LINEAR_KIND: (LinearTerm(*record) for record in _iterate_records(arrays, "line")),
        SKLEARN_KIND: iter(sklearn_estimators),
    }
    terms = [
        Term(next(estimators[kind]), LINKS[link], step, column, learner)
        for kind, link, step, column, learner in _iterate_records(arrays, "term")
    ]
    rounds = _split_by_sizes(terms, arrays["round.n_terms"])
    return Ensemble(arrays["score.baseline"].astype(np.float64), rounds, median)


def _iterate_records(arrays: Arrays, section: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(arrays[f"{section}.{key}"].tolist() for key in ARRAY_DTYPES[section]), strict=True)


def _split_by_sizes(items: Any, sizes: NDArray[Any]) -> list[Any]:
    return [items[start:stop] for start, stop in pairwise([0, *np.cumsum(sizes, dtype=np.int64).tolist()])]


def _deserialize_trees(arrays: Arrays) -> list[FittedTree]:
    all_nodes, sizes = np.zeros(len(arrays["node.feature"]), NODE), arrays["tree.n_nodes"].astype(np.int64)
    for key in ARRAY_DTYPES["node"]:
        all_nodes[key] = arrays[f"node.{key}"]
    trees = zip(
        _split_by_sizes(all_nodes, sizes),
        _split_by_sizes(arrays["value.number"].astype(np.float64), sizes * arrays["tree.width"]),
        _split_by_sizes(arrays["set.word"].astype(np.uint64).reshape(-1, 4), arrays["tree.n_sets"]),
        arrays["tree.seed"].tolist(),
        strict=True,
    )
    return [
        FittedTree(nodes, values.reshape(len(nodes), -1), sets, seed) for nodes, values, sets, seed in trees
    ]


def serialize_interval_model(model: IntervalModel) -> dict[str, Any]:
    """Return the fields of `model`, with its ensemble as arrays."""
    return vars(model) | {"log_scale": model.log_scale and serialize_ensemble(model.log_scale)}


def deserialize_interval_model(fields: dict[str, Any]) -> IntervalModel:
    """Invert `serialize_interval_model`, without validation."""
    arrays: Any = fields["log_scale"]
    log_scale: Any = arrays and deserialize_ensemble(arrays, [], False)
    return IntervalModel(**fields | {"log_scale": log_scale})
