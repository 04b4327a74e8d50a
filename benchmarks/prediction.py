"""Compare prediction time with hessboost, LightGBM, XGBoost, CatBoost and oneDAL, and time model files."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import daal4py
import daal4py.mb
import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse

import stagewise
from benchmarks.harness import (
    N_THREADS,
    create_parser,
    create_peers,
    make_classification_data,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)
from stagewise import AdaBoostClassifier, AdaBoostRegressor, GradientBoostingClassifier, Linear, Tree

N_ROUNDS, N_TRAINING, N_ROWS, N_FEATURES = 200, 5_000, 100_000, 28
N_SINGLE_ROWS = 200
DEPTHS = 1, 3, 6

Calls = dict[str, Callable[[Any], Any]]


def measure_milliseconds(function: Callable[..., Any], *args: Any) -> float:
    """Return the minimum time in milliseconds. The first call is separate, since it may compile kernels."""
    first_seconds = measure_seconds(function, *args, budget_seconds=0)
    return 1e3 * min(first_seconds, measure_seconds(function, *args, budget_seconds=0.15))


def make_data(
    n_training: int, n_rows: int, n_features: int, n_classes: int, seed: int
) -> tuple[Any, Any, Any]:
    """Return training features, their labels, and features to predict. Columns past 100 are noise."""
    X, y = make_classification_data(n_training + n_rows, min(n_features, 100), n_classes, seed)
    noise = np.random.default_rng(seed).random((len(X), n_features - X.shape[1]), np.float32)
    X = np.hstack([X, noise])
    return X[:n_training], y[:n_training], X[n_training:].copy()


def fit_peers(X: Any, y: Any, depth: int, rounds: int) -> dict[str, Any]:
    """Return the fitted peers by name. They fit on one thread, since the training data is small."""
    return {name: model.fit(X, y) for name, model in create_peers(depth, rounds, threads=1).items()}


def get_peer_calls(models: dict[str, Any], threads: int = N_THREADS) -> Calls:
    """Return each peer's lowest-overhead call, which gives raw scores, or class indices for oneDAL.

    oneDAL runs XGBoost's trees. hessboost predicts on its global thread pool, which has `N_THREADS` threads.
    """
    daal4py.daalinit(threads)
    models["XGBoost"].get_booster().set_param("nthread", threads)
    return {
        "hessboost": partial(
            models["hessboost"].get_booster().predict, output_margin=True, validate_features=False
        ),
        "oneDAL": daal4py.mb.convert_model(models["XGBoost"].get_booster()).predict,
        "LightGBM": partial(models["LightGBM"].booster_.predict, raw_score=True, num_threads=threads),
        "XGBoost": partial(models["XGBoost"].get_booster().inplace_predict, predict_type="margin"),
        "CatBoost": partial(
            models["CatBoost"].predict, prediction_type="RawFormulaVal", thread_count=threads
        ),
    }


def find_fastest(calls: Calls, timer: Callable[[Any], float]) -> tuple[str, float]:
    """Return the name and time of the fastest call."""
    time, name = min((timer(call), name) for name, call in calls.items())
    return name, time


def time_batch(call: Callable[[Any], Any], X: Any) -> float:
    """Return the milliseconds that ``call`` takes for all of ``X``."""
    return measure_milliseconds(call, X)


def time_single_rows(call: Callable[[Any], Any], X: Any) -> float:
    """Return the microseconds per single-row call. hessboost's `predict_row` takes a 1-D array."""
    is_flat = getattr(call, "func", call).__name__ == "predict_row"
    rows = [X[i] if is_flat else X[i : i + 1] for i in range(N_SINGLE_ROWS)]
    return 1e3 * measure_milliseconds(lambda: [call(row) for row in rows]) / len(rows)


def compare_depths(X: Any, y: Any, X_new: Any) -> None:
    """Print batch and single-row times by depth. All libraries get the same C-ordered float32 array."""
    models = {
        (estimator, depth): estimator(Tree(max_depth=depth), n_estimators=N_ROUNDS).fit(X, y)
        for estimator in (AdaBoostClassifier, GradientBoostingClassifier)
        for depth in DEPTHS
    }
    peer_models = {depth: fit_peers(X, y, depth, N_ROUNDS) for depth in DEPTHS}
    # Threads only add overhead for a single row, so the peers then use one.
    for rows, unit, timer, threads in (
        (f"{len(X_new):,} rows", "ms", time_batch, N_THREADS),
        ("One row", "µs", time_single_rows, 1),
    ):
        print_header(
            rows,
            f"predict, {unit}",
            f"predict_proba, {unit}",
            "Fastest peer",
            f"Peer, {unit}",
            "Peer / predict",
            "Peer / predict_proba",
        )
        for (estimator, depth), model in models.items():
            calls = get_peer_calls(peer_models[depth], threads)
            if timer is time_single_rows:
                calls["hessboost"] = partial(
                    peer_models[depth]["hessboost"].get_booster().predict_row, output_margin=True
                )
            name, peer_time = find_fastest(calls, partial(timer, X=X_new))
            labels, probabilities = timer(model.predict, X_new), timer(model.predict_proba, X_new)
            label = f"{estimator.__name__.removesuffix('Classifier')}, depth {depth}"
            print_row(
                label, labels, probabilities, name, peer_time, peer_time / labels, peer_time / probabilities
            )


def compare_inputs(X: Any, y: Any, X_new: Any) -> None:
    """Print times by input type, at depth 3. The peers are fitted to arrays, but predict from each type."""
    calls, names = get_peer_calls(fit_peers(X, y, 3, N_ROUNDS)), [f"Column_{j}" for j in range(X.shape[1])]
    calls["XGBoost"] = partial(calls["XGBoost"], validate_features=False)
    converters: Calls = {
        "Fortran float32": np.asfortranarray,
        "C float64": lambda X: X.astype(np.float64),
        "Fortran float64": lambda X: X.astype(np.float64, order="F"),
        "pandas": lambda X: pd.DataFrame(X, columns=names),
        "polars": lambda X: pl.DataFrame(X, schema=names, orient="row"),
        "CSR, 10% nonzero": lambda X: sparse.csr_array(X * (np.abs(X) > np.quantile(np.abs(X), 0.9))),
    }
    print_header(f"{len(X_new):,} rows as", "predict, ms", "Fastest peer", "Peer, ms", "Peer / predict")
    for input_type, convert in converters.items():
        model = AdaBoostClassifier(Tree(max_depth=3), n_estimators=N_ROUNDS).fit(convert(X), y)
        table = convert(X_new)
        # The peers get an array, which spares them polars' converter and its use of pyarrow.
        peer_input = table.to_numpy() if input_type == "polars" else table
        if sparse.issparse(table):
            peer_input = sparse.csr_matrix(table)
        # oneDAL's tree models take no sparse input.
        supported = {
            name: call for name, call in calls.items() if name != "oneDAL" or not sparse.issparse(peer_input)
        }
        name, peer_time = find_fastest(supported, partial(time_batch, X=peer_input))
        stagewise_time = time_batch(model.predict, table)
        print_row(input_type, stagewise_time, name, peer_time, peer_time / stagewise_time)


def compare_shapes(seed: int) -> None:
    """Print times by shape for gradient boosting, which like its peers has a tree per class and round."""
    print_header("Shape", "predict, ms", "Fastest peer", "Peer, ms", "Peer / predict")
    for n_rows, n_features, n_classes, depth, rounds in (
        (100_000, 8, 2, 3, 200),
        (2_000, 10_000, 2, 3, 10),
        (20_000, 28, 10, 3, 50),
        (10_000, 28, 100, 3, 5),
        (20_000, 28, 2, 10, 30),
    ):
        X, y, X_new = make_data(200 if n_features > 100 else 3_000, n_rows, n_features, n_classes, seed)
        model = GradientBoostingClassifier(Tree(max_depth=depth), n_estimators=rounds).fit(X, y)
        name, peer_time = find_fastest(
            get_peer_calls(fit_peers(X, y, depth, rounds)), partial(time_batch, X=X_new)
        )
        stagewise_time = time_batch(model.predict, X_new)
        shape = f"{n_rows:,} x {n_features:,}, {n_classes} classes, depth {depth}, {rounds} rounds"
        print_row(shape, stagewise_time, name, peer_time, peer_time / stagewise_time)


def time_other_models(X: Any, y: Any, X_new: Any, seed: int) -> None:
    """Print the times of models and operations that have no equivalent in the peers."""
    many_classes = make_classification_data(3_000, X.shape[1], 10, seed)
    models = {
        "AdaBoost, depth 3": AdaBoostClassifier(Tree(max_depth=3), n_estimators=N_ROUNDS).fit(X, y),
        "AdaBoost, 10 classes": AdaBoostClassifier(Tree(max_depth=3), n_estimators=N_ROUNDS).fit(
            *many_classes
        ),
        "AdaBoost.R2": AdaBoostRegressor(n_estimators=N_ROUNDS, random_state=seed).fit(
            X, X[:, 0] * X[:, 1] + y
        ),
        "Linear learners": GradientBoostingClassifier(Linear(), n_estimators=N_ROUNDS).fit(X, y),
        "Gradient boosting, 10 classes": GradientBoostingClassifier(
            Tree(max_depth=3), n_estimators=1_000
        ).fit(*many_classes),
    }
    print_header(
        "Model, in ms",
        "Weak learners",
        f"predict {len(X_new):,}",
        "staged_predict 1,000",
        "save",
        "load",
        "load and predict one",
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model"
        for name, model in models.items():
            print_row(
                name,
                len(model.ensemble_.terms),
                time_batch(model.predict, X_new),
                measure_milliseconds(lambda model: list(model.staged_predict(X_new[:1_000])), model),
                measure_milliseconds(model.save, path),
                measure_milliseconds(stagewise.load, path),
                measure_milliseconds(lambda: stagewise.load(path).predict(X_new[:1])),
            )


def main() -> None:
    """Print the tables."""
    parser = create_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the generated data")
    seed = parser.parse_args().seed
    print_environment(("scikit-learn", "numba", "hessboost", "scikit-learn-intelex"))
    X, y, X_new = make_data(N_TRAINING, N_ROWS, N_FEATURES, 2, seed)
    compare_depths(X, y, X_new)
    compare_inputs(X, y, X_new)
    compare_shapes(seed)
    time_other_models(X, y, X_new, seed)


if __name__ == "__main__":
    main()
