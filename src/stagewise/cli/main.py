"""The commands and their options.

Each command imports its implementation when it runs, so that `--help` and usage errors load no slow library.
"""

import io
import signal
import sys
import threading
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NoReturn

import click

from stagewise import __version__
from stagewise.cli.algorithms import (
    ALGORITHMS,
    CLUSTER_ALGORITHM,
    DEFAULT_ALGORITHM,
    DEFAULTS,
    LOCAL_ALGORITHMS,
    MODEL_OPTIONS,
    TASKS,
    EstimatorConfig,
    choose_offset_algorithm,
    format_flags,
    read_loss_names,
)
from stagewise.cli.console import InputError, show_spinner
from stagewise.cli.option_types import (
    Decorator,
    create_choice_option,
    create_float_option,
    parse_derive,
    parse_interactions,
    parse_loss,
    parse_separator,
    parse_threshold,
)
from stagewise.cli.paths import (
    InputFile,
    handle_write_errors,
    is_same_input,
    validate_output,
    validate_report_path,
)

if TYPE_CHECKING:
    from stagewise.cli.fit import FitRequest

_INPUT_PATH = click.Path(exists=True, allow_dash=True)
_MODEL_PATH = click.Path(exists=True, dir_okay=False)
_OUTPUT_PATH = click.Path(readable=False)
_label_case_option = click.option(
    "--label-case", type=click.Choice(["merge", "keep"]), help="Whether Yes and yes are one class."
)
_report_option = click.option(
    "--report", type=_OUTPUT_PATH, metavar="FILE.html", help="Write an HTML report on the training run."
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
_scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, whose workers read DATA as Parquet."
)


_target_option = click.option(
    "--target", metavar="COLUMN", help="The target column.  [default: as in training]"
)


def _combine_options(*options: Decorator) -> Decorator:
    """Return a decorator that adds `options` to a command. `--help` lists them in this order."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


_COUNT = click.IntRange(1)
_POSITIVE = click.FloatRange(0, min_open=True)
_FRACTION = click.FloatRange(0, 1, min_open=True)
_OPEN_FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)
_DEFAULT_RATES = ", ".join(
    f"{name} {algorithm.learning_rate}" for name, algorithm in ALGORITHMS.items() if algorithm.learning_rate
)
# These have no click defaults, so that an option that the algorithm does not accept can be detected.
_model_options = _combine_options(
    create_float_option(
        "--time-limit", _POSITIVE, "For auto, stop after this time and keep the best model so far.", "SECONDS"
    ),
    click.option(
        "--derive",
        callback=parse_derive,
        metavar="KINDS",
        help="For auto, the derived features to try: all, none, or a comma-separated list of categories, "
        "calendar, text and arithmetic.  [default: all]",
    ),
    click.option(
        "--interactions",
        callback=parse_interactions,
        metavar="N",
        help="For gam, the number of pairs of columns that get a term; 0 for none.  [default: auto]",
    ),
    click.option(
        "--pair",
        nargs=2,
        multiple=True,
        callback=lambda context, parameter, pairs: pairs or None,
        metavar="COLUMN COLUMN",
        help="For gam, give this pair a term, and choose no others. Repeatable.",
    ),
    click.option(
        "--rounds",
        type=_COUNT,
        metavar="N",
        help=f"Maximum boosting rounds.  [default: {DEFAULTS['rounds']}]",
    ),
    create_float_option("--learning-rate", _POSITIVE, f"Shrinkage per round.  [default: {_DEFAULT_RATES}]"),
    create_choice_option("learner", "The weak learner; linear uses one feature a round.  [default: tree]"),
    click.option(
        "--depth", type=_COUNT, metavar="N", help=f"Maximum tree depth.  [default: {DEFAULTS['depth']}]"
    ),
    create_choice_option("criterion", "AdaBoost's split criterion.  [default: gini or squared_error]"),
    click.option(
        "--loss",
        callback=parse_loss,
        metavar="NAME",
        help=f"For gbdt, newton and AdaBoost regression: {', '.join(read_loss_names())}.",
    ),
    create_float_option(
        "--alpha",
        _OPEN_FRACTION,
        "The quantile of --loss quantile or huber.  [default: 0.9]",
    ),
    create_float_option(
        "--power",
        click.FloatRange(1, 2, min_open=True, max_open=True),
        "The variance power of --loss tweedie.  [default: 1.5]",
    ),
    create_float_option("--subsample", _FRACTION, "For gbdt and newton, the row sampling rate per round."),
    create_float_option("--target-accuracy", _FRACTION, "Stop when the training accuracy reaches this."),
    create_float_option(
        "--trim",
        click.FloatRange(0, 1, max_open=True),
        "Weight trimming: skip the lowest-weight rows in each round, up to this fraction.",
    ),
    create_choice_option("trim_by", "What --trim is a fraction of.  [default: weight]"),
    create_choice_option("resample", "Fit each round to a weighted or a class-balanced sample of rows."),
)
_read_options = _combine_options(
    click.option("--encoding", metavar="NAME", help="The files' encoding.  [default: UTF-8]"),
    click.option("--separator", metavar="CHAR", callback=parse_separator, help="A character, tab or space."),
    click.option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark."),
    click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="How to read 01/02/2024."),
    click.option("--missing", metavar="WORD", multiple=True, help="A missing-value marker. Repeatable."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="stagewise")
@click.pass_context
def main(context: click.Context) -> None:
    """Fit a boosted model to a table, evaluate it, and predict new rows."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # an encoding error must not discard a finished fit
        sys.stdout.reconfigure(errors="replace")
    # The default action of these signals skips the `finally` blocks that remove temporary files.
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(number) == signal.SIG_DFL:
                context.call_on_close(partial(signal.signal, number, signal.signal(number, _exit_on_signal)))


def _exit_on_signal(signal_number: int, frame: object) -> NoReturn:
    signal.signal(signal_number, signal.SIG_DFL)  # a second signal terminates the process at once
    raise SystemExit(128 + signal_number)


@main.command()
@click.argument("data", type=_INPUT_PATH)
@click.option("--target", metavar="COLUMN", help="The column to predict.  [default: the last]")
@click.option("--test", type=_INPUT_PATH, help="Score on this file, not on a held-out fifth of DATA.")
@click.option(
    "--algorithm",
    type=click.Choice(list(ALGORITHMS), case_sensitive=False),
    help="The boosting algorithm. auto tunes itself, and accepts only --time-limit and --derive. "
    "gam fits a model that exports as a scorecard.  "
    f"[default: {DEFAULT_ALGORITHM}; with --scheduler, {CLUSTER_ALGORITHM}]",
)
@_model_options
@click.option("--task", type=click.Choice(TASKS), help="[default: inferred from the target]")
@click.option("--drop", metavar="COLUMN", multiple=True, help="Exclude this column. Repeatable.")
@click.option("--keep", metavar="COLUMN", multiple=True, help="Keep an identifier-like column. Repeatable.")
@click.option("--ordered", is_flag=True, help="Hold out the last rows, for data in time order.")
@click.option("--group", metavar="COLUMN", help="Keep each group of rows on one side of every split.")
@click.option("--weight", metavar="COLUMN", help="Weight each row by this column, in fitting and scoring.")
@click.option("--offset", metavar="COLUMN", help="Add this column, such as a log exposure, to the raw score.")
@click.option(
    "--cv", "fold_count", type=click.IntRange(2), metavar="K", help="Score by K-fold cross-validation."
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Random seed.  [default: 0]"
)
@_read_options
@click.option("--text", metavar="COLUMN", multiple=True, help="Read as categorical. Repeatable.")
@_label_case_option
@click.option(
    "-o", "--output", type=_OUTPUT_PATH, metavar="MODEL", help="Save a model fitted to all of DATA."
)
@_scheduler_option
@_report_option
@_json_option
def fit(
    data: str,
    test: str | None,
    algorithm: str | None,
    scheduler: str | None,
    ordered: bool,
    group: str | None,
    fold_count: int | None,
    seed: int,
    output: str | None,
    report: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Fit a model to DATA and score it on held-out rows.

    DATA is a CSV, TSV, Parquet, xlsx, ARFF or LIBSVM file, a directory of Parquet files, or - for
    standard input.
    """
    notes: tuple[str, ...] = ()
    model_options = {option: options.pop(option) for option in MODEL_OPTIONS}
    if options["offset"] is not None:
        is_default, algorithm = algorithm is None, choose_offset_algorithm(algorithm, model_options)
        if is_default:
            notes = (f"Used --algorithm {algorithm}, since {DEFAULT_ALGORITHM} does not accept --offset.",)
    if scheduler is not None:
        _validate_cluster_options(options | model_options | {"report": report, "cv": fold_count})
        if ordered and group is not None:
            raise InputError("With --scheduler, --ordered cannot be used with --group. Leave one out.")
        if algorithm in LOCAL_ALGORITHMS:
            raise InputError(
                f"--algorithm {algorithm} cannot be distributed. "
                f"Name another, such as {CLUSTER_ALGORITHM}, or leave out --scheduler."
            )
        if algorithm is None:
            algorithm = CLUSTER_ALGORITHM
            notes = (f"Used --algorithm {algorithm}, since {DEFAULT_ALGORITHM} cannot be distributed.",)
    config = EstimatorConfig.from_options(algorithm or DEFAULT_ALGORITHM, model_options)
    if test is not None and fold_count is not None:
        raise InputError("--cv chooses rows to hold out, but --test gives them. Pass only one.")
    if test is not None and ordered:
        raise InputError("--ordered chooses rows to hold out, but --test gives them. Pass only one.")
    if test is not None and is_same_input(test, data):
        raise InputError("--test is DATA itself, so no row would be held out. Leave out --test.")
    validate_output(output, {"DATA": data, "--test": test})
    validate_report_path(report, {"DATA": data, "--test": test}, output)

    from stagewise.cli.fit import FitRequest
    from stagewise.tables import ReadOptions

    request = FitRequest(
        data=InputFile.from_path(data),
        config=config,
        options=ReadOptions(**options, free_text=config.derives_text),
        test=None if test is None else InputFile.from_path(test),
        ordered=ordered,
        group=group,
        seed=seed,
        output=output,
        report=report,
        scheduler=scheduler,
        notes=notes,
        fold_count=fold_count,
    )
    _fit_and_print(request, as_json)


@main.command()
@click.argument("model", type=_MODEL_PATH)
@click.argument("data", type=_INPUT_PATH)
@click.option("-o", "--output", type=_OUTPUT_PATH, metavar="FILE", help="[default: standard output]")
@click.option(
    "--id", "id_names", metavar="COLUMN", multiple=True, help="Copy this column to the output. Repeatable."
)
@click.option(
    "--threshold",
    callback=parse_threshold,
    metavar="[CLASS=]P",
    help="Predict CLASS if its probability is at least P. CLASS defaults to the second of the two, sorted.",
)
@click.option(
    "--explain", type=_COUNT, metavar="N", help="Add the N features that moved each prediction most."
)
@create_float_option(
    "--interval", _OPEN_FRACTION, "Add the bounds of a prediction interval, such as 0.9 for 90%.", "COVERAGE"
)
@_scheduler_option
@_read_options
def predict(
    model: str,
    data: str,
    output: str | None,
    id_names: tuple[str, ...],
    threshold: tuple[str | None, float] | None,
    explain: int | None,
    interval: float | None,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Write MODEL's prediction for each row of DATA, as CSV.

    DATA needs the columns that the model uses, in any order. It is read a batch at a time.
    """
    if scheduler is not None:
        _validate_cluster_options(options)
    output = None if output == "-" else output
    if output is None and sys.stdout is None:
        raise InputError("Cannot write standard output: it is closed. Name a file with -o.")
    validate_output(output, {"MODEL": model, "DATA": data}, allow_stream=True)

    from stagewise.cli.predict import run_predict
    from stagewise.cli.predictor import OutputOptions
    from stagewise.cli.saved_model import SavedModel
    from stagewise.tables import ReadOptions

    saved, output_options = SavedModel.load(model), OutputOptions(id_names, threshold, explain, interval)
    run_predict(saved, InputFile.from_path(data), ReadOptions(**options), output_options, output, scheduler)


@main.command()
@click.argument("model", type=_MODEL_PATH)
@click.argument("data", type=_INPUT_PATH)
@_target_option
@_read_options
@_label_case_option
@_json_option
def evaluate(model: str, data: str, as_json: bool, **options: Any) -> None:
    """Score MODEL on the labelled rows of DATA.

    Use rows that the model did not train on: scores on training rows are optimistic.
    """
    validate_output(None, {"MODEL": model, "DATA": data})

    from stagewise.cli.evaluate import run_evaluate
    from stagewise.cli.saved_model import SavedModel
    from stagewise.cli.summary import print_evaluation_json, print_evaluation_summary
    from stagewise.tables import ReadOptions

    result = run_evaluate(SavedModel.load(model), InputFile.from_path(data), ReadOptions(**options))
    with handle_write_errors():
        (print_evaluation_json if as_json else print_evaluation_summary)(result)


@main.command()
@click.argument("model", type=_MODEL_PATH)
@click.argument("data", type=_INPUT_PATH)
@click.option(
    "-o", "--output", type=_OUTPUT_PATH, metavar="FILE.html", required=True, help="The file to write."
)
@click.option("--test", type=_INPUT_PATH, help="Test rows, to compare with DATA.")
@_target_option
@_read_options
@_label_case_option
def report(model: str, data: str, output: str, test: str | None, **options: Any) -> None:
    """Write an HTML report on MODEL's training, from the labelled rows of DATA.

    DATA is usually the file that the model trained on. If it is not, the report says so.
    """
    if test is not None and is_same_input(test, data):
        raise InputError("--test is DATA itself. Leave out --test, or give it other rows.")
    validate_output(output, {"MODEL": model, "DATA": data, "--test": test})

    from stagewise.cli.report import run_report
    from stagewise.cli.saved_model import SavedModel
    from stagewise.tables import ReadOptions

    test_file = None if test is None else InputFile.from_path(test)
    run_report(SavedModel.load(model), InputFile.from_path(data), test_file, ReadOptions(**options), output)


@main.command()
@click.argument("model", type=_MODEL_PATH)
@click.option("-o", "--output", type=_OUTPUT_PATH, metavar="FILE", required=True, help="The file to write.")
def export(model: str, output: str) -> None:
    """Write MODEL as ONNX or as a scorecard, to use it without Python.

    FILE.onnx gets ONNX. FILE.xlsx, FILE.csv or FILE.parquet gets the scorecard of a model that was fitted
    with --algorithm gam: one table of contributions to add up.
    """
    validate_output(output, {"MODEL": model})

    from stagewise.cli.saved_model import run_export

    run_export(model, output)


@main.command()
@_report_option
@_json_option
def demo(report: str | None, as_json: bool) -> None:
    """Fit a data set that comes with scikit-learn."""
    validate_report_path(report, {})

    from stagewise.cli.fit import FitRequest, load_demo_data
    from stagewise.tables import ReadOptions

    config = EstimatorConfig.from_options("adaboost", {})  # its report shows the training error bounds
    _fit_and_print(FitRequest(load_demo_data(), config, ReadOptions(), report=report), as_json)
    if not as_json:
        with handle_write_errors():
            click.echo("\nNow try your own file: stagewise fit FILE.csv --target COLUMN")


@main.command("compile")
def compile_code() -> None:
    """Compile all kernels now, for example while building a container image.

    The code is cached for this processor model. Later runs on it compile nothing.
    """
    from stagewise.cli.precompile import compile_package

    with show_spinner("Compiling"):
        compile_package()
    with handle_write_errors():
        click.echo("All kernels are compiled and cached.")


def _validate_cluster_options(options: dict[str, Any]) -> None:
    """Raise if one of `options` is set that cannot be combined with `--scheduler`."""
    reasons = {
        "report": "the report needs every row on one machine",
        "cv": "the folds need every row on one machine",
        "time_limit": f"only {DEFAULT_ALGORITHM} accepts it, which cannot be distributed",
        **dict.fromkeys(("encoding", "separator", "header"), "the workers read Parquet, not text"),
    }
    for option, reason in reasons.items():
        if (value := options.get(option)) is not None:
            flag = format_flags([f"no_{option}" if value is False else option])
            raise InputError(f"{flag} cannot be used with --scheduler: {reason}. Leave one out.")


def _fit_and_print(request: FitRequest, as_json: bool) -> None:
    """Run the fit locally or on a cluster, write its report, and print the result."""
    from stagewise.cli.fit import run_fit

    if request.scheduler is None:
        result = run_fit(request)
    else:
        from stagewise.cli.distributed_fit import run_distributed_fit

        result = run_distributed_fit(request, request.scheduler)
    if request.report is not None:
        from stagewise.cli.report import write_fit_report

        write_fit_report(result, request.report)

    from stagewise.cli.summary import print_fit_json, print_fit_summary

    with handle_write_errors():
        (print_fit_json if as_json else print_fit_summary)(result)
