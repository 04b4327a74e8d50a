"""The final model's predictive performance: confusion matrix, thresholds, class metrics and residuals."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.analysis.curves import ThresholdCurve, compute_calibration, divide_or_nan
from stagewise.analysis.diagnostics import Diagnostics, validate_argument
from stagewise.analysis.replay import Columns
from stagewise.model.probabilities import predict_class_indices
from stagewise.runtime.span import Floats
from stagewise.validation import real_range

_MAX_RARE_FRACTION = 0.25
_MAX_RARE_PROBABILITY, _RARE_BINS = 0.05, 6


class Predictions(NamedTuple):
    """The final model's output on the evaluation rows of positive weight.

    For a classifier, ``y`` and ``predicted`` hold class indices, or indicators of shape (n_rows, n_labels).
    ``probabilities`` has shape (n_rows, n_classes), and no columns for a regressor.
    """

    y: NDArray[Any]
    predicted: NDArray[Any]
    probabilities: Floats
    weights: Floats


class Performance(Diagnostics):
    """`Diagnostics` with the metrics of the final model.

    They are computed on the test rows if there are any, with the sample weights. ``class_weight`` is not
    applied, since it would overstate the precision of a rare class.
    """

    def compute_confusion_matrix(self, threshold: float | None = None) -> Floats:
        """Return the weighted counts by true class (rows) and predicted class (columns).

        The shape is (n_classes, n_classes), or (n_labels, 2, 2) for a multilabel model. With ``threshold``,
        a label, or the `positive_class` of two, is predicted where its probability is at least that.
        """
        self._require_classifier("Confusion matrices")
        y, predicted, probabilities, weights = self.predictions
        class_count = 2 if self.is_multilabel else len(self.model.classes_)
        if threshold is not None:
            validate_argument("threshold", threshold, real_range(0, 1, "[]"))
            if self.is_multilabel:
                predicted = probabilities >= threshold
            elif (index := self._positive_index) is not None:
                predicted = np.where(probabilities[:, index] >= threshold, index, 1 - index)
            else:
                raise ValueError(f"threshold needs a model of two classes, but this has {class_count}.")
        cells = np.atleast_2d((y.astype(np.intp) * class_count + predicted).T)
        counts = np.array([np.bincount(row, weights, class_count**2) for row in cells], np.float64)
        counts = counts.reshape(-1, class_count, class_count)
        return counts if self.is_multilabel else counts[0]

    def compute_class_metrics(self) -> Columns:
        """Return the arrays label, support, precision, recall, f1, roc_auc and average_precision.

        Each class is compared with all the others. An undefined metric is NaN.
        """
        counts = self.compute_confusion_matrix()
        if self.is_multilabel:
            correct, support, selected = counts[:, 1, 1], counts[:, 1].sum(1), counts[:, :, 1].sum(1)
        else:
            correct, support, selected = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
        roc_auc, average_precision = self._class_areas
        return {
            "label": self.model.classes_.copy(),
            "support": support,
            "precision": divide_or_nan(correct, selected),
            "recall": divide_or_nan(correct, support),
            "f1": divide_or_nan(2 * correct, support + selected),
            "roc_auc": roc_auc.copy(),
            "average_precision": average_precision.copy(),
        }

    def compute_threshold_metrics(self, thresholds: Any = None, label: Any = None) -> Columns:
        """Return the result of selecting the rows whose probability of ``label`` is at least each threshold.

        The arrays are threshold, selected (a fraction), true_positives, false_positives, false_negatives,
        precision, recall, false_positive_rate and f1. By default ``label`` is `positive_class`, a multilabel
        model's labels are pooled, and with more than two classes each row uses its predicted class and is
        positive if that is correct. The default ``thresholds`` span the recall, and include the best F1.
        """
        self._require_classifier("Thresholds")
        curve = self.default_curve if label is None else self.compute_curve(self.find_class_index(label))
        if thresholds is None:
            has_f1 = label is not None or self.is_multilabel or self._positive_index is not None
            return curve.compute_metrics(curve.select_thresholds(has_f1))
        values = [thresholds] if np.isscalar(thresholds) else list(thresholds)
        for value in values:
            validate_argument("Each of thresholds", value, real_range(0, 1, "[]"))
        return curve.compute_metrics(np.array(values, np.float64))

    def compute_residual_metrics(self) -> dict[str, float]:
        """Return rmse, mae, r2, and the residuals' mean, quantile_5, median and quantile_95.

        A residual is the target minus the prediction. r2 is NaN if the target is constant.
        """
        if self.is_classifier:
            raise ValueError(f"Residuals need a regressor, but {type(self.model).__name__} is a classifier.")
        y, predicted, _, weights = self.predictions
        residuals = y - predicted
        squared_error = np.average(residuals**2, weights=weights)
        variance = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights) * (np.ptp(y) > 0)
        metrics = {
            "rmse": np.sqrt(squared_error),
            "mae": np.average(np.abs(residuals), weights=weights),
            "r2": 1 - divide_or_nan(squared_error, variance),
            "mean": np.average(residuals, weights=weights),
        }
        quantiles = compute_quantiles(residuals, (0.05, 0.5, 0.95), weights)
        metrics |= dict(zip(("quantile_5", "median", "quantile_95"), quantiles, strict=True))
        return {name: float(value) for name, value in metrics.items()}

    def compute_rare_calibration(self) -> Columns | None:
        """Return `reliability` for a rare `positive_class`, or None if there is none. :meta private:

        Equal-width bins would put nearly every row in one, so these have equal expected counts of the class.
        """
        if (index := self._positive_index) is None:
            return None
        y, _, probabilities, weights = self.predictions
        predicted = probabilities[:, index]
        if not 0 < np.average(predicted, weights=weights) < _MAX_RARE_PROBABILITY:
            return None
        edges = compute_quantiles(predicted, np.arange(1, _RARE_BINS) / _RARE_BINS, weights * predicted)
        return compute_calibration(predicted, y == index, weights, np.searchsorted(edges, predicted))

    @property
    def positive_class(self) -> Any:
        """The second of two classes, or the first if it has under 25% of the rows. Otherwise None."""
        return None if self._positive_index is None else self.model.classes_[self._positive_index]

    @cached_property
    def _positive_index(self) -> int | None:
        if not self.is_classifier or self.is_multilabel or len(self.model.classes_) != 2:
            return None
        return int(np.average(self._train.y == 0, weights=self.sample_weights) >= _MAX_RARE_FRACTION)

    @cached_property
    def predictions(self) -> Predictions:
        """The final model's output on the evaluation rows. :meta private:"""
        rows, model = self._evaluation_rows.drop_zero_weights(), self.model
        scores = self._compute_scores(rows, len(model))
        outputs = self.transform_scores(scores)
        if not self.is_classifier:
            return Predictions(rows.y, outputs[:, 0], outputs[:, :0], rows.all_weights)
        predicted = (scores > 0) if self.is_multilabel else predict_class_indices(scores, len(model.classes_))
        return Predictions(rows.y, predicted, outputs, rows.all_weights)

    def transform_scores(self, scores: Floats) -> Floats:
        """Return probabilities, or predictions of shape (n_rows, 1), for raw ``scores``. :meta private:"""
        if self.is_classifier:
            return self.model.transform_to_probabilities(scores, len(self.model))
        return self.model.get_prediction_transform().apply(scores)

    def find_class_index(self, label: Any) -> int:
        """Return the index of ``label`` in the model's ``classes_``, or raise ValueError. :meta private:"""
        classes = self.model.classes_.tolist()
        if not np.isscalar(label) or label not in classes:
            raise ValueError(f"label must be one of model.classes_, such as {classes[-1]!r}. Got {label!r}.")
        return classes.index(label)

    def compute_curve(self, class_index: int) -> ThresholdCurve:
        """Return the curve of one class against all the others. :meta private:"""
        y, _, probabilities, weights = self.predictions
        is_positive = y[:, class_index] if self.is_multilabel else y == class_index
        return ThresholdCurve(probabilities[:, class_index], is_positive, weights)

    @cached_property
    def default_curve(self) -> ThresholdCurve:
        """The curve of `compute_threshold_metrics` without a label. :meta private:"""
        if self._positive_index is not None:
            return self.compute_curve(self._positive_index)
        y, predicted, probabilities, weights = self.predictions
        if self.is_multilabel:
            return ThresholdCurve(probabilities.ravel(), y.ravel(), weights.repeat(y.shape[1]))
        return ThresholdCurve(probabilities.max(axis=1), predicted == y, weights)

    @cached_property
    def _class_areas(self) -> Floats:
        """The ROC AUC and the average precision of each class, shape (2, n_classes)."""
        curves = map(self.compute_curve, range(len(self.model.classes_)))
        return np.array([(curve.compute_roc_auc(), curve.compute_average_precision()) for curve in curves]).T


def compute_quantiles(values: Floats, levels: Any, weights: Floats) -> Floats:
    """Return the weighted quantiles of ``values`` at ``levels``. Each is one of ``values``."""
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")
