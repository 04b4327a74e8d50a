"""Weighted quantiles by selection, compared with sorting."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagewise.distributed.communicator import start_parallel_context
from stagewise.objectives.quantiles import compute_quantiles


def compute_quantile_by_sorting(values, weights, alpha):
    if not weights.any():
        return 0.0
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    return values[order][np.searchsorted(cumulative, alpha * cumulative[-1])]


@pytest.mark.parametrize("alpha", [1e-9, 0.25, 0.5, 0.9, 1 - 1e-9])
@pytest.mark.parametrize("is_integer", [False, True])
def test_leaf_quantiles_match_sorting_with_ties_and_empty_leaves(alpha, is_integer):
    random = np.random.default_rng(0)
    values, leaves = random.normal(size=3000), random.geometric(0.1, 3000).astype(np.int32)
    weights = random.integers(0, 4, 3000) * (1.0 if is_integer else random.random(3000))
    values = values.round(1) if is_integer else values
    n_leaves = int(leaves.max()) + 2
    expected = [
        compute_quantile_by_sorting(values[leaves == leaf], weights[leaves == leaf], alpha)
        for leaf in range(n_leaves)
    ]
    with start_parallel_context(2) as parallel:
        assert_array_equal(compute_quantiles(values, weights, alpha, parallel, leaves, n_leaves), expected)


@pytest.mark.parametrize("n_rows", [1, 2, 7, 8, 9, 1000])
def test_global_quantile_matches_numpy_and_preserves_input(n_rows):
    values = np.random.default_rng(0).normal(size=n_rows)
    argument = values.copy()
    with start_parallel_context(1) as parallel:
        assert compute_quantiles(argument, np.ones(n_rows), 0.5, parallel) == np.quantile(
            values, 0.5, method="inverted_cdf"
        )
    assert_array_equal(argument, values)
