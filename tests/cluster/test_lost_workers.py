"""Distributed training when workers are killed, paused or retired."""

import os
import signal
import threading
import time

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from distributed.core import Status
from sklearn.base import clone
from sklearn.datasets import make_classification

from stagewise import AdaBoostClassifier, Tree
from stagewise.data.schema import Schema
from stagewise.distributed import cluster
from stagewise.estimators import cluster as cluster_training

pytestmark = pytest.mark.xdist_group("cluster")


def call_after_round(monkeypatch, round_count, action):
    """Call ``action`` once, when the client has received ``round_count`` rounds. Return the event list."""
    events = []

    def run_on_workers(client, job, arguments, on_event):
        def record_event(event):
            on_event(event)
            if isinstance(event[0], Schema):  # sent before each attempt's first round
                return
            events.append(event)
            if len(events) == round_count:
                action()

        return cluster.run_on_workers(client, job, arguments, record_event)

    monkeypatch.setattr(cluster_training, "run_on_workers", run_on_workers)
    return events


def test_fit_recovers_from_killed_worker_and_raises_without_workers(disposable_client, monkeypatch):
    X, y = make_classification(4000, 8, flip_y=0.1, random_state=0)
    rows, labels = da.from_array(X, chunks=(500, 8)), da.from_array(y, chunks=500)
    model = AdaBoostClassifier(Tree(3, max_features=4), n_estimators=12, random_state=0)
    expected = clone(model).fit(rows, labels).predict_proba(X)

    for worker_index in 0, -1:
        disposable_client.wait_for_workers(2)
        pid = [pid for _, pid in sorted(disposable_client.run(os.getpid).items())][worker_index]
        events = call_after_round(monkeypatch, 5, lambda pid=pid: os.kill(pid, signal.SIGKILL))
        np.testing.assert_allclose(model.fit(rows, labels).predict_proba(X), expected, atol=1e-9)
        assert len(events) == 12  # no round was fitted twice
    disposable_client.wait_for_workers(2)
    deadline = time.monotonic() + 20
    while any(disposable_client.run(lambda: "stagewise" in [t.name for t in threading.enumerate()]).values()):
        assert time.monotonic() < deadline

    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 1.0)
    call_after_round(monkeypatch, 2, lambda: disposable_client.cluster.scale(0))
    with pytest.raises(RuntimeError, match="no worker"):
        model.set_params(n_estimators=10_000).fit(rows, labels)
    assert len(model) == 12
    disposable_client.cluster.scale(1)
    assert disposable_client.submit(abs, -1).result() == 1


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def set_status(client, addresses, status):
    client.run(lambda dask_worker: setattr(dask_worker, "status", status), workers=addresses)

    def is_reported():
        workers = client.scheduler_info()["workers"]
        return all(workers[address]["status"] == status.name for address in addresses)

    wait_until(is_reported)


@pytest.fixture
def pausable_client():
    """Workers that the memory monitor does not resume, and whose tasks are not stolen."""
    settings = {"distributed.worker.memory.pause": False, "distributed.scheduler.work-stealing": False}
    with (
        dask.config.set(settings),
        distributed.Client(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as client,
    ):
        yield client


def make_model_and_data():
    X, y = make_classification(2000, 8, flip_y=0.1, random_state=0)
    model = AdaBoostClassifier(Tree(2, max_bins=255), n_estimators=8, probability="posterior")
    expected = clone(model).fit(X, y).predict_proba(X)
    return model, da.from_array(X, chunks=(500, 8)), da.from_array(y, chunks=500), expected


def test_paused_workers_do_not_block_fit(pausable_client, monkeypatch):
    client, (model, X, y, expected) = pausable_client, make_model_and_data()
    dense, addresses = X.compute(), sorted(client.nthreads())
    X, y = client.persist([X, y])
    distributed.wait([X, y])

    set_status(client, addresses[:1], Status.paused)  # it holds some of the partitions
    np.testing.assert_allclose(model.fit(X, y).predict_proba(dense), expected, atol=1e-9)

    set_status(client, addresses[:1], Status.running)
    call_after_round(monkeypatch, 3, lambda: set_status(client, addresses, Status.paused))
    np.testing.assert_allclose(model.fit(X, y).predict_proba(dense), expected, atol=1e-9)

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 0.5)
        with pytest.raises(RuntimeError, match=r"paused.*memory_limit"):
            model.fit(X, y)

    # A task that is queued on a worker when it pauses moves to another.
    set_status(client, addresses, Status.running)
    event = distributed.Event()
    blocker = client.submit(event.wait, workers=addresses[:1])
    wait_until(lambda: blocker.key in client.call_stack().get(addresses[0], ()))
    queued = client.submit(abs, -1, workers=addresses[:1], allow_other_workers=True)
    wait_until(lambda: queued.key in client.processing()[addresses[0]])
    set_status(client, addresses[:1], Status.paused)
    event.set()
    assert cluster.gather_results(client, [client.submit(str, queued)]) == ["1"]


def test_adaptive_cluster_retires_workers_only_after_fit(disposable_client, monkeypatch):
    model, X, y, expected = make_model_and_data()
    dense, addresses = X.compute(), disposable_client.nthreads().keys()

    def check_adaptive_scaling():
        disposable_client.cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=1)
        time.sleep(1)  # twenty scaling decisions
        assert disposable_client.nthreads().keys() == addresses

    events = call_after_round(monkeypatch, 2, check_adaptive_scaling)
    np.testing.assert_allclose(model.fit(X, y).predict_proba(dense), expected, atol=1e-9)
    assert len(events) == 8
    wait_until(lambda: len(disposable_client.nthreads()) < 2)
