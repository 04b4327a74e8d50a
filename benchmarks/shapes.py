"""The workloads of the benchmark matrix. The seed determines their values, and their sizes within 20%."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse

from benchmarks import data


class Workload(NamedTuple):
    """One fit. ``classes`` is 0 for regression, and ``columns`` names a column type or a real data set."""

    rows: int
    features: int
    classes: int
    columns: str
    interface: str
    depth: int
    rounds: int = 100


WORKLOADS = [
    Workload(300, 10, 2, "continuous", "NumPy float64", 1, 200),
    Workload(300, 10, 2, "continuous", "pandas", 3, 200),
    Workload(1000, 20, 3, "continuous", "NumPy float64", 6),
    Workload(5000, 20, 2, "continuous", "NumPy float32", 3, 200),
    Workload(5000, 20, 0, "continuous", "NumPy float64", 6, 200),
    Workload(20_000, 5, 2, "continuous", "NumPy Fortran", 3, 200),
    Workload(20_000, 30, 10, "continuous", "polars", 3),
    Workload(10_000, 20, 100, "continuous", "NumPy float32", 6, 20),
    Workload(2000, 10_000, 2, "continuous", "NumPy float32", 3, 30),
    Workload(20_000, 500, 2, "continuous", "NumPy float64", 1),
    Workload(100_000, 50, 2, "continuous", "NumPy float32", 1, 200),
    Workload(100_000, 50, 2, "continuous", "NumPy Fortran", 6),
    Workload(100_000, 40, 0, "continuous", "polars", 3),
    Workload(100_000, 40, 2, "few-valued", "NumPy float32", 6),
    Workload(100_000, 30, 2, "heavy-tailed", "pandas", 3),
    Workload(100_000, 20, 2, "categorical", "pandas", 6),
    Workload(30_000, 20, 5, "categorical", "pandas", 3),
    Workload(100_000, 60, 2, "mostly missing", "NumPy float64", 6),
    Workload(50_000, 5000, 2, "sparse", "CSR", 3),
    Workload(1_000_000, 28, 2, "continuous", "NumPy float32", 3),
    Workload(10_000_000, 8, 2, "continuous", "NumPy float32", 3, 30),
    Workload(200_000, 54, 7, "covertype", "NumPy float32", 6, 30),
    Workload(20_000, 784, 10, "mnist", "NumPy float32", 3, 20),
]

INTERFACES: dict[str, Callable[[Any], Any]] = {
    "NumPy float32": lambda X: np.ascontiguousarray(X, np.float32),
    "NumPy float64": lambda X: np.ascontiguousarray(X, np.float64),
    "NumPy Fortran": lambda X: np.asfortranarray(X, np.float64),
    "pandas": lambda X: X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("x"),
    "polars": lambda X: pl.DataFrame(X, orient="row"),
    "CSR": sparse.csr_matrix,
}


def load_workload(workload: Workload, seed: int, data_directory: Path | None) -> tuple[Any, Any] | None:
    """Return a workload's X and y, or None for a real data set if ``data_directory`` is None."""
    rng = np.random.default_rng([seed, workload.rows, workload.features])
    n_rows, n_features = (round(size * rng.uniform(0.8, 1.2)) for size in workload[:2])
    if workload.columns in data.CLASSIFICATION:
        if data_directory is None:
            return None
        split = data.load_split(data_directory, workload.columns, n_rows, seed)
        X, y = split.X_train.to_numpy(), np.unique(split.y_train, return_inverse=True)[1]
    else:
        X, y = generate_data(rng, n_rows, n_features, workload.classes, workload.columns)
    return INTERFACES[workload.interface](X), y


def generate_data(
    rng: Any, n_rows: int, n_features: int, n_classes: int, column_type: str
) -> tuple[Any, Any]:
    """Return X and a y that is a noisy sum of main effects and interactions of up to 20 columns."""
    n_informative = min(n_features, 20)
    if column_type == "sparse":
        X = sparse.random_array((n_rows, n_features), density=0.01, format="csr", rng=rng)
        informative = (X[:, : 20 * n_informative] @ np.eye(n_informative).repeat(20, axis=0) - 0.1) * 4
    elif column_type == "categorical":
        category_counts = rng.integers(3, 100, n_features)
        codes = [rng.integers(0, size, n_rows) for size in category_counts]
        X = pd.DataFrame({f"x{j}": pd.Categorical(column.astype(str)) for j, column in enumerate(codes)})
        informative = np.column_stack([rng.normal(size=100)[column] for column in codes[:n_informative]])
    else:
        X = rng.standard_normal((n_rows, n_features), np.float32)
        if column_type == "few-valued":
            X = X.round()
        elif column_type == "mostly missing":
            X[rng.random(X.shape) < 0.85] = np.nan
        informative = np.nan_to_num(X[:, :n_informative])
        X = np.exp(3 * X) if column_type == "heavy-tailed" else X
    effects = np.hstack([np.tanh(informative), informative * np.roll(informative, 1, axis=1) / 2])
    scores = effects @ rng.standard_normal((2 * n_informative, max(n_classes, 1)), np.float32)
    scores = 3 * scores / scores.std() + rng.gumbel(size=scores.shape)
    return X, scores.argmax(axis=1) if n_classes else scores[:, 0]
