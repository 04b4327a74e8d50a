"""Threads, forks, shared memory, interrupts and failures."""

import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from stagewise import AdaBoostClassifier, GradientBoostingClassifier, Tree
from stagewise.tree import builder

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


@pytest.mark.exclude_models("auto")
def test_concurrent_fit_and_predict_match_serial_results(model, make_data, predict_outputs):
    X, y, _ = make_data(1, 20_000)
    model.set_params(n_jobs=2, n_estimators=3)
    expected, shared_model = (
        predict_outputs(clone(model).fit(X, y), X),
        model.fit(X, y),
    )  # no predictor is built yet
    with ThreadPoolExecutor(6) as pool:
        jobs = pool.map(
            lambda i: predict_outputs(shared_model if i % 2 else clone(model).fit(X, y), X), range(6)
        )
        for actual in jobs:
            assert_array_equal(actual, expected)


def fit_with_threads(X, y):
    return AdaBoostClassifier(Tree(3), n_estimators=5, n_jobs=2, random_state=0).fit(X, y).predict_proba(X)


@requires_posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_fits_with_new_thread_pool(make_classification_data):
    X, y, _ = make_classification_data(n_rows=30_000)
    expected = fit_with_threads(X, y)
    with multiprocessing.get_context("fork").Pool(1, fit_with_threads, (X, y)) as pool:
        actual = pool.apply_async(
            AdaBoostClassifier(Tree(3), n_estimators=5, n_jobs=2, random_state=0).fit, (X, y)
        )
        assert_array_equal(actual.get(120).predict_proba(X), expected)


def test_joblib_workers_fit_memory_mapped_arrays(make_classification_data):
    X, y, _ = make_classification_data(n_rows=30_000)
    model = AdaBoostClassifier(Tree(3), n_estimators=5, random_state=0)
    for fitted in joblib.Parallel(2, max_nbytes=1000)([joblib.delayed(model.fit)(X, y)] * 2):
        assert_array_equal(fitted.predict_proba(X), fit_with_threads(X, y))


@pytest.mark.parametrize("order", "CF")
def test_read_only_memory_maps_give_same_model(model, make_data, predict_outputs, tmp_path, order):
    """A kernel that wrote to a read-only memory map would crash."""
    X, y, weights = make_data(1, 100)
    mapped = []
    for index, array in enumerate([np.asarray(X, order=order), y, weights]):
        np.save(tmp_path / f"{index}.npy", array)
        mapped.append(np.load(tmp_path / f"{index}.npy", mmap_mode="r"))
    assert_array_equal(
        predict_outputs(clone(model).fit(*mapped), mapped[0]), predict_outputs(model.fit(X, y, weights), X)
    )


def test_inputs_are_not_modified(model, make_data):
    X, y, weights = make_data(1, 100)
    non_canonical = sparse.csr_array((X.ravel(), np.tile([4, 0, 2, 2, 1], 100), np.arange(0, 501, 5)))
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=["a", None] * 50)
    arguments = [non_canonical.data, non_canonical.indices, non_canonical.indptr, X, frame.copy(), y, weights]
    before = joblib.hash(arguments), frame.copy()
    for features in non_canonical, X, frame:
        model.fit(features, y, weights).predict(features)
    assert joblib.hash(arguments) == before[0]
    pd.testing.assert_frame_equal(frame, before[1])


def test_failed_fit_leaves_estimator_unchanged(model, make_data, predict_outputs, monkeypatch):
    X, y, _ = make_data(0, 100)
    fitted = clone(model).fit(X, y)
    expected = predict_outputs(fitted, X)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("stagewise.boosting.loop._fit_term", raise_interrupt)
        for estimator in model, fitted:
            with pytest.raises(KeyboardInterrupt):
                estimator.fit(X[:, :2], y + 1)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert not [name for name in vars(model) if name.endswith("_")]
    assert_array_equal(predict_outputs(fitted, X), expected)


@requires_posix
@pytest.mark.parametrize("max_cells", [0, np.inf], ids=["within a tree", "between trees"])
@pytest.mark.parametrize(
    "estimator", [AdaBoostClassifier(Tree(6)), GradientBoostingClassifier(max_depth=6)], ids=str
)
def test_sigint_stops_fit_and_its_threads(make_classification_data, monkeypatch, estimator, max_cells):
    X, y, _ = make_classification_data(3, 30_000)
    monkeypatch.setattr(builder, "_MAX_UNINTERRUPTED_CELLS", max_cells)
    estimator = clone(estimator).set_params(n_estimators=2, n_jobs=2, learning_rate=0.01)
    clone(estimator).fit(X, y)
    before = set(threading.enumerate())
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        estimator.set_params(n_estimators=10**7).fit(X, y)
    timer.join()
    for thread in set(threading.enumerate()) - before:  # a thread may have been starting at the interrupt
        thread.join(10)
    assert set(threading.enumerate()) <= before
