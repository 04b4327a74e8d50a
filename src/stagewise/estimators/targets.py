"""Validation and encoding of ``y``, offsets, sample weights and class weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite, check_array, column_or_1d, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from stagewise.runtime.span import Floats, Ints32

_MAX_TARGET = 1e140  # its square, summed over the rows, must stay finite
MAX_CLASSES = 10_000
_CLASS_SAMPLE_SIZE = 2_000


def validate_target_column(y: Any, estimator_name: str, is_classifier: bool = True) -> NDArray[Any]:
    """Return ``y`` as an array of shape (n_rows,) without missing values."""
    if y is None:
        raise ValueError(f"{estimator_name} requires y to be passed, but the target y is None.")
    if is_multilabel(y):
        advice = (
            'For several labels a row, use AdaBoostClassifier(algorithm="MH").'
            if is_classifier
            else f"For several targets, use sklearn.multioutput.MultiOutputRegressor({estimator_name}())."
        )
        raise ValueError(f"y should be a 1d array, got an array of shape {np.shape(y)} instead. {advice}")
    column = (
        y if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biufU" else column_or_1d(y, warn=True)
    )
    if column.dtype.kind == "f":
        assert_all_finite(column, input_name="y")
    elif column.dtype.kind == "O" or (column.dtype.kind == "U" and isinstance(y, list | tuple)):
        # NumPy converts a NaN in a list of strings to "nan", so the original elements are checked.
        for row, label in enumerate(np.asarray(y, object).ravel().tolist()):
            if type(label) is not str and _is_missing(label):
                raise ValueError(
                    f"Input y contains NaN or a missing value (in row {row}). Fill it in or drop the row."
                )
    return column


def _is_missing(label: Any) -> bool:
    """Return whether ``label`` is None, NaN, or pandas' NA, whose comparisons are themselves NA."""
    is_equal = label == label
    return label is None or not isinstance(is_equal, bool | np.bool_) or not is_equal


def validate_regression_target(y: NDArray[Any]) -> Floats:
    """Return ``y`` as finite float64 values that can be squared and summed."""
    values = check_array(y, ensure_2d=False, dtype=np.float64, order="C", input_name="y")
    if np.abs(values).max() > _MAX_TARGET:
        raise ValueError(f"y holds a number beyond ±{_MAX_TARGET:g}, too large to square. Rescale it.")
    return values


def is_multilabel(y: Any) -> bool:
    """Return whether ``y`` has several columns."""
    shape = y.shape if hasattr(y, "shape") else np.asarray(y, object).shape
    return len(shape) == 2 and shape[1] > 1


def validate_multilabel_target(y: Any) -> NDArray[Any]:
    """Return ``y`` as a dense array of 0 and 1, shape (n_rows, n_labels)."""
    labels = check_array(y, accept_sparse=True, input_name="y")
    labels = labels if isinstance(labels, np.ndarray) else labels.toarray()
    if (is_invalid := (labels != 0) & (labels != 1)).any():
        row, column = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"A y of several columns must hold only 0 and 1, but row {row} of column {column} holds "
            f"{labels[row, column]}."
        )
    return labels


def encode_classes(y: NDArray[Any]) -> tuple[NDArray[Any], Ints32]:
    """Return the sorted class labels, and each row's index into them."""
    if y.dtype.kind not in "biuU":
        check_classification_targets(y[:1] if y.dtype.kind == "O" else y)
    sample = y[:: len(y) // _CLASS_SAMPLE_SIZE + 1]  # which nearly always has every class
    try:
        classes = np.array(sorted(set(y.tolist())), object) if y.dtype.kind == "O" else np.unique(sample)
    except TypeError as error:
        raise ValueError(
            "y mixes text with labels of another kind. Make them all text or all numbers."
        ) from error
    indices = find_class_indices(y, classes)
    if len(sample) < len(y) and indices.min() < 0:
        classes = np.union1d(classes, y[indices < 0])
        indices = find_class_indices(y, classes)
    return classes, indices


def validate_class_count(n_classes: int, n_rows: int) -> None:
    """Reject an identifier or a measurement as classes, before n_rows * n_classes scores are allocated."""
    if (
        n_classes > MAX_CLASSES
        or (n_classes > 200 and 2 * n_classes > n_rows)
        or (n_classes > 1000 and n_classes * n_rows > 2**27)
    ):
        raise ValueError(
            f"y has {n_classes:,} different values in {n_rows:,} rows, too many for classes: it looks like "
            "an id or a measurement. Choose another column, or a regressor."
        )


def find_class_indices(y: NDArray[Any], classes: NDArray[Any]) -> Ints32:
    """Return each label's index into ``classes``, or -1 if it is not among them."""
    if "O" in (y.dtype.kind, classes.dtype.kind):
        index_by_label = {label: index for index, label in enumerate(classes.tolist())}
        return np.array([index_by_label.get(label, -1) for label in y.tolist()], np.int32)
    if len(classes) == 2:
        return ((y == classes[1]) * np.int8(2) - (y != classes[0])).astype(np.int32)
    indices = np.searchsorted(classes, y).clip(max=len(classes) - 1).astype(np.int32)
    indices[classes[indices] != y] = -1
    return indices


def validate_offset(offset: Any, n_rows: int, n_scores: int, name: str = "offset") -> Floats | None:
    """Return ``offset`` as float64 values, shape (n_rows, n_scores), or None. A scalar is broadcast."""
    if offset is None:
        return None
    try:
        values = np.asarray(offset, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}.") from error
    shape = values.shape
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim and values.shape != (n_rows, n_scores):
        expected = f"({n_rows},)" if n_scores == 1 else f"({n_rows}, {n_scores}), with one column per class"
        raise ValueError(f"{name} must have shape {expected}. Got {shape}.")
    values = np.broadcast_to(values, (n_rows, n_scores))
    if not (is_valid := np.abs(values) <= _MAX_TARGET).all():
        row, column = np.argwhere(~is_valid)[0]
        raise ValueError(
            f"{name} must be finite and within ±{_MAX_TARGET:g}, but row {row} holds {values[row, column]}. "
            "If it is the logarithm of an exposure of 0, drop the row."
        )
    return values


def validate_sample_weight(sample_weight: Any, n_rows: int, name: str = "sample_weight") -> Floats | None:
    """Return ``sample_weight`` as non-negative float64 values, shape (n_rows,), or None."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name=name)
    if weights.shape != (n_rows,):
        raise ValueError(f"{name}.shape == {weights.shape}, expected {(n_rows,)}: one weight for each row.")
    if (weights < 0).any():
        raise ValueError(f"Negative values in data passed to `{name}` (in row {(weights < 0).argmax()}).")
    return _validate_total_weight(weights)


def _validate_total_weight(weights: Floats) -> Floats:
    """Return ``weights``, unless their sum is zero or overflows."""
    with np.errstate(over="ignore"):
        total = weights.sum()
    if total == 0:
        raise ValueError(
            "Sample weights must contain at least one non-zero number, but all weights are zero."
        )
    if not np.isfinite(total):
        raise ValueError("The sample weights' sum overflows. Divide them all by one number.")
    return weights


def apply_class_weight(
    class_weight: Any, y: NDArray[Any], weights: Floats | None, is_training: bool
) -> Floats | None:
    """Return ``weights`` times each row's class weight. "balanced" gives every class the same total."""
    if class_weight is None:
        return weights
    classes, indices = encode_classes(y)
    weights = np.ones(len(y)) if weights is None else weights
    if isinstance(class_weight, str):
        totals = np.bincount(indices, weights)
        fractions = weights / np.where(totals > 0, totals, 1)[indices]
        return _validate_total_weight(fractions * (totals.sum() / np.count_nonzero(totals)))
    if not is_training:  # validation rows may lack a class that class_weight names
        class_weight = {label: class_weight.get(label, 1.0) for label in classes.tolist()}
    factors = compute_class_weight(class_weight, classes=classes, y=y)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must hold finite numbers of 0 or more. Got {class_weight!r}.")
    return _validate_total_weight(weights * factors[indices])
