"""Print the result of `fit` or `evaluate`, as text or as JSON."""

import json
import shlex
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stagewise.auto.features import describe_derived
from stagewise.cli.algorithms import ALGORITHMS
from stagewise.cli.console import sanitize_text
from stagewise.cli.diagnostics import describe_baseline_loss
from stagewise.cli.evaluate import Evaluation
from stagewise.cli.fit import FitResult
from stagewise.cli.scores import Scores
from stagewise.formatting import format_number, format_threshold_argument
from stagewise.objectives.metrics import METRICS
from stagewise.tables import TableSchema
from stagewise.tables.messages import format_count, format_list, quote_value

_MAX_IMPORTANCE_COUNT = 8
_BAR_WIDTH = 24
_MIN_INTERVAL_ROWS = 100  # enough validation rows for a coverage of 0.9

type Fields = list[tuple[str, str]]
"""The lines of a section, each a heading and its text."""

# With markup off, a column named "[red]" or ":smile:" prints literally.
_create_console = partial(Console, markup=False, emoji=False, highlight=False)
_format_score = partial(format_number, undefined="undefined")


def print_fit_json(result: FitResult) -> None:
    """Print the result of `fit` as one JSON object."""
    request, split, table = result.request, result.split, result.split.table
    target = table.schema.target
    document = {
        "rows": table.rows_read,
        "features": table.features_read,
        "target": target.column.name,
        "task": target.task,
        "metrics": result.scores.model,
        "baseline": result.scores.baseline,
        "metrics_std": result.scores.compute_spread(),
        "fold_metrics": [fold.model for fold in result.scores.folds] or None,
        **_serialize_scoring(result.scores, table.schema),
        "classes": target.classes,
        "unlabelled_rows": table.rows_read - split.all_rows.row_count,
        "train_rows": split.train.row_count,
        "test_rows": split.test_row_count,
        "scored_rows": split.count_scored_rows(),
        "algorithm": request.config.algorithm,
        "settings": request.config.settings,
        "summary": getattr(result.model, "summary_", None),
        "derived": _list_derived_names(result),
        "rounds": len(result.model),
        "stop_reason": result.model.stop_reason_,
        "importances": result.importances,
        "terms": _compute_term_importances(result.model),
        "notes": result.notes,
        "model": request.output,
        "report": request.report,
        "seconds": {step: round(seconds, 3) for step, seconds in result.seconds.items()},
    }
    click.echo(json.dumps(document, indent=2))


def _serialize_threshold(scores: Scores) -> dict[str, object] | None:
    """Return the suggested threshold. Both `argument` and `threshold` are valid for `predict --threshold`."""
    if scores.threshold is None:
        return None
    class_index, threshold, recall, precision = scores.threshold
    return {
        "class": scores.rare_class,
        "argument": format_threshold_argument(scores.rare_class, class_index, threshold),
        "threshold": threshold if class_index else round(1 - threshold, 5),
        "recall": recall,
        "precision": precision,
    }


def _serialize_scoring(scores: Scores, schema: TableSchema) -> dict[str, object]:
    """Return the JSON keys for the suggested threshold, and for the weight and offset columns."""
    return {
        "threshold": _serialize_threshold(scores),
        "weight": schema.weight and schema.weight.name,
        "offset": schema.offset and schema.offset.name,
    }


def _list_derived_names(result: FitResult) -> list[str]:
    """Return the names of the scored model's derived features. One of several columns is listed once."""
    schema = result.model.schema_
    return list(dict.fromkeys(schema.get_encoded_names()[schema.n_features :]))


def _compute_term_importances(model: Any, ascii_only: bool = False) -> dict[str, float] | None:
    """Return each term's share of the terms' variances, in descending order, or None unless a GAMBoost."""
    if not hasattr(model, "term_tables_"):
        return None
    separator = " x " if ascii_only else " \N{MULTIPLICATION SIGN} "
    names, variances = model.schema_.get_column_names(), defaultdict[str, float](float)
    for features, table in zip(model.term_features_, model.term_tables_, strict=True):
        variances[separator.join(names[feature] for feature in features)] += table.variance
    total = sum(variances.values()) or 1.0
    return {name: variances[name] / total for name in sorted(variances, key=lambda name: -variances[name])}


def print_fit_summary(result: FitResult) -> None:
    """Print the data, the model, its scores, its feature importances and the duration of each step."""
    console = _create_console()
    bar_character = "#" if console.options.ascii_only else "\N{LOWER SEVEN EIGHTHS BLOCK}"
    model_fields = describe_model(result) + _describe_outputs(result)
    if derived := describe_derived(result.model.schema_).removeprefix(" Derived "):
        model_fields.insert(1, ("Derived", derived.removesuffix(".")))
    terms = _compute_term_importances(result.model, console.options.ascii_only)
    ranking_title = "Leading terms" if terms else "Feature importances"
    sections = {
        "Data": _render_fields(_describe_data(result)),
        "Model": _render_fields(model_fields),
        "Held-out scores": _render_scores(result.scores),
        ranking_title: _render_importances(terms or result.importances, bar_character),
        "Using the model": _render_fields(_describe_result(result.scores) + _describe_next_step(result)),
    }
    _print_sections(console, sections)
    durations = ", ".join(f"{step} {seconds:.2f} s" for step, seconds in result.seconds.items())
    console.print(f"Time: {durations}", style="dim")


def print_evaluation_json(result: Evaluation) -> None:
    """Print the result of `evaluate` as one JSON object."""
    table = result.table
    document = {
        "rows": table.rows_read,
        "target": result.target,
        "task": table.schema.target.task,
        "metrics": result.scores.model,
        "baseline": result.scores.baseline,
        **_serialize_scoring(result.scores, table.schema),
        "unlabelled_rows": table.rows_read - len(table.labels),
        "notes": result.notes + describe_baseline_loss(result.scores),
    }
    click.echo(json.dumps(document, indent=2))


def print_evaluation_summary(result: Evaluation) -> None:
    """Print the data that `evaluate` read, and the scores."""
    notes = result.notes + _describe_rare_class(result.scores) + describe_baseline_loss(result.scores)
    fields = [("File", result.data.name), ("Read", format_count(result.table.rows_read, "row"))]
    if result.target is not None:
        fields.append(("Target", quote_value(result.target)))
    fields += describe_row_values(result.table.schema) + [("Note", note) for note in notes]
    scores = _render_scores(result.scores)
    _print_sections(
        _create_console(),
        {
            "Data": _render_fields(fields),
            "Scores": scores,
            "Using the model": _render_fields(_describe_result(result.scores)),
        },
    )


def _describe_result(scores: Scores) -> Fields:
    """Restate the scores without their technical names, and suggest a threshold for a rare class."""
    prediction = _format_baseline_prediction(scores)
    baseline = "The offset alone" if prediction is None else f"Always predicting {prediction}"
    if "accuracy" not in scores.model:
        error, baseline_error = (_format_score(metrics["mae"]) for metrics in (scores.model, scores.baseline))
        return [
            ("Result", f"Predictions are off by {error} on average. {baseline} is off by {baseline_error}.")
        ]
    accuracy, baseline_accuracy = scores.model["accuracy"], scores.baseline["accuracy"]
    text = f"{accuracy:.1%} of the predictions are correct. {baseline} gives {baseline_accuracy:.1%}."
    if scores.threshold is None or scores.rare_class is None:
        return [("Result", text)]
    (class_index, threshold, recall, precision), label = scores.threshold, quote_value(scores.rare_class)
    argument = shlex.quote(format_threshold_argument(scores.rare_class, class_index, threshold))
    advice = (
        f"predict --threshold {argument} finds {recall:.0%} of the {label} rows"
        f"{' in the last fold' if scores.folds else ''}, and {precision:.0%} of the rows "
        f"that it predicts as {label} are correct."
    )
    return [("Result", text), ("Threshold", advice)]


def _format_baseline_prediction(scores: Scores) -> str | None:
    """Return the baseline's constant prediction, quoted if it is a label, or None if it has an offset."""
    prediction = scores.baseline_prediction
    return quote_value(prediction) if prediction is not None and "accuracy" in scores.model else prediction


def _describe_next_step(result: FitResult) -> Fields:
    """Give the command that predicts new rows with the saved model, or say how to save one."""
    has_scorecard = hasattr(result.model, "term_tables_")
    if result.request.output is None:
        purpose = "predict new rows" + " or export the scorecard" * has_scorecard
        return [("Next", f"No model was saved. To {purpose}, fit again with -o MODEL.")]
    path = shlex.quote(click.format_filename(result.request.output))
    command = f"stagewise predict {path} NEW.csv -o predictions.xlsx"
    if not result.model.ensemble_.median:  # a weighted median has no SHAP values
        command += f" --explain {min(3, len(result.importances))}"
    if hasattr(result.model, "predict_interval") and result.split.train.row_count >= _MIN_INTERVAL_ROWS:
        command += " --interval 0.9"
    scorecard = [("Scorecard", f"stagewise export {path} -o scorecard.xlsx")] if has_scorecard else []
    return [*scorecard, ("Next", command)]


def describe_row_values(schema: TableSchema) -> Fields:
    """Name the weight and offset columns of `schema`."""
    columns = {"Weight": schema.weight, "Offset": schema.offset}
    return [(heading, quote_value(column.name)) for heading, column in columns.items() if column]


def _describe_rare_class(scores: Scores) -> list[str]:
    if scores.rare_class is None:
        return []
    return [f"Class {quote_value(scores.rare_class)} is rare, so accuracy alone can mislead."]


def _describe_data(result: FitResult) -> Fields:
    """Describe the training file: its size, its feature types, its target and the notes."""
    table, options = result.split.table, result.request.options
    target, classes = table.schema.target.column, table.schema.target.classes
    counts = Counter(column.kind for column in table.schema.features)
    used = ", ".join(f"{count:,} {'numeric' if kind == 'number' else kind}" for kind, count in counts.items())
    size = f"{format_count(table.rows_read, 'row')}, {format_count(table.features_read, 'feature')}"
    suffix = " (the last column)" if options.target is None else ""
    task = f"{len(classes):,} classes: {format_list(classes)}" if classes else "regression"
    notes = list(result.notes)
    if len(classes) > 2 and target.kind == "number" and not options.task:
        notes.append("The numeric target is treated as classes; --task regression treats it as continuous.")
    return [
        ("File", result.request.data.name),
        ("Read", f"{size}; using {used}"),
        ("Target", f"{quote_value(target.name)}{suffix}, {task}"),
        *describe_row_values(table.schema),
        *(("Note", note) for note in notes + _describe_rare_class(result.scores)),
    ]


def describe_model(result: FitResult) -> Fields:
    """Describe how the scored model was fitted, and which rows were held out."""
    request, split, round_count = result.request, result.split, len(result.model)
    settings = dict(request.config.settings)
    shows_stop_reason = round_count < settings.pop("rounds", 0) or "time_limit" in settings
    details = [ALGORITHMS[request.config.algorithm].title]
    if "rounds" in request.config.settings:
        details.append(format_count(round_count, "round"))
    if hasattr(result.model, "term_features_"):
        counts = Counter(map(len, result.model.term_features_))
        details.append(f"{format_count(counts[1], 'main effect')} and {format_count(counts[2], 'pair')}")
        settings.clear()  # they only select the pairs
    details += [f"{option.replace('_', ' ')} {value}" for option, value in settings.items()]
    if request.test is not None:
        holdout = f"from {request.test.name}"
    else:
        holdout = "from the end of the file" if request.ordered else f"drawn at random (seed {request.seed})"
        if request.fold_count is not None:
            order = "in time order" if request.ordered else holdout
            holdout = f"in {request.fold_count:,} folds {order}"
        if split.group_column is not None:
            holdout += f", grouped by {quote_value(split.group_column)}"
    if (scored_count := split.count_scored_rows()) < split.test_row_count:
        holdout += f"; scored on a random sample of {scored_count:,}"
    rows = format_count(split.train.row_count, "row") + " (the last fold)" * bool(split.earlier_folds)
    return [
        ("Fitted", f"{', '.join(details)}, on {rows}"),
        *([("Stopped", result.model.stop_reason_)] if shows_stop_reason else []),
        *([] if request.scheduler is None else [("Cluster", request.scheduler)]),
        ("Held out", f"{format_count(split.test_row_count, 'row')} {holdout}"),
    ]


def _describe_outputs(result: FitResult) -> Fields:
    """Describe the model file and the report that were written."""
    request, fields = result.request, []
    if request.output is not None:
        verb = "refitted" if request.test is None else "fitted"
        rows = format_count(result.split.all_rows.row_count, "row")
        fields.append(("Saved", f"{click.format_filename(request.output)}, {verb} on all {rows}"))
    if request.report is not None:
        fields.append(("Report", click.format_filename(request.report)))
    return fields


def format_scores(scores: Scores, title: str = "") -> tuple[list[str], list[list[str]]]:
    """Return the headings and rows of a table with three columns: metric, model and baseline."""
    prediction = _format_baseline_prediction(scores)
    baseline = "offset only" if prediction is None else f"always {prediction}"
    rows = [
        [METRICS[key].title, _format_score(value), _format_score(scores.baseline[key])]
        for key, value in scores.model.items()
    ]
    spread = scores.compute_spread() or {}
    for row, deviation in zip(rows, spread.values(), strict=False):
        row[1] += "" if deviation is None else f" +/- {_format_score(deviation)}"
    return [title, "Model (mean +/- std)" if spread else "Model", f"Baseline ({baseline})"], rows


def _print_sections(console: Console, sections: dict[str, RenderableType]) -> None:
    for title, body in sections.items():
        console.print(title, style="bold")
        console.print(Padding(body, (0, 0, 1, 2), expand=False))


def _render_fields(fields: Fields) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", min_width=8, no_wrap=True)
    grid.add_column(overflow="fold")
    for heading, text in fields:
        grid.add_row(heading, sanitize_text(text))
    return grid


def _render_scores(scores: Scores) -> Table:
    (title, model_heading, baseline_heading), rows = format_scores(scores)
    table = Table(title, box=None, padding=(0, 2), pad_edge=False, header_style="dim")
    table.add_column(model_heading, justify="right", style="bold cyan")
    table.add_column(sanitize_text(baseline_heading), justify="right")
    for row in rows:
        table.add_row(*row)
    return table


def _render_importances(importances: dict[str, float], bar_character: str) -> RenderableType:
    """Return a bar chart of the first positive `importances`, which are in descending order."""
    largest = [(name, value) for name, value in importances.items() if value > 0][:_MAX_IMPORTANCE_COUNT]
    if not largest:
        return "None: the model has no splits."
    grid = Table.grid(padding=(0, 2))
    grid.add_column(max_width=40, overflow="fold")
    grid.add_column(justify="right")
    grid.add_column(no_wrap=True)
    for name, value in largest:
        bar = bar_character * round(_BAR_WIDTH * value / largest[0][1])
        grid.add_row(sanitize_text(name), f"{value:.1%}", Text(bar, "cyan"))
    return grid
