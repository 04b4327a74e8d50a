"""`stagewise fit` and `stagewise demo`: read a table, hold out test rows, fit, score and save."""

import gc
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.cli.algorithms import EstimatorConfig
from stagewise.cli.console import InputError, is_stderr_terminal, prefix_errors, show_spinner
from stagewise.cli.diagnostics import describe_baseline_loss, describe_leaking_columns
from stagewise.cli.holdout import LabeledRows, add_group_option, extract_groups, make_folds, select_test_rows
from stagewise.cli.labels import get_class_labels, parse_classes
from stagewise.cli.paths import InputFile
from stagewise.cli.saved_model import SavedModel
from stagewise.cli.scores import Baseline, Scores, compute_baseline, score_model
from stagewise.tables import ReadOptions, Table, TableSchema, read_like, read_training
from stagewise.tables.formats import open_table
from stagewise.tables.messages import quote_value

_LEAK_CANDIDATE_COUNT = 3  # this many of the most important columns are tested for target leakage


@dataclass(frozen=True)
class FitRequest:
    """The validated options of `stagewise fit`.

    Attributes:
        output: The path of the model file to write.
        report: The path of the HTML report to write.
        notes: Remarks on the options, for the summary.
        fold_count: The number of cross-validation folds, or None for a single split.
    """

    data: InputFile
    config: EstimatorConfig
    options: ReadOptions
    test: InputFile | None = None
    ordered: bool = False
    group: str | None = None
    seed: int = 0
    output: str | None = None
    report: str | None = None
    scheduler: str | None = None
    notes: tuple[str, ...] = ()
    fold_count: int | None = None


class TrainingSet(NamedTuple):
    """The rows of one fit. The arrays are in memory or are Dask collections; `groups` has group indices."""

    X: Any
    y: Any
    row_count: int
    baseline: Baseline
    groups: NDArray | None = None
    weights: Any = None
    offsets: Any = None

    @classmethod
    def from_rows(cls, rows: LabeledRows, labels: Sequence[str], groups: NDArray | None) -> TrainingSet:
        """Return the training set for `rows`, which are in memory."""
        baseline = compute_baseline(rows.y, labels, rows.weights)
        return cls(rows.X, rows.y, len(rows.y), baseline, groups, rows.weights, rows.offsets)

    def get_rows(self) -> LabeledRows:
        """Return the features, targets, weights and offsets."""
        return LabeledRows(self.X, self.y, self.weights, self.offsets)

    def split_rows(
        self, is_train: NDArray, is_test: NDArray, labels: Sequence[str]
    ) -> tuple[TrainingSet, LabeledRows]:
        """Return the training rows and the test rows that two masks select. The rows must be in memory."""
        rows, groups = self.get_rows(), None if self.groups is None else self.groups[is_train]
        return TrainingSet.from_rows(rows.filter_rows(is_train), labels, groups), rows.filter_rows(is_test)


class TrainTestSplit(NamedTuple):
    """The labelled rows of a table, split into training and test rows.

    Attributes:
        table: The table that was read. On a cluster, it holds only a sample of the rows.
        notes: Remarks from reading the files, for the summary.
        all_rows: Every labelled row of the table, to which the saved model is fitted.
        train: The rows to which the scored model is fitted.
        test: The rows to score on. On a cluster, they may be a sample of the held-out rows.
        test_row_count: The number of held-out rows.
        train_mask: Which rows of `table` are in `train`, shape (n_rows,). None on a cluster.
        group_column: The column whose groups were kept on one side of the split.
        earlier_folds: The training and test masks of each `--cv` fold but the last, which is this split.
    """

    table: Table
    notes: list[str]
    all_rows: TrainingSet
    train: TrainingSet
    test: LabeledRows
    test_row_count: int
    train_mask: NDArray[np.bool_] | None = None
    group_column: str | None = None
    earlier_folds: Sequence[tuple[NDArray, NDArray]] = ()

    def count_scored_rows(self) -> int:
        """Return the number of rows that the scores are computed from, over all folds."""
        return self.test_row_count if self.earlier_folds else len(self.test.y)


@dataclass(frozen=True)
class FitResult:
    """The input of the summary and the report.

    Attributes:
        model: The estimator that was fitted to `split.train` and scored. Its classes are class indices.
        importances: Feature importances by column name, in descending order.
        seconds: The duration of each step.
    """

    request: FitRequest
    split: TrainTestSplit
    model: Any
    notes: list[str]
    scores: Scores
    importances: dict[str, float]
    seconds: dict[str, float]


def run_fit(request: FitRequest) -> FitResult:
    """Read and split the table in this process, and call `fit_and_score`."""
    seconds: dict[str, float] = {}
    name = request.data.name
    with record_duration("read", seconds):
        with _import_in_background(), prefix_errors(name), show_spinner(f"Reading {name}"):
            table, group_values = extract_groups(_read_table(request), request.group, request.options.keep)
        split = _split_table(request, table, group_values)
    return fit_and_score(request, split, seconds)


def load_demo_data() -> InputFile:
    """Return the Wisconsin breast cancer data that scikit-learn bundles, as an in-memory CSV file."""
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    frame = pl.DataFrame(data.data, schema=data.feature_names.tolist(), orient="row")
    frame = frame.with_columns(diagnosis=pl.Series(data.target_names[data.target]))
    return InputFile("Wisconsin breast cancer (bundled with scikit-learn)", frame.write_csv().encode())


@contextmanager
def _import_in_background() -> Iterator[None]:
    """Import the slow libraries on another thread. polars releases the GIL, so this overlaps with reading."""

    def import_modules() -> None:
        for name in ("stagewise.estimators.gradient", "stagewise.cli.summary"):
            with suppress(Exception):  # the main thread repeats a failed import, and reports it
                import_module(name)

    gc.disable()
    thread = threading.Thread(target=import_modules)
    thread.start()
    try:
        yield
    finally:
        thread.join()
        gc.freeze()  # modules are never garbage, and traversing them slows every collection and the exit
        gc.enable()


def _read_table(request: FitRequest) -> Table:
    """Read the training file, including its `--group` column."""
    source, options = request.data.as_single_file(), request.options
    if request.group is not None:
        if source == "-":  # it is opened twice, first for the column names
            source = sys.stdin.buffer.read()
        with open_table(source, options) as file:
            options = add_group_option(options, request.group, file.names)
    return read_training(source, options)


def _split_table(request: FitRequest, table: Table, group_values: pl.Series | None) -> TrainTestSplit:
    """Hold out test rows from `table`, or read them from `--test`."""
    notes, labels = list(table.notes), get_class_labels(table.schema)
    rows = LabeledRows.from_table(table, labels)
    group_column = groups = None
    if group_values is not None:
        group_column = group_values.name
        groups = group_values.rank("dense").fill_null(0).cast(pl.Int64).to_numpy()
    all_rows = TrainingSet.from_rows(rows, labels, groups)
    if request.test is not None:
        test = read_test_file(request.test, table.schema, request.options, notes)
        is_train = np.ones(len(rows.y), dtype=np.bool_)
        return TrainTestSplit(table, notes, all_rows, all_rows, test, len(test.y), is_train, group_column)
    if request.fold_count is None:
        is_test = select_test_rows(
            rows.X, rows.y, bool(labels), request.seed, ordered=request.ordered, groups=groups
        )
        folds = [(~is_test, is_test)]
    else:
        folds = make_folds(
            rows, bool(labels), request.fold_count, request.seed, ordered=request.ordered, groups=groups
        )
        if len(folds) < request.fold_count:
            units = "distinct rows" if group_column is None else f"groups in {quote_value(group_column)}"
            raise InputError(
                f"{request.data.name}: There are too few {units} for --cv {request.fold_count}. "
                "Use fewer folds."
            )
    for is_train, is_test in folds:
        validate_holdout(request, int(is_test.sum()), np.ptp(rows.y[is_train]) > 0, group_column)
        if rows.weights is not None:
            validate_split_weights(request, rows.weights[is_train].sum(), rows.weights[is_test].sum())
    train, test = all_rows.split_rows(*folds[-1], labels)
    test_row_count = sum(int(is_test.sum()) for _, is_test in folds)
    return TrainTestSplit(
        table, notes, all_rows, train, test, test_row_count, folds[-1][0], group_column, folds[:-1]
    )


def validate_split_weights(request: FitRequest, training_weight: float, test_weight: float) -> None:
    """Raise if the total weight of the training rows or of the held-out rows is 0."""
    if not (training_weight and test_weight):
        raise InputError(
            f"{request.data.name}: Every {'held-out' if training_weight else 'training'} row has "
            "a --weight of 0. Remove the rows of weight 0 from the file."
        )


def read_test_file(
    test: InputFile, schema: TableSchema, options: ReadOptions, notes: list[str]
) -> LabeledRows:
    """Return the labelled rows of `--test`, and append the reader's remarks to `notes`."""
    with prefix_errors(test.name), show_spinner(f"Reading {test.name}"):
        table = read_like(test.as_single_file(), schema, options)
    notes += [f"{test.name}: {note}" for note in table.notes]
    return LabeledRows.from_table(table, get_class_labels(schema))


def validate_holdout(
    request: FitRequest, test_row_count: int, training_target_varies: bool, group_column: str | None
) -> None:
    """Raise if the split has no test rows, or if `--ordered` leaves a constant training target."""
    name = request.data.name
    if not test_row_count and group_column is not None:
        raise InputError(
            f"{name}: {quote_value(group_column)} has too few groups to hold one out and still "
            "train on every class. Name another column with --group, or pass --test."
        )
    if not test_row_count:
        raise InputError(f"{name}: No class has a second row to hold out. Add rows, or pass --test.")
    if request.ordered and not training_target_varies:
        raise InputError(
            f"{name}: The rows before the held-out ones all have the same target. "
            "If the file is sorted by target and not by time, leave out --ordered."
        )


def fit_and_score(request: FitRequest, split: TrainTestSplit, seconds: dict[str, float]) -> FitResult:
    """Fit to the training rows and score on the test rows. With `-o`, save a model fitted to all rows.

    If several models are fitted, each gets a part of the remaining `--time-limit` in proportion to its row
    count. The duration of each step is added to `seconds`.
    """
    schema, all_rows, train = split.table.schema, split.all_rows, split.train
    labels = get_class_labels(schema)
    if schema.offset and len(labels) > 2:
        raise InputError(
            f"--offset needs regression or 2 classes, but {quote_value(schema.target.column.name)} has "
            f"{len(labels):,} classes. If it holds counts, pass --task regression."
        )
    needs_refit = request.output is not None and request.test is None
    row_count = train.row_count + sum(int(is_train.sum()) for is_train, _ in split.earlier_folds)
    fitter = _ModelFitter(request, schema, row_count + needs_refit * all_rows.row_count)
    fold_scores, unseen_warnings = [], []
    for masks in (*split.earlier_folds, None):
        fold_train, test = (train, split.test) if masks is None else all_rows.split_rows(*masks, labels)
        with record_duration("fit", seconds):
            model, fit_warnings = fitter.fit_model(fold_train)
        with record_duration("score", seconds), prefix_errors((request.test or request.data).name):
            from stagewise.data.schema import UnseenCategoriesWarning

            with warnings.catch_warnings(
                record=True, action="always", category=UnseenCategoriesWarning
            ) as log:
                fold_scores.append(score_model(model, test, fold_train.baseline, labels))
            unseen_warnings = [str(warning.message) for warning in log]
    scores = Scores.from_folds(fold_scores) if split.earlier_folds else fold_scores[0]
    if request.output is not None:
        with record_duration("save", seconds):
            final_model = fitter.fit_model(all_rows)[0] if needs_refit else copy(model)
            if labels:
                final_model.classes_ = parse_classes(schema.target.classes)
            if hasattr(final_model, "verbose"):
                final_model.set_params(verbose=0)
            SavedModel(final_model, schema, labels, all_rows.baseline).save(request.output)

    pairs = zip(train.X.columns, map(float, model.feature_importances_), strict=True)
    importances = dict(sorted(pairs, key=lambda item: -item[1]))
    # The summary gives the reason for an early stop, so only a constant model's warning adds anything.
    notes = [*split.notes, *request.notes, *([] if any(importances.values()) else fit_warnings)]
    notes += dict.fromkeys(unseen_warnings)
    if schema.offset and not labels and "loss" not in request.config.settings:
        notes.append(
            "The offset is added to the prediction itself. "
            "For a log exposure, add --loss poisson, gamma or tweedie."
        )
    notes += describe_baseline_loss(scores) + _describe_leaks(split, list(importances), bool(labels))
    return FitResult(request, split, model, notes, scores, importances, seconds)


def _describe_leaks(split: TrainTestSplit, ranked_names: list[str], is_classification: bool) -> list[str]:
    """Return a note for each of the first columns in `ranked_names` that appears to leak the target."""
    names = ranked_names[:_LEAK_CANDIDATE_COUNT]
    test = LabeledRows(split.test.X[names], split.test.y)
    if isinstance(split.train.X, pl.DataFrame):
        train = LabeledRows(split.train.X[names], split.train.y)
    else:  # the training rows are on the workers, so half of the test rows replace them
        is_even = np.arange(len(test.y)) % 2 == 0
        train, test = test.filter_rows(is_even), test.filter_rows(~is_even)
    return describe_leaking_columns(names, train, test, is_classification)


@contextmanager
def record_duration(step: str, seconds: dict[str, float]) -> Iterator[None]:
    """Add the wall-clock duration of the block to `seconds[step]`."""
    start_time = time.perf_counter()
    yield
    seconds[step] = seconds.get(step, 0.0) + time.perf_counter() - start_time


@dataclass
class _ModelFitter:
    """Fits the models of one command, which have `remaining_row_count` rows in all, within one time limit."""

    request: FitRequest
    schema: TableSchema
    remaining_row_count: int
    elapsed_seconds: float = 0.0

    def fit_model(self, rows: TrainingSet) -> tuple[Any, list[str]]:
        """Return `_fit_model` of `rows`, under their share of the remaining time."""
        from stagewise.runtime.compiler import get_working_time

        fraction = rows.row_count / self.remaining_row_count
        config, start_time = (
            self.request.config.scale_time_limit(fraction, self.elapsed_seconds),
            get_working_time(),
        )
        result = _fit_model(self.request, config, self.schema, rows)
        self.elapsed_seconds += get_working_time() - start_time
        self.remaining_row_count -= rows.row_count
        return result


def _fit_model(
    request: FitRequest, config: EstimatorConfig, schema: TableSchema, rows: TrainingSet
) -> tuple[Any, list[str]]:
    """Return the fitted estimator, and the messages of its convergence warnings."""
    from sklearn.exceptions import ConvergenceWarning

    with prefix_errors(request.data.name):
        config = config.resolve_pairs(rows.X.columns)
    model = config.create_estimator(schema.target.task, seed=request.seed, show_progress=is_stderr_terminal())
    # These estimators make their own validation folds, and find dates by their dtype. Once fitted, they also
    # accept dates as seconds.
    is_self_tuning = config.algorithm in ("auto", "gam")
    X = schema.convert_dates(rows.X) if is_self_tuning else rows.X
    row_values = {"sample_weight": rows.weights, "offset": rows.offsets}
    fit_arguments = {name: values for name, values in row_values.items() if values is not None}
    if "cv" in model.get_params(deep=False):
        model.set_params(cv="ordered" if request.ordered else None)
    if is_self_tuning and rows.groups is not None:
        fit_arguments["groups"] = rows.groups
    spinner = nullcontext() if hasattr(model, "verbose") else show_spinner("Fitting")
    with (
        prefix_errors(f"Cannot fit {request.data.name}"),
        spinner,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(X, rows.y, **fit_arguments)
    for warning in caught:
        if warning.category is not ConvergenceWarning:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return model, [str(warning.message) for warning in caught if warning.category is ConvergenceWarning]
