"""Merging of duplicate rows, and samples and folds selected by hash."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import make_classification

from stagewise.boosting.distinct_rows import DistinctRows
from stagewise.distributed.communicator import ParallelContext


def test_sample_is_invariant_to_memory_layout():
    X, y = make_classification(3000, 10, random_state=0)
    X = np.where(X > 0, X, 0).astype(np.float32)
    X[::7, 0] = np.nan
    layouts = X, np.asfortranarray(X), np.where(X == 0, -0.0, X).astype(float), sparse.csr_array(X)
    samples = [
        DistinctRows(layout, y.astype(np.int32), np.ones(len(y)), ParallelContext()).draw_sample(300).rows
        for layout in layouts
    ]
    assert 240 < len(samples[0]) < 360
    for rows in samples[1:]:
        assert_array_equal(rows, samples[0])


@pytest.mark.parametrize("order", ["C", "F"])
def test_duplicate_merging_is_invariant_to_thread_count(order):
    random = np.random.default_rng(0)
    X, y = random.integers(0, 400, (250_000, 2)), random.integers(0, 2, 250_000, np.int32)
    _, first_indices, counts = np.unique(X @ [800, 2] + y, return_index=True, return_counts=True)
    for n_threads in 1, 3:
        rows = DistinctRows(np.asarray(X, float, order), y, np.ones(len(y)), ParallelContext(), n_threads)
        np.testing.assert_array_equal(rows.weights, np.bincount(first_indices, counts, len(y)))


def test_many_duplicates_share_a_fold():
    X, y = make_classification(200, 10, random_state=0)
    rows = DistinctRows(
        np.tile(X, (12, 1)), np.tile(y, 12).astype(np.int32), np.ones(2400), ParallelContext()
    )
    assert not np.ptp(rows.assign_folds(4).reshape(12, -1), axis=0).any()
    assert rows.effective_size == pytest.approx(200)
