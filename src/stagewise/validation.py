"""Parameter constraints, with error messages that give the value received and the values allowed."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np


class Constraint(NamedTuple):
    """A predicate on a parameter's value, and its description for messages. ``a | b`` accepts either."""

    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: Constraint) -> Constraint:
        return Constraint(
            f"{self.description}, or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )


class ParameterError(ValueError, TypeError):
    """An invalid parameter. It has the same two bases as scikit-learn's, so the same handlers catch it."""


def one_of(*options: Any) -> Constraint:
    """Return a constraint that accepts exactly the ``options``, which are strings or None."""
    return Constraint(
        " or ".join(map(repr, options)),
        lambda value: isinstance(value, str | None) and value in options,
    )


def integer_range(low: float = -math.inf, high: float = math.inf) -> Constraint:
    """Return a constraint that accepts the integers between two inclusive bounds, but no Boolean."""
    lower_limit = f" of {low} or more" if low > -math.inf else ""
    limits = f" from {low} to {high}" if high < math.inf else lower_limit
    return Constraint(
        f"an integer{limits}",
        lambda value: (
            isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high
        ),
    )


def real_range(low: float, high: float = math.inf, ends: str = "[)") -> Constraint:
    """Return a constraint that accepts real numbers in an interval, whose brackets are given by ``ends``."""

    def accepts(value: Any) -> bool:
        if not isinstance(value, Real) or isinstance(value, bool):
            return False
        number = float(value)
        is_closed_end = (number == low and ends[0] == "[") or (number == high and ends[1] == "]")
        return low < number < high or is_closed_end

    return Constraint(f"a number in {ends[0]}{low}, {high}{ends[1]}", accepts)


IS_NONE = one_of(None)
IS_BOOLEAN = Constraint("True or False", lambda value: isinstance(value, bool | np.bool_))


def validate_parameters(owner: Any, constraints: Mapping[str, Constraint]) -> None:
    """Raise `ParameterError` for the first attribute of ``owner`` that violates ``constraints``."""
    for name, constraint in constraints.items():
        if not constraint.accepts(value := getattr(owner, name)):
            raise ParameterError(
                f"The {name!r} parameter of {type(owner).__name__} must be {constraint.description}. "
                f"Got {value!r} instead."
            )


def resolve_max_features(max_features: Any, n_features: int) -> int:
    """Return the number of features that ``max_features`` selects, as scikit-learn's trees interpret it."""
    if isinstance(max_features, str):
        return max(int(math.sqrt(n_features) if max_features == "sqrt" else math.log2(n_features)), 1)
    if max_features is None or isinstance(max_features, Integral):
        return int(max_features or n_features)
    return max(int(max_features * n_features), 1)
