"""Argument parsing, peer libraries, timing and Markdown output for the benchmarks."""

import argparse
import platform
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import make_classification

from stagewise.runtime.threads import resolve_thread_count

N_THREADS = resolve_thread_count(None)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the ``--data`` option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="the directory of real data sets; omit it to skip them")
    return parser


def make_classification_data(
    n_rows: int, n_features: int, n_classes: int = 2, seed: int = 0
) -> tuple[Any, Any]:
    """Return float32 features and labels on which boosting keeps improving for many rounds."""
    X, y = make_classification(
        n_rows,
        n_features,
        n_informative=n_features // 2,
        n_classes=n_classes,
        n_clusters_per_class=4,
        flip_y=0.05,
        random_state=seed,
    )
    return X.astype(np.float32), y


def create_peers(
    depth: int, rounds: int, regression: bool = False, threads: int = N_THREADS
) -> dict[str, Any]:
    """Return the four peers at equal depth, rounds and threads, and otherwise at their defaults."""
    import catboost
    import hessboost.sklearn
    import lightgbm
    import xgboost

    suffix = "Regressor" if regression else "Classifier"
    parameters = {"n_estimators": rounds, "max_depth": depth, "learning_rate": 0.1}
    return {
        "hessboost": getattr(hessboost.sklearn, f"Hessboost{suffix}")(n_jobs=threads, **parameters),
        "LightGBM": getattr(lightgbm, f"LGBM{suffix}")(
            num_leaves=2**depth, n_jobs=threads, verbose=-1, **parameters
        ),
        "XGBoost": getattr(xgboost, f"XGB{suffix}")(n_jobs=threads, **parameters),
        "CatBoost": getattr(catboost, f"CatBoost{suffix}")(
            thread_count=threads, verbose=False, allow_writing_files=False, **parameters
        ),
    }


def measure_seconds(function: Callable[..., Any], *args: Any, budget_seconds: float = 1.0) -> float:
    """Return the minimum time of one to seven calls, repeated until ``budget_seconds`` have elapsed."""
    times: list[float] = []
    while not times or (sum(times) < budget_seconds and len(times) < 7):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def find_fastest_fit(models: dict[str, Any], X: Any, y: Any) -> tuple[str, float]:
    """Return the name and fit time, in seconds, of the fastest of ``models``."""
    times = {name: measure_seconds(model.fit, X, y) for name, model in models.items()}
    name = min(times, key=times.__getitem__)
    return name, times[name]


def print_row(*values: Any) -> None:
    """Print one line of a Markdown table."""
    fields = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    print("|", " | ".join(fields), "|", flush=True)


def print_header(*values: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*values)
    print_row(*["---"] * len(values))


def print_environment(packages: Iterable[str] = ("scikit-learn", "numba", "hessboost")) -> None:
    """Print the architecture, the thread count and the versions of ``packages`` and the peers."""
    import catboost
    import lightgbm
    import xgboost

    versions = [f"{name} {version(name)}" for name in packages]
    versions += [f"{peer.__name__} {peer.__version__}" for peer in (lightgbm, xgboost, catboost)]
    print(
        f"{platform.machine()}, {N_THREADS} threads, Python {platform.python_version()}", *versions, sep=", "
    )
