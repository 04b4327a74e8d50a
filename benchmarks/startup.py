"""Measure fixed costs: compilation, process start-up, and boosting scikit-learn's estimators."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from sklearn import ensemble
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from benchmarks.command import write_csv
from benchmarks.harness import (
    make_classification_data,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)
from stagewise import AdaBoostClassifier, Tree

SCRIPT = """
from sklearn.datasets import load_breast_cancer
from {} import {} as Estimator
X, y = load_breast_cancer(return_X_y=True)
Estimator().fit(X, y).predict(X)
"""
STAGEWISE_ARGUMENTS = ["-c", SCRIPT.format("stagewise", "AdaBoostClassifier")]
SKLEARN_ARGUMENTS = ["-c", SCRIPT.format("sklearn.ensemble", "AdaBoostClassifier")]
GRADIENT_BOOSTING_ARGUMENTS = ["-c", SCRIPT.format("stagewise", "GradientBoostingClassifier")]
LEARNERS = LogisticRegression(), GaussianNB(), DecisionTreeClassifier(max_depth=2, ccp_alpha=1e-4)


def time_process(arguments: list[str], cache: Path) -> float:
    """Return a Python process's time from start to exit."""
    start = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True, env=environment)
    return time.perf_counter() - start


def time_alternately(timers: list[Callable[[], float]], repeats: int) -> list[float]:
    """Return the median of each of ``timers``. They alternate, so that machine load affects all equally."""
    repetitions = [[timer() for timer in timers] for _ in range(repeats)]
    return [median(times) for times in zip(*repetitions, strict=True)]


def benchmark_processes(directory: Path) -> None:
    """Print process times with an empty kernel cache and with a filled one."""
    write_csv(directory / "table.csv", 300)
    command = ["-m", "stagewise", "fit", str(directory / "table.csv")]
    print_header("With an empty cache", "Seconds", "Functions compiled")
    for name, arguments, cache in [
        (
            "A script that fits and predicts with AdaBoostClassifier",
            STAGEWISE_ARGUMENTS,
            directory / "script",
        ),
        ("The same with GradientBoostingClassifier", GRADIENT_BOOSTING_ARGUMENTS, directory / "gradient"),
        ("stagewise fit, 300 rows", command, directory / "command"),
        ("stagewise compile", ["-m", "stagewise", "compile"], directory / "compile"),
    ]:
        print_row(name, time_process(arguments, cache), len(list(cache.rglob("*.nbc"))))

    commands = [STAGEWISE_ARGUMENTS, SKLEARN_ARGUMENTS, ["-m", "stagewise", "--help"]]
    stagewise_seconds, sklearn_seconds, help_seconds = time_alternately(
        [partial(time_process, arguments, directory / "script") for arguments in commands], 3
    )
    print_header("With a filled cache", "Seconds", "With scikit-learn", "Ratio")
    print_row(
        "The AdaBoostClassifier script",
        stagewise_seconds,
        sklearn_seconds,
        f"{stagewise_seconds / sklearn_seconds:.2f}",
    )
    print_row("stagewise --help", help_seconds, "", "")


def measure_speedup(models: list[Any], method: str, *args: Any) -> str:
    """Return the ratio of the second model's time to the first's, formatted."""
    timers = [
        partial(measure_seconds, getattr(model, method), *args, budget_seconds=0.05) for model in models
    ]
    stagewise_seconds, sklearn_seconds = time_alternately(list(timers), 3)
    return f"{sklearn_seconds / stagewise_seconds:.2f}x"


def benchmark_learners() -> None:
    """Print speed-ups over scikit-learn's AdaBoost with scikit-learn weak learners.

    The round counts are shown: either may stop early, and a regularised learner gets larger weights here.
    """
    print_header(
        "Learner", "Rows", "Rounds, stagewise and scikit-learn", "Fit speed-up", "predict", "predict_proba"
    )
    for n_rows, n_rounds in (500, 50), (10_000, 20):
        X, y = make_classification_data(n_rows, 12)
        for learner in LEARNERS:
            models = [
                estimator_class(learner, n_estimators=n_rounds, random_state=0).fit(X, y)
                for estimator_class in (AdaBoostClassifier, ensemble.AdaBoostClassifier)
            ]
            print_row(
                type(learner).__name__,
                f"{n_rows:,}",
                " and ".join(str(len(model)) for model in models),
                measure_speedup(models, "fit", X, y),
                measure_speedup(models, "predict", X),
                measure_speedup(models, "predict_proba", X),
            )


def benchmark_workers() -> None:
    """Check for oversubscription in joblib workers: ``n_jobs=None`` should be no slower than ``n_jobs=1``."""
    X, y = make_classification_data(50_000, 20)
    searches = {
        "cross_val_score": lambda model: cross_val_score(model, X, y, cv=4, n_jobs=2),
        "GridSearchCV": lambda model: GridSearchCV(
            model, {"learning_rate": [0.5, 1.0]}, cv=2, n_jobs=2, refit=False
        ).fit(X, y),
    }
    models = [AdaBoostClassifier(Tree(max_depth=3), n_jobs=n_jobs) for n_jobs in (None, 1)]
    searches["cross_val_score"](models[0])  # starts the workers
    print_header("With two workers", "Seconds by default", "With one thread each")
    for name, search in searches.items():
        print_row(
            name,
            *time_alternately(
                [partial(measure_seconds, search, model, budget_seconds=0) for model in models], 3
            ),
        )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_environment()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_processes(Path(directory))
    benchmark_learners()
    benchmark_workers()


if __name__ == "__main__":
    main()
