"""Test log-loss of the default probabilities, against the best single temperature and the class prior.

Run as ``python -m benchmarks.calibration --data DIRECTORY``.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from benchmarks.data import CLASSIFICATION, TrainTestSplit, load_split
from stagewise import AdaBoostClassifier, Tree

MODELS = ((50, 1), (200, 3), (100, 8))
N_SPLITS = {"heart-cleveland": 20, "seismic-bumps": 20, "spambase": 5}
MAX_ROWS = {"covertype": 100_000, "mnist": 20_000}


def fit_and_time(split: TrainTestSplit, **parameters: Any) -> tuple[AdaBoostClassifier, float]:
    """Return a model fitted on one thread, and the seconds that it took."""
    start = time.perf_counter()
    model = AdaBoostClassifier(random_state=0, n_jobs=1, **parameters).fit(split.X_train, split.y_train)
    return model, time.perf_counter() - start


def measure_losses(split: TrainTestSplit, n_rounds: int, depth: int) -> list[float]:
    """Return the calibrated, best-temperature and prior log-loss, then the two fit times in seconds."""
    parameters = {"estimator": Tree(depth), "n_estimators": n_rounds}
    posterior, posterior_seconds = fit_and_time(split, probability="posterior", **parameters)
    model, seconds = fit_and_time(split, **parameters)
    y = np.searchsorted(model.classes_, split.y_test)
    true_class_index, logits = (np.arange(len(y)), y), posterior.predict_log_proba(split.X_test)
    best = minimize_scalar(
        lambda x: -log_softmax(logits * np.exp(x), axis=1)[true_class_index].mean(), bounds=(-12, 5)
    )
    prior = np.unique(split.y_train, return_counts=True)[1] / len(split.y_train)
    loss = -model.predict_log_proba(split.X_test)[true_class_index].mean()
    return [loss, best.fun, -np.log(prior[y]).mean(), seconds, posterior_seconds]


def main() -> None:
    """Print a table. Exit with 1 if a loss exceeds 1.15 times the best temperature's or 1.02 the prior's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=CLASSIFICATION, default=CLASSIFICATION)
    options, exceeds_limit = parser.parse_args(), False
    print("| Data | Rounds x depth | Log-loss | / best temperature | / prior | Fit time / posterior |")
    print("| --- | --- | --: | --: | --: | --: |")
    for name in options.sets:
        splits = [
            load_split(options.data, name, MAX_ROWS.get(name), seed) for seed in range(N_SPLITS.get(name, 1))
        ]
        for n_rounds, depth in MODELS:
            fit_and_time(splits[0], estimator=Tree(depth), n_estimators=2)  # loads the kernels
            results = [measure_losses(split, n_rounds, depth) for split in splits]
            loss, best, prior, seconds, posterior_seconds = np.mean(results, axis=0)
            exceeds_limit |= loss > min(1.15 * best, 1.02 * prior)
            values = (
                f"{loss:.3f} | {loss / best:.3f} | {loss / prior:.3f} | {seconds / posterior_seconds:.2f}"
            )
            print(f"| {name} | {n_rounds} x {depth} | {values} |", flush=True)
    raise SystemExit(int(exceeds_limit))


if __name__ == "__main__":
    main()
