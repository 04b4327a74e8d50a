"""`stagewise evaluate`: score a saved model on labelled rows."""

import warnings
from dataclasses import dataclass

from stagewise.cli.console import InputError, prefix_errors, show_spinner
from stagewise.cli.holdout import LabeledRows
from stagewise.cli.paths import InputFile
from stagewise.cli.saved_model import SavedModel
from stagewise.cli.scores import Scores, compute_baseline, score_model
from stagewise.data.schema import UnseenCategoriesWarning
from stagewise.tables import ReadOptions, Table, read_like


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `target` is the name of the target column, if that is known."""

    data: InputFile
    table: Table
    rows: LabeledRows
    target: str | None
    notes: list[str]
    scores: Scores


def run_evaluate(saved: SavedModel, data: InputFile, options: ReadOptions) -> Evaluation:
    """Score the model on every labelled row of `data`."""
    if saved.is_multilabel:
        raise InputError("The model is multilabel, and evaluate reads one target column. Score it in Python.")
    with prefix_errors(data.name), show_spinner(f"Scoring {data.name}"):
        table = read_like(data.as_single_file(), saved.apply_read_options(options), options)
        rows = LabeledRows.from_table(table, saved.labels)._replace(X=saved.convert_features(table.features))
        notes = list(table.notes)
        if saved.baseline is None:
            notes.append("The model was fitted in Python, so the baseline comes from these rows.")
        baseline = saved.baseline or compute_baseline(rows.y, saved.labels)
        schema = saved.model.schema_
        notes += schema.describe_unseen(schema.count_unseen(table.features))
        with warnings.catch_warnings(action="ignore", category=UnseenCategoriesWarning):
            scores = score_model(saved.model, rows, baseline, saved.labels)
    # A model fitted in Python stores no target name; the reader's notes then name the column that it used.
    target = table.schema.target.column.name if table.schema.columns else options.target
    return Evaluation(data, table, rows, target, notes, scores)
