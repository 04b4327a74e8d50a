"""Fit an `IntervalModel` to a regressor's residuals on its validation rows."""

import math
from typing import Any

import numpy as np

from stagewise.auto.folds import Fold, FoldTrainer, make_folds
from stagewise.boosting.algorithms.newton import NewtonBoosting
from stagewise.boosting.callbacks import TimeLimit
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.tree import Tree
from stagewise.boosting.problem import Penalty
from stagewise.boosting.rule import Task
from stagewise.boosting.trainer import FitConfig
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.splits import Split
from stagewise.distributed.communicator import ParallelContext
from stagewise.model.ensemble import Ensemble
from stagewise.model.intervals import IntervalModel
from stagewise.objectives.losses import PoissonLoss
from stagewise.runtime.span import Floats

_MAX_KNOTS, _MIN_KNOT_ROWS = 10, 100
_MIN_RELATIVE_SCALE = 0.02
_MIN_SCALE_MODEL_ROWS, _N_FOLDS, _ROUND_COUNTS = 300, 3, (5, 10, 20, 40, 80)


def fit_interval_model(folds: list[Any], predictions: Floats) -> IntervalModel:
    """Return the model of the errors of ``predictions``, which are for the validation rows of ``folds``."""
    rows = [fold.validation for fold in folds]
    residuals = np.concatenate([part.y for part in rows]) - predictions
    weights = np.concatenate([part.weights for part in rows])
    weights = weights / weights.mean()

    groups = np.array_split(np.argsort(predictions), np.clip(len(weights) // _MIN_KNOT_ROWS, 1, _MAX_KNOTS))
    knots = np.array([np.median(predictions[group]) for group in groups])
    knot_scales = np.array([np.average(np.abs(residuals[group]), weights=weights[group]) for group in groups])
    knots, indices = np.unique(knots, return_inverse=True)  # tied predictions may span several groups
    knot_scales = np.bincount(indices, knot_scales) / np.bincount(indices)
    knot_scales = np.maximum(knot_scales, _MIN_RELATIVE_SCALE * knot_scales.mean() or 1.0)
    errors, log_scale = residuals / np.interp(predictions, knots, knot_scales), None

    matrices = [part.inputs.matrix for part in rows]
    if len(errors) >= _MIN_SCALE_MODEL_ROWS and isinstance(matrices[0], np.ndarray) and errors.any():
        matrix = np.vstack(matrices)
        data = TrainingData(FeatureMatrix(matrix, matrix), folds[0].data.schema, weights, ParallelContext())
        log_scale, log_factors = _fit_log_scale(data, np.abs(errors), weights)
        errors /= np.exp(log_factors)
    order = np.argsort(errors)
    return IntervalModel(knots, knot_scales, log_scale, errors[order], weights[order])


def _fit_log_scale(data: TrainingData, magnitudes: Floats, weights: Floats) -> tuple[Ensemble | None, Floats]:
    """Return a model of the logarithm of the mean of ``magnitudes``, and its out-of-fold scores.

    The folds are consecutive blocks, which keeps most groups and periods apart. The model is None if it does
    not beat a constant.
    """
    task = Task(magnitudes, None, weights, "number", 0.1, np.random.RandomState(0), data.parallel)
    options = {"loss": PoissonLoss(), "penalty": Penalty(l2=30.0, min_weight=30.0)}
    tree, baseline = Tree(3, max_bins=64, max_categories=4), np.zeros(1)
    config = FitConfig(NewtonBoosting, tree, "number", None, _ROUND_COUNTS[-1], 0.1, options, baseline)
    blocks, no_limit = np.arange(len(weights)) * _N_FOLDS // len(weights), TimeLimit(math.inf)
    folds = make_folds(task, data, [Split(blocks != block, blocks == block) for block in range(_N_FOLDS)])
    trainers = [FoldTrainer(config, fold, task, task.random) for fold in folds]

    best_loss, best_round_count, best_scores = weights.sum(), 0, np.zeros(len(weights))
    for round_count in _ROUND_COUNTS:
        for trainer in trainers:
            trainer.train_until(round_count, no_limit)
        scores = np.concatenate([trainer.scores[:, 0] for trainer in trainers])
        if not (loss := weights @ (np.exp(scores) - magnitudes * scores)) < best_loss:
            break
        best_loss, best_round_count, best_scores = loss, round_count, scores
    final = FoldTrainer(config, Fold(weights, data), task, task.random)
    final.train_until(best_round_count, no_limit)
    return Ensemble(baseline, final.rounds) if final.rounds else None, best_scores
