"""Validation of the data arguments of ``fit``, for every estimator."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.labeled_data import LabeledData
from stagewise.data.schema import Schema
from stagewise.data.splits import Mask, RowSplitter, Split
from stagewise.distributed.collections import is_dask_collection
from stagewise.estimators import targets
from stagewise.runtime.span import Floats, Ints
from stagewise.validation import IS_NONE, Constraint, integer_range, one_of

CV_CONSTRAINT = (
    integer_range(2)
    | one_of("ordered")
    | Constraint(
        "a scikit-learn splitter or an iterable of (train, validation) index arrays",
        lambda cv: not isinstance(cv, str | bytes) and (hasattr(cv, "split") or isinstance(cv, Iterable)),
    )
    | IS_NONE
)


@dataclass(frozen=True)
class FitArguments:
    """The data arguments of ``fit``, as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any
    X_val: Any
    y_val: Any
    sample_weight_val: Any = None
    offset: Any = None
    offset_val: Any = None

    def __post_init__(self) -> None:
        if (self.X_val is None) != (self.y_val is None):
            raise ValueError("X_val and y_val go together, but only one was given.")
        if self.X_val is None:
            for name in "sample_weight_val", "offset_val":
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} was given without X_val and y_val.")
        elif (self.offset is None) != (self.offset_val is None):
            raise ValueError("With X_val, offset and offset_val go together, but only one was given.")


class FitData(NamedTuple):
    """Validated data. The rows are `LabeledData` or, on a cluster, lists of partitions."""

    schema: Schema
    classes: Any  # None for regression
    target_shape: tuple[int, ...]  # of one row's target
    training: Any
    validation: Any  # None if there are no validation rows


@dataclass(frozen=True)
class DataValidator:
    """Turns X, y and sample weights into `LabeledData`, as one estimator's parameters require.

    Attributes
    ----------
    estimator_name : str
        The estimator's name in messages.
    class_weights : tuple
        Values of ``class_weight`` to apply in turn.
    passes_raw_input : bool
        Whether all weak learners are scikit-learn's, which read X themselves, whatever its shape.
    keeps_raw_input : bool
        Whether any weak learner may read X itself, and not only its encoded matrix.
    """

    estimator_name: str
    is_classifier: bool
    class_weights: tuple[Any, ...] = ()
    allows_multilabel: bool = False
    passes_raw_input: bool = False
    keeps_raw_input: bool = False

    def validate_target(self, y: Any) -> NDArray[Any]:
        """Return ``y`` as an array of shape (n_rows,), or (n_rows, n_labels) where that is allowed."""
        if self.allows_multilabel and targets.is_multilabel(y):
            return targets.validate_multilabel_target(y)
        return targets.validate_target_column(y, self.estimator_name, self.is_classifier)

    def apply_class_weights(
        self, y: NDArray[Any], weights: Floats | None, is_training: bool
    ) -> Floats | None:
        """Return ``weights`` times the class weights of the labels ``y``."""
        if y.ndim == 2 and self.class_weights:
            raise ValueError(
                'class_weight and resample="balanced" need one class a row, but y has several labels. '
                "Pass sample_weight instead."
            )
        for class_weight in self.class_weights:
            weights = targets.apply_class_weight(class_weight, y, weights, is_training)
        return weights

    def encode_target(self, y: NDArray[Any], classes: Any = None) -> tuple[Any, NDArray[Any]]:
        """Return the class labels (None for regression), and ``y`` as class indices or floats.

        For validation rows, pass the ``classes`` of the training rows.
        """
        if not self.is_classifier:
            return None, targets.validate_regression_target(y)
        if y.ndim == 2:
            return np.arange(y.shape[1]), np.ascontiguousarray(y, np.int32)
        if classes is None:
            classes, indices = targets.encode_classes(y)
            targets.validate_class_count(len(classes), len(y))
        elif ((indices := targets.find_class_indices(y, classes)) < 0).any():
            raise ValueError(
                f"y_val holds the label {y.item(indices.argmin())!r}, which no training row has."
            )
        return classes, indices

    def read_fit_data(
        self, arguments: FitArguments, schema: Schema | None, holdout_fraction: float, random: Any
    ) -> FitData:
        """Validate and encode the arguments of ``fit``. The ``schema`` is learned unless one is given.

        Rows of zero weight are dropped, so that the fit is the same as if they had not been given. Without
        ``X_val``, a random ``holdout_fraction`` of the rows become the validation rows.
        """
        y, weights = self.validate_target(arguments.y), None
        if len(y):
            weights = targets.validate_sample_weight(arguments.sample_weight, len(y))
            weights = self.apply_class_weights(y, weights, is_training=True)
        if schema is None:
            schema, inputs = FeatureMatrix.from_training_data(arguments.X, self.passes_raw_input, weights)
        else:
            inputs = FeatureMatrix.from_schema(
                arguments.X, self.passes_raw_input, schema, self.estimator_name
            )
        classes, training = self._encode_rows(inputs, y, weights, None, arguments.offset, "offset")
        validation = self.read_validation_data(arguments, schema, classes)
        if validation is not None and validation.y.shape[1:] != y.shape[1:]:
            raise ValueError(f"y_val has shape {validation.y.shape}, unlike y, of shape {training.y.shape}.")
        if validation is None and holdout_fraction:
            training, validation = _split_validation_rows(
                training, holdout_fraction, self.is_classifier, random
            )
        return FitData(schema, classes, y.shape[1:], training, validation)

    def read_local_data(self, arguments: FitArguments, random: Any) -> FitData:
        """`read_fit_data` for an estimator that makes its own folds, which cannot be distributed."""
        if is_dask_collection(arguments.X):
            raise ValueError(
                f"{self.estimator_name} cannot be distributed. Use gradient boosting, or pass X.compute()."
            )
        return self.read_fit_data(arguments, None, 0.0, random)

    def find_weighted_rows(self, arguments: FitArguments) -> Mask:
        """Return a mask of the rows of X that `read_fit_data` keeps: those of positive weight."""
        y = self.validate_target(arguments.y)
        weights = self.apply_class_weights(
            y, targets.validate_sample_weight(arguments.sample_weight, len(y)), True
        )
        return np.ones(len(y), np.bool_) if weights is None else weights > 0

    def read_validation_data(
        self, arguments: FitArguments, schema: Schema, classes: Any
    ) -> LabeledData | None:
        """Return ``X_val`` and ``y_val`` as validation rows, or None if they were not given."""
        if arguments.X_val is None:
            return None
        y = self.validate_target(arguments.y_val)
        inputs = FeatureMatrix.from_schema(
            arguments.X_val, self.passes_raw_input, schema, self.estimator_name
        )
        weights = targets.validate_sample_weight(arguments.sample_weight_val, len(y), "sample_weight_val")
        weights = self.apply_class_weights(y, weights, False)
        return self._encode_rows(inputs, y, weights, classes, arguments.offset_val, "offset_val")[1]

    def _encode_rows(
        self,
        inputs: FeatureMatrix,
        y: NDArray[Any],
        weights: Floats | None,
        classes: Any,
        offset: Any,
        offset_name: str,
    ) -> tuple[Any, LabeledData]:
        if not self.keeps_raw_input:  # rows are faster to take from the matrix than from a data frame
            inputs = FeatureMatrix(inputs.matrix, inputs.matrix)
        data = LabeledData(inputs, y, weights).drop_zero_weights()
        classes, encoded = self.encode_target(data.y, classes)
        offsets = targets.validate_offset(offset, len(y), count_scores(classes), offset_name)
        if offsets is not None and data.source_rows is not None:
            offsets = offsets[data.source_rows]
        return classes, replace(data, y=encoded, offsets=offsets)


def count_scores(classes: Any) -> int:
    """Return the number of raw scores per row: one per class, but 1 for two classes or regression."""
    return 1 if classes is None or len(classes) <= 2 else len(classes)


def _split_validation_rows(
    data: LabeledData, fraction: float, is_classification: bool, random: np.random.RandomState
) -> tuple[LabeledData, LabeledData]:
    """Return the training rows, and the ``fraction`` of ``data`` that early stopping evaluates."""
    holdout = RowSplitter(data.inputs.matrix, data.y, is_classification).select_holdout(fraction, random)
    if not holdout.any():
        raise ValueError(
            f"early_stopping cannot hold out {fraction:.0%} of {len(holdout)} sample(s) and train on every "
            "class. Give more rows, a larger validation_fraction, or X_val and y_val."
        )
    return data.take(np.flatnonzero(~holdout)), data.take(np.flatnonzero(holdout))


def encode_groups(groups: Any, row_count: int) -> Ints:
    """Return each row's group index, shape (row_count,)."""
    labels = np.asarray(groups)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"groups must have one label per row, shape ({row_count},). Got {labels.shape}.")
    try:
        distinct, indices = np.unique(labels.ravel(), return_inverse=True)
    except TypeError as error:
        raise ValueError("groups has missing labels or labels of mixed types. Use one type.") from error
    if (distinct != distinct).any():
        raise ValueError("groups has missing labels. Give every row a group.")
    return indices


def read_splits(cv: Any, X: Any, y: NDArray[Any], groups: Any, is_kept: Mask) -> list[Split]:
    """Return the splits of a splitter or an iterable ``cv``, restricted to the rows where ``is_kept``."""
    splits = []
    for fold, pair in enumerate(cv.split(X, y, groups) if hasattr(cv, "split") else cv):
        train, validation = np.zeros((2, len(y)), np.bool_)
        try:
            train_indices, validation_indices = map(np.asarray, pair)
            train[train_indices] = validation[validation_indices] = True
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"Fold {fold} of cv must be a pair of non-empty index arrays for {len(y)} rows: {error}."
            ) from error
        if (shared := train & validation).any():
            raise ValueError(f"Fold {fold} of cv both trains and validates on row {shared.argmax()}.")
        if (train & is_kept).any() and (validation & is_kept).any():
            splits.append(Split(train[is_kept], validation[is_kept]))
    if not splits:
        raise ValueError(
            "cv gave no fold with both training and validation rows of positive weight. "
            "A generator is exhausted after one fit, so pass a list or a splitter."
        )
    return splits


def check_group_splits(groups: Any, splits: list[Split], is_classification: bool) -> None:
    """Raise ValueError if ``groups`` is given and leaves no split for validation."""
    if groups is not None and not splits:
        raise ValueError(
            "No group can be held out for validation: that takes two or more groups"
            + (", and a class that occurs in several of them." if is_classification else ".")
        )
