"""Cross-validation folds, and the incremental training of one candidate on one fold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.boosting.callbacks import TimeLimit
from stagewise.boosting.category_encoding import N_ENCODING_FOLDS
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import TreeLearner
from stagewise.boosting.rule import Degenerate, Task
from stagewise.boosting.trainer import FitConfig, Trainer
from stagewise.data.labeled_data import LabeledData
from stagewise.data.splits import RowSplitter, Split
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.ensemble import Ensemble
from stagewise.model.terms import Term
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import map_threads

_MAX_FOLDS = 5
_MIN_VALIDATION_ROWS, _MIN_MINORITY_ROWS = 2500, 300
_MAX_FOLD_ROWS = 20_000
_N_ORDERED_BLOCKS = 20
_MIN_SHARED_TREE_ROWS = 50_000


class Fold(NamedTuple):
    """All training rows, with a weight of 0 for those held out, and the validation rows if there are any."""

    weights: Floats
    data: TrainingData
    validation: LabeledData | None = None


def make_default_splits(task: Task, splitter: RowSplitter, is_ordered: bool) -> list[Split]:
    """Return as many folds, up to five, as a reliable validation loss requires."""
    row_count = len(task.y)
    minority_count = row_count - np.bincount(task.y).max() if task.n_classes else row_count
    fraction = max(_MIN_VALIDATION_ROWS / row_count, _MIN_MINORITY_ROWS / max(minority_count, 1))
    # Ordered folds are half as large, so that the earliest still trains on half of the rows.
    fold_count = max(_MAX_FOLDS * (1 + is_ordered), int(min(row_count // _MAX_FOLD_ROWS, 1 / fraction)))
    limit = min(math.ceil(fraction * fold_count), _MAX_FOLDS)
    if is_ordered:
        return splitter.make_ordered_folds(fold_count, limit)
    # With fewer groups than folds, the first folds can be empty.
    return splitter.make_folds(min(fold_count, max(splitter.unit_count, _MAX_FOLDS)), task.random, limit)


def make_folds(task: Task, data: TrainingData, splits: list[Split]) -> list[Fold]:
    """Return a `Fold` for each split. Without any split, the training rows are also the validation rows."""
    rows = LabeledData(data.inputs, task.y, task.weights)
    folds = [
        Fold(task.weights * train, data, rows.take(np.flatnonzero(held_out))) for train, held_out in splits
    ]
    return folds or [Fold(task.weights, data, rows)]


def make_encoding_splits(splitter: RowSplitter, custom_splits: list[Split], is_ordered: bool) -> list[Split]:
    """Return the folds for cross-fitting target statistics, which respect the same groups and time order.

    The ``custom_splits`` of a user's ``cv`` are reused if they partition the rows, since they may keep groups
    together that ``splitter`` does not know of.
    """
    if custom_splits:
        if (
            len(custom_splits) > 2
            and (np.sum([split.validation for split in custom_splits], axis=0) == 1).all()
        ):
            return custom_splits
        is_ordered = all(
            np.flatnonzero(train)[-1] < validation.argmax() for train, validation in custom_splits
        )
    if is_ordered:
        return splitter.make_ordered_folds(_N_ORDERED_BLOCKS, _N_ORDERED_BLOCKS)
    return splitter.make_folds(N_ENCODING_FOLDS, np.random.RandomState(0))


class FoldTrainer:
    """Trains one configuration on one fold, some rounds at a time.

    Attributes
    ----------
    rounds : list of lists of Term
    scores : array of shape (n_validation_rows, n_scores)
        What the rounds so far add to the validation rows' scores.
    n_bytes : int
        The size of the fitted trees.
    """

    def __init__(self, config: FitConfig, fold: Fold, task: Task, random: np.random.RandomState) -> None:
        self._config, self._fold, self._y, self._data = config, fold, task.y, fold.data
        self._random = np.random.RandomState(random.randint(2**31 - 1))
        self._trainer: Trainer | None = None
        self._has_failed = False
        self.rounds: list[list[Term]] = []
        self.scores = np.zeros((len(fold.validation.y) if fold.validation else 0, task.n_scores))
        self.n_bytes = 0

    def release_buffers(self) -> None:
        """Free the memory that training needs."""
        self._trainer = None

    def train_until(self, n_rounds: int, time_limit: TimeLimit) -> None:
        """Add rounds until there are ``n_rounds``, the weak learner fails or the time limit expires."""
        first_round = len(self.rounds)
        while len(self.rounds) < n_rounds and not self._has_failed and not time_limit.has_expired:
            if self._trainer is None:
                self._trainer = Trainer(self._config, self._data, self._y, self._fold.weights, self._random)
            elif self._trainer.rule.finished:  # after a perfect tree, more random trees still help AdaBoost
                self._trainer.rule = self._trainer.create_rule(self._trainer.task)
            state = self._trainer.run_rounds(n_rounds - len(self.rounds), [time_limit])
            self.rounds += state.rounds
            self._has_failed = isinstance(state.stop_reason, Degenerate)
        added = Ensemble(np.zeros(self.scores.shape[1]), self.rounds[first_round:])
        trees: list[Any] = [term.member for term in added.terms]
        self.n_bytes += sum(tree.nodes.nbytes + tree.values.nbytes for tree in trees)
        if self._fold.validation and trees:
            n_threads = self._data.parallel.pool.size
            self.scores = self.scores + added.compute_scores(self._fold.validation.inputs, n_threads)


def choose_pool_size(n_rows: int, n_threads: int) -> int:
    """Return the threads that share each tree: all on a large table; on a small one each runs a fit."""
    return n_threads if n_rows >= _MIN_SHARED_TREE_ROWS else 1


class FoldRunner(NamedTuple):
    """Runs fold trainers, ``n_concurrent_fits`` at a time. All start from the scores ``baseline``."""

    baseline: Floats
    n_concurrent_fits: int

    def prepare_fold(self, config: FitConfig, fold: Fold) -> Fold:
        """Return ``fold`` for one trainer. Its rows are binned now, since concurrent fits share the bins."""
        TreeLearner(config.weak_learner, fold.data, "number").get_dataset(0)
        if self.n_concurrent_fits == 1:
            return fold
        return fold._replace(data=replace(fold.data, parallel=ParallelContext()))

    def run_jobs(self, jobs: Sequence[tuple[FoldTrainer, int]], limit: TimeLimit) -> None:
        """Train each trainer up to its number of rounds."""
        map_threads(lambda job: job[0].train_until(job[1], limit), jobs, self.n_concurrent_fits, limit.cancel)
