"""Forward stagewise additive modelling: the one boosting loop, which every algorithm runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stagewise.boosting.learners.base import Learner
from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import Degenerate, Rule
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.schema import Schema
from stagewise.model.terms import Readout, Term, predict_leaves
from stagewise.runtime.span import Floats

_MAX_SEED = 2**31 - 1
_SEED_BATCH_SIZE = 64  # one call to the generator takes a tenth of a round on a small table


@dataclass
class TrainingState:
    """The rounds fitted so far.

    Attributes
    ----------
    rounds : list of lists of Term
    records : list of dicts
        Each round's entries for ``history_``.
    stop_reason : str or Degenerate
        Why the loop ended.
    """

    rounds: list[list[Term]] = field(default_factory=list)
    records: list[dict[str, float]] = field(default_factory=list)
    stop_reason: str | Degenerate = ""

    def copy(self) -> TrainingState:
        """Return a state with the same rounds, to which rounds can be appended independently."""
        return TrainingState(list(self.rounds), list(self.records))


class Callback:
    """Observes the boosting loop. It may add entries to the history, and may stop the loop."""

    def before_training(self, schema: Schema, baseline: Floats) -> None:
        """Receive the model's schema, with any derived features, and its scores before the first round."""

    def before_round(self, state: TrainingState) -> None:
        """Receive the state before a round, which may then fail without a call to `after_round`."""

    def after_term(self, term: Term, readout: Readout) -> None:
        """Receive a new term, and its weak learner's predictions for the training rows."""

    def after_round(self, state: TrainingState) -> str | None:
        """Receive the state after a round. Return a reason to stop, or None to continue."""
        return None


def run_boosting(
    rule: Rule,
    learner: Learner,
    inputs: FeatureMatrix,
    n_rounds: int,
    callbacks: Sequence[Callback] = (),
    checkpoint: TrainingState | None = None,
) -> TrainingState:
    """Run up to ``n_rounds`` rounds of the algorithm ``rule`` with the weak ``learner``.

    The rounds of a ``checkpoint`` are replayed on ``inputs`` instead of fitted, and consume the same random
    numbers. So a warm start equals one long fit, and a model need keep nothing about its training rows.
    """
    state, checkpoint = TrainingState(), checkpoint or TrainingState()
    for round_index, seeds in enumerate(_draw_seeds(rule, learner.n_seeds, n_rounds)):
        for callback in callbacks:
            callback.before_round(state)
        is_replayed, terms = round_index < len(checkpoint.rounds), []
        learner.begin_round(problems := rule.pose())
        for output_index, problem in enumerate(problems):
            if is_replayed:
                term = checkpoint.rounds[round_index][output_index]
                readout = predict_leaves(term.member, inputs)
            else:
                try:
                    term, readout = _fit_term(rule, learner, problem, seeds)
                except Degenerate as error:
                    state.stop_reason = error.with_traceback(None)
                    return state
            rule.update(problem, term, readout)
            for callback in callbacks:
                callback.after_term(term, readout)
            terms.append(term)
        state.rounds.append(terms)
        state.records.append(dict(checkpoint.records[round_index] if is_replayed else rule.record))
        stop_reason = rule.finished
        for callback in callbacks:
            callback_reason = callback.after_round(state)
            stop_reason = stop_reason or callback_reason
        if stop_reason and round_index + 1 >= len(checkpoint.rounds):
            state.stop_reason = stop_reason
            return state
    state.stop_reason = f"all {n_rounds} rounds were run"
    return state


def _draw_seeds(rule: Rule, n_seeds: int, n_rounds: int) -> Iterator[list[int]]:
    """Yield each round's ``n_seeds`` seeds. They are drawn in batches unless the algorithm also draws."""
    random = rule.task.random
    if rule.uses_random:
        for _ in range(n_rounds):
            yield [random.randint(_MAX_SEED) for _ in range(n_seeds)]
        return
    for first in range(0, n_rounds, _SEED_BATCH_SIZE):
        yield from random.randint(_MAX_SEED, size=(min(_SEED_BATCH_SIZE, n_rounds - first), n_seeds)).tolist()


def _fit_term(rule: Rule, learner: Learner, problem: Problem, seeds: list[int]) -> tuple[Term, Readout]:
    """Return the term of the first fitted weak learner that ``rule`` accepts, with its predictions."""
    for member, readout in learner.fit_candidates(problem, seeds):
        try:
            term = rule.step(problem, member, readout)
        except Degenerate as error:
            last_error = error.with_traceback(None)
        else:
            break
    else:
        term = rule.give_up(problem, member, last_error)
    term.learner = learner.selected_index
    return term, readout
