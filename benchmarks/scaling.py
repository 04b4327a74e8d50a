"""Measure how fit time and memory scale with rows, columns and rounds."""

import argparse
import tracemalloc
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.harness import measure_seconds, print_environment, print_header, print_row
from benchmarks.matrix import create_estimators
from benchmarks.shapes import generate_data


def measure_peak_bytes(model: Any, X: Any, y: Any) -> int:
    """Return a fit's peak allocation in bytes, including pages that are never written."""
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def generate_binary_data(n_rows: int, n_features: int) -> tuple[Any, Any]:
    return generate_data(np.random.default_rng(0), n_rows, n_features, 2, "continuous")


def benchmark_scaling() -> None:
    print_header("Algorithm", "Ten times the", "Time", "Memory")
    sizes = {"": (50_000, 30, 100), "rows": (500_000, 30, 100), "columns": (50_000, 300, 100)}
    for name in "AdaBoost", "Newton":
        costs = {}
        for dimension, (n_rows, n_features, rounds) in (sizes | {"rounds": (50_000, 30, 1000)}).items():
            model = create_estimators(3, rounds, False)[name]
            X, y = generate_binary_data(n_rows, n_features)
            model.fit(X[:2000], y[:2000])
            costs[dimension] = np.array(
                [measure_seconds(model.fit, X, y, budget_seconds=2), measure_peak_bytes(model, X, y)]
            )
            if dimension:
                print_row(name, dimension, *(f"{ratio:.1f}x" for ratio in costs[dimension] / costs[""]))


def benchmark_memory() -> None:
    print_header("AdaBoost on", "Depth", "Peak extra memory, MB", "Times the input")
    X, y = generate_binary_data(1_000_000, 28)
    for depth in 1, 6:
        peak = measure_peak_bytes(create_estimators(depth, 20, False)["AdaBoost"], X, y)
        print_row("1,000,000 x 28", depth, round(peak / 1e6), peak / X.nbytes)
    X_sparse = sparse.random_array((100_000, 100_000), density=5e-4, format="csr", rng=0)
    peak = measure_peak_bytes(
        create_estimators(1, 20, False)["AdaBoost"], X_sparse, X_sparse[:, :2000].sum(axis=1) > 0.4
    )
    print_row("100,000 x 100,000, 5 million entries", 1, round(peak / 1e6), "")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_environment()
    benchmark_scaling()
    benchmark_memory()


if __name__ == "__main__":
    main()
