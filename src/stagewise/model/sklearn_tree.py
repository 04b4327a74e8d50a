"""A `FittedTree` as a scikit-learn decision tree, for `estimators_`, `plot_tree` and `export_text`."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from stagewise.data.matrix import Matrix
from stagewise.data.schema import Schema
from stagewise.model.predictor.forest import make_leaf_finder
from stagewise.model.tree import FittedTree
from stagewise.validation import resolve_max_features


class _FittedTreeMixin:
    """Predicts with `source_tree`, since ``tree_`` rounds X to float32 and cannot hold category sets.

    A clone or a refitted instance has no `source_tree`, and behaves as an ordinary scikit-learn tree.
    """

    source_tree: FittedTree | None = None
    input_encoder: Callable[[Any], Matrix]
    input_schema: Schema | None = None  # of `input_encoder`, whose derived columns follow those of X
    n_features_in_: int
    n_outputs_: int
    is_categorical_ = None  # `tree_` has only numeric splits

    def __getstate__(self) -> dict[str, Any]:
        caches = ("_find_leaves",) if self.source_tree is None else ("_find_leaves", "_tree")
        return {name: value for name, value in self._base.__getstate__().items() if name not in caches}

    @cached_property
    def _tree(self) -> Any:
        """``tree_``, built on first use so that loading and prediction need no private scikit-learn API."""
        if self.source_tree is None:
            raise AttributeError("tree_ is not available before fit.")
        return _build_structure(self.source_tree, self.n_features_in_, self.n_outputs_)

    @cached_property
    def _find_leaves(self) -> Callable[[Matrix], NDArray[np.int32]]:
        assert self.source_tree is not None
        return make_leaf_finder(self.source_tree)

    @property
    def tree_(self) -> Any:
        if self.source_tree is not None:
            nodes = self.source_tree.nodes
            has_categories = (nodes["category_set"] >= 0).any()
            if has_categories or (nodes["feature"] >= self.n_features_in_).any():
                raise AttributeError(
                    f"This tree splits on {'categories' if has_categories else 'derived features'}, which "
                    "scikit-learn's tree_ cannot express, so it cannot be plotted or exported. Its predict, "
                    "apply and feature_importances_ work."
                )
        return self._tree

    @tree_.setter
    def tree_(self, tree: Any) -> None:
        self._tree = tree

    @property
    def feature_importances_(self) -> Any:
        """Each feature's fraction of the tree's total gain, shape (n_features,)."""
        if self.source_tree is None:
            return self._base.feature_importances_
        splits = self.source_tree.nodes[self.source_tree.nodes["feature"] >= 0]
        schema = self.input_schema or Schema(self.n_features_in_)
        gains = np.bincount(splits["feature"], np.maximum(splits["gain"], 0), schema.n_encoded_features)
        return schema.credit_sources(gains) / (gains.sum() or 1.0)

    @property
    def _base(self) -> Any:
        """``super()``, untyped because the scikit-learn base class comes only with the subclasses."""
        return super()

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Any:
        """Discard `source_tree`, and fit a scikit-learn tree."""
        self.source_tree = None
        return self._base.fit(X, y, sample_weight, check_input)

    def get_depth(self) -> int:
        """Return the length of the longest path from the root."""
        return int(self._base.get_depth() if self.source_tree is None else _compute_depth(self.source_tree))

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        return int(
            self._base.get_n_leaves() if self.source_tree is None else len(self.source_tree.nodes) // 2 + 1
        )

    def apply(self, X: Any, check_input: bool = True) -> Any:
        """Return the index of each row's leaf, shape (n_rows,)."""
        if self.source_tree is None:
            return self._base.apply(X, check_input)
        return self._find_leaves(self.input_encoder(X)).astype(np.intp)

    def decision_path(self, X: Any, check_input: bool = True) -> Any:
        """Return a sparse matrix of shape (n_rows, n_nodes) that marks the nodes each row passes."""
        if self.source_tree is None:
            return self._base.decision_path(X, check_input)
        paths = _list_paths(self.source_tree)
        ends = np.cumsum([0, *map(len, paths)])
        return sparse.csr_matrix((np.ones(ends[-1], np.intp), np.concatenate(paths), ends))[self.apply(X)]


class FittedTreeClassifier(_FittedTreeMixin, DecisionTreeClassifier):
    """One classification tree of an ensemble."""

    def predict_proba(self, X: Any, check_input: bool = True) -> Any:
        """Return the weighted class probabilities of each row's leaf, shape (n_rows, n_classes)."""
        if self.source_tree is None:
            return super().predict_proba(X, check_input)
        return self.source_tree.values[self.apply(X)]

    def predict(self, X: Any, check_input: bool = True) -> Any:
        """Return the most probable class of each row's leaf."""
        if self.source_tree is None:
            return super().predict(X, check_input)
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


class FittedTreeRegressor(_FittedTreeMixin, DecisionTreeRegressor):
    """One regression tree of an ensemble."""

    def predict(self, X: Any, check_input: bool = True) -> Any:
        """Return the value of each row's leaf."""
        if self.source_tree is None:
            return super().predict(X, check_input)
        values = self.source_tree.values[self.apply(X)]
        return values[:, 0] if self.n_outputs_ == 1 else values


def as_sklearn_tree(
    tree: FittedTree,
    n_features: int,
    classes: NDArray[Any] | None,
    params: dict[str, Any],
    encode: Callable[[Any], Matrix] | None = None,
    schema: Schema | None = None,
) -> FittedTreeClassifier | FittedTreeRegressor:
    """Return a fitted `DecisionTreeClassifier`, or a `DecisionTreeRegressor` if there are no `classes`.

    `params` go to its constructor. `encode` converts the X passed to its methods to a matrix, and by default
    accepts numeric features. If it appends derived features to the `n_features` columns of X, `schema`
    must describe them. The estimator can be pickled if `encode` can.
    """
    estimator: FittedTreeClassifier | FittedTreeRegressor
    if classes is None:
        estimator, output_count = FittedTreeRegressor(**params), tree.values.shape[1]
    else:
        estimator, output_count = FittedTreeClassifier(**params), 1
        estimator.classes_, estimator.n_classes_ = classes, len(classes)
    estimator.n_features_in_, estimator.n_outputs_ = n_features, output_count
    if schema is not None and schema.derived:
        estimator.input_schema, n_features = schema, schema.n_encoded_features
    estimator.max_features_ = resolve_max_features(params.get("max_features"), n_features)
    estimator.source_tree, estimator.input_encoder = tree, encode or Schema(n_features).encode
    return estimator


@lru_cache(maxsize=1)
def _fit_template_stump(n_features: int) -> Any:
    """Return a ``tree_`` that supplies values for scikit-learn's private arguments and node fields."""
    return DecisionTreeRegressor(random_state=0).fit(np.eye(2, n_features), [0, 1]).tree_


def _build_structure(tree: FittedTree, n_features: int, output_count: int) -> Any:
    """Return a ``tree_``, built as unpickling does: scikit-learn has no public constructor from arrays."""
    from sklearn.tree._tree import TREE_LEAF, TREE_UNDEFINED, Tree

    shape = output_count, tree.values.shape[1] // output_count
    source, is_split = tree.nodes, tree.nodes["feature"] >= 0
    _, arguments, state = _fit_template_stump(n_features).__reduce__()
    nodes = state["nodes"][np.where(is_split, 0, 1)]  # copies of its split and of a leaf
    nodes["left_child"] = np.where(is_split, source["left"], TREE_LEAF)
    nodes["right_child"] = np.where(is_split, source["left"] + 1, TREE_LEAF)
    nodes["feature"] = np.where(is_split, source["feature"], TREE_UNDEFINED)
    nodes["threshold"] = np.where(is_split, source["threshold"], TREE_UNDEFINED)
    nodes["missing_go_to_left"] = is_split & (source["missing_left"] != 0)
    nodes["impurity"] = source["impurity"]
    nodes["n_node_samples"] = source["n_rows"]
    nodes["weighted_n_node_samples"] = source["weight"]
    structure = Tree(n_features, np.full(shape[0], shape[1], np.intp), shape[0], *arguments[3:])
    depth, values = _compute_depth(tree), np.ascontiguousarray(tree.values).reshape(-1, *shape)
    structure.__setstate__({"max_depth": depth, "node_count": len(nodes), "nodes": nodes, "values": values})
    return structure


def _compute_depth(tree: FittedTree) -> int:
    """Return the number of splits on the longest path from the root."""
    return max(map(len, _list_paths(tree))) - 1


def _list_paths(tree: FittedTree) -> list[list[int]]:
    """Return, for each node, the node indices on the path from the root to it."""
    paths = [[0]] * len(tree.nodes)
    for node, left in enumerate(tree.nodes["left"].tolist()):
        if left:
            paths[left], paths[left + 1] = [*paths[node], left], [*paths[node], left + 1]
    return paths
