"""`LeafSums` against `np.bincount`."""

import numpy as np
import pytest

from stagewise.distributed.communicator import start_parallel_context
from stagewise.tree.leaf_sums import LeafSums


@pytest.mark.parametrize("row_count", [1, 63, 8192, 50_001])
@pytest.mark.parametrize("mode", ["single", "labels", "pair"])
def test_sums_equal_bincount_and_have_the_same_bits_on_any_thread_count(mode, row_count):
    rng = np.random.default_rng(0)
    first, second, selector = rng.normal(size=(3, row_count))
    labels = rng.integers(0, 5, row_count, np.int32)
    options, columns = {
        "single": ({}, [first]),
        "labels": ({"labels": labels, "n_classes": 5}, [first * (labels == k) for k in range(5)]),
        "pair": ({"second": second}, [first * (selector > 0), second * (selector > 0)]),
    }[mode]
    trees = [(rng.integers(0, count, row_count, np.int32), count) for count in (1, 3, 256, 257, 20_000, 7)]
    results = []
    for thread_count in 1, 2, 3:
        with start_parallel_context(thread_count) as parallel:
            sums = LeafSums(parallel, first, **options)
            results.append([sums.compute(leaves, count, selector).copy() for leaves, count in trees])
    for (leaves, count), actual, *others in zip(trees, *results, strict=True):
        expected = np.column_stack([np.bincount(leaves, column, count) for column in columns])
        np.testing.assert_allclose(actual, expected, atol=1e-10)
        assert all(other.tobytes() == actual.tobytes() for other in others)


@pytest.mark.parametrize("row_count", [7, 1000, 20_003])
def test_two_class_stump_sums_equal_bincount(row_count):
    rng = np.random.default_rng(0)
    weights = np.exp(rng.normal(0, 10, row_count))
    labels, leaves = rng.integers(0, 2, row_count, np.int32), rng.integers(1, 3, row_count, np.int32)
    with start_parallel_context(2) as parallel:
        actual = LeafSums(parallel, weights, labels=labels, n_classes=2).compute(leaves, 3)
    np.testing.assert_allclose(actual.ravel(), np.bincount(2 * leaves + labels, weights, 6), rtol=1e-12)
