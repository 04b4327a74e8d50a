"""Compare each algorithm's fit time with the fastest peer's, across shapes, column types and interfaces."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, cross_val_score

from benchmarks.harness import (
    create_parser,
    create_peers,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)
from benchmarks.shapes import WORKLOADS, Workload, load_workload
from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    LogitBoostClassifier,
    Tree,
)

OTHER_ALGORITHMS = "Newton", "Gradient", "Logit or L2", "Real", "Gentle", "MH"
SEARCHES = {
    "`cross_val_score`": lambda model, X, y: cross_val_score(
        model, X, y, cv=4, n_jobs=2, error_score="raise"
    ),
    "`GridSearchCV`": lambda model, X, y: GridSearchCV(
        model, {"learning_rate": [0.1, 0.2]}, cv=2, n_jobs=2, error_score="raise"
    ).fit(X, y),
}


def create_estimators(depth: int, rounds: int, regression: bool) -> dict[str, Any]:
    """Return an estimator per algorithm for the task, with learning rates at which none stops early."""
    gradient = GradientBoostingRegressor if regression else GradientBoostingClassifier
    models = {name: gradient(method=name.lower(), max_depth=depth) for name in OTHER_ALGORITHMS[:2]}
    if regression:
        models["AdaBoost"] = AdaBoostRegressor(Tree(depth), learning_rate=0.1)
        models["Logit or L2"] = L2BoostRegressor(Tree(depth))
    else:
        models["AdaBoost"] = AdaBoostClassifier(Tree(depth), probability="posterior")
        models["Logit or L2"] = LogitBoostClassifier(Tree(depth), learning_rate=0.1)
        for name, algorithm in ("Real", "SAMME.R"), ("Gentle", "gentle"), ("MH", "MH"):
            models[name] = clone(models["AdaBoost"]).set_params(algorithm=algorithm, learning_rate=0.3)
    return {name: model.set_params(n_estimators=rounds, random_state=0) for name, model in models.items()}


def create_workload_peers(workload: Workload, X: Any) -> dict[str, Any]:
    """Return the peers for ``workload``, with native categorical support enabled."""
    models = create_peers(workload.depth, workload.rounds, not workload.classes)
    if workload.columns == "categorical":
        models["XGBoost"].set_params(enable_categorical=True)
        models["CatBoost"].set_params(cat_features=tuple(X.columns))
    return models


def compare_fit_times(
    workload: Workload, X: Any, y: Any, names: Any, search: str | None = None
) -> dict[str, float]:
    """Print a table row, and return the speed-up of each algorithm in ``names`` over the fastest peer."""
    run_fit = SEARCHES[search] if search else lambda model, X, y: model.fit(X, y)
    times: dict[str, float] = {}
    for name, model in create_workload_peers(workload, X).items():
        if search:  # loads the library in joblib's workers
            run_fit(clone(model).set_params(n_estimators=2), X, y)
        best_seconds = min(times.values(), default=0.0)
        # A peer that needs longer for a tenth of the rounds cannot be the fastest.
        short_model = clone(model).set_params(n_estimators=workload.rounds // 10)
        if best_seconds < 1 or measure_seconds(run_fit, short_model, X, y, budget_seconds=0) < best_seconds:
            times[name] = measure_seconds(run_fit, model, X, y, budget_seconds=0.5)
    peer, speedups = min(times, key=times.__getitem__), {}
    for name, model in create_estimators(workload.depth, workload.rounds, not workload.classes).items():
        if name in names:
            run_fit(clone(model).set_params(n_estimators=2), X[:3000], y[:3000])  # loads the kernels
            speedups[name] = times[peer] / measure_seconds(run_fit, model, X, y, budget_seconds=0.5)
            if not search:  # a fit that ends early is credited with the rounds that it ran
                speedups[name] *= len(model) / workload.rounds
    formatted = (
        f"{speedups[name]:.1f}" if name in speedups else "" for name in ("AdaBoost", *OTHER_ALGORITHMS)
    )
    table = f"{X.shape[0]:,} x {X.shape[1]:,}, {workload.columns}"
    description = (
        f"{workload.classes or 'regression'}",
        search or workload.interface,
        f"{workload.depth}, {workload.rounds}",
    )
    print_row(table, *description, f"{times[peer]:.3g} ({peer})", *formatted)
    return speedups


def save_chart(results: list[dict[str, float]], path: Path) -> None:
    """Plot each algorithm's speed-up on each workload, on a logarithmic scale."""
    from matplotlib.figure import Figure

    figure, names = Figure(figsize=(7, 3.2), layout="constrained"), ("AdaBoost", *OTHER_ALGORITHMS)
    ax, jitter = figure.subplots(), np.random.default_rng(0)
    for index, name in enumerate(names):
        values = [speedups[name] for speedups in results if name in speedups]
        ax.scatter(
            values, index + jitter.uniform(-0.15, 0.15, len(values)), s=18, alpha=0.6, color="#0072b2", lw=0
        )
        ax.plot([gmean(values)] * 2, [index - 0.3, index + 0.3], color="#d55e00", lw=2)
    ax.axvline(1, color="grey", lw=1, ls="--")
    ax.set(xscale="log", xlabel="Speed-up over the fastest peer: each workload, and the geometric mean")
    ax.set_xticks([0.5, 1, 2, 3, 5, 10], ["0.5x", "1x", "2x", "3x", "5x", "10x"])
    ax.set_xticks([], minor=True)
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def print_summary(results: list[tuple[Workload, dict[str, float]]]) -> None:
    """Print the geometric mean and the worst speed-up of each group of algorithms."""

    def select_speedups(names: Any, predicate: Any = lambda workload: True) -> list[float]:
        return [
            speedups[name]
            for workload, speedups in results
            for name in names
            if name in speedups and predicate(workload)
        ]

    groups = {
        "AdaBoost": select_speedups(["AdaBoost"], lambda workload: workload.classes > 0),
        "AdaBoost, two classes": select_speedups(["AdaBoost"], lambda workload: workload.classes == 2),
        "Newton and Gradient": select_speedups(OTHER_ALGORITHMS[:2]),
        "Others, including R2": select_speedups(OTHER_ALGORITHMS[2:])
        + select_speedups(["AdaBoost"], lambda workload: not workload.classes),
    }
    print_header("Algorithms", "Measurements", "Geometric mean", "Worst")
    for title, speedups in groups.items():
        print_row(title, len(speedups), f"{gmean(speedups):.2f}x", f"{min(speedups):.2f}x")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0, help="determines the data's sizes and values")
    parser.add_argument("--chart", type=Path, help="the output path of a plot of the speed-ups")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_environment()
    print_header(
        "Data", "Classes", "Interface", "Depth, rounds", "Fastest peer, s", "AdaBoost", *OTHER_ALGORITHMS
    )
    results = []
    for index, workload in enumerate(WORKLOADS):
        if table := load_workload(workload, options.seed, options.data):
            # The largest workloads each run half of the other algorithms, to limit the running time.
            names = OTHER_ALGORITHMS if workload.rows < 1_000_000 else OTHER_ALGORITHMS[index % 2 :: 2]
            results.append((workload, compare_fit_times(workload, *table, ("AdaBoost", *names))))
    workload = Workload(20_000, 30, 2, "continuous", "NumPy float64", 3)
    for search in SEARCHES:
        X, y = load_workload(workload, options.seed, None)
        speedups = compare_fit_times(workload, X, y, ("AdaBoost", *OTHER_ALGORITHMS[:3]), search)
        results.append((workload, speedups))
    print_summary(results)
    if options.chart:
        save_chart([speedups for _, speedups in results], options.chart)


if __name__ == "__main__":
    main()
