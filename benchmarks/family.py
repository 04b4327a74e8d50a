"""Compare gradient boosting's test loss with LightGBM's, and measure the speed-up from weight trimming."""

import argparse
from typing import Any

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.metrics import log_loss, mean_squared_error

from benchmarks.harness import (
    create_peers,
    make_classification_data,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)
from benchmarks.matrix import create_estimators

N_ROUNDS = 100


def generate_datasets() -> dict[str, tuple[Any, Any]]:
    X, y = make_friedman1(125_000, 50, noise=1.0, random_state=0)
    return {
        "2 classes": make_classification_data(125_000, 50),
        "7 classes": make_classification_data(37_500, 30, 7),
        "regression": (X.astype(np.float32), y),
    }


def compare_losses(name: str, X: Any, y: Any, X_test: Any, y_test: Any) -> None:
    """Print the test loss relative to LightGBM's, at depth 6 with its regularization and leaf size."""

    def compute_test_loss(model: Any) -> float:
        if name == "regression":
            return mean_squared_error(y_test, model.fit(X, y).predict(X_test))
        return log_loss(y_test, model.fit(X, y).predict_proba(X_test))

    lightgbm_loss = compute_test_loss(create_peers(6, N_ROUNDS, name == "regression")["LightGBM"])
    models = create_estimators(6, N_ROUNDS, name == "regression")
    newton = models["Newton"].set_params(min_samples_leaf=20, l2_regularization=0, min_child_weight=1e-3)
    ratios = [
        compute_test_loss(models["Gradient"].set_params(min_samples_leaf=20)) / lightgbm_loss,
        compute_test_loss(newton) / lightgbm_loss,
        "",
    ]
    if name != "regression" and (n_classes := y.max() + 1) > 2:
        # LightGBM multiplies the hessians by K / (K - 1), where XGBoost's objective doubles them.
        newton.set_params(learning_rate=0.2 * (n_classes - 1) / n_classes)
        ratios[2] = compute_test_loss(newton) / lightgbm_loss
    print_row(name, f"{lightgbm_loss:.4f}", *(ratio and f"{ratio:.3f}" for ratio in ratios))


def benchmark_trimming() -> None:
    print_header("Algorithm", "Trimming", "Seconds", "Speed-up", "Test error, %")
    X = np.random.default_rng(0).normal(size=(100_000, 300)).astype(np.float32)
    y, n_train = (X[:, :3] ** 2).sum(axis=1) > 2.37, 50_000
    for algorithm in "Gentle", "Logit or L2":
        model = create_estimators(1, 1000, False)[algorithm].set_params(learning_rate=1.0)
        untrimmed_seconds = 0.0
        for fraction in 0.0, 0.01, 0.1:
            seconds = measure_seconds(
                model.set_params(weight_trimming=fraction).fit, X[:n_train], y[:n_train]
            )
            untrimmed_seconds = untrimmed_seconds or seconds
            speedup, error = untrimmed_seconds / seconds, 1 - model.score(X[n_train:], y[n_train:])
            print_row(algorithm.split()[0], fraction, seconds, f"{speedup:.1f}x", f"{100 * error:.2f}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_environment()
    splits = {
        name: (X[: len(X) * 4 // 5], y[: len(X) * 4 // 5], X[len(X) * 4 // 5 :], y[len(X) * 4 // 5 :])
        for name, (X, y) in generate_datasets().items()
    }
    print_header("Task", "LightGBM's test loss", "Gradient", "Newton", "Newton at an equal step")
    for name, split in splits.items():
        compare_losses(name, *split)
    benchmark_trimming()


if __name__ == "__main__":
    main()
