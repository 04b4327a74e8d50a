"""`stagewise report` and `--report`: analyse a model on a file's rows, and write the HTML report."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.analysis.analysis import analyze
from stagewise.analysis.report import ReportSource, TextTable, render_report
from stagewise.cli.console import InputError, prefix_errors, show_spinner
from stagewise.cli.evaluate import run_evaluate
from stagewise.cli.fit import FitResult
from stagewise.cli.holdout import LabeledRows
from stagewise.cli.labels import parse_classes
from stagewise.cli.paths import InputFile, handle_write_errors
from stagewise.cli.saved_model import SavedModel
from stagewise.cli.summary import describe_model, describe_row_values, format_scores
from stagewise.tables import ReadOptions
from stagewise.tables.messages import format_count, quote_value


def write_fit_report(result: FitResult, path: str) -> None:
    """Write the report for the model that `fit` scored, on its training and test rows."""
    split, model = result.split, result.model
    target = split.table.schema.target
    classes = parse_classes(target.classes)
    if len(classes):  # the model was fitted to class indices, and perhaps not to all of them
        model = copy(model)
        model.classes_ = classes[model.classes_]
    fields = [
        ("Target", quote_value(target.column.name)),
        *describe_row_values(split.table.schema),
        *describe_model(result),
    ]
    fields += [("Note", note) for note in result.notes]
    scores = TextTable(*format_scores(result.scores, "Held-out rows"))
    row_numbers = split.table.row_numbers.to_numpy()[split.train_mask]
    origin = ReportSource(result.request.data.name, fields, scores, row_numbers)
    _write_report(path, model, classes, split.train.get_rows(), split.test, origin)


def run_report(
    saved: SavedModel, data: InputFile, test: InputFile | None, options: ReadOptions, path: str
) -> None:
    """Write the report for a saved model on the labelled rows of `data`, and of `test` if that is given."""
    if saved.is_multilabel:
        raise InputError("The model is multilabel, and report reads one target column. Analyse it in Python.")

    result = run_evaluate(saved, data, options)
    fields = [] if result.target is None else [("Target", quote_value(result.target))]
    fields += describe_row_values(result.table.schema) + [("Note", note) for note in result.notes]
    title, scores, test_rows = "These rows", result.scores, None
    if test is not None:
        test_result = run_evaluate(saved, test, options)
        fields += [("Test file", test.name), *(("Note", note) for note in test_result.notes)]
        title, scores, test_rows = "Test rows", test_result.scores, test_result.rows
    grid = TextTable(*format_scores(scores, title))
    origin = ReportSource(data.name, fields, grid, result.table.row_numbers.to_numpy())
    classes = getattr(saved.model, "classes_", np.empty(0))
    _write_report(path, saved.model, classes, result.rows, test_rows, origin)


def _write_report(
    path: str, model: Any, classes: NDArray, rows: LabeledRows, test: LabeledRows | None, origin: ReportSource
) -> None:
    """Analyse `model` and write the report to `path`.

    For classification, the targets are indices into `classes`. Rows of a class that is not in
    `model.classes_` have no margin and no loss, so they are excluded.
    """
    if len(classes):
        known_indices = np.flatnonzero(np.isin(classes, model.classes_))
        row_count = len(rows.y) + (len(test.y) if test else 0)
        if origin.row_numbers is not None:
            origin = replace(origin, row_numbers=origin.row_numbers[np.isin(rows.y, known_indices)])
        rows = _decode_known_classes(rows, classes, known_indices)
        test = test and _decode_known_classes(test, classes, known_indices)
        if excluded_count := row_count - len(rows.y) - (len(test.y) if test else 0):
            note = (
                f"The analysis excludes {format_count(excluded_count, 'row')} of a class unseen in training. "
                "The scores beside the baseline count them as errors."
            )
            origin = replace(origin, facts=[*origin.facts, ("Note", note)])
    with prefix_errors(f"Cannot analyse {origin.name}"), show_spinner("Writing the report"):
        X_test, y_test, test_weights, test_offsets = test if test and len(test.y) else (None,) * 4
        analysis = analyze(
            model,
            rows.X,
            rows.y,
            X_test,
            y_test,
            sample_weight=rows.weights,
            sample_weight_test=test_weights,
            offset=rows.offsets,
            offset_test=test_offsets,
        )
        with handle_write_errors(path):
            render_report(analysis, path, origin=origin)


def _decode_known_classes(rows: LabeledRows, classes: NDArray, known_indices: NDArray) -> LabeledRows:
    """Return the rows whose class index is in `known_indices`, with that index replaced by its class."""
    indices = np.flatnonzero(np.isin(rows.y, known_indices))
    rows = rows.take_rows(rows.X if len(indices) == len(rows.y) else rows.X[indices], indices)
    return rows._replace(y=classes[rows.y])
