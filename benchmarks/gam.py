"""Compare GAMBoost with InterpretML's Explainable Boosting Machine (EBM) at its defaults, and with AutoBoost.

Each runs on one thread, and times are CPU seconds. The loss is log-loss or RMSE on the test rows.
"""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error

import stagewise
from benchmarks.data import TABLES, TrainTestSplit, load_table
from benchmarks.harness import create_parser, print_environment, print_header, print_row

DEFAULT_TABLES = (
    *("heart-cleveland", "wine-quality", "seismic-bumps", "bank", "company-defaults", "adult"),
    *("california-housing", "credit-default", "higgs-sample", "spambase"),
)
PREDICTED_ROWS = 50_000


class Result(NamedTuple):
    loss: float
    fit_seconds: float
    predict_seconds: float
    pair_count: int


def create_model(library: str, is_regression: bool, seed: int) -> Any:
    task = "Regressor" if is_regression else "Classifier"
    if library == "EBM":
        from interpret import glassbox

        return getattr(glassbox, f"ExplainableBoosting{task}")(n_jobs=1, random_state=seed)
    return getattr(stagewise, f"{library}{task}")(n_jobs=1, random_state=seed)


def evaluate_library(library: str, split: TrainTestSplit, is_regression: bool, seed: int) -> Result:
    X_train, X_test = split.X_train.to_pandas(), split.X_test.to_pandas()
    model = create_model(library, is_regression, seed)
    if library == "GAMBoost":  # loads the kernels
        model.fit(X_train[:300], split.y_train[:300]).predict(X_train)
    start = time.process_time()
    model.fit(X_train, split.y_train)
    fit_seconds, predict = (
        time.process_time() - start,
        model.predict if is_regression else model.predict_proba,
    )
    compute_loss = root_mean_squared_error if is_regression else log_loss
    loss, predict_seconds = compute_loss(split.y_test, predict(X_test)), []
    X_many = X_test.iloc[np.arange(PREDICTED_ROWS) % len(X_test)]
    for _ in range(0 if library == "AutoBoost" else 3):
        start = time.process_time()
        predict(X_many)
        predict_seconds.append(time.process_time() - start)
    pair_count = sum(len(features) == 2 for features in getattr(model, "term_features_", ()))
    return Result(float(loss), fit_seconds, min(predict_seconds, default=0.0), pair_count)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", default=DEFAULT_TABLES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--max-rows", type=int, default=5000, help="of training rows; halved for many classes"
    )
    parser.add_argument("--peer-results", type=Path, metavar="FILE", help="a JSON cache of the EBM's results")
    parser.add_argument("--peers-only", action="store_true", help="fit only the EBM")
    options = parser.parse_args()
    cache_path = options.peer_results
    cache = json.loads(cache_path.read_text("utf-8")) if cache_path and cache_path.exists() else {}
    print_environment(("scikit-learn", "numba", "interpret-core"))
    print_header(
        *("Table", "Rows", "Loss", "/ EBM's", "/ AutoBoost's", "Pairs (EBM's)"),
        *("Fit, s", "Fit speed-up", "Predict speed-up"),
    )
    ratios = []
    for name in options.names:
        split = load_table(options.data, name, options.max_rows, options.seed)
        arguments, key = (
            (split, TABLES[name].is_regression, options.seed),
            f"{name}, seed {options.seed}, {len(split.y_train)} rows",
        )
        peer = cache[key] = Result(*cache[key]) if key in cache else evaluate_library("EBM", *arguments)
        if cache_path:
            cache_path.write_text(json.dumps(cache), "utf-8")
        if options.peers_only:
            continue
        gam, auto = (evaluate_library(library, *arguments) for library in ("GAMBoost", "AutoBoost"))
        speedups = peer.fit_seconds / gam.fit_seconds, peer.predict_seconds / gam.predict_seconds
        ratios.append((gam.loss / peer.loss, gam.loss / auto.loss, *speedups))
        print_row(
            *(
                name,
                f"{len(split.y_train):,}",
                f"{gam.loss:.5g}",
                *(f"{ratio:.3f}" for ratio in ratios[-1][:2]),
            ),
            *(
                f"{gam.pair_count} ({peer.pair_count})",
                gam.fit_seconds,
                *(f"{ratio:.1f}x" for ratio in speedups),
            ),
        )
    if ratios:
        means = gmean(ratios)
        print_row(
            "Geometric mean",
            "",
            "",
            f"{means[0]:.3f}",
            f"{means[1]:.3f}",
            "",
            "",
            f"{means[2]:.1f}x",
            f"{means[3]:.1f}x",
        )


if __name__ == "__main__":
    main()
