"""Holdout sets and folds are stratified, and separate neither groups nor copies."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stagewise.data.splits import RowSplitter, assign_folds_by_hash, select_holdout_by_hash


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.95])
def test_holdout_is_stratified_and_leaves_each_class_a_training_row(rng, fraction):
    sizes = np.array([1, 200, 2, 1, 37])
    y = np.repeat(np.arange(5), sizes)
    counts = np.bincount(y, RowSplitter(None, y, True).select_holdout(fraction, rng))
    assert (np.abs(counts - fraction * sizes) <= 1).all()
    assert (counts < sizes).all()


def test_holdout_from_each_class_includes_small_classes(rng):
    y = np.repeat([0, 1, 2, 3], [100, 10, 2, 1])
    holdout = RowSplitter(None, y, True).select_holdout(0.2, rng, from_each_class=True)
    assert np.bincount(y, holdout).tolist() == [20, 2, 1, 0]


@pytest.mark.parametrize("is_classification", [True, False])
def test_no_split_separates_a_group_or_copies(rng, is_classification):
    source, groups = np.r_[0:600, 0:10], rng.integers(100, size=610)
    X, y = rng.normal(size=(600, 3))[source], rng.integers(3, size=600)[source]
    splitter = RowSplitter(X, y, is_classification, groups)
    holdouts = splitter.select_holdout(0.2, rng), splitter.select_last(0.2)
    splits = [(~mask, mask) for mask in holdouts]
    splits += splitter.make_folds(5, rng) + splitter.make_ordered_folds(10, 3)
    assert len(splits) == 10
    for train, validation in splits:
        assert 0.02 < validation.mean() < 0.35
        for labels in groups, source:
            assert set(labels[train]).isdisjoint(labels[validation])


def test_ordered_splits_train_on_earlier_rows():
    splitter = RowSplitter(None, np.zeros(10), False)
    assert np.flatnonzero(splitter.select_last(0.2)).tolist() == [8, 9]
    folds = [[np.flatnonzero(side).tolist() for side in split] for split in splitter.make_ordered_folds(5, 2)]
    assert folds == [[list(range(8)), [8, 9]], [list(range(6)), [6, 7]]]


def test_hash_splits_are_uniform_and_independent_of_other_rows():
    indices = np.arange(20_000)
    holdout = select_holdout_by_hash(indices, 0.2, seed=1)
    assert holdout.mean() == pytest.approx(0.2, abs=0.01)
    assert (holdout & select_holdout_by_hash(indices, 0.2, seed=2)).mean() == pytest.approx(0.04, abs=0.01)
    assert_array_equal(select_holdout_by_hash(indices[::3], 0.2, seed=1), holdout[::3])
    folds = assign_folds_by_hash(indices, (indices == 0) * 1, 4, lambda value, _: value)
    assert folds[0] == -1
    assert np.bincount(folds[1:]) == pytest.approx([5000] * 4, rel=0.05)
