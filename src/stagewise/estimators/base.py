"""The base class of the estimators that run one boosting algorithm: parameters in, fitted attributes out."""

import copy
import warnings
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, get_tags

from stagewise.boosting.callbacks import show_progress_bar
from stagewise.boosting.learners.factory import (
    OUTPUT_TYPE_DESCRIPTIONS,
    as_estimator_list,
    as_tree,
    is_built_in,
    select_output_type,
)
from stagewise.boosting.learners.tree import Tree
from stagewise.boosting.loop import Callback, TrainingState
from stagewise.boosting.rule import Degenerate, Rule
from stagewise.boosting.trainer import ExecutionContext, FitConfig, FitResult, train_ensemble
from stagewise.data.schema import Schema
from stagewise.distributed.collections import is_dask_collection
from stagewise.estimators.callbacks import RoundReporter, start_reporter, tear_down_callbacks
from stagewise.estimators.fit_data import DataValidator, FitArguments
from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.estimators.scoring import SCORING_CONSTRAINT, ValidationScorer
from stagewise.model.ensemble import Ensemble
from stagewise.model.terms import OutputType
from stagewise.validation import IS_BOOLEAN, Constraint, integer_range, real_range, validate_parameters

_SPLIT_LIMITS = "min_samples_leaf", "min_samples_split", "min_weight_fraction_leaf", "min_impurity_decrease"


class Booster(EnsembleEstimator, ABC):
    """Adapts the trainer to scikit-learn. A subclass names the algorithm and completes its `FitConfig`."""

    parameter_constraints: ClassVar[dict[str, Constraint]] = EnsembleEstimator.parameter_constraints | {
        "n_estimators": integer_range(1),
        "learning_rate": real_range(0, 1e100, "()"),
        "warm_start": IS_BOOLEAN,
        "early_stopping": IS_BOOLEAN,
        "scoring": SCORING_CONSTRAINT,
        "validation_fraction": real_range(0, 1, "()"),
        "n_iter_no_change": integer_range(1),
    }
    estimator: Any
    learning_rate: float
    warm_start: bool
    early_stopping: bool
    scoring: Any = "loss"
    validation_fraction: float
    n_iter_no_change: int

    # What a warm start needs of the first fit
    initial_random_state_: np.random.RandomState
    algorithm_name_: str
    output_type_: OutputType
    target_shape_: tuple[int, ...]

    @abstractmethod
    def _get_rule_class(self) -> type[Rule]:
        """Return the algorithm that the parameters select."""

    def _get_weak_learner(self) -> Any:
        """Return ``estimator``, or the default that None stands for."""
        return Tree() if self.estimator is None else self.estimator

    def _complete_config(self, config: FitConfig, schema: Schema) -> FitConfig:
        """Return ``config`` with the parameters that only this estimator has."""
        return config

    def _get_fitted_attributes(self, result: FitResult, target_shape: tuple[int, ...]) -> dict[str, Any]:
        """Return the fitted attributes that only this estimator has."""
        return {}

    def _get_weights_advice(self, has_weights: bool) -> str | None:
        """Return the advice for a weak learner without ``sample_weight``, or None if it needs none."""
        return "Leave out the weights, or choose a learner that takes them." if has_weights else None

    def _explain_no_split(self) -> str:
        """Return the probable cause of a fit in which no tree has a split, and the remedy."""
        parameters, defaults = vars(as_tree(self._get_weak_learner()) or Tree()), vars(Tree())
        limits = [
            f"{name}={parameters[name]}" for name in _SPLIT_LIMITS if parameters[name] != defaults[name]
        ]
        causes = "the features are constant, or no split of them reduces the loss."
        if not limits:
            return f"No tree limit such as min_samples_leaf is set, so {causes}"
        return f"Lower {' or '.join(limits)}, which may forbid every split. Otherwise {causes}"

    def find_local_only_setting(self) -> str | None:
        """Describe a setting that distributed training does not support, or return None. :meta private:"""
        learner = self._get_weak_learner()
        if isinstance(learner, list | tuple):
            return "A list of learners"
        return None if as_tree(learner) else f"The learner {type(learner).__name__}"

    def _create_validator(self) -> DataValidator:
        is_internal = list(map(is_built_in, as_estimator_list(self._get_weak_learner())))
        return replace(
            super()._create_validator(),
            passes_raw_input=not any(is_internal),
            keeps_raw_input=self.warm_start or not all(is_internal),
        )

    @tear_down_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        *,
        sample_weight_val: Any = None,
        offset: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit the ensemble. If that fails, the estimator is unchanged.

        Parameters
        ----------
        X : array, sparse matrix, or pandas, polars or Arrow table, of shape (n_rows, n_features)
            May hold missing values, text and categories. A Dask array or data frame is fitted on the active
            cluster, where splits are at bin edges.
        y : array of shape (n_rows,)
            For AdaBoost.MH, it may instead have a column of 0 and 1 for each label.
        sample_weight : array of shape (n_rows,), optional
        X_val, y_val : optional
            Validation rows, which are scored after each round. Early stopping then holds out no others.
        sample_weight_val : array of shape (n_validation_rows,), optional
        offset : array of shape (n_rows,), or (n_rows, n_classes) for more than two classes, optional
            For gradient boosting only: a known part of each row's raw score, such as the logarithm of its
            exposure. The prediction methods then require an ``offset`` too.
        offset_val : array, optional
            The same for ``X_val``.
        """
        validate_parameters(self, self.parameter_constraints)
        self._check_offset_support(offset)
        arguments = FitArguments(X, y, sample_weight, X_val, y_val, sample_weight_val, offset, offset_val)
        has_weights = sample_weight is not None or getattr(self, "class_weight", None) is not None
        config = self._create_config(has_weights)
        checkpoint = self._get_warm_start_state()
        scorer, n_replayed = self._create_scorer(X), len(self) if checkpoint else 0
        reporter = start_reporter(self, arguments, self.n_estimators - n_replayed)
        random = (
            copy.deepcopy(self.initial_random_state_) if checkpoint else check_random_state(self.random_state)
        )
        initial_random_state = copy.deepcopy(random)
        read_data, train = self._select_fit_functions(X, validator := self._create_validator())
        schema, classes, target_shape, training, validation = read_data(
            arguments,
            replace(self.schema_, derived=None) if checkpoint else None,
            self.validation_fraction if self.early_stopping else 0.0,
            random,
        )

        config = self._complete_config(replace(config, classes=classes), schema)
        if checkpoint:
            self._validate_warm_start(config, target_shape, offset is not None)
            config = replace(config, baseline=self.ensemble_.baseline)
            schema = self.schema_
        build_attributes = partial(
            self._build_fitted_attributes,
            config,
            estimator_=clone(config.weak_learner),
            initial_random_state_=initial_random_state,
            target_shape_=target_shape,
            **({"uses_offset_": offset is not None} if self._supports_offset else {}),
            passes_raw_input_=validator.passes_raw_input,
        )
        context = ExecutionContext(self.n_jobs, (), checkpoint, n_replayed)
        if scorer is not None and validation is not None:
            scorer = ValidationScorer(scorer, self, build_attributes, arguments, validation, classes)
            context = context._replace(scorer=scorer)
        with ExitStack() as stack:
            bar = show_progress_bar(config.rule_class.name, self.n_estimators)
            callbacks: list[Callback] = [stack.enter_context(bar)] if self.verbose else []
            if reporter:
                callbacks.append(RoundReporter(reporter, build_attributes, n_replayed))
            result = train(
                config, schema, training, validation, random, context._replace(callbacks=callbacks)
            )

        self._report_failures(result)
        if not checkpoint:
            self.__dict__.pop("table_", None)
        self._set_fitted_attributes(**build_attributes(result))
        if reporter:
            reporter.end_fit()
        return self

    def _build_fitted_attributes(
        self, config: FitConfig, result: FitResult, /, **known: Any
    ) -> dict[str, Any]:
        """Return the attributes of the model of ``result``, with those ``known`` before the first round."""
        return {
            "ensemble_": Ensemble(result.baseline, list(result.state.rounds), config.rule_class.median),
            "schema_": result.schema,
            "history_": _build_history(result.state, isinstance(config.weak_learner, list | tuple)),
            "stop_reason_": str(result.state.stop_reason),
            "stopped_early_": result.stopped_early,
            "algorithm_name_": config.rule_class.name,
            "output_type_": config.output_type,
            **known,
            **({} if config.classes is None else {"classes_": config.classes}),
            **self._get_fitted_attributes(result, known["target_shape_"]),
        }

    def _create_scorer(self, X: Any) -> Any:
        """Return the scikit-learn scorer that ``scoring`` selects, or None for the loss."""
        if self.scoring == "loss":
            return None
        if is_dask_collection(X):
            raise ValueError(
                f'scoring={self.scoring!r} cannot be distributed. Use scoring="loss", or pass X.compute().'
            )
        from sklearn.metrics import check_scoring  # slow to import

        return check_scoring(self, self.scoring)

    def _select_fit_functions(self, X: Any, validator: DataValidator) -> tuple[Any, Any]:
        """Return the functions that read the data and that train: the local ones, or those for Dask data."""
        if not is_dask_collection(X):
            return validator.read_fit_data, train_ensemble
        from stagewise.estimators.cluster import train_on_cluster  # these import Dask
        from stagewise.estimators.cluster_data import read_distributed_data

        return partial(read_distributed_data, validator, self.find_local_only_setting()), train_on_cluster

    def _create_config(self, has_weights: bool) -> FitConfig:
        """Return the part of the configuration that does not depend on the data."""
        weak_learner, rule_class = self._get_weak_learner(), self._get_rule_class()
        advice = self._get_weights_advice(has_weights)
        return FitConfig(
            rule_class,
            weak_learner,
            select_output_type(weak_learner, rule_class.answers, advice, rule_class.name),
            classes=None,
            n_estimators=self.n_estimators,
            learning_rate=float(self.learning_rate),
            n_iter_no_change=self.n_iter_no_change if self.early_stopping else None,
        )

    def _report_failures(self, result: FitResult) -> None:
        """Raise if no round was fitted. Warn if the weak learner failed later, or learned nothing."""
        reason, n_rounds, messages = result.state.stop_reason, len(result.state.rounds), []
        if not n_rounds:
            raise ValueError(f"{type(self).__name__} cannot be fitted: in the first round, {reason}.")
        if isinstance(reason, Degenerate):
            progress = f"{n_rounds} of {self.n_estimators} rounds"
            messages.append(f"Fitting stopped after {progress}: {reason}. {reason.advice}")
        if result.has_no_split:
            messages.append(
                f"No tree has a split, so the model predicts a constant. {self._explain_no_split()}"
            )
        if messages:
            warnings.warn(" ".join(messages), ConvergenceWarning, stacklevel=4)

    def _get_warm_start_state(self) -> TrainingState | None:
        """Return the fitted rounds if this fit continues them, or else None."""
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return None
        if self.n_estimators < len(self):
            raise ValueError(
                f"n_estimators={self.n_estimators} is fewer than the {len(self)} rounds that a warm start "
                f"would continue. Raise it, or call truncated({self.n_estimators})."
            )
        if (name := self._get_rule_class().name) != self.algorithm_name_:
            raise ValueError(f"A warm start cannot continue {self.algorithm_name_} with {name}.")
        keys = [key for key in self.history_ if not key.startswith(("round", "learner", "train", "valid"))]
        records = [{key: self.history_[key][index] for key in keys} for index in range(len(self))]
        return TrainingState(self.ensemble_.rounds, records)

    def _validate_warm_start(
        self, config: FitConfig, target_shape: tuple[int, ...], has_offset: bool
    ) -> None:
        """Raise `ValueError` if the fitted terms would mean something else for the new data or learner."""
        if config.classes is not None and not np.array_equal(config.classes, self.classes_):
            raise ValueError(
                f"A warm start needs the same classes, {self.classes_.tolist()}. "
                f"Got {config.classes.tolist()}."
            )
        if target_shape != self.target_shape_:
            raise ValueError("A warm start needs a y with the same number of columns.")
        if has_offset != self.uses_offset_:
            raise ValueError(
                f"A warm start needs {'an' if self.uses_offset_ else 'no'} offset, like the first fit."
            )
        if config.output_type != self.output_type_:
            expected, actual = map(OUTPUT_TYPE_DESCRIPTIONS.get, (self.output_type_, config.output_type))
            raise ValueError(f"A warm start needs the same kind of weak learner, {expected}. Got {actual}.")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        learner_tags = [
            get_tags(learner).input_tags
            for learner in as_estimator_list(self.estimator)
            if hasattr(learner, "__sklearn_tags__") and not is_built_in(learner)
        ]
        tags.input_tags.sparse = all(input_tags.sparse for input_tags in learner_tags)
        tags.input_tags.allow_nan = all(input_tags.allow_nan for input_tags in learner_tags)
        return tags


def _build_history(state: TrainingState, has_learner_list: bool) -> dict[str, NDArray[Any]]:
    """Return ``history_``: an array of length n_rounds for each recorded quantity."""
    history = {"round": np.arange(1, len(state.rounds) + 1)}
    for key in dict.fromkeys(key for record in state.records for key in record):
        history[key] = np.array([record.get(key, np.nan) for record in state.records])
    if has_learner_list:
        selected = np.array([[term.learner for term in terms] for terms in state.rounds])
        history["learner"] = selected[:, 0] if selected.shape[1] == 1 else selected
    return history
