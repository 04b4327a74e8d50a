"""The keys, codes and dtypes that the model file format fixes, and the attributes that they stand for.

Renaming an attribute changes `ATTRIBUTE_NAMES` only. Changing a key or a code needs a new format version.
"""

from typing import Any, NamedTuple

import numpy as np

from stagewise.model.intervals import IntervalModel
from stagewise.model.probabilities import Calibration
from stagewise.model.terms import Link, OutputType

ATTRIBUTE_NAMES = {
    "line": {  # LinearTerm
        "feature": "feature",
        "category": "category",
        "centre": "feature_mean",
        "slope": "slope",
        "level": "intercept",
        "gain": "gain",
    },
    "foreign_members": {  # SklearnEstimator
        "estimator": "estimator",
        "answer": "output_type",
        "classes": "classes",
        "keep_frame": "keep_frame",
        "least_share": "min_probability",
    },
    "fitted": {  # the public estimators
        "history": "history_",
        "stop_reason": "stop_reason_",
        "stopped_early": "stopped_early_",
        "weak_learner": "estimator_",
        "any_shape": "passes_raw_input_",
        "table": "table_",
        "rule": "algorithm_name_",
        "answer": "output_type_",
        "target_shape": "target_shape_",
        "first_random": "initial_random_state_",
        "summary": "summary_",
        "intervals": "interval_model_",
        "terms": "term_tables_",
        "intercept_spread": "intercept_spread_",
        "classes": "classes_",
        "loss": "loss_name_",
        "offset": "uses_offset_",
        "calibration": "calibration_",
        "multilabel": "is_multilabel_",
    },
}
"""For each section of a file, the attribute that each stored key maps to."""

_COMMON = {"history": dict, "stop_reason": str, "weak_learner": object, "any_shape": bool, "table": dict}
_BOOSTER = _COMMON | {
    "rule": str,
    "answer": str,
    "stopped_early": bool,
    "target_shape": tuple,
    "first_random": np.random.RandomState,
}
_ADDITIVE = _COMMON | {"terms": list, "intercept_spread": np.ndarray}
_CLASSES = {"classes": np.ndarray}

FITTED_FIELDS: dict[str, dict[str, Any]] = {
    "AdaBoostClassifier": _BOOSTER | _CLASSES | {"calibration": Calibration | None, "multilabel": bool},
    "AdaBoostRegressor": _BOOSTER,
    "AutoBoostClassifier": _COMMON | {"summary": str} | _CLASSES,
    "AutoBoostRegressor": _COMMON | {"summary": str, "intervals": IntervalModel | None},
    "GAMBoostClassifier": _ADDITIVE | _CLASSES,
    "GAMBoostRegressor": _ADDITIVE,
    "GradientBoostingClassifier": _BOOSTER | _CLASSES | {"loss": str, "offset": bool},
    "GradientBoostingRegressor": _BOOSTER | {"loss": str, "offset": bool},
    "L2BoostRegressor": _BOOSTER,
    "LogitBoostClassifier": _BOOSTER | _CLASSES,
}
"""For each public estimator, the keys of the section ``fitted`` and the type of each value."""

OPTIONAL_FIELDS = {"offset", "table", "intervals"}
"""The keys of `FITTED_FIELDS` that a file may omit."""

ARRAY_DTYPES = {
    "score": {"baseline": "<f8"},
    "round": {"n_terms": "<i4"},
    "term": {"kind": "|u1", "link": "|u1", "step": "<f8", "column": "<i4", "learner": "<i4"},
    "tree": {"n_nodes": "<i4", "width": "<i4", "n_sets": "<i4", "seed": "<i8"},
    "node": {
        "feature": "<i4",
        "left": "<i4",
        "category_set": "<i4",
        "missing_left": "|u1",
        "threshold": "<f8",
        "gain": "<f8",
        "impurity": "<f8",
        "weight": "<f8",
        "cover": "<f8",
        "n_rows": "<i8",
    },
    "value": {"number": "<f8"},
    "set": {"word": "<u8"},
    "line": {
        "feature": "<i4",
        "category": "<i4",
        "centre": "<f8",
        "slope": "<f8",
        "level": "<f8",
        "gain": "<f8",
    },
}
"""The dtype of each array ``section.key`` of an ensemble. The arrays of one section have the same length."""

TREE_KIND, LINEAR_KIND, SKLEARN_KIND = range(3)
"""The codes of ``term.kind``."""

LINKS: tuple[Link, ...] = ("vote", "value", "log_odds", "balance")
"""The links, indexed by their codes in ``term.link``."""


class AlgorithmSpec(NamedTuple):
    """What a boosting algorithm requires of a loaded ensemble, so that a warm start can replay it."""

    name: str  # Rule.name
    output_types: tuple[OutputType, ...] = ("number",)  # Rule.answers
    median: bool = False  # Rule.median
    is_multiclass: bool = False  # a round has one term for all classes, instead of one per score


ALGORITHMS = {
    "samme": AlgorithmSpec("AdaBoost", ("class",), is_multiclass=True),
    "real": AlgorithmSpec("Real AdaBoost", ("probabilities",), is_multiclass=True),
    "gentle": AlgorithmSpec("Gentle AdaBoost", ("probabilities", "number")),
    "mh": AlgorithmSpec("AdaBoost.MH", ("probabilities", "class")),
    "r2": AlgorithmSpec("AdaBoost.R2", median=True),
    "logit": AlgorithmSpec("LogitBoost"),
    "l2": AlgorithmSpec("L2Boosting"),
    "gradient": AlgorithmSpec("gradient boosting"),
    "newton": AlgorithmSpec("Newton boosting"),
}
"""The built-in algorithms, by the stored value of ``rule``."""
