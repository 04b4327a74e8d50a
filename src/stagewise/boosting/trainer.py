"""Training from a configuration and validated data. Estimators, AutoBoost and cluster workers all use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stagewise.boosting.algorithms.gradient_base import GradientBoostingBase
from stagewise.boosting.calibration import fit_calibration
from stagewise.boosting.callbacks import EarlyStopping, TargetAccuracy
from stagewise.boosting.category_encoding import CategoryEncoder, split_rows_by_hash
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.learners.factory import (
    as_estimator_list,
    as_tree,
    create_learner,
    is_built_in,
    supports_sample_weight,
)
from stagewise.boosting.learners.sampling import SamplingLearner
from stagewise.boosting.learners.trimming import WeightTrimmer
from stagewise.boosting.loop import Callback, TrainingState, run_boosting
from stagewise.boosting.problem import NO_PENALTY
from stagewise.boosting.rule import Rule, Task
from stagewise.boosting.temperature import create_tempered_loss
from stagewise.boosting.validation_loss import CalibratedLoss
from stagewise.data.labeled_data import LabeledData
from stagewise.data.schema import Schema
from stagewise.distributed.communicator import Communicator, start_parallel_context
from stagewise.model.ensemble import Ensemble
from stagewise.model.probabilities import Calibration
from stagewise.model.terms import OutputType
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats, Ints
from stagewise.runtime.threads import resolve_thread_count

_MIN_VALUES_PER_THREAD = 40_000  # a smaller matrix gains nothing from a second thread


@dataclass(frozen=True)
class FitConfig:
    """The configuration of a fit. In distributed training it is the same on every worker.

    Attributes
    ----------
    rule_class, rule_options
        The algorithm, and the keyword arguments of its constructor.
    weak_learner : estimator or list of estimators
    output_type : str
        The type of weak learner output that the algorithm uses.
    classes : array or None
        The class labels; None for regression.
    n_iter_no_change : int or None
        None turns early stopping off.
    baseline : array of shape (n_scores,) or None
        The scores before the first round. None lets the algorithm choose.

    The other attributes are the estimators' parameters of the same names.
    """

    rule_class: type[Rule]
    weak_learner: Any
    output_type: OutputType
    classes: Any
    n_estimators: int
    learning_rate: float
    rule_options: dict[str, Any] = field(default_factory=dict)
    baseline: Floats | None = None
    n_iter_no_change: int | None = None
    target_accuracy: float | None = None
    weight_trimming: float = 0.0
    trim_by: str = "weight"
    resample: bool | str = False
    is_calibrated: bool = False


class ExecutionContext(NamedTuple):
    """The per-process settings of a fit: threads, callbacks, checkpoint and communicator.

    Attributes
    ----------
    checkpoint : TrainingState or None
        Rounds to replay: those of a warm start, and those fitted before a worker was lost.
    n_warm_start_rounds : int
        How many of those early stopping must keep.
    global_row_indices : array of shape (n_rows,) or None
        The indices of this worker's rows among all rows, in distributed training.
    scorer : callable or None
        Maps the fit so far and the validation rows' raw scores to the score that early stopping maximises.
    """

    n_jobs: int | None
    callbacks: Sequence[Callback] = ()
    checkpoint: TrainingState | None = None
    n_warm_start_rounds: int = 0
    communicator: Communicator | None = None
    global_row_indices: Ints | None = None
    scorer: Callable[[FitResult, Floats], float] | None = None


class FitResult(NamedTuple):
    """A fit's outcome. ``has_no_split`` says that no tree has a split, although the target varies."""

    schema: Schema  # with any derived features
    state: TrainingState
    baseline: Floats
    calibration: Calibration | None
    has_no_split: bool = False
    stopped_early: bool = False


class Trainer:
    """An algorithm and a weak learner, set up on the training rows.

    Parameters
    ----------
    y, weights : arrays of length n_rows
        A row of zero weight is predicted, but not learned from.
    offsets : array of shape (n_rows, n_scores), optional
    """

    def __init__(
        self,
        config: FitConfig,
        data: TrainingData,
        y: Any,
        weights: Floats,
        random: np.random.RandomState,
        offsets: Floats | None = None,
    ) -> None:
        self._config, self._inputs = config, data.inputs
        self.task = Task(
            y,
            config.classes,
            weights,
            config.output_type,
            config.learning_rate,
            random,
            data.parallel,
            data.global_row_indices,
            offsets,
        )
        self.rule = self.create_rule(self.task)
        self.learner = create_learner(config.weak_learner, data, config.output_type)
        if config.weight_trimming or config.resample:
            fraction, is_balanced = config.weight_trimming, config.resample == "balanced"
            trimmer = (
                WeightTrimmer(len(y), fraction, config.trim_by == "rows", data.parallel) if fraction else None
            )
            takes_weights = all(map(supports_sample_weight, as_estimator_list(config.weak_learner)))
            is_bootstrap = not takes_weights if is_balanced else bool(config.resample)
            self.learner = SamplingLearner(
                self.learner, data.parallel, trimmer, y if is_balanced else None, is_bootstrap
            )

    def create_rule(self, task: Task) -> Rule:
        """Return a new instance of the algorithm, in its state before the first round."""
        rule = self._config.rule_class(task, **self._config.rule_options)
        if self._config.baseline is not None:
            rule.start_from(self._config.baseline)
        return rule

    def run_rounds(
        self, n_rounds: int, callbacks: Sequence[Callback], checkpoint: TrainingState | None = None
    ) -> TrainingState:
        """Run up to ``n_rounds`` further rounds, and return those."""
        return run_boosting(self.rule, self.learner, self._inputs, n_rounds, callbacks, checkpoint)


def train_ensemble(
    config: FitConfig,
    schema: Schema,
    data: LabeledData,
    validation_data: LabeledData | None,
    random: np.random.RandomState,
    context: ExecutionContext,
) -> FitResult:
    """Run a complete fit on this process's rows: boosting, early stopping and calibration."""
    n_threads = resolve_thread_count(context.n_jobs)
    has_trees = any(map(as_tree, as_estimator_list(config.weak_learner)))
    max_threads = 1 + has_trees * len(data.y) * schema.n_features // _MIN_VALUES_PER_THREAD
    with start_parallel_context(min(n_threads, max_threads), context.communicator) as parallel:
        training_data = TrainingData(data.inputs, schema, data.weights, parallel, context.global_row_indices)
        reads_matrix = schema.derived is not None or any(
            map(is_built_in, as_estimator_list(config.weak_learner))
        )
        if schema.high_cardinality_columns and reads_matrix:
            training_data = _encode_categories(config, training_data, data, random)
            if validation_data is not None:
                inputs = validation_data.inputs.append_derived(training_data.schema)
                validation_data = replace(validation_data, inputs=inputs)
        trainer = Trainer(config, training_data, data.y, data.all_weights, random, data.offsets)
        rule, callbacks = trainer.rule, list[Callback]()
        if config.target_accuracy is not None:
            callbacks.append(TargetAccuracy(rule, data.weights, config.target_accuracy))
        if validation_data is not None:
            early_stopping = _create_early_stopping(
                config, rule, training_data.schema, validation_data, context
            )
            callbacks.append(early_stopping)

        for callback in context.callbacks:
            callback.before_training(training_data.schema, rule.baseline)
        state = trainer.run_rounds(config.n_estimators, [*callbacks, *context.callbacks], context.checkpoint)
        if config.n_iter_no_change and (best := early_stopping.best_round_count) < len(state.rounds):
            del state.rounds[best:], state.records[best:]
            if not early_stopping.has_stopped:
                state.stop_reason = f"{state.stop_reason}; early stopping kept the best {best}"
        calibration = None
        if config.is_calibrated and state.rounds:
            ensemble = Ensemble(rule.baseline, state.rounds)
            calibration = fit_calibration(
                ensemble, trainer.task, trainer.create_rule, trainer.learner, training_data.inputs, n_threads
            )
        stopped_early = validation_data is not None and early_stopping.has_stopped
        return FitResult(
            training_data.schema,
            state,
            rule.baseline,
            calibration,
            _has_no_split(state, trainer.task),
            stopped_early,
        )


def _create_early_stopping(
    config: FitConfig, rule: Rule, schema: Schema, data: LabeledData, context: ExecutionContext
) -> EarlyStopping:
    """Return the callback that evaluates the validation rows ``data`` after each round."""
    if isinstance(rule, GradientBoostingBase):
        loss = rule.create_loss_function(data.y, data.all_weights)
    elif rule.task.n_classes:
        loss = CalibratedLoss(data.y, data.all_weights, rule.task)
    else:
        loss = create_validation_loss(data.y, data.all_weights, rule.task)

    def compute_score(state: TrainingState, scores: Floats) -> float:
        calibration = loss.get_calibration() if isinstance(loss, CalibratedLoss) else None
        return scorer(FitResult(schema, state, rule.baseline, calibration), scores)

    scorer: Any = context.scorer
    return EarlyStopping(
        rule, data, loss, config.n_iter_no_change, context.n_warm_start_rounds, scorer and compute_score
    )


def _encode_categories(
    config: FitConfig, training_data: TrainingData, data: LabeledData, random: np.random.RandomState
) -> TrainingData:
    """Return ``training_data`` with target statistics of its high-cardinality columns.

    A warm start keeps the statistics that its rounds were fitted to. It uses cross-fitted values only if it
    has the same rows, which it recognises by their giving the same statistics.
    """
    saved, schema = training_data.schema.derived, replace(training_data.schema, derived=None)
    task = Task(data.y, config.classes, data.all_weights, "number", 1.0, random, training_data.parallel)
    if data.offsets is not None:  # or a category's statistic would measure its rows' offsets
        rule: Any = config.rule_class(replace(task, offsets=data.offsets), **config.rule_options)
        task = rule.create_residual_task()
    splits, source_data = split_rows_by_hash(training_data, data.y), replace(training_data, schema=schema)
    trees = filter(None, map(as_tree, as_estimator_list(config.weak_learner)))
    # A slope would break an additive model's additivity, and a monotonic or interaction constraint.
    penalty = config.rule_options.get("penalty", NO_PENALTY)
    is_constrained = penalty.monotone is not None or penalty.interactions is not None
    has_slopes = any(tree.max_depth != 1 for tree in trees) and not is_constrained
    encoder = CategoryEncoder(task, source_data, schema.high_cardinality_columns, splits, has_slopes)
    features, values = encoder.fit_features(task.weights)
    is_cross_fitted = saved is None or (
        len(saved) == len(features) and all(map(_have_equal_values, saved, features, strict=True))
    )
    schema = replace(schema, derived=tuple(features) if saved is None else saved)
    inputs = data.inputs.append_derived(schema, values if is_cross_fitted else None)
    return replace(training_data, schema=schema, inputs=inputs)


def _have_equal_values(first: Any, second: Any) -> bool:
    return first.sources == second.sources and np.allclose(first.values, second.values, atol=1e-6)


def create_validation_loss(y: Any, weights: Floats, task: Task) -> Callable[[Floats], float]:
    """Return a loss of raw scores that suits any algorithm: tempered log-loss, or mean squared error.

    AdaBoost's scores outgrow their accuracy, so their plain log-loss rises while the model improves.
    """
    if task.n_classes:
        return create_tempered_loss(y, weights, task.n_classes, task.team)
    return lambda scores: float(np.average((scores[:, 0] - y) ** 2, weights=weights))


def _has_no_split(state: TrainingState, task: Task) -> bool:
    """Return whether every weak learner is a tree of one leaf, although the targets are not all equal."""
    members = (term.member for terms in state.rounds for term in terms)
    if not all(isinstance(member, FittedTree) and len(member.nodes) == 1 for member in members):
        return False
    minimum = task.team.total(task.y.min(axis=0), np.minimum)
    return bool(np.any(minimum < task.team.total(task.y.max(axis=0), np.maximum)))
