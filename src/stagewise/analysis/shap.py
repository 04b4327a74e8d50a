"""SHAP values: the contribution of each feature to each row's score."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.analysis.explanation import Explanation
from stagewise.analysis.inputs import encode_inputs
from stagewise.analysis.tree_shap import TreeExplainer
from stagewise.data.matrix import Matrix
from stagewise.data.schema import Schema
from stagewise.data.temporal import TEMPORAL_KINDS, decode_seconds
from stagewise.estimators.targets import validate_offset
from stagewise.estimators.tasks import Classifier, Regressor
from stagewise.model.ensemble import build_forest
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import SklearnEstimator
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import resolve_thread_count
from stagewise.validation import integer_range

_MISSING_LABEL = "missing"
_MAX_CHUNK_VALUES = 1 << 22  # the SHAP values that `compute_top_reasons` holds at once


def shap_values(model: Any, X: Any, *, offset: Any = None) -> Explanation:
    """Return the exact SHAP values of a model that is a sum of trees or linear learners.

    A row's values and its base value sum to ``decision_function``, or to ``predict`` for a regressor
    (to its logarithm for a loss with a log link). There is one value for each column of X: the value of a
    derived feature is divided equally among the columns that it is computed from. A model that was fitted
    with an ``offset`` requires one, which is added to the base values.

    Examples
    --------
    >>> import stagewise
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0.0, 0.0, 4.0, 4.0]
    >>> model = stagewise.L2BoostRegressor(n_estimators=1, learning_rate=1.0).fit(X, y)
    >>> explanation = stagewise.shap_values(model, [[1, 0]])
    >>> explanation.values, explanation.base_values
    (array([[2., 0.]]), array([2.]))
    """
    explainer = _ModelExplainer(model)
    model.check_offset(offset)
    source_matrix, inputs = encode_inputs(model, X)
    values = explainer.compute_values(inputs.matrix, range(len(explainer.base_values)))
    base_values = np.tile(explainer.base_values, (len(values), 1))
    if (offsets := validate_offset(offset, *base_values.shape)) is not None:
        base_values += offsets
    if not isinstance(model, Classifier) or (model.n_classes_ == 2 and not model.is_multilabel_):
        values, base_values = values[..., 0], base_values[:, 0]
    labels = _format_labels(model.schema_, inputs.table, source_matrix)
    return Explanation(values, base_values, source_matrix, model.schema_.get_column_names(), labels)


def compute_top_reasons(
    model: Any, X: Any, n_reasons: int, *, offset: Any = None
) -> tuple[NDArray[np.intp], Floats]:
    """Return the indices of the columns with each row's largest absolute SHAP values, and those values.

    Both have shape (n_rows, min(n_reasons, n_features)), with the largest first and ties in column order.
    With two classes the values are the second class's, and with more those of the row's highest score.
    That score includes ``offset``, which a multiclass model that was fitted with one requires.
    """
    if not integer_range(1).accepts(n_reasons):
        raise ValueError(f"n_reasons must be an integer of at least 1. Got {n_reasons!r}.")
    explainer, inputs = _ModelExplainer(model), model.encode_features(X)
    score_indices = np.zeros(len(inputs), np.intp)
    if len(explainer.base_values) > 1:
        score_indices = model.compute_raw_scores(X, offset).argmax(axis=1)
    shape = len(inputs), min(n_reasons, model.schema_.n_features)
    column_indices, contributions = np.empty(shape, np.intp), np.empty(shape)
    chunk_size = max(_MAX_CHUNK_VALUES // inputs.matrix.shape[1], 1)
    for score_index in np.unique(score_indices).tolist():
        class_rows = np.flatnonzero(score_indices == score_index)
        for rows in np.split(class_rows, range(chunk_size, len(class_rows), chunk_size)):
            values = explainer.compute_values(inputs.matrix[rows], [score_index])[..., 0]
            order = np.argsort(-np.abs(values), axis=1, kind="stable")[:, :n_reasons]
            column_indices[rows], contributions[rows] = order, np.take_along_axis(values, order, axis=1)
    return column_indices, contributions


class _ModelExplainer:
    """Computes a model's SHAP values, on the scale of ``decision_function`` or of a regressor's score."""

    def __init__(self, model: Any) -> None:
        check_explainable(model)
        ensemble, self._schema = model.ensemble_, model.schema_
        self._thread_count = resolve_thread_count(model.n_jobs)
        self._linear_terms = [term for term in ensemble.terms if isinstance(term.member, LinearTerm)]
        tree_terms = (term for term in ensemble.terms if not isinstance(term.member, LinearTerm))
        forests = (build_forest(list(terms)) for _, terms in groupby(tree_terms, key=lambda term: term.link))
        self._tree_explainers = [
            TreeExplainer(forest, len(ensemble.baseline))
            for forest in filter(None, [ensemble.forest] if ensemble.forest else forests)
        ]
        base_values = ensemble.baseline + sum(explainer.base_values for explainer in self._tree_explainers)
        for term in self._linear_terms:
            base_values[term.column] += term.step * term.member.intercept
        if isinstance(model, Classifier):
            transform = model.get_decision_transform(len(model))
        else:
            transform = model.get_prediction_transform()
        self._scale, self.base_values = transform.scale, base_values * transform.scale + transform.offset

    def compute_values(self, matrix: Matrix, score_indices: Sequence[int]) -> Floats:
        """Return the values of an encoded ``matrix``, shape (n_rows, n_features, len(score_indices))."""
        values = np.zeros((*matrix.shape, len(score_indices)))
        for term in self._linear_terms:
            if term.column in score_indices:
                centered = replace(term.member, intercept=0.0).predict(matrix)
                values[:, term.member.feature, score_indices.index(term.column)] += term.step * centered
        for explainer in self._tree_explainers:
            explainer.add_values(matrix, score_indices, values, self._thread_count)
        values = self._schema.credit_sources(values, axis=1)
        values *= self._scale
        return values


def _format_labels(schema: Schema, table: Any, matrix: Any) -> dict[int, NDArray[np.object_]]:
    """Return the text of each row, shape (n_rows,), by the index of each categorical or temporal column."""
    labels = {
        index: np.array([*column.dictionary, _MISSING_LABEL], object)[column.indices]
        for index, column in schema.read_text(table, list(schema.categories)).items()
    }
    for index, column_type in schema.types.items():
        if column_type.kind in TEMPORAL_KINDS and isinstance(matrix, np.ndarray):
            seconds, indices = np.unique(matrix[:, index], return_inverse=True)
            texts = [
                _MISSING_LABEL if value is None else str(value).removesuffix(" 00:00:00")
                for value in decode_seconds(seconds, column_type.kind)
            ]
            labels[index] = np.array(texts, object)[indices]
    return labels


def check_explainable(model: Any) -> None:
    """Raise TypeError or ValueError unless ``model`` is a sum of built-in weak learners."""
    if not isinstance(model, Classifier | Regressor):
        raise TypeError(f"shap_values needs a stagewise estimator. Got {type(model).__name__}.")
    ensemble, name = model.get_ensemble(), type(model).__name__
    if ensemble.median:
        raise ValueError(
            f"{name} (AdaBoost.R2) predicts a weighted median, which is not a sum of trees, so it has no "
            "exact SHAP values. L2BoostRegressor and GradientBoostingRegressor do."
        )
    for term in ensemble.terms:
        if isinstance(term.member, SklearnEstimator):
            raise ValueError(
                f"shap_values needs Tree or Linear learners, but this {name} has a "
                f"{type(term.member.estimator).__name__}. shap.Explainer can estimate its values."
            )
