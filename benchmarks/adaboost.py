"""Compare AdaBoost's fit time with scikit-learn's."""

import warnings
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.exceptions import ConvergenceWarning
from sklearn.tree import DecisionTreeClassifier

from benchmarks import data
from benchmarks.harness import (
    create_parser,
    make_classification_data,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)
from stagewise import AdaBoostClassifier, AdaBoostRegressor, Tree

N_ROUNDS = 200
SHAPES = (5000, 20), (100_000, 50), (1_000_000, 28)


def time_stagewise(X: Any, y: Any, depth: int, rounds: int) -> tuple[float, float]:
    """Return the fit time in seconds with ``probability="posterior"`` and with calibration."""
    times = []
    for probability in "posterior", "calibrated":
        model = AdaBoostClassifier(Tree(depth), n_estimators=rounds, probability=probability)
        model.fit(X[:: len(X) // 4000 or 1], y[:: len(X) // 4000 or 1])  # loads the kernels
        times.append(measure_seconds(model.fit, X, y))
        assert len(model) == rounds, model.stop_reason_
    return times[0], times[1]


def time_scikit_learn(X: Any, y: Any, depth: int, rounds: int) -> tuple[float, str]:
    """Return scikit-learn's fit time in seconds, and a note if it is extrapolated from fewer rounds."""
    n_timed_rounds = min(rounds, max(2, 20_000_000 // (X.size * min(depth, 8))))
    model = ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=depth), n_estimators=n_timed_rounds)
    note = "" if n_timed_rounds == rounds else f" (from {n_timed_rounds} rounds)"
    return measure_seconds(model.fit, X, y) * rounds / n_timed_rounds, note


def load_training_arrays(data_directory: Any, name: str) -> tuple[Any, Any]:
    """Return a data set's training rows as a C-ordered float32 array, every library's fastest input."""
    split = data.load_split(data_directory, name)
    y = split.y_train if name in data.REGRESSION else np.unique(split.y_train, return_inverse=True)[1]
    return split.X_train.to_numpy(order="c").astype(np.float32), y


def compare_with_scikit_learn(data_directory: Any) -> None:
    print_header("Workload", "stagewise, s", "Calibrated, s", "scikit-learn, s", "Speed-up")
    workloads = [(f"{n:,} x {d}", make_classification_data(n, d), 1, N_ROUNDS) for n, d in SHAPES]
    if data_directory:
        workloads += [
            ("Dota 2", load_training_arrays(data_directory, "dota2"), depth, 50) for depth in (8, 10, 12)
        ]
        workloads += [("letter", load_training_arrays(data_directory, "letter"), 20, N_ROUNDS)]
    for name, (X, y), depth, rounds in workloads:
        stagewise_seconds, calibrated_seconds = time_stagewise(X, y, depth, rounds)
        sklearn_seconds, note = time_scikit_learn(X, y, depth, rounds)
        print_row(
            f"{name}, depth {depth}, {rounds} rounds",
            stagewise_seconds,
            calibrated_seconds,
            f"{sklearn_seconds:.3g}{note}",
            f"{sklearn_seconds / stagewise_seconds:.0f}x",
        )
    if not data_directory:
        return
    X, y = load_training_arrays(data_directory, "california-housing")
    models = [
        estimator_class(n_estimators=N_ROUNDS, random_state=0)
        for estimator_class in (AdaBoostRegressor, ensemble.AdaBoostRegressor)
    ]
    stagewise_seconds, sklearn_seconds = (measure_seconds(model.fit(X, y).fit, X, y) for model in models)
    round_counts = [len(model.estimators_) for model in models]
    print_row(
        f"California housing, R2, ending after {round_counts[0]} and {round_counts[1]} rounds",
        stagewise_seconds,
        "",
        sklearn_seconds,
        f"{sklearn_seconds / stagewise_seconds:.0f}x",
    )


def main() -> None:
    data_directory = create_parser(__doc__).parse_args().data
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_environment()
    compare_with_scikit_learn(data_directory)


if __name__ == "__main__":
    main()
