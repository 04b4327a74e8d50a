"""Calibrate an AdaBoost ensemble's probabilities by temperature scaling and shrinkage towards the prior.

A model with few splits per row is calibrated on a sample of its training rows. Any other is calibrated on
rows held out from a *refit*, usually a short one. Logits are first divided by their root mean square on the
training rows. The inverse temperature of such logits, the *normalised factor*, transfers from one fit to
another and changes slowly with the number of rounds, whereas the raw factor does neither.

No temperature reproduces an imbalanced class prior, so uninformative scores would have a higher log-loss
than the prior. `_ClassPrior` shrinks such scores towards it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from stagewise.boosting.distinct_rows import DistinctRows, Sample
from stagewise.boosting.learners.base import Learner
from stagewise.boosting.loop import Callback, TrainingState, run_boosting
from stagewise.boosting.rule import Rule, Task
from stagewise.boosting.temperature import MIN_FACTOR, TemperatureFitter, compute_logit_scale
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.model.ensemble import Ensemble
from stagewise.model.linear import LinearTerm
from stagewise.model.probabilities import Calibration, expand_logits
from stagewise.model.terms import Readout, Term
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats, Ints, Ints32

# Limits on the splits per row for calibrating on training rows. The second is per unit of training loss,
# because slight overfitting has a large relative effect on a loss near zero.
_MAX_SPLITS_PER_ROW = 0.1
_MAX_SPLITS_PER_ROW_AND_LOSS = 0.3
_N_FOLDS = 4
# Folds are refitted until this many rows are held out, in total and outside the majority class.
_MIN_HELD_OUT_ROWS = (100, 50)
_MIN_HELD_OUT_ROWS_WITH_OUTLIERS = (1000, 100)
_MAX_IMBALANCED_ERROR_RATE = 0.1  # the prior's error rate up to which a target counts as imbalanced
_MAX_UNTESTED_ERROR_RATE = 0.025  # up to it, the prior replaces scores that no held-out rows can test
_REFIT_ROUNDS_DIVISOR = 8
_EXTRAPOLATION_DAMPING = 0.9  # the fraction of the normalised factor's growth rate that outlasts the refit
_MAX_EXTRAPOLATION_LOSS_RATIO = 1.1  # above it, the growth rate is measured on all folds
_MAX_SAMPLE_SCORES = 1 << 20  # rows times scores in one sample
_MAX_SHRINKAGE = 0.999  # the scores still rank the rows
_MIN_SHRINKAGE = 0.2  # less would gain under 1/16 of the log-loss that the scores save over the prior
_SIGNIFICANT_GAIN = 0.25  # the fraction of the prior's log-loss that needs no significance test
_HELD_OUT_NOISE = 4.0  # the likelihood-ratio statistic up to which held-out scores count as noise
_TRAINING_NOISE = 15.0  # the same on training rows, plus 1 per split: the first splits gain most by chance
# By link, the total log-loss that one split may add on unseen rows. Real-valued leaves overfit more than
# votes, and a pure leaf of Real AdaBoost adds log-odds of about 36.
_LOSS_PER_SPLIT = {"vote": 2.0, "value": 8.0, "balance": 8.0, "log_odds": 18.0}


def fit_calibration(
    ensemble: Ensemble,
    task: Task,
    make_rule: Callable[[Task], Rule],
    learner: Learner,
    inputs: FeatureMatrix,
    n_threads: int,
) -> Calibration:
    """Calibrate an ``ensemble`` that ``make_rule(task)`` and ``learner`` have just fitted to ``inputs``."""
    if task.n_classes < 2:
        return Calibration(np.array([len(ensemble)]), np.ones(1))
    calibrator = _Calibrator(ensemble, task, inputs, n_threads)
    splits_per_row, link = calibrator.splits_per_row[-1], ensemble.terms[0].link
    if splits_per_row <= _MAX_SPLITS_PER_ROW:
        calibration, loss = calibrator.fit_on_training_rows()
        has_only_stumps = calibrator.n_splits <= len(ensemble.terms)
        is_small = has_only_stumps or splits_per_row <= _MAX_SPLITS_PER_ROW_AND_LOSS * loss
        if is_small and loss + _LOSS_PER_SPLIT[link] * splits_per_row <= calibrator.prior.entropy:
            return calibration
    return calibrator.fit_on_held_out_rows(make_rule, learner) or calibrator.fit_on_training_rows()[0]


class _Calibrator:
    """Fits a factor and a shrinkage at each of several *stages*, which are numbers of rounds.

    Attributes
    ----------
    prior : _ClassPrior
    n_splits : float
        The number of splits in the ensemble.
    splits_per_row : array of shape (n_rounds,)
        The cumulative number of splits over the effective number of rows, capped at 1.
    """

    def __init__(self, ensemble: Ensemble, task: Task, inputs: FeatureMatrix, n_threads: int) -> None:
        self._ensemble, self._task, self._inputs = ensemble, task, inputs
        # Each distinct set of labels in a multilabel target is one stratum.
        strata = task.y if task.y.ndim == 1 else np.unique(task.y, axis=0, return_inverse=True)[1]
        strata = strata.astype(np.int32, copy=False).ravel()
        self._rows = DistinctRows(inputs.matrix, strata, task.weights, task.team, n_threads)
        self.prior = _ClassPrior(task, self._rows.effective_size)
        split_counts = np.cumsum([sum(map(_count_splits, terms)) for terms in ensemble.rounds])
        self.n_splits = split_counts[-1]
        self.splits_per_row = np.minimum(split_counts / self._rows.effective_size, 1)

    def fit_on_training_rows(self) -> tuple[Calibration, float]:
        """Return the calibration from a sample of the training rows, and the last stage's loss on it."""
        task, size, stages = self._task, self._rows.effective_size, _select_stages(len(self._ensemble), 3)
        sample = self._draw_sample(int(np.clip(size / 32, 1024, 16384)))
        fitter = self.prior.create_fitter(task.y[sample.rows], sample.weights, sample.effective_size)
        factors, shrinkage = [], []
        for stage, (logits, scale) in zip(stages, self._iterate_logits(sample, stages), strict=True):
            factor, loss = fitter.fit_factor(logits / scale)
            # A split gains about half a unit of log-likelihood on pure noise, so that much is discounted.
            optimism, gain = self.splits_per_row[stage - 1] / 2, max(math.log(task.n_classes) - loss, 1e-6)
            factors.append(max(factor * gain / (gain + optimism), MIN_FACTOR) / scale)
            noise = optimism + _TRAINING_NOISE / (2 * size)
            shrinkage.append(self.prior.fit_shrinkage(fitter, logits * factors[-1], loss + optimism, noise))
        return self.prior.create_calibration(stages, np.array(factors), shrinkage), loss

    def fit_on_held_out_rows(self, make_rule: Callable[[Task], Rule], learner: Learner) -> Calibration | None:
        """Return the calibration from refits, or None if no fold can be held out or no refit succeeds.

        One fold usually suffices. But the normalised factor's growth rate varies from one refit to the next,
        however many rows are held out, so all folds are used if the log-loss is sensitive to that growth.
        """
        terms, stages = self._ensemble.terms, _select_stages(len(self._ensemble), 2)
        # In shallow trees or on a rare class, pure leaves give outlying scores. Few held-out rows may all
        # miss a wrong leaf, and a short refit has too few such leaves to resemble the ensemble.
        is_shallow = self.splits_per_row[-1] <= 2 * _MAX_SPLITS_PER_ROW
        is_imbalanced = self.prior.error_rate <= _MAX_IMBALANCED_ERROR_RATE
        has_outliers = (is_shallow or is_imbalanced) and any(map(_has_pure_leaf, terms))
        min_rows, min_minority_rows = _MIN_HELD_OUT_ROWS_WITH_OUTLIERS if has_outliers else _MIN_HELD_OUT_ROWS
        min_size = max(min_rows, min_minority_rows / self.prior.error_rate)
        refits, remaining_refits = [], self._iterate_refits(make_rule, learner, stages, has_outliers)
        for refit in remaining_refits:
            refits.append(refit)
            if sum(refit.held_out.effective_size for refit in refits) >= min_size:
                break
        if not refits:
            return None
        factors, shrinkage, loss_ratio = self._fit_to_refits(refits, stages)
        if loss_ratio > _MAX_EXTRAPOLATION_LOSS_RATIO and (more_refits := list(remaining_refits)):
            factors, shrinkage, _ = self._fit_to_refits(refits + more_refits, stages)
        scales = [scale for _, scale in self._iterate_logits(self._draw_sample(512), stages)]
        return self.prior.create_calibration(stages, factors / scales, shrinkage)

    def _fit_to_refits(self, refits: list[_LogitRecorder], stages: Ints) -> tuple[Floats, list[float], float]:
        """Return the normalised factor and the shrinkage at all ``stages``, and the extrapolation's risk.

        The risk is the ratio by which the last extrapolated factor would raise the held-out log-loss if the
        best factor did not grow after the refits' last stage.
        """
        task, samples = self._task, [refit.held_out for refit in refits]
        size = sum(sample.effective_size for sample in samples)
        y = np.concatenate([task.y[sample.rows] for sample in samples])
        weights = np.concatenate([sample.weights * sample.effective_size / size for sample in samples])
        fitter, factors, shrinkage = self.prior.create_fitter(y, weights, size), [], []
        # With one class only, the held-out rows cannot show whether the scores discriminate.
        min_class = task.team.total(y.min(initial=task.n_classes), min)
        is_testable = min_class < task.team.total(y.max(initial=0), max)
        untested = _MAX_SHRINKAGE if self.prior.error_rate <= _MAX_UNTESTED_ERROR_RATE else 0.0
        noise = _HELD_OUT_NOISE / (2 * size * math.prod(y.shape[1:]))
        for logits in map(np.vstack, zip(*(refit.get_staged_logits() for refit in refits), strict=True)):
            factor, loss = fitter.fit_factor(logits)
            factors.append(factor)
            shrinkage.append(
                self.prior.fit_shrinkage(fitter, logits * factor, loss, noise) if is_testable else untested
            )
        shrinkage += shrinkage[-1:] * (len(stages) - len(shrinkage))
        extrapolated = _extrapolate_factors(factors, stages)
        return extrapolated, shrinkage, fitter.compute_loss(logits, extrapolated[-1]) / loss

    def _iterate_refits(
        self, make_rule: Callable[[Task], Rule], learner: Learner, stages: Ints, has_outliers: bool
    ) -> Iterator[_LogitRecorder]:
        """For each fold in turn, refit the first few ``stages`` without it, and yield its logits.

        Built-in trees refit all ``stages`` if ``has_outliers`` is true.
        """
        task, rows = self._task, self._rows
        if task.y.ndim == 2:
            # A class that lies in one fold is never held out, but a label set may be: often each is unique.
            rows = DistinctRows(self._inputs.matrix, np.zeros(len(task.y), np.int32), task.weights, task.team)
        folds = rows.assign_folds(_N_FOLDS)
        # A scikit-learn weak learner is slow, and its users compare with a fit that calibrates nothing.
        is_tree = isinstance(self._ensemble.terms[0].member, FittedTree)
        max_refits, min_rounds = (_N_FOLDS, 8) if is_tree else (1, 4)
        if not (is_tree and has_outliers):
            n_rounds = max(stages[-1] // _REFIT_ROUNDS_DIVISOR, min_rounds)
            stages = stages[: np.searchsorted(stages, n_rounds) + 1]
        counts = task.team.total(np.bincount(folds + 1, self._rows.weights > 0, _N_FOLDS + 1))
        for fold in np.flatnonzero((counts[1:] > 0) & (counts[1:] < counts.sum()))[:max_refits]:
            is_held_out = folds == fold
            weights = task.weights * ~is_held_out
            rule = make_rule(replace(task, weights=weights, random=np.random.RandomState(0)))
            held_out, training = self._draw_sample(8192, is_held_out), self._draw_sample(512, ~is_held_out)
            recorder = _LogitRecorder(rule, held_out, training, stages)
            try:
                state = run_boosting(rule, learner, self._inputs, int(stages[-1]), [recorder])
            except ValueError:  # a scikit-learn weak learner may require more rows than remain
                continue
            if state.rounds:
                yield recorder

    def _draw_sample(self, n_rows: int, mask: NDArray[np.bool_] | None = None) -> Sample:
        """Sample about ``n_rows`` rows, or fewer if there are so many classes that memory limits them."""
        return self._rows.draw_sample(min(n_rows, max(_MAX_SAMPLE_SCORES // self._task.n_scores, 64)), mask)

    def _iterate_logits(self, sample: Sample, stages: Ints) -> Iterator[tuple[Floats, float]]:
        """Yield the ensemble's logits for ``sample``, and their root mean square, at each of ``stages``."""
        for scores in self._ensemble.iterate_staged_scores(self._inputs.take(sample.rows), 1, stages):
            logits = expand_logits(scores, self._task.n_classes)
            yield logits, compute_logit_scale(logits, sample.weights, self._task.team)


def _count_splits(term: Term) -> float:
    """Return the number of splits or coefficients in a term; infinity for an estimator of unknown size."""
    if isinstance(term.member, FittedTree):
        return len(term.member.nodes) // 2
    if isinstance(term.member, LinearTerm):
        return 1
    if hasattr(term.member.estimator, "get_n_leaves"):
        return term.member.estimator.get_n_leaves() - 1
    # The coefficients of a linear model, or the means and variances of Gaussian naive Bayes.
    attributes = vars(term.member.estimator)
    arrays = [attributes[name] for name in ("coef_", "theta_", "var_") if name in attributes]
    return sum(math.prod(np.shape(array)) for array in arrays) or math.inf


def _has_pure_leaf(term: Term) -> bool:
    """Return whether a term may add the log-odds of a probability near machine epsilon."""
    if term.link != "log_odds":
        return False
    return not isinstance(term.member, FittedTree) or bool(term.member.values.min() < 1e-9)


def _select_stages(n_rounds: int, ratio: int) -> Ints:
    """Return numbers of rounds from 1 to ``n_rounds``, each about ``ratio`` times the previous one."""
    n_stages = math.ceil(math.log(n_rounds, ratio)) + 1
    return np.array(sorted({math.ceil(n_rounds / ratio**power) for power in range(n_stages)}))


def _extrapolate_factors(factors: list[float], stages: Ints) -> Floats:
    """Extend the first stages' ``factors`` to all ``stages``, by a damped, non-decreasing power law."""
    last = len(factors) - 1
    if last + 1 == len(stages):
        return np.array(factors)
    power = math.log(factors[last] / factors[last - 2]) / math.log(stages[last] / stages[last - 2])
    # The growth levels off with the distance from the last measured stage, hence the second logarithm.
    distance = np.log1p(np.log(stages[last + 1 :] / stages[last]))
    growth = np.exp(_EXTRAPOLATION_DAMPING * np.clip(power, 0, 0.5) * distance)
    return np.append(factors, factors[last] * growth)


class _LogitRecorder(Callback):
    """Records the normalised logits of the ``held_out`` rows at the given ``stages`` of a refit.

    Held-out rows stay in the refit with zero weight, so their leaves are known without a second prediction.
    The ``training`` sample gives the scale that normalises the logits.
    """

    def __init__(self, rule: Rule, held_out: Sample, training: Sample, stages: Ints) -> None:
        self.held_out, self._training = held_out, training
        self._task, self._stages = rule.task, stages.tolist()
        self._rows = np.concatenate([held_out.rows, training.rows])
        self._scores = np.tile(rule.baseline, (len(self._rows), 1))
        self._staged_logits: list[Floats] = []

    def after_term(self, term: Term, readout: Readout) -> None:
        term.add_to(self._scores, Readout(readout.cells[self._rows], readout.table))

    def after_round(self, state: TrainingState) -> None:
        if len(state.rounds) in self._stages:
            self._staged_logits.append(self._compute_logits())

    def get_staged_logits(self) -> list[Floats]:
        """Return each stage's logits. If the refit stopped early, its final logits fill the later stages."""
        return self._staged_logits + [self._compute_logits()] * (len(self._stages) - len(self._staged_logits))

    def _compute_logits(self) -> Floats:
        parts = np.split(self._scores, [len(self.held_out.rows)])
        held_out, training = (expand_logits(scores, self._task.n_classes) for scores in parts)
        return held_out / compute_logit_scale(training, self._training.weights, self._task.team)


class _ClassPrior:
    """The weighted class frequencies of a task that has ``effective_size`` rows.

    Attributes
    ----------
    entropy, error_rate : float
        The log-loss and the error rate of the best constant prediction, averaged over the labels.
    """

    def __init__(self, task: Task, effective_size: float) -> None:
        self._parallel, self._n_classes = task.team, task.n_classes
        labels = task.y.reshape(len(task.y), -1).T  # one row for each label of a multilabel target
        totals = np.array([self._sum_by_class(label, task.weights) for label in labels])
        self._frequencies = totals / totals.sum(axis=1, keepdims=True)
        self.entropy = float(entr(self._frequencies).sum(axis=1).mean())
        self.error_rate = max(1 - float(self._frequencies.max(axis=1).mean()), 1e-9)
        smoothed = self._frequencies + 0.5 / effective_size
        self._logits = np.log(smoothed / smoothed.sum(axis=1, keepdims=True))
        # A G-test. Classes that are balanced up to sampling error get no offset, so that the most probable
        # class stays the predicted one.
        divergence = np.sum(np.exp(self._logits) * (self._logits + math.log(task.n_classes)))
        if 2 * effective_size * divergence < 2 * len(labels) * (task.n_classes - 1) + 4:
            self._logits[:] = 0.0

    def _sum_by_class(self, y: Ints32, weights: Floats) -> Floats:
        return self._parallel.total(np.bincount(y, weights, self._n_classes))

    def create_fitter(self, y: Ints32, weights: Floats, effective_size: float) -> TemperatureFitter:
        """Return a fitter for a sample, reweighted to the prior so that it cannot learn sampling error."""
        if y.ndim == 1:
            weights = weights / self._sum_by_class(y, weights)[y] * self._frequencies[0, y]
        return TemperatureFitter(y, weights, effective_size, self._parallel)

    def fit_shrinkage(self, fitter: TemperatureFitter, logits: Floats, loss: float, noise: float) -> float:
        """Return the prior's weight in its mixture with the tempered ``logits``, whose log-loss is ``loss``.

        The log-loss is convex in that weight, so any value between the best one and 1 is at least as good
        as the prior. The logits' weight is reduced by the positive-part James-Stein factor
        ``1 - noise / gain``, where ``noise`` is the log-loss gain that is attributed to chance.
        """
        prior_loss = fitter.compute_constant_loss(self._logits)
        if loss <= (1 - _SIGNIFICANT_GAIN) * prior_loss:
            return 0.0
        prior_logits = np.tile(self._logits, (len(logits) // len(self._logits), 1))
        weight, mixed_loss = fitter.fit_factor(logits - prior_logits, self._logits)
        shrinkage = 1 - weight * (1 - noise / max(prior_loss - mixed_loss, noise, 1e-300))
        return 0.0 if shrinkage < _MIN_SHRINKAGE else min(shrinkage, _MAX_SHRINKAGE)

    def create_calibration(self, stages: Ints, factors: Floats, shrinkage: list[float]) -> Calibration:
        """Return the calibration, which holds the prior only if a stage is shrunk towards it."""
        if not any(shrinkage):
            return Calibration(stages, factors)
        scores = np.diff(self._logits)[:, 0] if self._n_classes == 2 else self._logits[0]
        return Calibration(stages, factors, np.array(shrinkage), scores)
