"""Compare the process time of `stagewise fit` on a large CSV file with a pandas and LightGBM script.

Both read the file, hold out a random 20%, fit 200 stumps, and print held-out scores and importances.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import polars as pl

from benchmarks.harness import N_THREADS, make_classification_data, print_environment, print_header, print_row

N_FEATURES, N_ROUNDS = 28, 200

PEER_SCRIPT = f"""
import json, sys
import lightgbm, numpy as np, pandas as pd

X = pd.read_csv(sys.argv[1])
y = X.pop("target").to_numpy()
is_test = np.random.default_rng(0).random(len(y)) < 0.2
settings = dict(objective="binary", max_depth=1, num_leaves=2, num_threads={N_THREADS}, verbose=-1)
model = lightgbm.train(settings, lightgbm.Dataset(X[~is_test], y[~is_test]), {N_ROUNDS})
probability = model.predict(X[is_test], num_threads={N_THREADS})
likelihood = np.where(y[is_test] == 1, probability, 1 - probability)
metrics = dict(accuracy=(likelihood > 0.5).mean(), log_loss=-np.log(likelihood).mean())
print(json.dumps(dict(metrics=metrics, importances=model.feature_importance("gain").tolist())))
"""


def write_csv(path: Path, n_rows: int) -> None:
    """Write a CSV file of float32 features and two classes."""
    X, y = make_classification_data(n_rows, N_FEATURES)
    pl.DataFrame(X, orient="row").with_columns(target=y).write_csv(path)


def build_commands(path: Path) -> dict[str, list[str]]:
    """Return the arguments of each Python process by name, the peer first."""
    fit_arguments = ["-m", "stagewise", "fit", str(path), "--rounds", str(N_ROUNDS), "--depth", "1", "--json"]
    stagewise_commands = {
        f"stagewise fit --algorithm {name}": [*fit_arguments, "--algorithm", name]
        for name in ("adaboost", "newton")
    }
    return {"pandas and LightGBM": ["-c", PEER_SCRIPT, str(path)], **stagewise_commands}


def run_process(arguments: list[str]) -> tuple[float, dict[str, float]]:
    """Return a process's wall time in seconds, and the metrics that it printed."""
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, check=True).stdout
    return time.perf_counter() - start, json.loads(output)["metrics"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the row count of the generated file")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each; the median is shown")
    options = parser.parse_args()
    print_environment(("polars", "pandas", "numba"))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        write_csv(path, options.rows)
        print(f"{options.rows:,} x {N_FEATURES}, {path.stat().st_size / 1e6:.0f} MB, {N_ROUNDS} stumps")
        processes = build_commands(path)
        # The untimed run compiles the kernels and brings the file into the page cache.
        scores = {name: run_process(arguments)[1] for name, arguments in processes.items()}
        # The processes alternate, so that machine load affects all equally.
        repetitions = [
            [run_process(arguments)[0] for arguments in processes.values()] for _ in range(options.repeats)
        ]
    times = [median(process_seconds) for process_seconds in zip(*repetitions, strict=True)]
    print_header("Process", "Seconds", "Speed-up", "Held-out accuracy", "Log loss")
    for (name, metrics), process_seconds in zip(scores.items(), times, strict=True):
        print_row(
            name,
            process_seconds,
            f"{times[0] / process_seconds:.1f}x",
            metrics["accuracy"],
            metrics["log_loss"],
        )


if __name__ == "__main__":
    main()
