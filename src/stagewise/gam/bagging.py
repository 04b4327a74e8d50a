"""Boosting of fixed terms on several bags of rows, with early stopping on the rows that each leaves out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.boosting.algorithms.newton import NewtonBoosting
from stagewise.boosting.callbacks import TimeLimit
from stagewise.boosting.learners.base import Learner, LearnerResult, TrainingData
from stagewise.boosting.learners.tree import Tree, TreeLearner
from stagewise.boosting.problem import Penalty, Problem
from stagewise.boosting.rule import Task
from stagewise.boosting.trainer import FitConfig, Trainer
from stagewise.data.binning import MAX_BINS
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.data.splits import Split
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.additive import Axis
from stagewise.model.ensemble import Ensemble
from stagewise.objectives.losses import LogLoss, SquaredError
from stagewise.runtime.span import Floats, Ints
from stagewise.runtime.threads import map_threads

_MAX_EPOCHS, _MIN_EPOCHS_WITHOUT_IMPROVEMENT = 100, 4
_MIN_RELATIVE_IMPROVEMENT = 2e-4
_EPOCH_FACTOR = 1.25  # a mean of bags overfits later than each bag does


class TermData(NamedTuple):
    """One term to fit: its axes, each row's cell on each, and 1 or -1 if it must rise or fall."""

    axes: tuple[Axis, ...]
    cells: tuple[Ints, ...]
    direction: int = 0


class StageOptions(NamedTuple):
    """How one stage boosts. An *epoch* fits a randomised tree to each term, and then some greedy trees."""

    learning_rate: float
    l2: float
    random_depth: int
    greedy_depth: int
    greedy_ratio: float  # greedy trees per term and epoch


class StageResult(NamedTuple):
    """For each term, its values (*n_cells, n_bags, n_scores); each bag's scores; and the validation loss."""

    tables: list[Floats]
    scores: list[Floats]
    loss: float
    n_epochs: int


class _TermSelector(Learner):
    """Fits each round's trees to one term: in turn with random splits, then greedily by the latest gain."""

    output_type, n_seeds = "number", 1

    def __init__(self, learners: list[tuple[TreeLearner, TreeLearner, Penalty]], epoch_size: int) -> None:
        self._learners, self._epoch_size, self._round_index = learners, epoch_size, -1
        self._gains = np.full(len(learners), np.inf)

    def begin_round(self, problems: Sequence[Problem]) -> None:
        self._round_index = (self._round_index + 1) % self._epoch_size
        self._is_greedy = self._round_index >= len(self._learners)
        self.selected_index = int(self._gains.argmax()) if self._is_greedy else self._round_index
        if self._is_greedy:
            self._gains[self.selected_index] = 0.0

    def fit(self, problem: Problem, seeds: Sequence[int]) -> LearnerResult:
        randomized, greedy, problem.penalty = self._learners[self.selected_index]
        tree, readout = (greedy if self._is_greedy else randomized).fit(problem, seeds)
        gain, index = sum(tree.nodes["gain"].tolist()), self.selected_index
        self._gains[index] = self._gains[index] + gain if self._is_greedy else max(self._gains[index], gain)
        return tree, readout


class BaggedBooster:
    """Boosts one model for each of ``splits``, on ``n_concurrent_fits`` threads at a time."""

    def __init__(self, task: Task, data: TrainingData, splits: list[Split], n_concurrent_fits: int) -> None:
        self._task, self._splits, self._n_slots = task, splits, min(n_concurrent_fits, len(splits))
        self._data = data if self._n_slots == 1 else replace(data, parallel=ParallelContext())
        self._loss = LogLoss(task.n_classes) if task.n_classes else SquaredError()
        self._cancellation, self.n_bags = TimeLimit(np.inf), len(splits)
        rule = NewtonBoosting(task, self._loss, Penalty())
        self.baseline, self.validation_rows = rule.baseline, [np.flatnonzero(rows) for _, rows in splits]
        self._loss_functions = [
            rule.create_loss_function(task.y[rows], task.weights[rows]) for rows in self.validation_rows
        ]

    def boost_terms(self, terms: list[TermData], scores: list[Floats], options: StageOptions) -> StageResult:
        """Add ``terms`` to each bag's ``scores``, shape (n_rows, n_scores), with early stopping."""
        task, epoch_size = self._task, round(len(terms) * (1 + options.greedy_ratio))
        rule_options = {"loss": self._loss, "penalty": Penalty(l2=options.l2, min_weight=0.01)}
        config = FitConfig(
            NewtonBoosting,
            Tree(),
            "number",
            task.classes,
            0,
            options.learning_rate,
            rule_options,
            0 * self.baseline,
        )
        trainers: list[Any] = [
            Trainer(config, self._data, task.y, task.weights * train, np.random.RandomState(seed), offsets)
            for (train, _), offsets, seed in zip(
                self._splits, scores, task.random.randint(2**31 - 1, size=len(scores)), strict=True
            )
        ]
        term_data = list(map(self._create_training_data, terms))
        for slot in range(self._n_slots):  # bags that share a thread share the trees' buffers
            learners = [
                _create_learners(*pair, options, trainers[0].rule.penalty)
                for pair in zip(terms, term_data, strict=True)
            ]
            for trainer in trainers[slot :: self._n_slots]:
                trainer.learner = _TermSelector(learners, epoch_size)
        shifts = [
            start - trainer.rule.buffer.scores.T for trainer, start in zip(trainers, scores, strict=True)
        ]
        rounds: list[list[Any]] = [[] for _ in trainers]

        def run_epoch(slot: int) -> None:
            for bag in range(slot, len(trainers), self._n_slots):
                rounds[bag] += trainers[bag].run_rounds(epoch_size, [self._cancellation]).rounds

        best_epoch, result = 0, StageResult([], scores, best_loss := self._compute_loss(scores), 0)
        for epoch in range(1, _MAX_EPOCHS + 1):
            map_threads(run_epoch, range(self._n_slots), self._n_slots, self._cancellation.cancel)
            scores = [
                trainer.rule.buffer.scores.T + shift for trainer, shift in zip(trainers, shifts, strict=True)
            ]
            if (loss := self._compute_loss(scores)) < best_loss * (1 - _MIN_RELATIVE_IMPROVEMENT):
                best_epoch, best_loss = epoch, loss
            if epoch <= _EPOCH_FACTOR * best_epoch:
                result = StageResult([], scores, loss, epoch)
            elif epoch >= best_epoch + _MIN_EPOCHS_WITHOUT_IMPROVEMENT:
                break
        kept = [bag_rounds[: result.n_epochs * epoch_size] for bag_rounds in rounds]
        return result._replace(tables=_sum_trees(terms, kept, task.n_scores))

    def _compute_loss(self, scores: list[Floats]) -> float:
        """Return the mean loss over every bag's validation rows."""
        losses = zip(self._loss_functions, scores, self.validation_rows, strict=True)
        weights = [self._task.weights[rows].sum() for rows in self.validation_rows]
        return float(
            np.average([compute_loss(values[rows]) for compute_loss, values, rows in losses], weights=weights)
        )

    def _create_training_data(self, term: TermData) -> TrainingData:
        """Return the term's cells as the features of its trees."""
        matrix = _encode_cells(term.axes, term.cells)
        categories = {index: {} for index, axis in enumerate(term.axes) if axis.edges is None}  # type: ignore[var-annotated]
        schema = Schema(len(term.axes), categories=categories)
        return TrainingData(FeatureMatrix(matrix, matrix), schema, None, self._data.parallel)


def _encode_cells(axes: Sequence[Axis], cells: Sequence[Ints]) -> Any:
    """Return ``cells`` as a float matrix, with NaN for each axis's last cell."""
    matrix = np.array(cells, np.float32).T
    matrix[matrix == [axis.n_cells - 1 for axis in axes]] = np.nan
    return matrix


def _create_learners(
    term: TermData, data: TrainingData, options: StageOptions, penalty: Penalty
) -> tuple[TreeLearner, TreeLearner, Penalty]:
    """Return a term's randomised and greedy learners, and the penalty with its monotonic constraint."""
    trees = (
        Tree(options.random_depth, splitter="random", max_bins=MAX_BINS, max_categories=2),
        Tree(options.greedy_depth, max_bins=MAX_BINS, max_categories=2),
    )
    randomized, greedy = (TreeLearner(tree, data, "number") for tree in trees)
    greedy.get_dataset(0)  # now, since concurrent fits share the bins
    return (
        randomized,
        greedy,
        replace(penalty, monotone=np.array([term.direction]) if term.direction else None),
    )


def _sum_trees(terms: list[TermData], rounds_by_bag: list[list[Any]], n_scores: int) -> list[Floats]:
    """Return the sum of each term's trees in each of its cells, shape (*n_cells, n_bags, n_scores)."""
    trees: list[list[Any]] = [[] for _ in terms]
    for bag, rounds in enumerate(rounds_by_bag):
        for fitted in (term for round_terms in rounds for term in round_terms):
            fitted.column += bag * n_scores
            trees[fitted.learner].append(fitted)
    tables = []
    for term, term_trees in zip(terms, trees, strict=True):
        shape = tuple(axis.n_cells for axis in term.axes)
        grid = _encode_cells(term.axes, list(np.indices(shape).reshape(len(shape), -1)))
        ensemble = Ensemble(np.zeros(len(rounds_by_bag) * n_scores), [term_trees])
        tables.append(ensemble.compute_scores(FeatureMatrix(grid, grid)).reshape(*shape, -1, n_scores))
    return tables
