"""AutoBoost: estimators that select and blend boosted models themselves."""

import copy
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from typing import IO, Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state

from stagewise.auto.blend import merge_rounds
from stagewise.auto.candidates import create_probe_config
from stagewise.auto.encoders import drop_unique_texts
from stagewise.auto.features import FeatureSelector, describe_derived
from stagewise.auto.folds import (
    Fold,
    FoldRunner,
    choose_pool_size,
    make_default_splits,
    make_encoding_splits,
    make_folds,
)
from stagewise.auto.intervals import fit_interval_model
from stagewise.auto.search import N_PROGRESS_STEPS, Search, SearchResult
from stagewise.boosting.callbacks import TimeLimit, show_progress_bar
from stagewise.boosting.learners.base import TrainingData
from stagewise.boosting.rule import Task
from stagewise.data.derived import KINDS
from stagewise.data.labeled_data import LabeledData
from stagewise.data.splits import RowSplitter, Split
from stagewise.distributed.communicator import start_parallel_context
from stagewise.estimators.callbacks import (
    CALLBACK_STOP_REASON,
    TaskReporter,
    start_reporter,
    tear_down_callbacks,
)
from stagewise.estimators.constraints import parse_monotonic_constraints
from stagewise.estimators.fit_data import (
    CV_CONSTRAINT,
    DataValidator,
    FitArguments,
    check_group_splits,
    encode_groups,
    read_splits,
)
from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.estimators.tasks import Classifier, Regressor
from stagewise.model.ensemble import Ensemble
from stagewise.model.intervals import IntervalModel
from stagewise.runtime.span import Floats
from stagewise.runtime.threads import resolve_thread_count
from stagewise.validation import IS_NONE, Constraint, one_of, real_range, validate_parameters

_SEARCH_TIME_FRACTION = 0.93  # of a time limit; the rest is for the last blend and for merging
_SELECTION_TIME_FRACTION = 0.4  # of a time limit, for choosing the derived features


class _AutoBoost(EnsembleEstimator):
    """Adapts AutoBoost's search to scikit-learn."""

    parameter_constraints: ClassVar[dict[str, Constraint]] = EnsembleEstimator.parameter_constraints | {
        "time_limit": real_range(0, ends="(]") | IS_NONE,
        "cv": CV_CONSTRAINT,
        "derive": one_of("all", None)
        | Constraint(
            f"a list of any of {', '.join(map(repr, KINDS))}",
            lambda kinds: isinstance(kinds, list | tuple) and all(kind in KINDS for kind in kinds),
        ),
    }
    derive: Any
    monotonic_cst: Any
    cv: Any
    time_limit: float | None
    summary_: str
    interval_model_: IntervalModel | None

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
        groups: Any = None,
    ) -> Self:
        """Choose a model and fit it. If that fails, the estimator is unchanged.

        The arguments are `AdaBoostClassifier.fit`'s. Only the ratios of the weights matter. Given ``X_val``
        and ``y_val``, the candidates are compared on those rows instead of on folds of ``X``.
        ``groups``, of shape (n_rows,), labels the rows that must stay in one fold, such as one patient's.
        """
        validate_parameters(self, self.parameter_constraints)
        arguments = FitArguments(X, y, sample_weight, X_val, y_val, sample_weight_val)
        if X_val is not None and (self.cv is not None or groups is not None):
            raise ValueError(
                "X_val and y_val replace the folds that cv and groups define. Pass only one of them."
            )
        reporter = start_reporter(self, arguments, N_PROGRESS_STEPS)
        seconds = self.time_limit or math.inf
        limits = TimeLimit(_SELECTION_TIME_FRACTION * seconds), TimeLimit(_SEARCH_TIME_FRACTION * seconds)
        random, n_threads = check_random_state(self.random_state), resolve_thread_count(self.n_jobs)
        schema, classes, _, data, validation = self._create_validator().read_local_data(arguments, random)
        with start_parallel_context(choose_pool_size(len(data.y), n_threads)) as parallel:
            task = Task(data.y, classes, data.normalize_weights(), "number", 1.0, random, parallel)
            training_data = TrainingData(data.inputs, schema, data.weights, parallel)
            splits, encoding_splits = self._make_splits(task, data, arguments, groups)
            if validation is None:
                folds = make_folds(task, training_data, splits)
            else:
                folds = [
                    Fold(
                        task.weights,
                        training_data,
                        replace(validation, weights=validation.normalize_weights()),
                    )
                ]
            (*folds, refit_fold), result = self._search(
                task, folds, encoding_splits, self.cv is not None or groups is not None, limits, reporter
            )

        schema = drop_unique_texts(refit_fold.data.schema, data.inputs.matrix)
        rounds, n_validation_rows = merge_rounds(result.components), len(result.validation_scores)
        if classes is not None:
            attributes = {"classes_": classes}
        elif splits or validation is not None:
            attributes = {"interval_model_": fit_interval_model(folds, result.validation_scores[:, 0])}
        else:
            attributes = {"interval_model_": None}
        stop_reason = "the time limit was reached" if result.timed_out else "the search was finished"
        self.__dict__.pop("table_", None)
        self._set_fitted_attributes(
            ensemble_=Ensemble(result.baseline, rounds),
            schema_=schema,
            history_={"round": np.arange(1, len(rounds) + 1)},
            stop_reason_=CALLBACK_STOP_REASON if reporter and reporter.has_stopped else stop_reason,
            estimator_=[component.candidate.config.weak_learner for component in result.components],
            summary_=_describe_result(result, n_validation_rows, classes is None) + describe_derived(schema),
            passes_raw_input_=False,
            **attributes,
        )
        if reporter:
            reporter.end_fit()
        return self

    def _search(
        self,
        task: Task,
        folds: list[Fold],
        encoding_splits: list[Split],
        always_refit: bool,
        limits: tuple[TimeLimit, TimeLimit],
        reporter: TaskReporter | None,
    ) -> tuple[list[Fold], SearchResult]:
        """Select derived features, then the blend, each within one of ``limits``. Also return the folds."""
        schema = folds[0].data.schema
        monotone = parse_monotonic_constraints(self.monotonic_cst, schema, task.n_classes)
        # A feature derived from a constrained column would not be monotonic in it.
        sources = [index for index in range(schema.n_features) if monotone is None or not monotone[index]]
        probe, n_threads = create_probe_config(task, schema.n_features), resolve_thread_count(self.n_jobs)
        runner = FoldRunner(
            probe.rule_class(task, **probe.rule_options).baseline, n_threads // task.team.pool.size
        )
        with ExitStack() as stack:
            bar = show_progress_bar("Choosing a model", N_PROGRESS_STEPS)
            advance = stack.enter_context(bar).advance if self.verbose else lambda: None

            def on_progress() -> None:
                advance()
                if reporter and reporter.report_subtask("stage"):
                    limits[1].cancel()

            kinds = KINDS if self.derive == "all" else self.derive or ()
            folds = FeatureSelector(task, folds, encoding_splits, runner).select_features(
                kinds, sources, limits[0]
            )
            return folds, Search(task, folds, runner, limits[1], monotone).run(always_refit, on_progress)

    def _create_validator(self) -> DataValidator:
        return replace(super()._create_validator(), keeps_raw_input=True)  # for the words of text columns

    def _make_splits(
        self, task: Task, data: LabeledData, arguments: FitArguments, groups: Any
    ) -> tuple[list[Split], list[Split]]:
        """Return the splits for validation and for cross-fitting. ``cv`` also indexes zero-weight rows."""
        validator = self._create_validator()
        y, is_kept = validator.validate_target(arguments.y), validator.find_weighted_rows(arguments)
        group_indices = None if groups is None else encode_groups(groups, len(y))[is_kept]
        is_classification = task.classes is not None
        splitter = RowSplitter(
            data.inputs.matrix, task.y, is_classification, group_indices, task.team.pool.size
        )
        custom_splits = []
        if self.cv is None or isinstance(self.cv, str):
            splits = make_default_splits(task, splitter, is_ordered=self.cv is not None)
        elif isinstance(self.cv, Integral):
            if splitter.unit_count < int(self.cv):
                raise ValueError(
                    f"cv={self.cv} is more than the {splitter.unit_count} groups or distinct rows. Lower cv."
                )
            splits = splitter.make_folds(int(self.cv), task.random)
        else:
            splits = custom_splits = splitter.align_copies(
                read_splits(self.cv, arguments.X, y, groups, is_kept)
            )
        check_group_splits(groups, splits, is_classification)
        return splits, make_encoding_splits(splitter, custom_splits, isinstance(self.cv, str))

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write the model to a file for `stagewise.load`. A splitter or iterable ``cv`` is saved as None."""
        model = copy.copy(self)
        model.cv = self.cv if isinstance(self.cv, str | Integral) else None
        super(_AutoBoost, model).save(path)

    def truncated(self, n_rounds: int) -> Self:
        model = super().truncated(n_rounds)
        if n_rounds < len(self):
            model.summary_ = f"Keeps the first {n_rounds} rounds of a longer blend."
            if "interval_model_" in vars(model):
                model.interval_model_ = None
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _describe_result(result: SearchResult, n_validation_rows: int, is_regression: bool) -> str:
    """Return ``summary_``."""
    *others, last = (
        f"{candidate.description} ({contribution:.0%}, {max(map(len, fits))} rounds)"
        for candidate, fits, _, contribution in sorted(result.components, key=lambda item: -item.contribution)
    )
    selected = f"a blend of {', '.join(others)} and {last}" if others else last
    score = (
        f"an RMSE of {math.sqrt(result.loss):.4g}" if is_regression else f"a log-loss of {result.loss:.3g}"
    )
    return f"Chose {selected}, for {score} on {n_validation_rows:,} validation rows."


class AutoBoostClassifier(Classifier, _AutoBoost):
    """A blend of boosted models, chosen by cross-validation on the training rows.

    Parameters
    ----------
    time_limit : float or None, default=None
        Seconds after which `fit` returns the best model so far. The model then depends on the machine.
        Compiling, which only the first fits on a machine do, is not counted.
    cv : int, "ordered", scikit-learn splitter, iterable of index pairs or None, default=None
        The validation folds. None takes up to five stratified folds, and an integer that many.
        ``"ordered"`` is for rows in time order: it validates on the last rows and trains on earlier ones.
    derive : "all", None or list of {"categories", "calendar", "text", "arithmetic"}, default="all"
        The kinds of features to try deriving: target statistics and counts, parts of dates, the words of
        free text, and differences, products and ratios. Each is kept only if it lowers the validation loss.
    monotonic_cst : array of shape (n_features,), dict by column name, or None, default=None
        As in `GradientBoostingClassifier`. No feature is derived from a constrained column.
    class_weight, random_state, n_jobs, verbose
        As in `AdaBoostClassifier`.

    Attributes
    ----------
    summary_ : str
        One sentence that describes the selected blend and its validation loss.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from stagewise import AutoBoostClassifier
    >>> AutoBoostClassifier(random_state=0).fit(*load_iris(return_X_y=True)).predict([[5.0, 3.5, 1.4, 0.2]])
    array([0])
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = (
        _AutoBoost.parameter_constraints | Classifier.parameter_constraints
    )

    def __init__(
        self,
        *,
        time_limit: float | None = None,
        cv: Any = None,
        derive: Any = "all",
        monotonic_cst: Any = None,
        class_weight: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())


class AutoBoostRegressor(Regressor, _AutoBoost):
    """`AutoBoostClassifier` for regression, under squared error. It has the same parameters and ``summary_``,
    but no ``class_weight``.

    Examples
    --------
    >>> from stagewise import AutoBoostRegressor
    >>> X, y = [[x % 2] for x in range(100)], [0.0, 5.0] * 50
    >>> AutoBoostRegressor(random_state=0).fit(X, y).predict([[1]]).round(1)
    array([5.])
    """

    def __init__(
        self,
        *,
        time_limit: float | None = None,
        cv: Any = None,
        derive: Any = "all",
        monotonic_cst: Any = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Floats:
        """Return a lower and an upper bound on each row's target, shape (n_rows, 2).

        The interval contains the target with a probability of about ``coverage``, for rows like the
        validation rows. It is wider where their errors were larger (conformal prediction).
        """
        if not (constraint := real_range(0, 1, "()")).accepts(coverage):
            raise ValueError(f"coverage must be {constraint.description}. Got {coverage!r}.")
        ensemble, n_threads = self.get_ensemble(), resolve_thread_count(self.n_jobs)
        if (interval_model := vars(self).get("interval_model_")) is None:
            raise ValueError(
                "This model has no validation errors for predict_interval: it was truncated, fitted on too "
                "few rows, or saved by stagewise 0.1.0. Fit it again."
            )
        inputs = self.encode_features(X)
        predictions = ensemble.compute_scores(inputs, n_threads)[:, 0]
        return interval_model.compute_bounds(inputs, predictions, float(coverage), n_threads)
