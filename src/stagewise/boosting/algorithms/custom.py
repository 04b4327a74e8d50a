"""Validation of user-defined boosting algorithms, whose arrays reach kernels that check no bounds."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stagewise.boosting.problem import Problem
from stagewise.boosting.rule import Rule
from stagewise.model.terms import FittedEstimator, Readout, Term


def is_rule_class(value: Any) -> bool:
    """Return whether ``value`` is a subclass of `Rule` that defines ``name`` and ``answers``."""
    is_subclass = isinstance(value, type) and issubclass(value, Rule)
    return is_subclass and hasattr(value, "name") and hasattr(value, "answers")


def wrap_custom_rule(rule: type[Rule]) -> type[Rule]:
    """Return a subclass of ``rule`` that validates its problems and terms, and records estimator weights."""

    class ValidatedRule(rule):  # type: ignore[valid-type, misc]
        def pose(self) -> list[Problem]:
            problems = super().pose()
            if not problems:
                raise ValueError(f"{self.name}: pose() must return at least one Problem. Got {problems!r}.")
            return [_validate_problem(self, problem, index) for index, problem in enumerate(problems)]

        def step(self, problem: Problem, member: FittedEstimator, readout: Readout) -> Term:
            term = super().step(problem, member, readout)
            outputs, columns = term.outputs(readout.table)
            max_column = len(self.baseline) - outputs.shape[1]
            if not (np.isfinite(outputs).all() and 0 <= columns.min() <= columns.max() <= max_column):
                raise ValueError(
                    f"{self.name}: step() must return a Term with finite outputs and a column from 0 to "
                    f"{max_column}. Got step={term.step} and column={term.column}."
                )
            self.record: dict[str, float] = {"error": math.nan} | self.record | {"vote": term.step}
            return term

    return ValidatedRule


def _validate_problem(rule: Rule, problem: Problem, index: int) -> Problem:
    """Return ``problem``, the ``index``-th of a round, with contiguous arrays, or raise ValueError."""
    is_classification, shape = problem.classes is not None, rule.task.weights.shape
    weights = np.ascontiguousarray(problem.weights, np.float64)
    targets: Any = np.ascontiguousarray(problem.targets, np.int32 if is_classification else np.float64)
    if weights.shape != shape or targets.shape != shape:
        message = f"does not have a target and a weight for each of {shape[0]} rows"
    elif not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
        message = "has weights that are negative, not finite or all zero"
    elif is_classification and not 0 <= targets.min() <= targets.max() < len(problem.classes):
        message = f"has a target that is not a class index from 0 to {len(problem.classes) - 1}"
    elif not np.isfinite(targets).all():
        message = "has a target that is not finite"
    elif problem.column != index or problem.draws is not None or problem.penalty.monotone is not None:
        message = f"must have column={index} (got {problem.column}), no draws and no monotonic constraints"
    else:
        return replace(problem, targets=targets, weights=weights, steady=False)
    raise ValueError(f"{rule.name}: the Problem from pose() {message}.")
