"""The prediction methods of classifiers and of regressors, which transform the raw scores."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, RegressorMixin

from stagewise.distributed.collections import compute_collections
from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.model.output_transform import IDENTITY, OutputTransform
from stagewise.model.probabilities import (
    compute_probabilities,
    compute_row_probabilities,
    expand_logits,
    predict_class_indices,
)
from stagewise.runtime.span import Floats
from stagewise.validation import Constraint, one_of


class Classifier(ClassifierMixin, EnsembleEstimator):
    """The prediction methods of every classifier."""

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        "class_weight": Constraint("a dict", lambda value: isinstance(value, dict)) | one_of("balanced", None)
    }
    class_weight: Any
    classes_: NDArray[Any]
    is_multilabel_ = False

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return len(self.classes_)

    def get_decision_transform(self, n_rounds: int) -> OutputTransform:
        """Return the affine map from scores after ``n_rounds`` to ``decision_function``. :meta private:"""
        return IDENTITY

    def get_logit_transform(self, n_rounds: int) -> OutputTransform:
        """Return the map from the scores after ``n_rounds`` to logits, or binary log-odds. :meta private:"""
        return IDENTITY

    def _transform_to_labels(self, scores: Floats) -> NDArray[Any]:
        if self.is_multilabel_:
            return predict_class_indices(scores, 2).astype(np.int64)
        return self.classes_.take(predict_class_indices(scores, len(self.classes_)))

    def _transform_to_decision(self, scores: Floats, n_rounds: int) -> Floats:
        decision = self.get_decision_transform(n_rounds).apply(scores)
        return decision[:, 0] if len(self.classes_) == 2 and not self.is_multilabel_ else decision

    def transform_to_probabilities(self, scores: Floats, n_rounds: int, log: bool = False) -> Floats:
        """Return the probabilities of raw ``scores`` after ``n_rounds`` rounds. :meta private:"""
        transform = self.get_logit_transform(n_rounds)
        logits = scores if transform is IDENTITY else transform.apply(scores)
        n_classes = 2 if self.is_multilabel_ else len(self.classes_)
        probabilities = (
            log_softmax(expand_logits(logits, n_classes), axis=1)
            if log
            else compute_probabilities(logits, n_classes)
        )
        return probabilities[:, 1].reshape(scores.shape) if self.is_multilabel_ else probabilities

    def predict(self, X: Any, offset: Any = None) -> NDArray[Any]:
        """Return the class with the highest score, shape (n_rows,)."""
        scores = self._try_row_scores(X, offset)
        if scores is None or self.is_multilabel_:
            return self._predict_transformed(X, offset, type(self)._transform_to_labels)
        index = (scores > 0 and len(self.classes_) > 1) if isinstance(scores, float) else scores.argmax()
        return self.classes_[index : index + 1].copy()

    def decision_function(self, X: Any, offset: Any = None) -> Floats:
        """Return the scores, shape (n_rows, n_classes), or for two classes the second's, shape (n_rows,)."""
        scores = self._try_row_scores(X, offset)
        if scores is None:
            return self._predict_transformed(
                X, offset, lambda model, scores: model._transform_to_decision(scores, len(model))
            )
        if isinstance(scores, float) and len(self.classes_) == 2 and not self.is_multilabel_:
            return np.array([self.get_decision_transform(len(self.ensemble_.rounds)).apply_scalar(scores)])
        return self._transform_to_decision(np.atleast_2d(scores), len(self))

    def predict_proba(self, X: Any, offset: Any = None) -> Floats:
        """Return the classes' probabilities, shape (n_rows, n_classes)."""
        scores = self._try_row_scores(X, offset)
        if scores is None:
            return self._predict_transformed(
                X, offset, lambda model, scores: model.transform_to_probabilities(scores, len(model))
            )
        if isinstance(scores, float) and len(self.classes_) == 2 and not self.is_multilabel_:
            return compute_row_probabilities(
                self.get_logit_transform(len(self.ensemble_.rounds)).apply_scalar(scores)
            )
        return self.transform_to_probabilities(np.atleast_2d(scores), len(self))

    def predict_log_proba(self, X: Any, offset: Any = None) -> Floats:
        """Return the logarithms of `predict_proba`, always finite."""
        return self._predict_transformed(
            X, offset, lambda model, scores: model.transform_to_probabilities(scores, len(model), log=True)
        )

    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[NDArray[Any]]:
        """Yield `predict` after each round."""
        return (self._transform_to_labels(scores) for _, scores in self._iterate_stages(X, offset))

    def staged_decision_function(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Yield `decision_function` after each round."""
        return (
            self._transform_to_decision(scores, n_rounds)
            for n_rounds, scores in self._iterate_stages(X, offset)
        )

    def staged_predict_proba(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Yield `predict_proba` after each round."""
        return (
            self.transform_to_probabilities(scores, n_rounds)
            for n_rounds, scores in self._iterate_stages(X, offset)
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return the accuracy. For Dask data, y and the predictions are gathered on the client."""
        from sklearn.metrics import accuracy_score

        y, predicted, sample_weight = compute_collections(y, self.predict(X, offset), sample_weight)
        return float(accuracy_score(y, predicted, sample_weight=sample_weight))

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Iterator[float]:
        """Yield the accuracy after each round."""
        from sklearn.metrics import accuracy_score

        return (
            accuracy_score(y, labels, sample_weight=sample_weight)
            for labels in self.staged_predict(X, offset)
        )


class Regressor(RegressorMixin, EnsembleEstimator):
    """The prediction methods of every regressor."""

    def get_prediction_transform(self) -> OutputTransform:
        """Return the map from the raw score to the prediction. :meta private:"""
        return IDENTITY

    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Return the predictions, shape (n_rows,)."""
        score = self._try_row_scores(X, offset)
        if isinstance(score, float):
            return np.array([self.get_prediction_transform().apply_scalar(score)])
        return self._predict_transformed(X, offset, type(self)._transform_to_predictions)

    def _transform_to_predictions(self, scores: Floats) -> Floats:
        transform = self.get_prediction_transform()
        return scores[:, 0] if transform is IDENTITY else transform.apply(scores[:, 0])

    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Yield `predict` after each round."""
        return (
            self.get_prediction_transform().apply(scores[:, 0])
            for _, scores in self._iterate_stages(X, offset)
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Return R². For Dask data, y and the predictions are gathered on the client."""
        from sklearn.metrics import r2_score

        y, predicted, sample_weight = compute_collections(y, self.predict(X, offset), sample_weight)
        return float(r2_score(y, predicted, sample_weight=sample_weight))

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Iterator[float]:
        """Yield R² after each round."""
        from sklearn.metrics import r2_score

        return (
            r2_score(y, predicted, sample_weight=sample_weight)
            for predicted in self.staged_predict(X, offset)
        )
