"""Notes on held-out scores that are suspiciously good, or worse than the baseline's."""

from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.cli.holdout import LabeledRows
from stagewise.cli.scores import Scores
from stagewise.formatting import format_number
from stagewise.objectives.metrics import METRICS, Predictions, compute_accuracy, compute_mean_squared_error
from stagewise.tables.messages import quote_value

_MAX_ROWS = 50_000
_MIN_BASELINE_ERRORS = 5
_MAX_ERROR_RATIO, _MAX_SQUARED_ERROR_RATIO = 0.05, 0.02  # relative to the baseline's


def describe_baseline_loss(scores: Scores) -> list[str]:
    """Return a note if the model is worse than the baseline by its task's primary metric."""
    metric = next(METRICS[key] for key in scores.model if METRICS[key].is_primary)
    loss, baseline_loss = scores.model[metric.key], scores.baseline[metric.key]
    if loss is None or baseline_loss is None or not metric.is_worse(loss, baseline_loss):
        return []
    title = metric.title if metric.title.isupper() else metric.title.lower()
    return [
        f"The model is worse than the baseline, which uses no feature: its {title} is {format_number(loss)}, "
        f"against {format_number(baseline_loss)}."
    ]


def describe_leaking_columns(
    names: Iterable[str], train: LabeledRows, test: LabeledRows, is_classification: bool
) -> list[str]:
    """Return a note for each of the columns `names` that alone predicts the `test` targets.

    Each column is scored as a 1-nearest-neighbour model of `train`, against the baseline.
    """
    (X_train, y_train), (X_test, y_test) = (_subsample_rows(rows.X, rows.y) for rows in (train, test))
    if min(len(y_train), len(y_test)) < _MIN_BASELINE_ERRORS:
        return []

    def compute_loss(predicted: NDArray | float) -> float:
        """Return the number of errors, or for regression the mean squared error."""
        predictions = Predictions(y_test, np.broadcast_to(predicted, len(y_test)))
        if is_classification:
            return round((1 - compute_accuracy(predictions)) * len(y_test))
        with np.errstate(over="ignore"):
            return compute_mean_squared_error(predictions)

    if is_classification:
        baseline_loss = compute_loss(float(np.bincount(y_train).argmax()))
        max_loss = _MAX_ERROR_RATIO * baseline_loss * (baseline_loss >= _MIN_BASELINE_ERRORS)
    else:
        max_loss = _MAX_SQUARED_ERROR_RATIO * compute_loss(y_test.mean())
    return [
        f"Column {quote_value(name)} alone predicts the held-out rows almost perfectly. If it is an "
        "identifier or is derived from the target, the scores are too good: leave it out with --drop."
        for name in names
        if compute_loss(y_train[_find_nearest_rows(X_train[name], X_test[name])]) < max_loss
    ]


def _subsample_rows(X: pl.DataFrame, y: NDArray) -> tuple[pl.DataFrame, NDArray]:
    """Return at most `_MAX_ROWS` random rows of `X` and `y`."""
    indices = np.random.default_rng(0).choice(len(y), min(len(y), _MAX_ROWS), replace=False)
    return X[indices], y[indices]


def _find_nearest_rows(train: pl.Series, test: pl.Series) -> NDArray:
    """Return, for each `test` value, the index of the `train` value that is nearest in rank."""
    if not train.dtype.is_numeric():  # a training column can be Categorical where a test file's is String
        train, test = train.cast(pl.String), test.cast(pl.String)
    ranks = pl.concat([train, test]).rank("dense").cast(pl.Int64).fill_null(-_MAX_ROWS).to_numpy()
    train_ranks, test_ranks = np.split(ranks, [len(train)])
    distinct_ranks, indices = np.unique(train_ranks, return_index=True)
    return indices[np.searchsorted((distinct_ranks[1:] + distinct_ranks[:-1]) / 2, test_ranks)]
