"""The terms of an additive model: fitted weak learners, their predictions and their weighted outputs."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.model.linear import LinearTerm
from stagewise.model.predictor.forest import find_leaves
from stagewise.model.predictor.kernels import add_leaf_outputs
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats, Ints32

OutputType = Literal["class", "probabilities", "number"]
"""What a weak learner predicts: a class label, class probabilities or a regression value."""

Link = Literal["vote", "value", "log_odds", "balance"]
"""The transform of a weak learner's prediction, as `Term` defines it. It is not a GLM link function."""

_MIN_PROBABILITY = float(np.finfo(np.float64).eps)


class Readout(NamedTuple):
    """A weak learner's predictions, as a leaf index per row and a value per leaf: ``table[cells]``.

    A boosting algorithm can therefore do its arithmetic once per leaf instead of once per row.

    Attributes
    ----------
    cells : int32 array of shape (n_rows,)
        Each row's index into ``table``: its leaf in a tree, and otherwise its row or class index.
    table : array of shape (n_cells, n_classes) or (n_cells, 1)
        Class probabilities, or regression values.
    """

    cells: Ints32
    table: Floats


def is_sklearn_tree(estimator: Any) -> bool:
    """Return whether `estimator` is a scikit-learn tree, and not a subclass, without the slow import."""
    return type(estimator).__module__ == "sklearn.tree._classes"


@dataclass(slots=True)
class SklearnEstimator:
    """A fitted scikit-learn estimator used as a weak learner.

    Attributes
    ----------
    output_type : str
        Selects ``predict`` or ``predict_proba``, and how the result is interpreted.
    classes : array of shape (n_classes,)
        For a classifier, the sorted labels of its target, in the order of the scores.
    keep_frame : bool
        Whether the estimator takes a data frame unchanged, instead of the encoded matrix.
    min_probability : float
        The lower bound to which probabilities are clipped before their logarithm is taken.
    """

    estimator: Any
    output_type: OutputType
    classes: Any
    keep_frame: bool
    min_probability: float = _MIN_PROBABILITY

    def predict_leaves(self, X: Any) -> Readout:
        """Return the predictions for X, which must be in the format that the estimator was fitted on."""
        if self.output_type == "class" and self._can_traverse_directly(X):
            # The tree's own `predict` would validate X again, which takes longer than the traversal.
            tree, indices = self.estimator.tree_, np.searchsorted(self.classes, self.estimator.classes_)
            node_classes = indices[tree.value[:, 0].argmax(axis=1)].astype(np.int32)
            leaves = tree.apply(X.astype(np.float32, copy=False))
            return Readout(node_classes[leaves], _get_identity_matrix(len(self.classes)))
        if self.output_type == "class":
            labels = np.asarray(self._check_row_count(self.estimator.predict(X), X))
            indices = np.searchsorted(self.classes, labels)
            if indices.ndim != 1 or (self.classes.take(indices, mode="clip") != labels).any():
                raise ValueError(f"The weak learner {self._name} predicted a label that is not a class.")
            return Readout(indices.astype(np.int32), _get_identity_matrix(len(self.classes)))
        if self.output_type == "number":
            table = np.asarray(self.estimator.predict(X), np.float64).reshape(-1, 1)
        else:
            probabilities = self.estimator.predict_proba(X)
            table = np.zeros((len(probabilities), len(self.classes)))
            table[:, np.searchsorted(self.classes, self.estimator.classes_)] = probabilities
        if not np.isfinite(table).all():
            raise ValueError(f"The weak learner {self._name} predicted NaN or infinity.")
        return Readout(np.arange(len(table), dtype=np.int32), self._check_row_count(table, X))

    def _can_traverse_directly(self, X: Any) -> bool:
        """Return whether ``predict`` would only cast X to float32. A categorical tree also encodes it."""
        return (
            is_sklearn_tree(self.estimator)
            and getattr(self.estimator, "is_categorical_", None) is None
            and type(X) is np.ndarray
            and X.dtype.kind in "iuf"
            and X.shape[1:] == (self.estimator.tree_.n_features,)
        )

    @property
    def _name(self) -> str:
        return type(self.estimator).__name__

    def _check_row_count(self, predictions: Any, X: Any) -> Any:
        """Return `predictions` if there is one per row of X. Kernels do not check a `Readout`'s length."""
        if (count := len(predictions)) != X.shape[0]:
            raise ValueError(f"The weak learner {self._name} gave {count} predictions for {X.shape[0]} rows.")
        return predictions


FittedEstimator = FittedTree | LinearTerm | SklearnEstimator


def predict_leaves(estimator: FittedEstimator, inputs: FeatureMatrix) -> Readout:
    """Return the predictions of a fitted weak learner for the rows of `inputs`."""
    if isinstance(estimator, FittedTree):
        return Readout(find_leaves(estimator, inputs.matrix), estimator.values)
    if isinstance(estimator, LinearTerm):
        return Readout(np.arange(len(inputs), dtype=np.int32), estimator.predict(inputs.matrix)[:, None])
    return estimator.predict_leaves(inputs.get_estimator_input(estimator.keep_frame))


@dataclass(slots=True)
class Term:
    """One term of the additive model: a fitted weak learner with its weight.

    Attributes
    ----------
    member : object
        The fitted weak learner.
    link : str
        The transform of the learner's prediction, whose result is multiplied by ``step``. Two classes share
        one score.

        - ``"vote"``: 1 for the predicted class, or for two classes ±1.
        - ``"value"``: the predicted value.
        - ``"log_odds"``: the log-probabilities minus their mean, or for two classes the log-odds.
        - ``"balance"``: the probability of the second class minus that of the first.
    step : float
        The weight of the term.
    column : int
        The index of the first score that the term adds to.
    learner : int
        The index of the weak learner, if the ``estimator`` parameter is a list.
    """

    member: FittedEstimator
    link: Link
    step: float
    column: int = 0
    learner: int = 0

    def outputs(self, table: Floats) -> tuple[Floats, Ints32]:
        """Return the output of each row of `table`, shape (n_cells, width), and its first score index."""
        min_probability = getattr(self.member, "min_probability", _MIN_PROBABILITY)
        columns = np.full(len(table), self.column, np.int32)
        return compute_term_outputs(self.link, table, self.step, columns, min_probability)

    def add_to(self, scores: Floats, readout: Readout) -> None:
        """Add the term's outputs for the rows of ``readout`` to ``scores``, shape (n_rows, n_scores)."""
        add_leaf_outputs(scores, readout.cells[None], *self.outputs(readout.table))


def compute_term_outputs(
    link: Link,
    table: Floats,
    step: float | Floats,
    columns: Ints32,
    min_probability: float = _MIN_PROBABILITY,
) -> tuple[Floats, Ints32]:
    """Return `Term.outputs` for the stacked tables of many terms. `step` is a scalar or has shape (n, 1)."""
    if link == "value":
        return step * table, columns
    if link == "balance":
        return step * (table[:, -1:] - table[:, :1]), columns
    if link == "log_odds":
        logs = np.log(np.maximum(table, min_probability))
        if table.shape[1] == 2:
            return step * (logs[:, 1:] - logs[:, :1]), columns
        return step * (logs - logs.mean(axis=1, keepdims=True)), columns
    if table.shape[1] == 2:
        return np.where(table[:, 1:] > table[:, :1], step, -step), columns
    return np.full((len(table), 1), step), table.argmax(axis=1).astype(np.int32)


@cache
def _get_identity_matrix(size: int) -> Floats:
    return np.eye(size)
