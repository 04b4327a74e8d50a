"""Early stopping on a scikit-learn scorer."""

import copy
from collections.abc import Callable
from typing import Any

from scipy import sparse
from sklearn.utils import _safe_indexing

from stagewise.boosting.trainer import FitResult
from stagewise.data.labeled_data import LabeledData
from stagewise.estimators.fit_data import FitArguments
from stagewise.estimators.fitted import BoundInput, EnsembleEstimator
from stagewise.estimators.targets import validate_sample_weight
from stagewise.runtime.span import Floats
from stagewise.validation import IS_NONE, Constraint

SCORING_CONSTRAINT = (
    Constraint("'loss', a scorer's name", lambda value: isinstance(value, str))
    | Constraint("a callable (estimator, X, y)", callable)
    | IS_NONE
)


class ValidationScorer:
    """Calls ``scorer(model, X, y)`` with the model so far, and the validation rows as the user gave them.

    The model is given the running raw scores of those rows, so predicting them evaluates no earlier round.
    The user's weights, without class weights, are passed as ``sample_weight``.

    Parameters
    ----------
    build_attributes : callable
        Returns the fitted attributes of ``estimator`` for a `FitResult`.
    """

    def __init__(
        self,
        scorer: Callable[..., float],
        estimator: EnsembleEstimator,
        build_attributes: Callable[[FitResult], dict[str, Any]],
        arguments: FitArguments,
        validation: LabeledData,
        classes: Any,
    ) -> None:
        self._scorer, self._estimator, self._build_attributes = scorer, estimator, build_attributes
        is_holdout, rows = arguments.X_val is None, validation.source_rows
        X = arguments.X if is_holdout else arguments.X_val
        weights = arguments.sample_weight if is_holdout else arguments.sample_weight_val
        weights = validate_sample_weight(weights, X.shape[0] if hasattr(X, "shape") else len(X))
        if rows is not None:
            X = _safe_indexing(X.tocsr() if sparse.issparse(X) else X, rows)
            weights = None if weights is None else weights[rows]
        self._X, self._options = X, {} if weights is None else {"sample_weight": weights}
        self._y = validation.y if classes is None or validation.y.ndim == 2 else classes[validation.y]

    def __call__(self, result: FitResult, scores: Floats) -> float:
        model = copy.copy(self._estimator)
        model._set_fitted_attributes(
            **self._build_attributes(result), _bound_inputs=(BoundInput(self._X, scores=scores.copy()),)
        )
        return float(self._scorer(model, self._X, self._y, **self._options))
