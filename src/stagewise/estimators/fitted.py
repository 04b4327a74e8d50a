"""The base class of all estimators: raw scores, weak learners, importances, truncation and saving."""

import copy
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.callback import CallbackSupportMixin
from sklearn.exceptions import NotFittedError

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.matrix import FLOAT_DTYPES
from stagewise.data.schema import Schema
from stagewise.distributed.collections import is_dask_collection, map_rows
from stagewise.estimators.fit_data import DataValidator
from stagewise.estimators.members import compute_importances, export_weak_learners
from stagewise.estimators.targets import validate_offset
from stagewise.estimators.tree_table import build_tree_table
from stagewise.model.ensemble import Ensemble
from stagewise.model.serialization.container import ModelFileError
from stagewise.model.serialization.model_file import save
from stagewise.model.serialization.pickle_state import flatten_state, restore_state
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import resolve_thread_count
from stagewise.validation import IS_BOOLEAN, IS_NONE, Constraint, integer_range


class BoundInput(NamedTuple):
    """An X of a running fit, with its offset or its raw scores, for a scorer's or a callback's model."""

    X: Any
    offset: Any = None
    scores: Floats | None = None


_TRANSIENT_ATTRIBUTES = "_exported_learners", "_bound_inputs"


class EnsembleEstimator(CallbackSupportMixin, BaseEstimator):
    """A fitted `Ensemble` behind scikit-learn's estimator interface.

    Attributes
    ----------
    history_ : dict of arrays
        One value for each round: ``"round"``, the algorithm's metrics, and any validation metrics.
    stop_reason_ : str
        Why fitting ended.
    table_ : dict
        The schema of the training file. Only models fitted by the command have it.
    estimator_ : estimator
        A copy of the weak learner.
    uses_offset_ : bool
        Whether ``fit`` was given an ``offset``, which every prediction then requires.
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "n_jobs": integer_range(1)
        | Constraint("a negative one", integer_range(-np.inf, -1).accepts)
        | IS_NONE,
        "verbose": integer_range(0) | IS_BOOLEAN,
        "random_state": integer_range(0, 2**32 - 1)
        | Constraint("a RandomState", lambda value: isinstance(value, np.random.RandomState))
        | IS_NONE,
    }
    random_state: Any
    verbose: int
    n_estimators: int
    n_jobs: int | None

    ensemble_: Ensemble
    schema_: Schema
    history_: dict[str, NDArray[Any]]
    stop_reason_: str
    stopped_early_: bool
    estimator_: Any
    table_: dict[str, Any]
    passes_raw_input_: bool
    uses_offset_ = False
    _bound_inputs: tuple[BoundInput, ...] = ()
    _supports_offset: ClassVar[bool] = False

    def _store_parameters(self, parameters: dict[str, Any]) -> None:
        """Store a constructor's ``locals()`` as attributes."""
        self.__dict__.update(
            {name: value for name, value in parameters.items() if name not in ("self", "__class__")}
        )

    def _set_fitted_attributes(self, **fitted: Any) -> None:
        for name in _TRANSIENT_ATTRIBUTES:
            self.__dict__.pop(name, None)
        self.__dict__.update(fitted)

    def _create_validator(self) -> DataValidator:
        """Return the validator of this estimator's training data."""
        class_weight = getattr(self, "class_weight", None)
        class_weights = () if class_weight is None else (class_weight,)
        return DataValidator(type(self).__name__, is_classifier(self), class_weights)

    def apply_class_weight(self, y: NDArray[Any], weights: Floats | None, training: bool) -> Floats | None:
        """Return ``weights`` times the class weights of the labels ``y``. :meta private:"""
        return self._create_validator().apply_class_weights(y, weights, training)

    def __sklearn_is_fitted__(self) -> bool:
        return "ensemble_" in vars(self)

    def get_ensemble(self) -> Ensemble:
        """Return ``ensemble_``, or raise `NotFittedError`. :meta private:"""
        if "ensemble_" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call 'fit' first.")
        return self.ensemble_

    def encode_features(self, X: Any) -> FeatureMatrix:
        """Return X encoded by the training schema. :meta private:"""
        return FeatureMatrix.from_schema(X, self.passes_raw_input_, self.schema_, type(self).__name__)

    def _check_offset_support(self, offset: Any) -> None:
        if offset is not None and not self._supports_offset:
            raise ValueError(f"{type(self).__name__} does not support offset. Use gradient boosting.")

    def check_offset(self, offset: Any) -> None:
        """Raise `ValueError` if a prediction's ``offset`` is missing or unsupported. :meta private:"""
        self._check_offset_support(offset)
        if offset is None and self.uses_offset_:
            raise ValueError(
                f"This {type(self).__name__} was fitted with an offset, so its predictions need one too. "
                "Pass offset, or offset=0 for the prediction without it (a rate per unit of exposure)."
            )

    def _try_row_scores(self, X: Any, offset: Any = None) -> Floats | float | None:
        """Return `Ensemble.try_row_scores` if X is an array of one row that needs no encoding, or None."""
        try:
            ensemble, shape = self.ensemble_, self.schema_.plain_row_shape
        except AttributeError:  # `compute_raw_scores` raises NotFittedError
            return None
        is_encoded_row = type(X) is np.ndarray and X.shape == shape and X.dtype in FLOAT_DTYPES
        return (
            ensemble.try_row_scores(X)
            if is_encoded_row and offset is None and not self.uses_offset_
            else None
        )

    def compute_raw_scores(self, X: Any, offset: Any = None) -> Floats:
        """Return the ensemble's scores plus ``offset``, shape (n_rows, n_scores). :meta private:"""
        for bound in self._bound_inputs:
            if bound.X is X and offset is None:
                if bound.scores is not None:
                    return bound.scores.copy()
                offset = bound.offset
        if offset is None and not self.uses_offset_:
            return self._compute_ensemble_scores(X)
        self.check_offset(offset)
        scores = self._compute_ensemble_scores(X)
        offsets = validate_offset(offset, *scores.shape)
        return scores if offsets is None else scores + offsets

    def _compute_ensemble_scores(self, X: Any) -> Floats:
        ensemble = self.get_ensemble()
        matrix = self.schema_.get_unchecked_matrix(X) if ensemble.is_tree_sum else None
        if matrix is not None and (scores := ensemble.try_scores(matrix, self.n_jobs)) is not None:
            return scores
        inputs = self.encode_features(X)
        return ensemble.compute_scores(inputs, resolve_thread_count(self.n_jobs) if len(inputs) > 64 else 1)

    def _iterate_stages(self, X: Any, offset: Any = None) -> Iterator[tuple[int, Floats]]:
        """Yield each number of rounds, with scores that the next stage overwrites."""
        ensemble, inputs = self.get_ensemble(), self.encode_features(X)
        self.check_offset(offset)
        offsets = validate_offset(offset, len(inputs), len(ensemble.baseline))
        stages = ensemble.iterate_staged_scores(inputs, resolve_thread_count(self.n_jobs))
        return enumerate(stages if offsets is None else (scores + offsets for scores in stages), 1)

    def _predict_transformed(self, X: Any, offset: Any, transform: Callable[[Any, Floats], Any]) -> Any:
        """Return ``transform(self, scores)`` for the scores of X. Dask data gives a Dask array."""
        if not is_dask_collection(X):
            return transform(self, self.compute_raw_scores(X, offset))
        from stagewise.estimators.cluster_data import align_column  # imports Dask

        # An empty result gives Dask the dtype and the number of columns.
        empty = transform(self, np.zeros((1, len(self.get_ensemble().baseline))))[:0]
        self.check_offset(offset)
        predict = partial(EnsembleEstimator._predict_transformed, transform=transform)
        return map_rows(predict, self, X, empty, align_column(None, X, offset, "offset"))

    def predict_raw(self, X: Any, offset: Any = None) -> Floats:
        """Return the sum F(x), shape (n_rows,), or with a column for each of many classes or labels.

        For AdaBoost with two classes that is the textbook's Σ α h(x), half the log-odds. Gradient boosting
        adds ``offset``, here and in the other prediction methods. AdaBoost.R2 raises ValueError.
        """
        self._check_additive()
        return self._predict_transformed(X, offset, type(self)._transform_to_sum)

    def staged_predict_raw(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Yield `predict_raw` after each round."""
        self._check_additive()
        return (self._transform_to_sum(scores) for _, scores in self._iterate_stages(X, offset))

    def _check_additive(self) -> None:
        if self.get_ensemble().median:
            raise ValueError(
                f"{type(self).__name__} (AdaBoost.R2) predicts a weighted median, not a sum, so predict_raw "
                "does not apply. Use predict."
            )

    def _transform_to_sum(self, scores: Floats) -> Floats:
        """Return `predict_raw` of the ensemble's ``scores``, as a new array."""
        return (scores[:, 0] if scores.shape[1] == 1 else scores).copy()

    def truncated(self, n_rounds: int) -> Self:
        """Return the model of the first ``n_rounds`` rounds. This one is unchanged."""
        if not integer_range(1, len(self)).accepts(n_rounds):
            raise ValueError(f"n_rounds must be an integer from 1 to {len(self)}. Got {n_rounds!r}.")
        model = copy.copy(self)
        if "n_estimators" in vars(self):
            model.n_estimators = n_rounds
            model.stopped_early_ = self.stopped_early_ and n_rounds == len(self)
        model._set_fitted_attributes(
            ensemble_=self.ensemble_.truncated(n_rounds),
            history_={name: values[:n_rounds].copy() for name, values in self.history_.items()},
            stop_reason_=f"truncated to {n_rounds} rounds" if n_rounds < len(self) else self.stop_reason_,
        )
        return model

    def trees_to_dataframe(self) -> Any:
        """Return a pandas data frame with one row for each node, with the names of columns and categories.

        The values of the leaves that a row reaches sum to `predict_raw`. For AdaBoost.R2, their weighted
        median is ``predict``. docs/explanations.md describes the columns.
        """
        ensemble = self.get_ensemble()
        scale = self._transform_to_sum(np.ones((1, 1))).item()
        return build_tree_table(ensemble, self.schema_, vars(self).get("classes_"), scale)

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the model to a file that `stagewise.load` reads. If that fails, an existing file is intact.

        ``path`` may also be a binary file object, which is written from its position and stays open.
        The file holds no pickle. Weak learners from scikit-learn need the package skops.
        A callable ``scoring`` is saved as ``"loss"``.
        """
        if isinstance(getattr(self, "algorithm", None), type):
            raise ModelFileError(
                "A model file holds no code, so it cannot hold a custom algorithm. Use pickle."
            )
        model: Any = copy.copy(self)
        if callable(getattr(self, "scoring", None)):
            model.scoring = "loss"
        save(model, path)

    def __len__(self) -> int:
        """The number of rounds kept."""
        return len(self.get_ensemble().rounds)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return flatten_state(
            {name: value for name, value in state.items() if name not in _TRANSIENT_ATTRIBUTES}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(restore_state(state))

    def __copy__(self) -> Self:
        """Share the ensemble, which the default implementation would flatten and rebuild."""
        model = object.__new__(type(self))
        model.__dict__.update(vars(self))
        return model

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in ``fit``."""
        self.get_ensemble()
        return self.schema_.n_features

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The columns' names, if ``fit`` saw any."""
        self.get_ensemble()
        if self.schema_.names is None:
            raise AttributeError(f"{type(self).__name__} was fitted without feature names.")
        return np.array(self.schema_.names, dtype=object)

    @property
    def estimators_(self) -> list[Any]:
        """The weak learners as scikit-learn estimators; a list for a round that has one per class."""
        if vars(self).get("_exported_learners") is None:
            self._exported_learners = export_weak_learners(
                self.get_ensemble(), self.schema_, self.estimator_, vars(self).get("classes_")
            )
        return self._exported_learners

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's fraction of the gain. AdaBoost averages the weak learners' by their votes."""
        ensemble, n_columns = self.get_ensemble(), self.schema_.n_encoded_features
        return self.schema_.credit_sources(compute_importances(ensemble, n_columns, "vote" in self.history_))
