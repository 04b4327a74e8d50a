"""Workers that are threads of this process grow the trees of one process, for any partitioning."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier

from stagewise import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    LogitBoostClassifier,
    Tree,
)
from stagewise.boosting.trainer import train_ensemble
from stagewise.data.binning import SAMPLE_SIZE
from stagewise.estimators import base
from stagewise.tree import builder
from stagewise.tree.cpu import backend

pytestmark = pytest.mark.usefixtures("growth_timeout")

BARRIER_TIMEOUT_SECONDS = 100  # includes compilation
STRUCTURE_FIELDS = ["feature", "left", "category_set", "missing_left", "threshold", "n_rows"]


@dataclass
class ThreadCommunicator:
    """A `Communicator` between threads, which share ``values`` and ``barrier``."""

    rank: int
    values: list
    barrier: threading.Barrier

    def allreduce(self, value, operation):
        self.values[self.rank] = value
        self.barrier.wait()
        result = reduce(operation, copy.deepcopy(self.values))
        self.barrier.wait()
        return result


def fit_partitioned(model, partitions, X, y, weights=None):
    """Fit a clone of ``model`` with one worker for each array of row indices in ``partitions``."""
    values = [None] * len(partitions)
    barrier = threading.Barrier(len(partitions), timeout=BARRIER_TIMEOUT_SECONDS)

    def train_on_workers(config, schema, data, validation_data, random, context):
        def run_worker(rank):
            worker_context = context._replace(
                n_jobs=1 + rank % 2,
                communicator=ThreadCommunicator(rank, values, barrier),
                global_row_indices=partitions[rank],
            )
            rows, worker_random = data.take(partitions[rank]), copy.deepcopy(random)
            try:
                return train_ensemble(config, schema, rows, validation_data, worker_random, worker_context)
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(len(partitions)) as executor:
            futures = [executor.submit(run_worker, rank) for rank in range(len(partitions))]
        # The other workers' broken barriers would hide the original exception.
        futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
        results = [future.result() for future in futures]
        return results[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "train_ensemble", train_on_workers)
        return clone(model).fit(X, y, weights)


def generate_table(row_count, class_count):
    """Return features of every kind, a target and weights. The rows are sorted by the target."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 24))
    X[:, 1], X[:, 2] = np.round(X[:, 1]), rng.integers(0, 12, row_count)
    X[:, 8:] *= rng.random((row_count, 16)) < 0.05
    signal = np.sin(2 * X[:, :12]).sum(axis=1) + X[:, 4] + rng.normal(size=row_count)
    X[:, :3][rng.random((row_count, 3)) < 0.1] = np.nan
    X, y = X[np.argsort(signal)], np.sort(signal)
    X[: row_count // 4, 5] = np.nan  # the first workers have no value of this feature
    X[-3:, 1] = 50, 60, 70  # only the last worker has these values
    if class_count:
        y = np.arange(row_count) * class_count // row_count
    return pd.DataFrame(X).astype({2: "category"}), y, rng.uniform(0.2, 3, row_count)


def create_partitionings(row_count):
    """Return uneven ranges that lack classes, including one of a single row, and two shuffled halves."""
    uneven = np.split(np.arange(row_count), [1, 70, row_count // 5])
    return uneven, np.array_split(np.random.default_rng(1).permutation(row_count), 2)


def assert_same_trees(actual, expected):
    terms = zip(actual.ensemble_.terms, expected.ensemble_.terms, strict=True)
    for index, (term, expected_term) in enumerate(terms):
        tree, expected_tree = term.member, expected_term.member
        assert len(expected_tree.nodes) > 1
        for field in STRUCTURE_FIELDS:
            np.testing.assert_array_equal(tree.nodes[field], expected_tree.nodes[field], f"{field} {index}")
        for field in "weight", "cover":
            np.testing.assert_allclose(tree.nodes[field], expected_tree.nodes[field], rtol=1e-8)
        np.testing.assert_array_equal(tree.category_sets, expected_tree.category_sets)
        np.testing.assert_allclose(tree.values, expected_tree.values, rtol=1e-7, atol=1e-8)
        assert term.step == pytest.approx(expected_term.step, rel=1e-9)


def check_partitionings(model, X, y, weights):
    model = clone(model).set_params(n_estimators=3, random_state=0)
    expected = clone(model).fit(X, y, weights)
    predict = "predict_proba" if is_classifier(model) else "predict"
    for partitions in create_partitionings(len(y)):
        actual = fit_partitioned(model, partitions, X, y, weights)
        assert_same_trees(actual, expected)
        np.testing.assert_allclose(getattr(actual, predict)(X), getattr(expected, predict)(X), atol=1e-6)


def create_tree(max_depth, **parameters):
    return Tree(max_depth, max_bins=255, **parameters)


def create_adaboost(max_depth, algorithm="SAMME", **parameters):
    tree = create_tree(max_depth, **parameters)
    return AdaBoostClassifier(tree, algorithm=algorithm, probability="posterior")


MODELS = {
    "stumps": (create_adaboost(1), 2),
    "deep": (create_adaboost(9), 2),
    "entropy": (create_adaboost(4, criterion="entropy"), 3),
    "many classes": (create_adaboost(6), 30),
    "max_leaf_nodes": (create_adaboost(None, max_leaf_nodes=25), 4),
    "min_samples_leaf": (create_adaboost(6, min_samples_leaf=0.01), 3),
    "max_features": (create_adaboost(7, max_features=3), 2),
    "random splits": (create_adaboost(6, splitter="random"), 3),
    "real": (create_adaboost(3, "SAMME.R"), 3),
    "gentle": (create_adaboost(3, "gentle"), 3),
    "logitboost": (LogitBoostClassifier(create_tree(3)), 3),
    "random regression": (L2BoostRegressor(create_tree(6, splitter="random", max_features=5)), 0),
    "newton": (GradientBoostingClassifier(max_depth=8), 2),
    "newton max_features": (GradientBoostingClassifier(max_depth=5, max_features=4), 3),
    "friedman": (GradientBoostingClassifier(method="gradient", subsample=0.7), 3),
    "subsample": (GradientBoostingRegressor(max_depth=6, subsample=0.8, min_samples_leaf=7), 0),
    "best-first regression": (GradientBoostingRegressor(max_depth=None, max_leaf_nodes=31), 0),
    "monotonic": (GradientBoostingRegressor(max_depth=5, monotonic_cst=[1, -1, 0, 0, 1] + [0] * 19), 0),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("row_count", "is_weighted"), [(900, False), (6000, True)], ids=["wide", "narrow"])
def test_any_partitioning_gives_the_trees_of_one_process(name, row_count, is_weighted):
    model, class_count = MODELS[name]
    X, y, weights = generate_table(row_count, class_count)
    check_partitionings(model, X, y, weights if is_weighted else None)


@pytest.mark.parametrize("name", ["deep", "subsample"])
def test_bins_from_a_sample_do_not_depend_on_the_partitioning(name):
    model, class_count = MODELS[name]
    check_partitionings(model, *generate_table(2 * SAMPLE_SIZE, class_count))


@pytest.mark.parametrize("name", ["deep", "newton"])
def test_rescaled_nodes_do_not_depend_on_the_partitioning(name):
    model, class_count = MODELS[name]
    X, y, weights = generate_table(6000, class_count)
    check_partitionings(model, X, y, np.where(X[4] > 1, 1e9, 1) * weights)


@pytest.mark.parametrize("pool_bytes", [2**20, 2**22])
def test_a_small_histogram_pool_gives_the_same_trees(pool_bytes, monkeypatch):
    X, y, weights = generate_table(6000, 2)
    model = create_adaboost(14).set_params(n_estimators=3, random_state=0)
    expected = clone(model).fit(X, y, weights)
    monkeypatch.setattr(builder, "_MAX_POOL_BYTES", pool_bytes)
    assert_same_trees(fit_partitioned(model, create_partitionings(6000)[1], X, y, weights), expected)


def test_workers_agree_when_only_some_can_keep_their_root_histograms(monkeypatch):
    X, y, weights = generate_table(6000, 3)
    monkeypatch.setattr(backend, "_MAX_KEPT_BYTES", 3 * 16 * 4000)  # three classes of 4,000 rows
    check_partitionings(create_adaboost(2, "MH"), X[[1, 4]], y, weights)


def test_statistics_of_many_categories_do_not_depend_on_partitioning():
    rng = np.random.default_rng(0)
    shops, X = rng.integers(0, 300, 3000), pd.DataFrame(rng.normal(size=(3000, 2)))
    y = X[0] + rng.normal(size=300)[shops] + rng.normal(size=300)[shops] * X[1] + rng.normal(size=3000)
    X[2], model = pd.Categorical(shops), GradientBoostingRegressor(n_estimators=10)
    expected = clone(model).fit(X, y)
    assert len(expected.schema_.derived) == 3
    for partitions in create_partitionings(3000):
        np.testing.assert_allclose(
            fit_partitioned(model, partitions, X, y).predict(X), expected.predict(X), atol=1e-6
        )
