"""AutoBoost's search: successive elimination of candidates on validation rows, then a refit to all rows.

The candidates advance in stages, each by the same fraction of its rounds. One stops early when its
validation loss no longer improves, and is eliminated when it contributes little to the blend. Only a time
limit reads the clock, so without one the same seed gives the same model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.auto.blend import Blend, BlendComponent, fit_blend
from stagewise.auto.candidates import Candidate, constrain_candidates, list_candidates
from stagewise.auto.folds import Fold, FoldRunner, FoldTrainer
from stagewise.boosting.algorithms.samme import DiscreteAdaBoost
from stagewise.boosting.callbacks import TimeLimit
from stagewise.boosting.rule import Task
from stagewise.boosting.trainer import FitConfig, create_validation_loss
from stagewise.runtime.span import Floats, Ints

_STAGE_FRACTIONS = np.geomspace(0.01, 1, 19)  # of a candidate's maximum number of rounds
N_PROGRESS_STEPS = len(_STAGE_FRACTIONS) + 1
_MAX_STAGES_WITHOUT_IMPROVEMENT = 3
_MIN_RELATIVE_IMPROVEMENT = 1e-3
_FIRST_ELIMINATION_STAGE = 8
_MIN_CONTRIBUTION = 0.07
_MAX_REFIT_ROWS = 400_000  # past this, the validation rows are too small a fraction to refit for
_MAX_MODEL_BYTES = 100e6  # of one fit's trees


@dataclass
class _Trial:
    """A candidate's trainer on each fold, with the loss, round count and scores of its best stage."""

    candidate: Candidate
    trainers: list[FoldTrainer]
    compute_loss: Callable[[Floats], float]
    loss: float = math.inf
    n_rounds: int = 0
    scores: Any = None
    n_stages_without_improvement: int = 0
    n_stages_unused: int = 0

    @property
    def is_active(self) -> bool:
        """Whether further rounds are to be trained."""
        is_small = all(trainer.n_bytes < _MAX_MODEL_BYTES for trainer in self.trainers)
        return is_small and self.n_stages_without_improvement < _MAX_STAGES_WITHOUT_IMPROVEMENT

    def evaluate_stage(self, n_rounds: int, baseline: Floats) -> None:
        """Compute the validation loss after ``n_rounds``, and keep the stage if it is the best so far."""
        scores = np.vstack([trainer.scores for trainer in self.trainers])
        loss = self.compute_loss(scores + baseline)
        has_improved = loss < self.loss * (1 - _MIN_RELATIVE_IMPROVEMENT)
        self.n_stages_without_improvement = 0 if has_improved else self.n_stages_without_improvement + 1
        if loss < self.loss:
            self.loss, self.n_rounds, self.scores = loss, n_rounds, scores


class SearchResult(NamedTuple):
    """The blend, its validation scores and loss, and whether the time limit ended the search."""

    baseline: Floats
    components: list[BlendComponent]
    validation_scores: Floats
    loss: float
    timed_out: bool


class Search:
    """One search over the candidates for ``task``. The last of ``folds`` has all rows, for the refit."""

    def __init__(
        self, task: Task, folds: list[Any], runner: FoldRunner, time_limit: TimeLimit, monotone: Ints | None
    ) -> None:
        self._task, self._runner, self._baseline, self._time_limit = task, runner, runner.baseline, time_limit
        *self._folds, self._refit_fold = folds
        self._y = np.concatenate([fold.validation.y for fold in self._folds])
        self._weights = np.concatenate([fold.validation.weights for fold in self._folds])
        n_features = self._refit_fold.data.schema.n_encoded_features
        self._candidates = constrain_candidates(
            list_candidates(len(task.y), n_features, task.classes), monotone
        )

    def run(self, always_refit: bool, on_progress: Callable[[], Any]) -> SearchResult:
        """Return the best blend. ``on_progress`` is called up to `N_PROGRESS_STEPS` times.

        ``always_refit`` is for folds whose fits cannot replace a fit to all rows, however large the table.
        """
        trials = [
            _Trial(
                candidate,
                [self._create_trainer(candidate.config, fold) for fold in self._folds],
                create_validation_loss(self._y, self._weights, self._task),
            )
            for candidate in self._candidates
        ]
        # The first round ignores the time limit, so that there is always a model.
        trials[0].trainers[0].train_until(1, TimeLimit(math.inf))
        trials = self._eliminate_trials(trials, on_progress)
        contributions = self._fit_blend(trials).contributions
        threshold = min(_MIN_CONTRIBUTION, contributions.max())
        trials = [trial for trial, value in zip(trials, contributions, strict=True) if value >= threshold]
        blend = self._fit_blend(trials)
        fits = [[trainer.rounds[: trial.n_rounds] for trainer in trial.trainers] for trial in trials]
        if always_refit or len(self._task.y) < _MAX_REFIT_ROWS:
            jobs = list(map(self._plan_refit, trials))
            self._runner.run_jobs(jobs, self._time_limit)
            for index, (trainer, n_rounds) in enumerate(jobs):
                if len(trainer.rounds) == n_rounds:
                    fits[index] = [trainer.rounds]
        on_progress()
        candidates = [trial.candidate for trial in trials]
        components = list(
            map(BlendComponent, candidates, fits, blend.weights, blend.contributions, strict=True)
        )
        baseline = blend.baseline_factor * self._baseline
        scores = baseline + sum(
            weight * trial.scores for weight, trial in zip(blend.weights, trials, strict=True)
        )
        return SearchResult(baseline, components, scores, blend.loss, self._time_limit.has_expired)

    def _create_trainer(self, config: FitConfig, fold: Fold) -> FoldTrainer:
        fold = self._runner.prepare_fold(config, fold)
        return FoldTrainer(replace(config, baseline=self._baseline), fold, self._task, self._task.random)

    def _eliminate_trials(self, trials: list[_Trial], on_progress: Callable[[], Any]) -> list[_Trial]:
        """Run the stages, and return the trials that remain."""
        for stage, fraction in enumerate(_STAGE_FRACTIONS):
            active = [
                (trial, math.ceil(fraction * trial.candidate.config.n_estimators))
                for trial in trials
                if trial.is_active
            ]
            self._runner.run_jobs(
                [(trainer, n_rounds) for trial, n_rounds in active for trainer in trial.trainers],
                self._time_limit,
            )
            for trial, n_rounds in active:
                trial.evaluate_stage(n_rounds, self._baseline)
                if not trial.is_active or fraction == 1:
                    for trainer in trial.trainers:
                        trainer.release_buffers()
            on_progress()
            if self._time_limit.has_expired:
                return [trial for trial in trials if any(trainer.rounds for trainer in trial.trainers)]
            if stage >= _FIRST_ELIMINATION_STAGE and len(trials) > 1 and active:
                for trial, contribution in zip(trials, self._fit_blend(trials).contributions, strict=True):
                    trial.n_stages_unused = (
                        trial.n_stages_unused + 1 if contribution < _MIN_CONTRIBUTION else 0
                    )
                trials = [trial for trial in trials if trial.n_stages_unused < 2] or trials
        return trials

    def _fit_blend(self, trials: list[_Trial]) -> Blend:
        scores = [trial.scores for trial in trials]
        return fit_blend(scores, self._baseline, self._y, self._weights, self._task.n_classes)

    def _plan_refit(self, trial: _Trial) -> tuple[FoldTrainer, int]:
        """Return a trainer on all rows and its round count. A short fit gets more, smaller steps."""
        config = trial.candidate.config
        factor = (
            1.0
            if config.rule_class is DiscreteAdaBoost
            else min(max(config.n_estimators / trial.n_rounds, 1), 4)
        )
        config = replace(config, learning_rate=config.learning_rate / factor)
        return self._create_trainer(config, self._refit_fold), round(trial.n_rounds * factor)
