"""Weighted bootstrap sampling."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagewise.boosting.row_sampling import draw_rows
from stagewise.runtime.thread_pool import create_serial_pool


@pytest.mark.parametrize("n_rows", [1, 2, 7, 3000])
@pytest.mark.parametrize("log_range", [0, 3, 40])
def test_draw_rows_matches_numpy_choice(n_rows, log_range):
    weights = 10 ** np.random.default_rng(0).uniform(-log_range, 0, n_rows) * (np.arange(n_rows) % 5 != 1)
    weights /= weights.sum()
    draws, counts = draw_rows(weights, 5000, np.random.RandomState(1), create_serial_pool())
    expected = np.random.RandomState(1).choice(n_rows, 5000, p=weights)
    assert_array_equal(draws, expected)
    assert_array_equal(counts, np.bincount(expected, minlength=n_rows))
