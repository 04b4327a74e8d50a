"""Time `analyze` and `to_html`, and check whether their memory grows with rows times rounds."""

import argparse
import platform
import time
import tracemalloc

import stagewise
from benchmarks.harness import N_THREADS, make_classification_data, print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="training rows; a quarter as many test")
    parser.add_argument("--rounds", type=int, default=200, help="also run with four times as many")
    options = parser.parse_args()
    n_train = options.rows
    X, y = make_classification_data(n_train + n_train // 4, 50)

    def fit_model(n_rows: int, rounds: int) -> stagewise.AdaBoostClassifier:
        model = stagewise.AdaBoostClassifier(stagewise.Tree(max_depth=3), n_estimators=rounds)
        return model.fit(X[:n_rows], y[:n_rows])

    def render_report(model: stagewise.AdaBoostClassifier, n_rows: int) -> str:
        return stagewise.analyze(model, X[:n_rows], y[:n_rows], X[n_train:], y[n_train:]).to_html()

    render_report(fit_model(min(n_train, 1000), 5), min(n_train, 1000))  # imports and compilation
    print(
        f"{platform.machine()}, {N_THREADS} threads, {n_train:,} x 50 and {n_train // 4:,} test rows, depth 3"
    )
    print("Peak memory is what tracemalloc sees in a second run: Python objects and NumPy arrays.")
    print_header(
        "Rounds", "analyze and to_html, s", "Peak, MiB", "Rows x rounds as float64, MiB", "Page, KiB"
    )
    for rounds in (options.rounds, 4 * options.rounds):
        model = fit_model(n_train, rounds)
        start = time.perf_counter()
        size = len(render_report(model, n_train).encode())
        seconds = time.perf_counter() - start
        tracemalloc.start()
        render_report(model, n_train)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_row(len(model), seconds, peak / 2**20, n_train * len(model) * 8 // 2**20, size // 1024)


if __name__ == "__main__":
    main()
