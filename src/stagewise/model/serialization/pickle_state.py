"""An estimator's state for pickle and skops, made of arrays and built-in values.

skops asks the user to trust each class in a state, and stores each array as a separate file. The flat state
has few of either.
"""

from dataclasses import fields
from typing import Any

import stagewise
from stagewise.model.ensemble import Ensemble
from stagewise.model.probabilities import Calibration
from stagewise.model.serialization.additive import deserialize_term_tables, serialize_term_tables
from stagewise.model.serialization.ensemble import (
    deserialize_ensemble,
    deserialize_interval_model,
    list_sklearn_estimators,
    serialize_ensemble,
    serialize_interval_model,
)
from stagewise.model.serialization.schema import deserialize_schema, serialize_schema
from stagewise.model.terms import SklearnEstimator


def flatten_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an estimator's attributes, in which the fitted ones contain no stagewise classes."""
    return _convert_attributes(state, 0)


def restore_state(state: dict[str, Any]) -> dict[str, Any]:
    """Invert `flatten_state`."""
    return _convert_attributes(state, 1)


def _convert_attributes(state: dict[str, Any], converter_index: int) -> dict[str, Any]:
    return {
        name: _CONVERTERS[name][converter_index](value)
        if name in _CONVERTERS and value is not None
        else value
        for name, value in state.items()
    }


def _get_fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _flatten_ensemble(ensemble: Ensemble) -> dict[str, Any]:
    estimators = list(map(_get_fields, list_sklearn_estimators(ensemble)))
    return {"arrays": serialize_ensemble(ensemble), "estimators": estimators, "median": ensemble.median}


def _restore_ensemble(state: dict[str, Any]) -> Ensemble:
    estimators = [SklearnEstimator(**attributes) for attributes in state["estimators"]]
    return deserialize_ensemble(state["arrays"], estimators, state["median"])


def _flatten_learner(learner: Any) -> Any:
    if type(learner) is list:
        return list(map(_flatten_learner, learner))
    return learner.get_params() if type(learner) is stagewise.Tree else learner


def _restore_learner(state: Any) -> Any:
    if type(state) is list:
        return list(map(_restore_learner, state))
    return stagewise.Tree(**state) if type(state) is dict else state


# For each attribute, the function that flattens it and the function that restores it.
_CONVERTERS: dict[str, Any] = {
    "ensemble_": (_flatten_ensemble, _restore_ensemble),
    "schema_": (serialize_schema, deserialize_schema),
    "interval_model_": (serialize_interval_model, deserialize_interval_model),
    "term_tables_": (serialize_term_tables, deserialize_term_tables),
    "estimator_": (_flatten_learner, _restore_learner),
    "calibration_": (_get_fields, lambda state: Calibration(**state)),
}
