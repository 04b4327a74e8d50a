"""Every split of rows into training and validation or test sets.

A split assigns *units*, never rows: a unit is a group that the user named, a row with its copies, or
a single row. `RowSplitter` splits rows that are in one process. The functions that take hashes split
distributed rows, where each worker must reach the same decision without seeing the other workers' rows.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.data.duplicates import Hashes, find_copies
from stagewise.data.matrix import Matrix
from stagewise.runtime.span import Floats, Ints

type Mask = NDArray[np.bool_]
type RandomSource = np.random.RandomState | np.random.Generator


class Split(NamedTuple):
    """Disjoint masks of the training and the validation rows, each of shape (n_rows,)."""

    train: Mask
    validation: Mask


class RowSplitter:
    """Stratified and ordered splits that keep each group, and each row's copies, on one side.

    Parameters
    ----------
    matrix : matrix of shape (n_rows, n_features) or None
        The features, in which copies are detected. None skips the detection.
    y : array of shape (n_rows,) or (n_rows, n_labels)
        Class indices, regression targets or label indicators.
    is_classification : bool
        Whether ``y`` holds classes. A random split then leaves every class some training rows.
    groups : array of shape (n_rows,), optional
        Non-negative group indices.

    Examples
    --------
    >>> splitter = RowSplitter(None, np.zeros(6), False, groups=np.array([0, 0, 1, 1, 2, 2]))
    >>> splitter.select_last(1 / 3).tolist()
    [False, False, False, False, True, True]
    """

    def __init__(
        self,
        matrix: Matrix | None,
        y: NDArray[Any],
        is_classification: bool,
        groups: Ints | None = None,
        thread_count: int = 1,
    ) -> None:
        self._y, self._has_classes = y, is_classification and y.ndim == 1
        self._classes = y if self._has_classes else np.zeros(len(y), np.int32)
        self._first_copies = None if matrix is None else find_copies(matrix, y, thread_count)
        # Units are numbered in the order of their first rows.
        unit_starts = _find_unit_starts(self._first_copies, groups)
        if unit_starts is None:
            self._units: Ints | slice = slice(None)
            self._first_rows: Mask | slice = slice(None)
            self._unit_classes = self._classes
        else:
            self._first_rows = unit_starts == np.arange(len(y))
            self._units = (np.cumsum(self._first_rows) - 1)[unit_starts]
            self._unit_classes = _find_rarest_classes(self._classes, self._units)
        self.unit_count = len(self._unit_classes)

    def select_holdout(self, fraction: float, random: RandomSource, *, from_each_class: bool = False) -> Mask:
        """Return a mask of a random ``fraction`` of each class's units.

        With ``from_each_class``, every class of two or more units contributes at least one. Otherwise
        rounding errors carry over between classes, so that the total is exact.
        """
        order = _shuffle_within_strata(self._unit_classes, random)
        positions = np.arange(self.unit_count)
        if from_each_class:
            counts = np.bincount(self._unit_classes)
            quotas = np.maximum(np.round(fraction * counts), 1) * (counts > 1)
            is_selected = positions < np.repeat(np.cumsum(counts) - counts + quotas, counts)
        else:
            is_selected = np.floor((positions + 1) * fraction + 0.5) > np.floor(positions * fraction + 0.5)
        ranks = np.empty(self.unit_count, np.int64)
        ranks[order] = positions
        ranks = ranks[self._units]
        holdout = is_selected[ranks]
        for class_index in np.flatnonzero(_find_untrained_classes(self._classes, holdout)):
            is_selected[ranks[self._classes == class_index].min()] = False
        return is_selected[ranks]

    def select_last(self, fraction: float) -> Mask:
        """Return a mask of the last units, by first row, that hold at least ``fraction`` of the rows."""
        units = np.arange(self.unit_count)[self._units]
        max_train_count = len(units) - count_holdout(len(units), fraction)
        train_unit_count = int(np.searchsorted(np.bincount(units).cumsum(), max_train_count, side="right"))
        return units >= max(train_unit_count, 1)

    def make_folds(self, fold_count: int, random: RandomSource, limit: int | None = None) -> list[Split]:
        """Return the first ``limit`` of ``fold_count`` folds, stratified by class or by the target's rank.

        A class whose rows all fall in one fold is never held out. Folds with an empty side are omitted.
        """
        strata = self._unit_classes if self._has_classes or self._y.ndim > 1 else self._y[self._first_rows]
        unit_folds = np.empty(self.unit_count, np.int64)
        positions = np.arange(self.unit_count) + fold_count // 2
        unit_folds[_shuffle_within_strata(strata, random)] = positions % fold_count
        is_confined = _find_single_fold_classes(self._classes, unit_folds[self._units], fold_count)
        unit_folds[np.arange(self.unit_count)[self._units][is_confined[self._classes]]] = -1
        folds = unit_folds[self._units]
        return _drop_empty_splits(Split(folds != fold, folds == fold) for fold in range(fold_count)[:limit])

    def make_ordered_folds(self, fold_count: int, limit: int) -> list[Split]:
        """Return the last ``limit`` of ``fold_count`` consecutive blocks, each trained on earlier units."""
        blocks = (np.arange(self.unit_count)[::-1] * fold_count // self.unit_count)[self._units]
        return _drop_empty_splits(Split(blocks > block, blocks == block) for block in range(limit))

    def align_copies(self, splits: list[Split]) -> list[Split]:
        """Move each row of ``splits`` to the side of its first copy, unless that leaves no usable split."""
        if (first_copies := self._first_copies) is None:
            return splits
        aligned = (Split(train[first_copies], validation[first_copies]) for train, validation in splits)
        return _drop_empty_splits(aligned) or splits


def count_holdout(count: int, fraction: float) -> int:
    """Return the size of a ``fraction`` of ``count`` units: at least one, unless there is only one."""
    return max(1, round(fraction * count)) if count > 1 else 0


def select_holdout_by_hash(hashes: Hashes | Ints, fraction: float | Floats, seed: int) -> Mask:
    """Return a mask in which each row is true with probability ``fraction``, and equal hashes agree.

    ``hashes`` may be content hashes, group hashes or global row indices.
    """
    return _mix_hashes(hashes, seed) >> np.uint64(11) < np.multiply(fraction, 2.0**53)


def assign_folds_by_hash(hashes: Hashes, classes: NDArray[Any], fold_count: int, allreduce: Any) -> Ints:
    """Return each row's fold index, or -1 if its class lies in one fold and so is never held out.

    ``allreduce(value, operation)`` combines a value over all workers.
    """
    folds = (_mix_hashes(hashes, 0) % np.uint64(fold_count)).astype(np.int64)
    folds[_find_single_fold_classes(classes, folds, fold_count, allreduce)[classes]] = -1
    return folds


def _mix_hashes(hashes: Hashes | Ints, seed: int) -> Hashes:
    """Return the SplitMix64 output at each hash's position in the stream of ``seed``."""
    bits = hashes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.random.PCG64(seed).random_raw(1)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def _find_unit_starts(first_copies: Ints | None, groups: Ints | None) -> Ints | None:
    """Return the index of the first row of each row's unit, or None if every row is a unit."""
    if groups is None:
        return first_copies
    if first_copies is not None:
        from scipy.sparse import coo_array, csgraph

        size = int(groups.max()) + 1
        edges = coo_array((np.ones(len(groups), np.bool_), (groups, groups[first_copies])), (size, size))
        merged = csgraph.connected_components(edges, directed=False)[1][groups]
        if np.bincount(merged).max() <= len(groups) / 2:  # chains of copies can connect nearly all groups
            groups = merged
    _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return first_rows[inverse]


def _find_rarest_classes(classes: NDArray[Any], units: Ints) -> Ints:
    """Return each unit's rarest class. Stratifying by it spreads the rare classes over the folds."""
    by_frequency = np.argsort(np.bincount(classes), kind="stable")
    unit_ranks = np.full(units.max() + 1, len(by_frequency))
    np.minimum.at(unit_ranks, units, np.argsort(by_frequency)[classes])
    return by_frequency[unit_ranks]


def _shuffle_within_strata(strata: NDArray[Any], random: RandomSource) -> Ints:
    """Return a permutation that sorts ``strata``, with equal values in random order."""
    order = random.permutation(len(strata))
    return order[np.argsort(strata[order], kind="stable")]


def _find_untrained_classes(classes: NDArray[Any], holdout: Mask) -> Mask:
    """Return a mask of the classes whose rows are all in ``holdout``, shape (n_classes,)."""
    counts = np.bincount(classes)
    return (np.bincount(classes, holdout) == counts) & (counts > 0)


def _find_single_fold_classes(
    classes: NDArray[Any], folds: Ints, fold_count: int, allreduce: Any = lambda value, _: value
) -> Mask:
    """Return a mask of the classes whose rows, over all workers, are in one fold, shape (n_classes,)."""
    is_present = np.zeros((allreduce(int(classes.max()), max) + 1, fold_count), np.bool_)
    is_present[classes, folds] = True
    return allreduce(is_present, np.logical_or).sum(axis=1) == 1


def _drop_empty_splits(splits: Iterable[Split]) -> list[Split]:
    """Return the ``splits`` that have both training and validation rows."""
    return [split for split in splits if split.train.any() and split.validation.any()]
