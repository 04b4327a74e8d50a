"""The built-in callbacks of the boosting loop: early stopping, target accuracy, time limit and progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.boosting.loop import Callback, TrainingState
from stagewise.boosting.rule import Rule, Task
from stagewise.boosting.validation_loss import CalibratedLoss
from stagewise.data.labeled_data import LabeledData
from stagewise.model.ensemble import compute_weighted_median
from stagewise.model.probabilities import predict_class_indices
from stagewise.model.terms import Readout, Term, predict_leaves
from stagewise.objectives.metrics import Predictions, compute_accuracy
from stagewise.runtime.compiler import get_working_time
from stagewise.runtime.span import Floats


def _compute_accuracy(scores: Floats, y: NDArray[Any], weights: Floats | None, task: Task) -> float:
    """Return the accuracy of the classes that the raw ``scores`` select, over all workers of ``task``."""
    predicted = predict_class_indices(scores, task.n_classes)
    return compute_accuracy(Predictions(y, predicted, weights, parallel=task.team))


class EarlyStopping(Callback):
    """Records the validation loss after each round, and stops when it no longer improves.

    Parameters
    ----------
    compute_loss : callable
        Takes the raw scores of ``validation_data``, shape (n_rows, n_scores).
    n_iter_no_change : int or None
        The number of rounds without improvement after which to stop. None only records.
    min_round_count : int
        A lower limit on ``best_round_count``: the rounds that a warm start continues.
    compute_score : callable, optional
        Takes the state and the same raw scores. If given, its highest value decides instead of the loss.

    Attributes
    ----------
    best_round_count : int
        The number of rounds with the best validation loss or score.
    has_stopped : bool
        Whether this callback asked to stop after the latest round.
    """

    def __init__(
        self,
        rule: Rule,
        validation_data: LabeledData,
        compute_loss: Callable[[Floats], float],
        n_iter_no_change: int | None,
        min_round_count: int = 0,
        compute_score: Callable[[TrainingState, Floats], float] | None = None,
    ) -> None:
        self._rule, self._data, self._compute_loss = rule, validation_data, compute_loss
        self._n_iter_no_change, self._min_round_count = n_iter_no_change, min_round_count
        self._scores = np.tile(rule.baseline, (len(validation_data.y), 1))
        if validation_data.offsets is not None:
            self._scores += validation_data.offsets
        self._predictions: list[Floats] = []  # of each term, if the ensemble takes their median
        self._votes: list[float] = []
        self._best_loss, self.best_round_count, self.has_stopped = np.inf, 1, False
        self._compute_score, self._best_score = compute_score, -np.inf

    def after_term(self, term: Term, readout: Readout) -> None:
        predictions = predict_leaves(term.member, self._data.inputs)
        if not self._rule.median:
            term.add_to(self._scores, predictions)
            return
        self._predictions.append(predictions.table[predictions.cells, 0])
        self._votes.append(term.step)
        self._scores[:, 0] = compute_weighted_median(
            np.column_stack(self._predictions), np.array(self._votes)
        )

    def after_round(self, state: TrainingState) -> str | None:
        record, task, data = state.records[-1], self._rule.task, self._data
        record["validation_loss"] = loss = self._compute_loss(self._scores)
        if task.n_classes:
            record["validation_error"] = 1 - _compute_accuracy(self._scores, data.y, data.weights, task)
        if self._compute_score is not None:
            record["validation_score"] = self._compute_score(state, self._scores)
        if isinstance(self._compute_loss, CalibratedLoss) and self._compute_loss.is_warming_up:
            self._best_loss, self._best_score, self.best_round_count = np.inf, -np.inf, len(state.rounds)
        elif self._has_improved(record) or len(state.rounds) <= self._min_round_count:
            self._best_loss, self.best_round_count = loss, len(state.rounds)
            self._best_score = np.fmax(record.get("validation_score", -np.inf), -np.inf)
        self.has_stopped = len(state.rounds) - self.best_round_count >= (self._n_iter_no_change or np.inf)
        if not self.has_stopped:
            return None
        if self._compute_score is None:
            best, verb = "loss was lowest", "lower"
        elif self._best_score > -np.inf:
            best, verb = "score was highest", "raise"
        else:
            raise ValueError(
                f"scoring gave no finite score in {len(state.rounds)} rounds. The validation rows may "
                "lack a class: raise validation_fraction, or pass X_val and y_val."
            )
        return (
            f"early stopping: the validation {best} at round {self.best_round_count}, "
            f"and {self._n_iter_no_change} more did not {verb} it"
        )

    def _has_improved(self, record: dict[str, float]) -> bool:
        loss, score, n_classes = (
            record["validation_loss"],
            record.get("validation_score"),
            self._rule.task.n_classes,
        )
        # A score of the labels, such as F1, is flat while only one class is predicted. The loss then decides.
        if score is None or (
            score == self._best_score
            and n_classes
            and not np.ptp(predict_class_indices(self._scores, n_classes))
        ):
            return loss < self._best_loss - 1e-9 * abs(loss)
        return score - 1e-9 * abs(score) > self._best_score


class TargetAccuracy(Callback):
    """Stops at the first round whose training accuracy under ``weights`` reaches ``target``."""

    def __init__(self, rule: Rule, weights: Floats | None, target: float) -> None:
        self._task, self._weights, self._target = rule.task, weights, target
        self._scores = np.tile(rule.baseline, (len(rule.task.y), 1))

    def after_term(self, term: Term, readout: Readout) -> None:
        term.add_to(self._scores, readout)

    def after_round(self, state: TrainingState) -> str | None:
        accuracy = _compute_accuracy(self._scores, self._task.y, self._weights, self._task)
        state.records[-1]["train_accuracy"] = accuracy
        if accuracy < self._target - 1e-12:
            return None
        return f"the training accuracy, {accuracy:.4g}, reached target_accuracy={self._target:g}"


class TimeLimit(Callback):
    """Stops after ``seconds``, not counting compilation, or when another thread calls `cancel`."""

    def __init__(self, seconds: float) -> None:
        self._deadline = get_working_time() + seconds

    def cancel(self) -> None:
        """Expire the limit now."""
        self._deadline = -np.inf

    @property
    def has_expired(self) -> bool:
        """Whether the deadline has passed."""
        return get_working_time() > self._deadline

    def after_round(self, state: TrainingState) -> str | None:
        return "the time limit was reached" if self.has_expired else None


class ProgressBar(Callback):
    """Calls ``advance`` after each round."""

    def __init__(self, advance: Callable[[], Any]) -> None:
        self.advance = advance

    def after_round(self, state: TrainingState) -> None:
        self.advance()


@contextmanager
def show_progress_bar(title: str, n_steps: int) -> Iterator[ProgressBar]:
    """Draw a progress bar of ``n_steps`` steps on standard error, for the duration of the block."""
    from rich import console, progress

    columns = (
        *progress.Progress.get_default_columns()[:2],
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task_id = bar.add_task(title, total=n_steps)
        yield ProgressBar(lambda: bar.advance(task_id))
