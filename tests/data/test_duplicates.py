"""Row hashes and copy detection, on tables whose copies are known by construction."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from stagewise.data.duplicates import RowSketch, find_copies, hash_rows


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_hash_is_independent_of_storage(rng):
    X = (rng.integers(-2, 3, (500, 6)) / 2).astype(np.float64)
    X[rng.random(X.shape) < 0.1] = np.nan
    expected = hash_rows(X)
    for stored in np.asfortranarray(X), X.astype(np.float32), sparse.csr_array(X), np.where(X == 0, -0.0, X):
        assert_array_equal(hash_rows(stored), expected)
    assert_array_equal(hash_rows(X[::7]), expected[::7])
    assert len(set(expected)) == len(np.unique(np.nan_to_num(X, nan=9), axis=0))


@pytest.mark.parametrize("copy_count", [2, 20])
@pytest.mark.parametrize("column_count", [1, 8])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_copies_of_continuous_rows_are_found(rng, copy_count, column_count, convert):
    X, y = rng.normal(size=(200, column_count)), rng.integers(2, size=200)
    source = np.tile(np.arange(200), copy_count)
    assert_array_equal(find_copies(convert(X[source]), y[source]), source)


def test_oversampled_rows_are_copies_and_frequent_zero_rows_are_not(rng):
    X, y = rng.normal(size=(1000, 4)), np.arange(1000) < 30
    X[700:] = 0
    source = np.r_[0:1000, rng.integers(30, size=400)]
    assert_array_equal(find_copies(X[source], y[source]), source)


def make_chance_tables(rng):
    flags, city = rng.integers(2, size=(2000, 10)), rng.integers(200, size=2000)
    city_features = rng.normal(size=(200, 5))[city]
    return [
        (flags[:, :3], flags[:, 0] ^ flags[:, 1]),
        (flags, rng.integers(2, size=2000)),
        (flags, flags[:, 0]),
        (sparse_grid := rng.integers(50, size=(3000, 3)), sparse_grid[:, 0] > 25),
        (np.arange(2000)[:, None] % 200, np.arange(2000) % 200 / 7),
        (np.eye(200)[city], city % 2),
        (city_features, rng.random(2000) < 0.05),
        (city_features, city_features[:, 0] + rng.normal(size=2000)),
        (rng.normal(size=(4, 9))[city % 4], city % 2),
    ]


def test_rows_equal_by_chance_are_not_copies(rng):
    for X, y in make_chance_tables(rng):
        assert find_copies(X, y) is None
        assert not RowSketch.from_rows(X, y).has_copies()


def test_few_valued_table_concatenated_with_itself_has_one_copy_per_row(rng):
    X, y = rng.integers(2, size=(600, 9)), rng.integers(2, size=600)
    assert_array_equal(find_copies(np.tile(X, (2, 1)), np.tile(y, 2)), np.tile(np.arange(600), 2))


def test_sketch_finds_copies_in_different_partitions(rng):
    X, y = rng.normal(size=(9000, 3)), rng.integers(2, size=9000)
    partition = RowSketch.from_rows(X, y)
    merged = RowSketch.merge([partition, partition])
    assert (partition.has_copies(), merged.has_copies()) == (False, True)
    assert_array_equal(merged.keys, RowSketch.from_rows(np.tile(X, (2, 1)), np.tile(y, 2)).keys)
