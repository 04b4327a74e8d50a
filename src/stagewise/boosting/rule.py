"""The interface between the boosting loop and a boosting algorithm."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from stagewise.boosting.problem import Problem
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.terms import FittedEstimator, OutputType, Readout, Term
from stagewise.runtime.span import Floats, Ints

EPSILON = float(np.finfo(np.float64).eps)
PERFECT_FIT_REASON = "a weak learner fitted the training rows perfectly"


@dataclass(frozen=True)
class Task:
    """The training context of a boosting algorithm: targets, sample weights, settings and parallelism.

    Attributes
    ----------
    y : array of shape (n_rows,) or (n_rows, n_labels)
        Class indices (int32) in classification, and target values in regression. A multilabel target has
        a column of 0 and 1 for each of the ``classes``.
    classes : array or None
        The class labels, or None in regression.
    weights : array of shape (n_rows,)
        The sample weights. A row of zero weight is held out, so its weight must stay zero.
    answer : str
        The output type of the weak learner, which is one of `Rule.answers`.
    learning_rate : float
        The factor that the algorithm should apply to each estimator's weight.
    random : numpy.random.RandomState
        The random number generator of the fit.
    team : object
        The threads and the communicator. Pass every sum over rows through ``team.total(value)``, an
        all-reduce, because in distributed training other workers hold some of the rows.
    row_numbers : array of shape (n_rows,) or None
        Global indices of this worker's rows, or None outside distributed training.
    offsets : array of shape (n_rows, n_scores) or None
        What is added to the raw scores. Only gradient boosting is given any.
    """

    y: Any
    classes: Any
    weights: Floats
    answer: OutputType
    learning_rate: float
    random: np.random.RandomState
    team: ParallelContext
    row_numbers: Ints | None = None
    offsets: Floats | None = None

    @property
    def n_classes(self) -> int:
        """The number of classes: 0 in regression, and 2 for a multilabel target."""
        return 0 if self.classes is None else 2 if self.y.ndim == 2 else len(self.classes)

    def first_shares(self) -> Floats:
        """Return the initial boosting weights: a copy of ``weights``, normalised to sum to 1.

        Positive weights are raised to at least machine epsilon, so that reweighting can increase them.
        """
        normalized = self.weights / self.team.total(self.weights.sum())
        return np.maximum(normalized, EPSILON, out=normalized, where=self.weights > 0)

    @property
    def n_scores(self) -> int:
        """The number of raw scores per row: one per class or label, but 1 for two classes or regression."""
        return self.y.shape[1] if self.y.ndim == 2 else self.n_classes if self.n_classes > 2 else 1


class Degenerate(Exception):  # noqa: N818
    """Raised by `Rule.step` to reject a fitted weak learner, such as one that is no better than chance.

    Training stops without that estimator, and issues a warning made of ``reason`` and ``advice``.
    """

    def __init__(self, reason: str, advice: str = "A deeper or less constrained learner may help.") -> None:
        super().__init__(reason)
        self.advice = advice


class Rule(ABC):
    """The base class of boosting algorithms.

    In each round, `pose` returns the targets and weights to fit. For each `Problem`, the loop fits a weak
    learner (the ``member``), calls `step` to weight it, and calls `update` to apply the resulting `Term`.

    Attributes
    ----------
    name : str
        The algorithm's name in messages.
    answers : tuple of str
        The supported output types of the weak learner, in order of preference: ``"class"``,
        ``"probabilities"`` or ``"number"`` (a regressor's value).
    task : Task
        The training context.
    baseline : array of shape (n_scores,)
        The raw scores before the first round.
    record : dict
        The latest round's entries for ``history_``.
    finished : str, Degenerate or None
        The reason to stop after this round, if any. Set it in `update`, so that a warm start sets it too.
    """

    name: ClassVar[str]
    answers: ClassVar[tuple[OutputType, ...]]
    median: ClassVar[bool] = False  # whether the ensemble predicts a weighted median instead of a sum
    uses_random = True  # if false, the loop may draw many rounds' seeds from `task.random` at once

    def __init__(self, task: Task) -> None:
        self.task = task
        self.baseline = np.zeros(task.n_scores)
        self.record: dict[str, float] = {}
        self.finished: str | Degenerate | None = None

    def start_from(self, baseline: Floats) -> None:
        """Set the raw scores before the first round to ``baseline``, shape (n_scores,)."""
        self.baseline = baseline

    @abstractmethod
    def pose(self) -> list[Problem]:
        """Return this round's targets and weights: one `Problem`, or an independent one for each score."""

    @abstractmethod
    def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
        """Return the fitted weak learner ``member`` with its estimator weight, or raise `Degenerate`.

        ``readout`` holds its predictions for the training rows.
        """

    def give_up(self, problem: Problem, member: FittedEstimator, refusal: Degenerate) -> Term:
        """Called if `step` rejects every candidate. Raise ``refusal``, or return a term of weight 0."""
        raise refusal

    @abstractmethod
    def update(self, problem: Problem, term: Term, readout: Readout) -> None:
        """Apply ``term`` to the row weights or scores. A warm start replays terms here, without `step`."""
