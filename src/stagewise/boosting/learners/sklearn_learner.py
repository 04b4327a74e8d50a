"""Any scikit-learn estimator or pipeline as a weak learner."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

from stagewise.boosting.learners.base import Learner, TrainingData
from stagewise.boosting.problem import Problem
from stagewise.data.feature_matrix import take_rows
from stagewise.model.terms import OutputType, Readout, SklearnEstimator, is_sklearn_tree


def find_weight_keyword(estimator: Any) -> str | None:
    """Return the ``fit`` keyword that passes sample weights to ``estimator`` or its last step, or None."""
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        keyword = find_weight_keyword(last)
        return keyword and f"{name}__{keyword}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _has_transformers(parameters: dict[str, Any]) -> bool:
    """Return whether ``get_params(deep=True)`` shows a pipeline or a column transformer at any depth."""
    return any(name.rpartition("__")[2] in ("steps", "transformers") for name in parameters)


def _has_column_parameters(parameters: dict[str, Any]) -> bool:
    """Return whether a parameter may refer to columns by name, or have their values read as categories."""
    for path, value in parameters.items():
        name = path.rpartition("__")[2]
        # "from_dtype" selects only categorical dtypes, and a frame that has one is never converted.
        if name == "categorical_features" and not isinstance(value, str | None):
            return True
        if name == "monotonic_cst" and isinstance(value, dict):
            return True
    return False


def _is_numeric_tree_classifier(estimator: Any) -> bool:
    """Return whether `estimator` is a scikit-learn classification tree that reads X only as float32."""
    return (
        is_sklearn_tree(estimator)
        and is_classifier(estimator)
        and getattr(estimator, "categorical_features", None) is None
    )


def _is_finite_float32(X: Any) -> bool:
    """Return whether ``X`` is a numeric 2-D array whose values are all finite as float32."""
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind not in "iuf":
        return False
    return max(-float(X.min()), float(X.max())) <= float(np.finfo(np.float32).max)


class SklearnLearner(Learner):
    """Clones an estimator for each problem, and seeds it as scikit-learn's ensembles do."""

    def __init__(self, estimator: Any, training: TrainingData, output_type: OutputType) -> None:
        self.output_type = output_type
        self._estimator = clone(estimator)
        self._weight_keyword = find_weight_keyword(estimator)
        parameters = estimator.get_params()
        self._seed_parameters = sorted(name for name in parameters if name.split("__")[-1] == "random_state")
        self.n_seeds = len(self._seed_parameters)
        # A pipeline may select columns by name, and only the estimator can encode text.
        self._has_transformers = _has_transformers(parameters)
        self._keep_frame = (
            self._has_transformers or _has_column_parameters(parameters) or bool(training.schema.categories)
        )
        self._X = training.inputs.get_estimator_input(self._keep_frame)
        self._fit_options: dict[str, bool] = {}
        if _is_numeric_tree_classifier(estimator) and _is_finite_float32(self._X):
            # As in scikit-learn's forests: X is converted and validated once, not by each tree.
            self._X, self._fit_options = self._X.astype(np.float32, copy=False), {"check_input": False}
        self._total_weight = training.total_weight
        self._config: dict[str, bool] = {}

    def fit(self, problem: Problem, seeds: Sequence[int]) -> tuple[SklearnEstimator, Readout]:
        """Return a fitted clone, and its predictions for the training rows."""
        # Metadata routing would reject the keyword `<step>__sample_weight`.
        with config_context(enable_metadata_routing=False, **self._config):
            estimator = self._fit_clone(problem, seeds)
            fitted = SklearnEstimator(estimator, self.output_type, problem.classes, self._keep_frame)
            readout = fitted.predict_leaves(self._X)
        if type(estimator) is type(self._estimator):
            # The parameters and all rows are now validated, but a transformer may still produce a NaN.
            self._config["skip_parameter_validation"] = True
            if not self._has_transformers:
                self._config["assume_finite"] = True
        return fitted, readout

    def _fit_clone(self, problem: Problem, seeds: Sequence[int]) -> Any:
        """Return a clone fitted to the bootstrap sample, or else to the rows of positive weight."""
        # Copying an unfitted clone takes a fraction of the time of cloning again.
        seeds_by_name = dict(zip(self._seed_parameters, seeds, strict=True))
        estimator = deepcopy(self._estimator).set_params(**seeds_by_name)
        rows: Any = problem.draws
        if rows is None:
            rows = slice(None) if problem.weights.all() else np.flatnonzero(problem.weights)
        X, weights = self._X if isinstance(rows, slice) else take_rows(self._X, rows), problem.weights[rows]
        if problem.classes is None:
            y = problem.targets[rows] / weights + problem.offset
        else:
            y = problem.classes[problem.targets[rows]]
        if problem.classes is not None and not np.ptp(problem.targets[rows]):
            from sklearn.dummy import DummyClassifier

            estimator = DummyClassifier().fit(X, y)  # most classifiers reject a single class
        elif problem.draws is None and self._weight_keyword:
            # Weights that summed to 1 would leave a regularised learner nearly constant.
            weights = weights / weights.sum() * self._total_weight
            estimator.fit(X, y, **{self._weight_keyword: weights}, **self._fit_options)
        else:
            estimator.fit(X, y, **self._fit_options)
        return estimator
