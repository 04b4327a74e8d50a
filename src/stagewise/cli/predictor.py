"""The output columns of `stagewise predict`, and their values for one batch of rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.cli.console import InputError, prefix_errors
from stagewise.cli.saved_model import SavedModel
from stagewise.cli.scores import predict_values, predict_with_probabilities
from stagewise.tables import RowBatch
from stagewise.tables.messages import format_count, quote_value


@dataclass(frozen=True)
class OutputOptions:
    """The values of `--id`, `--threshold`, `--explain` and `--interval`.

    `threshold` is a class label, or None for the second class, and its minimum probability.
    """

    id_names: tuple[str, ...] = ()
    threshold: tuple[str | None, float] | None = None
    reason_count: int | None = None
    coverage: float | None = None


class PredictionBatch(NamedTuple):
    """The output columns for some rows, and `Schema.count_unseen` of their features."""

    predictions: pl.DataFrame
    unseen_counts: NDArray[np.int64]


class Predictor(NamedTuple):
    """A model, the output value of each of its classes, and the options. `labels` is empty for regression."""

    saved: SavedModel
    labels: pl.Series
    options: OutputOptions

    def validate_options(self) -> None:
        """Raise if the model does not support one of the options, or if two output columns share a name."""
        saved, options, model = self.saved, self.options, self.saved.model
        if saved.is_multilabel:
            kind = "a multilabel classifier"
        else:
            kind = f"a classifier of {len(saved.labels):,} classes" if saved.labels else "a regressor"
        if options.threshold is not None and (len(saved.labels) != 2 or saved.is_multilabel):
            raise InputError(f"--threshold needs a classifier of 2 classes, but the model is {kind}.")
        label = options.threshold[0] if options.threshold else None
        if label is not None and label not in saved.labels:
            classes = " and ".join(map(quote_value, saved.labels))
            raise InputError(
                f"--threshold names {quote_value(label)}, but the model's classes are {classes}."
            )
        if options.coverage is not None and not hasattr(model, "predict_interval"):
            raise InputError(
                "--interval needs a regression model fitted with --algorithm auto, "
                f"but the model is {kind if saved.labels else type(model).__name__}."
            )
        if (options.reason_count or 0) > model.n_features_in_:
            features = format_count(model.n_features_in_, "feature")
            raise InputError(f"--explain {options.reason_count} exceeds the model's {features}.")
        for name, count in Counter(name for name, _ in self._list_output_columns()).items():
            if count > 1:
                raise InputError(f"--id {quote_value(name)} would give two output columns of that name.")
        if options.coverage is None and options.reason_count is None:
            return
        # The library raises for an unsupported model or coverage, so one placeholder row tests both.
        X = saved.convert_features(
            pl.DataFrame(
                pl.Series(column.name, [None], pl.String)
                if column.kind == "text"
                else pl.Series(column.name, [0.0])
                for column in saved.schema.features
            )
        )
        with prefix_errors("Cannot use --interval"):
            self._compute_bounds(X)
        with prefix_errors("Cannot use --explain"):
            self._compute_reasons(X)

    def get_output_schema(self) -> pl.Schema:
        """Return the names and dtypes of the output columns."""
        return pl.Schema(self._list_output_columns())

    def predict_batch(self, rows: RowBatch) -> PredictionBatch:
        """Return the output for each of `rows`."""
        X, schema = self.saved.convert_features(rows.features), self.get_output_schema()
        columns = [
            *rows.ids,
            *self._predict(X, rows.offsets),
            *self._compute_bounds(X),
            *self._compute_reasons(X),
        ]
        predictions = pl.DataFrame(dict(zip(schema, columns, strict=True)), schema)
        return PredictionBatch(predictions, self.saved.model.schema_.count_unseen(rows.features))

    def _list_output_columns(self) -> list[tuple[str, pl.DataType]]:
        saved, options = self.saved, self.options
        label_dtype = pl.String() if saved.is_multilabel else self.labels.dtype
        columns: list[tuple[str, pl.DataType]] = [(name, pl.String()) for name in options.id_names]
        columns.append(("prediction", label_dtype if saved.labels else pl.Float64()))
        columns += [(f"probability_{label}", pl.Float64()) for label in saved.labels]
        if options.coverage is not None:
            columns += [("lower", pl.Float64()), ("upper", pl.Float64())]
        for rank in range(1, (options.reason_count or 0) + 1):
            columns += [(f"reason_{rank}", pl.String()), (f"contribution_{rank}", pl.Float64())]
        return columns

    def _predict(self, X: Any, offsets: NDArray | None) -> list[Any]:
        """Return the column `prediction`, and then each class's probability."""
        if not self.saved.labels:
            return [predict_values(self.saved.model, X, offsets)]
        predicted, probabilities = predict_with_probabilities(self.saved.model, X, offsets)
        if self.saved.is_multilabel:
            indicators = predicted.reshape(len(X), -1)
            labels = pl.Series([" ".join(map(str, np.flatnonzero(row))) or None for row in indicators])
            return [labels, *probabilities.T]
        if self.options.threshold is not None:
            label, threshold = self.options.threshold
            index = 1 if label is None else self.saved.labels.index(label)
            predicted = np.where(probabilities[:, index] >= threshold, index, 1 - index)
        return [self.labels.gather(predicted), *probabilities.T]

    def _compute_bounds(self, X: Any) -> list[Any]:
        """Return the columns `lower` and `upper`, or none without `--interval`."""
        if self.options.coverage is None:
            return []
        return list(self.saved.model.predict_interval(X, self.options.coverage).T)

    def _compute_reasons(self, X: Any) -> list[Any]:
        """Return each reason's feature name, which is null for a contribution of 0, and its contribution."""
        if self.options.reason_count is None:
            return []
        from stagewise.analysis.shap import compute_top_reasons

        indices, contributions = compute_top_reasons(self.saved.model, X, self.options.reason_count)
        names = pl.Series([*(column.name for column in self.saved.schema.features), None])
        indices = np.where(contributions == 0, len(names) - 1, indices)
        pairs = zip(map(names.gather, indices.T), contributions.T, strict=True)
        return [column for pair in pairs for column in pair]
