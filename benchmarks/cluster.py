"""Compare two single-threaded Dask workers with xgboost.dask, lightgbm.dask and two local threads."""

import argparse
import pickle
import tracemalloc
from typing import Any
from unittest import mock

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks.harness import measure_seconds, print_environment, print_header, print_row
from stagewise import AdaBoostClassifier, GradientBoostingClassifier, Tree
from stagewise.distributed import cluster

N_FEATURES, N_PARTITIONS = 28, 8


def generate_dask_data(n_rows: int) -> tuple[Any, Any]:
    """Return X and y, generated on the workers. The class depends on every column."""
    rng = da.random.default_rng(0)
    X = rng.standard_normal((n_rows, N_FEATURES), chunks=(n_rows // N_PARTITIONS, -1)).astype(np.float32)
    signal = (X[:, :14] * np.linspace(0.1, 1, 14)).sum(axis=1) + (X[:, 14:21] * X[:, 21:]).sum(axis=1)
    y = (signal + rng.standard_normal(n_rows, chunks=X.chunks[0]) > 0).astype(np.int32)
    X, y = dask.persist(X, y)
    wait([X, y])
    return X, y


def create_models(depth: int, rounds: int) -> dict[str, Any]:
    """Return AdaBoost and Newton boosting, both with the 255 bins that a cluster uses."""
    return {
        "AdaBoost": AdaBoostClassifier(Tree(depth, max_bins=255), n_estimators=rounds),
        "Newton": GradientBoostingClassifier(max_depth=depth, n_estimators=rounds),
    }


def create_dask_peers(depth: int, rounds: int) -> list[Any]:
    """Return XGBoost's and LightGBM's Dask classifiers at the given depth and number of rounds."""
    import lightgbm
    import xgboost.dask

    parameters = {"n_estimators": rounds, "max_depth": depth, "learning_rate": 0.1}
    return [
        xgboost.dask.DaskXGBClassifier(**parameters),
        lightgbm.DaskLGBMClassifier(num_leaves=2**depth, verbose=-1, **parameters),
    ]


def measure_traffic(model: Any, X: Any, y: Any) -> tuple[int, int, int]:
    """Return a fit's round trips, one worker's bytes sent and received, and the client's peak bytes."""
    sizes, exchange_messages = [], cluster._exchange_messages

    def record_exchange(client: Any, actors: Any, reduced: Any, addresses: Any) -> Any:
        messages = exchange_messages(client, actors, reduced, addresses)
        sizes.append(len(pickle.dumps((reduced, messages[-1].value))))
        return messages

    tracemalloc.start()
    with mock.patch.object(cluster, "_exchange_messages", record_exchange):
        model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return len(sizes), sum(sizes), peak


def main() -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--depths", type=int, nargs="+", default=[1, 3, 6])
    options = parser.parse_args()
    print_environment(["numba", "dask"])
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0
    ):
        small_data = generate_dask_data(options.rows // 40)
        for model in *create_models(3, 2).values(), *create_dask_peers(3, 2):
            model.fit(*small_data)
        X, y = generate_dask_data(options.rows)
        local_data = X.compute(), y.compute()
        print_header(
            "Algorithm",
            "Depth",
            "Cluster, s",
            "xgboost.dask, s",
            "lightgbm.dask, s",
            "Speed-up",
            "Two threads, s",
            "Cluster / two threads",
        )
        for depth in options.depths:
            peer_seconds = [
                measure_seconds(peer.fit, X, y) for peer in create_dask_peers(depth, options.rounds)
            ]
            for name, model in create_models(depth, options.rounds).items():
                cluster_seconds = measure_seconds(model.fit, X, y)
                local_seconds = measure_seconds(model.set_params(n_jobs=2).fit, *local_data)
                print_row(
                    name,
                    depth,
                    cluster_seconds,
                    *peer_seconds,
                    f"{min(peer_seconds) / cluster_seconds:.1f}x",
                    local_seconds,
                    f"{cluster_seconds / local_seconds:.2f}",
                )
        print_header(
            "Algorithm, depth 6", "Rows", "Round trips", "MB to and from a worker", "Client's peak, MB"
        )
        for name, model in create_models(6, options.rounds).items():
            for rows in small_data, (X, y):
                n_trips, n_bytes, peak = measure_traffic(model, *rows)
                print_row(name, f"{len(rows[1]):,}", n_trips, n_bytes / 1e6, peak / 1e6)


if __name__ == "__main__":
    main()
