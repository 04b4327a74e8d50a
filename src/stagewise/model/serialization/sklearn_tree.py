"""Fitted scikit-learn trees as stagewise arrays, which do not depend on scikit-learn's private tree layout.

A deserialized tree is a `FittedTreeClassifier` or a `FittedTreeRegressor` with the original's predictions.
"""

from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import check_array

from stagewise.data.categories import MAX_CATEGORIES
from stagewise.data.matrix import Matrix
from stagewise.data.schema import Schema
from stagewise.model.ensemble import Ensemble
from stagewise.model.serialization.checks import check_ensemble_arrays
from stagewise.model.serialization.container import require_valid
from stagewise.model.serialization.ensemble import deserialize_ensemble, serialize_ensemble
from stagewise.model.sklearn_tree import as_sklearn_tree
from stagewise.model.terms import Term, is_sklearn_tree
from stagewise.model.tree import NODE, FittedTree

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass
class TreeInputEncoder:
    """Encodes X as a scikit-learn tree does: numbers as float32, and each category as its index.

    ``categories`` lists the training values of each categorical column. Any other value counts as missing.
    The field names are keys of the file format.
    """

    feature_count: int
    feature_names: list[str] | None
    categories: dict[int, list[Any]]

    def __call__(self, X: Any) -> Matrix:
        if not isinstance(X, np.ndarray) and nw.dependencies.is_into_dataframe(X):
            frame = nw.from_native(X, eager_only=True)
            if self.feature_names not in (None, frame.columns):
                raise ValueError(f"X has the columns {frame.columns}, but the tree has {self.feature_names}.")
            X = self._encode_columns([column.to_numpy() for column in frame.iter_columns()])
        elif self.categories:
            array = X if isinstance(X, np.ndarray) else np.asarray(X, object)
            X = self._encode_columns(list(check_array(array, dtype=None, ensure_all_finite=False).T))
        if type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (self.feature_count,):
            return X.clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32, copy=False)
        X = check_array(X, accept_sparse="csr", dtype=np.float32, ensure_all_finite="allow-nan")
        return Schema(self.feature_count).encode(X, "The tree")

    def _encode_columns(self, columns: list[NDArray[Any]]) -> NDArray[np.float32]:
        if len(columns) != self.feature_count:
            raise ValueError(f"X has {len(columns)} features, but the tree has {self.feature_count}.")
        for feature, values in self.categories.items():
            codes = {value: code for code, value in enumerate(values)}
            columns[feature] = np.array([codes.get(value, np.nan) for value in columns[feature].tolist()])
        return np.column_stack([column.astype(np.float32) for column in columns])


def serialize_sklearn_tree(estimator: Any) -> dict[str, Any] | None:
    """Return a fitted tree as arrays and built-in values, or None if `estimator` has no such form."""
    encoder = getattr(estimator, "input_encoder", None)
    if isinstance(encoder, TreeInputEncoder) and estimator.source_tree:
        tree = estimator.source_tree
    elif is_sklearn_tree(estimator) and hasattr(estimator, "tree_") and estimator.n_outputs_ == 1:
        if (categories := _get_categories(estimator)) is None:
            return None
        names = estimator.feature_names_in_.tolist() if hasattr(estimator, "feature_names_in_") else None
        encoder = TreeInputEncoder(int(estimator.n_features_in_), names, categories)
        tree = convert_sklearn_tree(estimator.tree_, categories)
    else:
        return None
    # As an ensemble of one term, the tree has the arrays and the validation of a built-in tree.
    ensemble = Ensemble(np.zeros(tree.values.shape[1]), [[Term(tree, "value", 1.0)]])
    return vars(encoder) | {
        "parameters": estimator.get_params(deep=False),
        "classes": getattr(estimator, "classes_", None),
        "arrays": serialize_ensemble(ensemble),
    }


def deserialize_sklearn_tree(saved: dict[str, Any]) -> Any:
    """Validate what `serialize_sklearn_tree` returned, and rebuild the tree."""
    encoder = TreeInputEncoder(saved["feature_count"], saved["feature_names"], saved["categories"])
    for feature, values in encoder.categories.items():
        require_valid(
            feature in range(encoder.feature_count) and len(set(values)) == len(values) <= MAX_CATEGORIES,
            "a scikit-learn tree's categories are out of range",
        )
    schema = Schema(encoder.feature_count, None, {feature: {} for feature in encoder.categories})
    check_ensemble_arrays(saved["arrays"], [], False, schema)
    (term,) = deserialize_ensemble(saved["arrays"], [], False).terms
    tree, classes = term.member, saved["classes"]
    if not isinstance(tree, FittedTree) or tree.values.shape[1] != (1 if classes is None else len(classes)):
        raise ValueError("a scikit-learn tree does not have one value for each class")
    # The installed scikit-learn may lack a parameter of the release that fitted the tree.
    defaults = (DecisionTreeRegressor if classes is None else DecisionTreeClassifier)().get_params()
    parameters = {name: value for name, value in saved["parameters"].items() if name in defaults}
    estimator = as_sklearn_tree(tree, encoder.feature_count, classes, parameters, encoder)
    if encoder.feature_names is not None:
        estimator.feature_names_in_ = np.array(encoder.feature_names, object)
    return estimator


def _get_categories(estimator: Any) -> dict[int, list[Any]] | None:
    """Return each categorical column's values in code order, or None if a category set cannot hold them."""
    if getattr(estimator, "is_categorical_", None) is None:
        return {}
    features, categories = np.flatnonzero(estimator.is_categorical_).tolist(), {}
    for feature, values in zip(features, estimator._categorical_encoder.categories_, strict=True):
        categories[feature] = [value for value in values.tolist() if value == value]  # NaN has no code
        if values.dtype.kind not in "biufOU" or len(categories[feature]) > MAX_CATEGORIES:
            return None
    return categories


def convert_sklearn_tree(structure: Any, categories: dict[int, list[Any]]) -> FittedTree:
    """Convert a ``tree_``. The nodes are renumbered breadth first, which makes siblings adjacent."""
    children, order = np.column_stack([structure.children_left, structure.children_right]).tolist(), [0]
    for index in order:
        if children[index][0] != -1:
            is_in_range = all(index < child < len(children) for child in children[index])
            require_valid(is_in_range, "a child node is outside its tree")
            order += children[index]
    splits = np.flatnonzero(structure.children_left[order] != -1)
    originals, left = np.take(order, splits), 2 * np.arange(len(splits)) + 1
    nodes = np.zeros(len(order), NODE)
    nodes["feature"] = nodes["category_set"] = -1
    nodes["feature"][splits], nodes["left"][splits] = structure.feature[originals], left
    nodes["threshold"][splits] = structure.threshold[originals]
    nodes["missing_left"][splits] = structure.missing_go_to_left[originals]
    nodes["weight"] = nodes["cover"] = structure.weighted_n_node_samples[order]
    nodes["impurity"], nodes["n_rows"] = structure.impurity[order], structure.n_node_samples[order]
    impurity = nodes["weight"] * nodes["impurity"]
    nodes["gain"][splits] = impurity[splits] - impurity[left] - impurity[left + 1]

    categorical = np.flatnonzero(np.isin(nodes["feature"], list(categories)))
    nodes["category_set"][categorical], nodes["threshold"][categorical] = np.arange(len(categorical)), 0.0
    goes_left = np.zeros((len(categorical), 256), np.bool_)
    for row, node in zip(goes_left, categorical, strict=True):
        code_count = len(categories[nodes["feature"][node]])
        row[:code_count] = _evaluate_split(structure, order[node], code_count)
    category_sets = np.packbits(goes_left, axis=1, bitorder="little").view("<u8")
    return FittedTree(nodes, structure.value[order, 0], category_sets)


def _evaluate_split(structure: Any, node: int, code_count: int) -> NDArray[np.bool_]:
    """Return whether each category code goes left at `node`.

    scikit-learn stores a bit set or a hash seed, so its own traversal of the node as a stump decides.
    """
    tree_class, arguments, state = structure.__reduce__()
    leaf = len(state["nodes"]) - 1  # children follow their parents, so the last node is a leaf
    nodes, stump = state["nodes"][[node, leaf, leaf]], tree_class(*arguments)
    nodes["left_child"][0], nodes["right_child"][0], nodes["feature"][0] = 1, 2, 0
    stump.__setstate__({"max_depth": 1, "node_count": 3, "nodes": nodes, "values": state["values"][[0] * 3]})
    return stump.apply(np.arange(code_count, dtype=np.float32)[:, None]) == 1
