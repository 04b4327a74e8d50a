"""Compare AutoBoost's test loss (log-loss or RMSE) and fit time with three peers', on clean and raw tables.

The peers are default CatBoost, ChimeraBoost with n_ensembles=8, and the mean of five early-stopped LightGBM
folds at pytabkit's tuned defaults. AutoBoost gets the original columns. The peers get string columns, free
text included, as native categories, and each date or timestamp as a number plus its calendar parts.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil
from numpy.typing import NDArray
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold

import stagewise
from benchmarks.data import TABLES, TrainTestSplit, load_table
from benchmarks.harness import N_THREADS, create_parser, print_environment, print_header, print_row

PEERS = "CatBoost", "ChimeraBoost", "LightGBM"
DEFAULT_MAX_ROWS = 10_000
LIGHTGBM_PARAMETERS = {"n_estimators": 1000, "subsample_freq": 1, "verbose": -1}
LIGHTGBM_CLASSIFIER = {"learning_rate": 0.04, "num_leaves": 50, "subsample": 0.75, "min_child_samples": 40}
LIGHTGBM_REGRESSOR = {"learning_rate": 0.05, "num_leaves": 100, "subsample": 0.7, "min_child_samples": 3}
LIGHTGBM_EARLY_STOPPING_ROUNDS = 100
LIGHTGBM_FOLD_COUNT = 5


@dataclass(frozen=True)
class Result:
    """The test loss and the fit time of one library on one table. CPU time includes worker processes."""

    loss: float
    wall_seconds: float
    cpu_seconds: float


def fit_autoboost(X: Any, y: NDArray[Any], is_regression: bool, seed: int) -> list[Any]:
    estimator = stagewise.AutoBoostRegressor if is_regression else stagewise.AutoBoostClassifier
    return [estimator(random_state=seed).fit(X, y)]


def fit_catboost(X: Any, y: NDArray[Any], is_regression: bool, seed: int) -> list[Any]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator = CatBoostRegressor if is_regression else CatBoostClassifier
    model = estimator(thread_count=N_THREADS, random_seed=seed, verbose=False, allow_writing_files=False)
    return [model.fit(X, y, cat_features=get_category_indices(X))]


def fit_chimeraboost(X: Any, y: NDArray[Any], is_regression: bool, seed: int, **parameters: Any) -> list[Any]:
    from chimeraboost import ChimeraBoostClassifier, ChimeraBoostRegressor

    estimator = ChimeraBoostRegressor if is_regression else ChimeraBoostClassifier
    model = estimator(n_ensembles=8, thread_count=N_THREADS, random_state=seed, **parameters)
    return [model.fit(X, y, cat_features=get_category_indices(X) or None)]


def fit_lightgbm(X: Any, y: NDArray[Any], is_regression: bool, seed: int) -> list[Any]:
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    estimator, parameters, splitter = (
        (LGBMRegressor, LIGHTGBM_REGRESSOR, KFold)
        if is_regression
        else (LGBMClassifier, LIGHTGBM_CLASSIFIER, StratifiedKFold)
    )
    # The folds run concurrently, because LightGBM's OpenMP barriers are very slow on contended cores.
    worker_count = min(N_THREADS, LIGHTGBM_FOLD_COUNT)

    def fit_fold(fold: tuple[NDArray[Any], NDArray[Any]]) -> Any:
        train, validation = fold
        model = estimator(
            n_jobs=N_THREADS // worker_count, random_state=seed, **LIGHTGBM_PARAMETERS, **parameters
        )
        callbacks = [early_stopping(LIGHTGBM_EARLY_STOPPING_ROUNDS, verbose=False)]
        return model.fit(
            X.iloc[train], y[train], eval_X=X.iloc[validation], eval_y=y[validation], callbacks=callbacks
        )

    with ThreadPoolExecutor(worker_count) as executor:
        return list(
            executor.map(fit_fold, splitter(LIGHTGBM_FOLD_COUNT, shuffle=True, random_state=seed).split(X, y))
        )


# Each function returns the fitted models whose predictions are averaged.
FIT_FUNCTIONS: dict[str, Callable[[Any, NDArray[Any], bool, int], list[Any]]] = {
    "AutoBoost": fit_autoboost,
    "CatBoost": fit_catboost,
    "ChimeraBoost": fit_chimeraboost,
    "LightGBM": fit_lightgbm,
}


def get_category_indices(X: Any) -> list[int]:
    return [index for index, dtype in enumerate(X.dtypes) if dtype == "category"]


def convert_for_peer(X: pl.DataFrame) -> Any:
    """Return a pandas frame of numbers, calendar parts and categories; a missing string is a category."""
    columns = []
    for name, dtype in X.schema.items():
        column = pl.col(name)
        if dtype.is_temporal():
            parts = column.dt
            columns += [parts.epoch("s"), parts.year(), parts.month(), parts.day()]
            columns += [parts.weekday(), parts.ordinal_day()]
            if dtype == pl.Datetime:
                columns.append(parts.hour() + parts.minute() / 60)
        else:
            columns.append(column.fill_null("missing") if dtype == pl.String else column.cast(pl.Float64))
    # LightGBM rejects some characters in column names.
    frame = X.select(column.alias(f"x{index}") for index, column in enumerate(columns)).to_pandas()
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


@cache
def compile_kernels(library: str) -> None:
    """Fit ``library`` on small tables, so that no timed fit compiles kernels or starts worker processes."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2500 if library == "ChimeraBoost" else 300, 3))
    X = pl.DataFrame(values).with_columns(category=rng.choice(list("abc"), len(values)))
    for y in (values[:, 0], (values[:, 0] > 0).astype(int), values.argmax(axis=1)):
        if library == "AutoBoost":
            fit_autoboost(X, y, y.dtype == float, 0)
        elif library == "ChimeraBoost":
            fit_chimeraboost(convert_for_peer(X), y, y.dtype == float, 0, n_estimators=10)


def get_cpu_seconds() -> float:
    """Return the CPU time used so far by this process and its descendants, running or terminated."""
    process, seconds = psutil.Process(), 0.0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = member.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def evaluate_library(library: str, split: TrainTestSplit, is_regression: bool, seed: int) -> Result:
    X_train, X_test = split.X_train, split.X_test
    if library in PEERS:
        X_train, X_test = convert_for_peer(X_train), convert_for_peer(X_test)
        import_module(library.lower())  # excludes the import from the fit time
    compile_kernels(library)
    cpu_start, wall_start = get_cpu_seconds(), time.perf_counter()
    models = FIT_FUNCTIONS[library](X_train, split.y_train, is_regression, seed)
    seconds = time.perf_counter() - wall_start, get_cpu_seconds() - cpu_start
    if is_regression:
        predictions = np.mean([model.predict(X_test) for model in models], axis=0)
        return Result(float(root_mean_squared_error(split.y_test, predictions)), *seconds)
    probabilities = np.sum([model.predict_proba(X_test) for model in models], axis=0, dtype=np.float64)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return Result(float(log_loss(split.y_test, probabilities, labels=np.unique(split.y_train))), *seconds)


def read_peer_results(path: Path | None) -> dict[str, dict[str, dict[str, float]]]:
    return json.loads(path.read_text("utf-8")) if path and path.exists() else {}


def get_peer_result(peer: str, name: str, split: TrainTestSplit, seed: int, path: Path | None) -> Result:
    """Return the result stored in ``path``; if there is none, fit ``peer`` and store its result."""
    key = f"{name}, seed {seed}, {len(split.y_train)} rows"
    if stored := read_peer_results(path).get(key, {}).get(peer):
        return Result(**stored)
    result = evaluate_library(peer, split, TABLES[name].is_regression, seed)
    if path:
        results = read_peer_results(path)  # another run may have added results during the fit
        results.setdefault(key, {})[peer] = asdict(result)
        temporary_path = path.with_name(f"{path.name}.tmp")
        temporary_path.write_text(json.dumps(results, indent=1), "utf-8")
        temporary_path.replace(path)
    return result


def compute_loss_ratio(results: dict[str, Result]) -> float:
    return results["AutoBoost"].loss / min(results[peer].loss for peer in PEERS)


def print_table_row(name: str, row_count: int, results: dict[str, Result]) -> None:
    print_row(
        name,
        "raw" if TABLES[name].is_raw else "clean",
        f"{row_count:,}",
        *(f"{result.loss:.{0 if result.loss > 1000 else 4}f}" for result in results.values()),
        *([f"{compute_loss_ratio(results):.3f}"] if "AutoBoost" in results else []),
        *(f"{result.wall_seconds:.1f} ({result.cpu_seconds:.1f})" for result in results.values()),
    )


def print_summary(results_by_table: dict[str, dict[str, Result]]) -> None:
    loss_ratios = {name: compute_loss_ratio(results) for name, results in results_by_table.items()}
    print_header("Measure", "Value")
    for kind, is_raw in (("clean", False), ("raw", True)):
        if ratios := [ratio for name, ratio in loss_ratios.items() if TABLES[name].is_raw == is_raw]:
            print_row(f"Loss / best peer's on {kind} tables, geometric mean", f"{gmean(ratios):.3f}")
    worst_name = max(loss_ratios, key=loss_ratios.__getitem__)
    print_row("Loss / best peer's on the worst table", f"{loss_ratios[worst_name]:.3f} ({worst_name})")
    pairs = [(results["AutoBoost"], results["CatBoost"]) for results in results_by_table.values()]
    wall_ratio = gmean([auto.wall_seconds / catboost.wall_seconds for auto, catboost in pairs])
    cpu_ratio = gmean([auto.cpu_seconds / catboost.cpu_seconds for auto, catboost in pairs])
    print_row("Fit time / CatBoost's, geometric mean", f"{wall_ratio:.2f} (CPU time: {cpu_ratio:.2f})")


def parse_options() -> argparse.Namespace:
    default_names = [name for name, table in TABLES.items() if table.is_default]
    parser = create_parser(__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="TABLE",
        default=default_names,
        help=f"default: {', '.join(default_names)}; "
        f"others: {', '.join(name for name in TABLES if name not in default_names)}",
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the generated tables, splits and models")
    parser.add_argument(
        "--max-rows",
        type=int,
        default=DEFAULT_MAX_ROWS,
        help="the maximum number of training rows, halved for more than two classes (default: %(default)s)",
    )
    parser.add_argument(
        "--peer-results",
        type=Path,
        metavar="FILE",
        help="a JSON file that caches the peers' results by table, seed and training row count",
    )
    parser.add_argument("--peers-only", action="store_true", help="do not fit AutoBoost")
    options = parser.parse_args()
    if unknown_names := [name for name in options.names if name not in TABLES]:
        parser.error(f"unknown tables: {', '.join(unknown_names)}; --help lists the valid names")
    return options


def main() -> None:
    options = parse_options()
    warnings.filterwarnings("ignore", "ChimeraBoost bagged mode")
    print_environment(("scikit-learn", "numba", "chimeraboost"))
    print("The peers get free text as a category. Fit times are wall seconds (CPU seconds).")
    libraries = PEERS if options.peers_only else ("AutoBoost", *PEERS)
    ratio_header = [] if options.peers_only else ["Loss / best peer's"]
    print_header("Table", "Kind", "Rows", *libraries, *ratio_header, *(f"{name}, s" for name in libraries))
    results_by_table = {}
    for name in options.names:
        try:
            split = load_table(options.data, name, options.max_rows, options.seed)
        except (FileNotFoundError, ModuleNotFoundError) as error:
            print(f"Skipped {name}: {error}", file=sys.stderr)
            continue
        results_by_table[name] = {
            library: get_peer_result(library, name, split, options.seed, options.peer_results)
            if library in PEERS
            else evaluate_library(library, split, TABLES[name].is_regression, options.seed)
            for library in libraries
        }
        print_table_row(name, len(split.y_train), results_by_table[name])
    if results_by_table and not options.peers_only:
        print_summary(results_by_table)


if __name__ == "__main__":
    main()
