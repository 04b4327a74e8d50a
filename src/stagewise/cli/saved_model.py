"""Model files as the command saves, loads and exports them: an estimator with its file schema."""

import math
from dataclasses import dataclass, replace
from typing import Any

import click
import polars as pl

import stagewise
from stagewise.atomic import replace_atomically
from stagewise.cli.console import InputError, prefix_errors
from stagewise.cli.labels import get_class_labels
from stagewise.cli.paths import handle_write_errors
from stagewise.cli.prediction_writers import find_writer
from stagewise.cli.scores import Baseline
from stagewise.tables import ReadOptions, TableSchema, schema_for


@dataclass(frozen=True)
class SavedModel:
    """A fitted estimator, with what the command needs to read and score files for it.

    Attributes:
        model: The fitted estimator.
        schema: The columns and types of its input files.
        labels: Its `classes_` as text. Empty for regression.
        baseline: The class priors or mean target of the training rows. None for a model fitted in Python.
    """

    model: Any
    schema: TableSchema
    labels: tuple[str, ...]
    baseline: Baseline | None

    @property
    def is_multilabel(self) -> bool:
        """Whether the model is a multilabel classifier."""
        return bool(getattr(self.model, "is_multilabel_", False))

    def save(self, path: str) -> None:
        """Write the model file. The column types go in its `schema_`; the layout and baseline in `table_`."""
        file_schema = self.schema.to_dict()
        self.model.schema_ = self.model.schema_.with_file_schema(file_schema)
        self.model.table_ = {"schema": file_schema, "baseline": list(self.baseline or ())}
        with prefix_errors(f"Cannot write {click.format_filename(path)}"), handle_write_errors(path):
            self.model.save(path)

    @classmethod
    def load(cls, path: str) -> SavedModel:
        """Read a model that the command or Python saved."""
        model = _load_estimator(path)
        with prefix_errors(click.format_filename(path)):
            saved = _restore_file_schema(model) or _derive_file_schema(model)
        if model.uses_offset_ and saved.schema.offset is None:
            raise InputError(
                f"{click.format_filename(path)} was fitted in Python with an offset, so it names no offset "
                "column. Use it in Python, or fit it with stagewise fit --offset."
            )
        types = list(map(model.schema_.get_type, range(model.n_features_in_)))
        schema = replace(saved.schema.with_types(types), missing=model.schema_.missing_markers)
        return replace(saved, schema=schema)

    def apply_read_options(self, options: ReadOptions) -> TableSchema:
        """Return the schema, with `--target` and `--label-case` from `options` applied."""
        target, columns = self.schema.target, self.schema.columns
        if any(column.name == options.target for column in self.schema.features):
            raise InputError(f"--target {options.target} is a feature of the model. Name another.")
        if any(column.name == options.target for column in self.schema.list_inputs()):
            raise InputError(f"--target {options.target} is the model's weight or offset. Name another.")
        if options.target is not None and columns:
            columns = tuple(options.target if name == target.column.name else name for name in columns)
            target = replace(target, column=replace(target.column, name=options.target))
        if options.label_case == "merge" and len(set(map(str.lower, self.labels))) < len(self.labels):
            raise InputError(
                "The model has classes that differ only in letter case. Leave out --label-case merge."
            )
        target = replace(target, label_case=options.label_case or target.label_case)
        return replace(self.schema, target=target, columns=columns)

    def convert_features(self, features: pl.DataFrame) -> Any:
        """Return `features` as a data frame if the model has feature names, and otherwise as an array."""
        if self.model.passes_raw_input_:  # scikit-learn weak learners encode the text themselves
            features = features.with_columns(
                self._restore_spellings(index, features[:, index]) for index in self.model.schema_.categories
            )
        return features if hasattr(self.model, "feature_names_in_") else features.to_numpy()

    def _restore_spellings(self, index: int, text: pl.Series) -> pl.Series:
        """Replace each value in `text` with its spelling in the training categories of feature `index`."""
        matcher = self.model.schema_.get_matcher(index)
        return text.replace(
            {value: matcher.find_spelling(value) or value for value in text.drop_nulls().unique()}
        )


def run_export(model_path: str, output: str) -> None:
    """Write the model at `model_path` to `output`: its scorecard if that names a table, and else ONNX."""
    model = _load_estimator(model_path)
    if find_writer(output):
        if not hasattr(model, "term_tables_"):
            raise InputError(
                f"-o {click.format_filename(output)} names a scorecard, which needs a model fitted with "
                f"--algorithm gam, but the model is {type(model).__name__}. For ONNX, write FILE.onnx."
            )
        from stagewise.cli.scorecard import write_scorecard

        write_scorecard(model, output)
        return
    try:
        content = stagewise.to_onnx(model).SerializeToString()
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"Cannot export {click.format_filename(model_path)}: {error}") from error
    with handle_write_errors(output), replace_atomically(output) as file:
        file.write(content)


def _load_estimator(path: str) -> Any:
    """Return the estimator in the model file at `path`. An error message names the file once."""
    try:
        return stagewise.load(path)
    except stagewise.ModelFileError as error:  # its message already has the path
        raise InputError(str(error)) from error
    except (ValueError, ImportError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{click.format_filename(path)}: {reason}") from error


def _restore_file_schema(model: Any) -> SavedModel | None:
    """Return `model` with the schema in its `table_`, or None if that is absent or from an earlier fit."""
    table = getattr(model, "table_", None)
    if table is None:
        return None
    try:
        schema = TableSchema.from_dict(table["schema"])
        labels = get_class_labels(schema)
        baseline = tuple(map(float, table["baseline"]))
        if len(baseline) != max(len(labels), 1) or not all(map(math.isfinite, baseline)):
            raise ValueError("the baseline has the wrong length or is not finite")
        if labels and not (min(baseline) >= 0 and math.isclose(sum(baseline), 1)):
            raise ValueError("the baseline is not a probability distribution")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("Its description of the training file is damaged. Fit the model again.") from error
    has_same_columns = tuple(column.name for column in schema.features) == model.schema_.names
    has_same_columns &= (schema.offset is not None) == model.uses_offset_
    has_same_labels = labels == tuple(map(str, getattr(model, "classes_", ())))
    return SavedModel(model, schema, labels, baseline) if has_same_columns and has_same_labels else None


def _derive_file_schema(model: Any) -> SavedModel:
    """Return `model`, which was fitted in Python, with a file schema derived from its features."""
    columns = model.schema_
    classes = list(map(str, model.classes_)) if hasattr(model, "classes_") else None
    schema = schema_for(columns.names, columns.n_features, list(columns.categories), classes)
    return SavedModel(model, schema, schema.target.classes, None)
