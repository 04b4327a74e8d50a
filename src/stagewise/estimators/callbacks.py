"""scikit-learn's callback protocol: a fit is the root task, and its rounds or search stages are subtasks."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from sklearn import get_config
from sklearn.callback import with_callbacks
from sklearn.utils.metadata_routing import process_routing

from stagewise.boosting.loop import Callback, TrainingState
from stagewise.boosting.trainer import FitResult
from stagewise.data.schema import Schema
from stagewise.estimators.fit_data import FitArguments
from stagewise.estimators.fitted import BoundInput, EnsembleEstimator
from stagewise.model.probabilities import Calibration
from stagewise.runtime.span import Floats

CALLBACK_STOP_REASON = "a callback stopped the fit"
_ROUTED_ARGUMENTS = "sample_weight", "X_val", "y_val", "sample_weight_val"

type AttributeBuilder = Callable[[], dict[str, Any]] | None
"""Returns the fitted attributes of the model so far. It is called only if a callback asks for that model."""


def tear_down_callbacks[F: Callable[..., Any]](fit: F) -> F:
    """Decorate ``fit`` to call the callbacks' ``teardown`` however it ends, and keep its type."""
    return cast("F", with_callbacks(fit))


def start_reporter(estimator: Any, arguments: FitArguments, max_subtasks: int) -> TaskReporter | None:
    """Set up the callbacks of ``estimator`` and begin its root task. Return None if it has no callback."""
    return TaskReporter(estimator, arguments, max_subtasks) if hasattr(estimator, "_skl_callbacks") else None


class TaskReporter:
    """Calls the hooks of an estimator's callbacks during one fit."""

    def __init__(self, estimator: EnsembleEstimator, arguments: FitArguments, max_subtasks: int) -> None:
        self._estimator, self._arguments = estimator, arguments
        self._root = estimator._init_callback_context(max_subtasks=max_subtasks)
        self._subtask: Any = None
        self.has_stopped = False
        if get_config()["enable_metadata_routing"]:
            given = {
                name: value for name in _ROUTED_ARGUMENTS if (value := getattr(arguments, name)) is not None
            }
            self._metadata = process_routing(estimator, "fit", **given)["callback"]
        else:
            self._metadata = estimator._get_manual_callback_params(arguments.sample_weight)
        self._call_hook(self._root, "on_fit_task_begin", None)

    def begin_subtask(self, name: str, build_attributes: AttributeBuilder = None) -> None:
        """Begin the next subtask."""
        self._subtask = self._root.subcontext(task_name=name)
        self._call_hook(self._subtask, "on_fit_task_begin", build_attributes)

    def end_subtask(self, build_attributes: AttributeBuilder = None) -> bool:
        """End the current subtask, if there is one. Return whether a callback asks to stop."""
        subtask, self._subtask = self._subtask, None
        return subtask is not None and self._call_hook(subtask, "on_fit_task_end", build_attributes)

    def report_subtask(self, name: str) -> bool:
        """Begin and end a subtask that has finished and has no model. Return and update ``has_stopped``."""
        if not self.has_stopped:
            self.begin_subtask(name)
            self.has_stopped = self.end_subtask()
        return self.has_stopped

    def end_fit(self) -> None:
        """End the root task, once the estimator is fitted."""
        self.end_subtask()
        self._call_hook(self._root, "on_fit_task_end", dict)

    def _call_hook(self, context: Any, hook_name: str, build_attributes: AttributeBuilder) -> bool:
        arguments = self._arguments
        # A callback predicts X and X_val without their offsets, so the model that it gets has them bound.
        pairs = (arguments.X, arguments.offset), (arguments.X_val, arguments.offset_val)
        bound = tuple(BoundInput(X, offset) for X, offset in pairs if offset is not None)
        overrides = {"_bound_inputs": bound, "_exported_learners": None}
        result = getattr(context, f"call_{hook_name}")(
            estimator=self._estimator,
            X=arguments.X,
            y=arguments.y,
            metadata=self._metadata.get(hook_name),
            reconstruction_attributes=(lambda: build_attributes() | overrides) if build_attributes else None,
        )
        return result is True


class RoundReporter(Callback):
    """Reports each round after the first ``n_replayed`` as a subtask.

    ``build_attributes`` returns the estimator's fitted attributes for a `FitResult`.
    """

    def __init__(
        self, reporter: TaskReporter, build_attributes: Callable[[FitResult], dict[str, Any]], n_replayed: int
    ) -> None:
        self._reporter, self._build_attributes, self._n_replayed = reporter, build_attributes, n_replayed

    def before_training(self, schema: Schema, baseline: Floats) -> None:
        uncalibrated = Calibration(np.ones(1, np.int64), np.ones(1))
        self._result = FitResult(schema, TrainingState(), baseline, uncalibrated)

    def before_round(self, state: TrainingState) -> None:
        if len(state.rounds) >= self._n_replayed:
            self._reporter.begin_subtask("round", self._defer_attributes(state))

    def after_round(self, state: TrainingState) -> str | None:
        return CALLBACK_STOP_REASON if self._reporter.end_subtask(self._defer_attributes(state)) else None

    def _defer_attributes(self, state: TrainingState) -> AttributeBuilder:
        return partial(self._build_attributes, self._result._replace(state=state)) if state.rounds else None
