"""Compare fit time with the fastest peer's at each thread count, up to the number of cores."""

import argparse

from benchmarks.harness import (
    N_THREADS,
    create_peers,
    find_fastest_fit,
    make_classification_data,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)
from stagewise import AdaBoostClassifier, GradientBoostingClassifier, Tree

CASES = [(20_000, 30, 6), (200_000, 50, 1), (200_000, 50, 6), (1_000_000, 28, 6)]  # rows, features, depth
N_ROUNDS = 50


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_environment()
    print_header("Data", "Depth", "Threads", "AdaBoost, s", "Newton, s", "Fastest peer, s")
    for n_rows, n_features, depth in CASES:
        X, y = make_classification_data(n_rows, n_features)
        models = (
            AdaBoostClassifier(Tree(depth), n_estimators=N_ROUNDS, probability="posterior"),
            GradientBoostingClassifier(n_estimators=N_ROUNDS, max_depth=depth),
        )
        for model in models:
            model.fit(X, y)  # loads the kernels
        for n_threads in (2**power for power in range(N_THREADS.bit_length())):
            times = [measure_seconds(model.set_params(n_jobs=n_threads).fit, X, y) for model in models]
            name, peer_time = find_fastest_fit(create_peers(depth, N_ROUNDS, threads=n_threads), X, y)
            print_row(f"{n_rows:,} x {n_features}", depth, n_threads, *times, f"{peer_time:.3g} ({name})")


if __name__ == "__main__":
    main()
