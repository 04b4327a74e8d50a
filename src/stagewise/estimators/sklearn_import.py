"""`from_sklearn`, which converts a fitted scikit-learn AdaBoost model without refitting it."""

from copy import deepcopy
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from stagewise.boosting.algorithms.r2 import AdaBoostR2
from stagewise.boosting.algorithms.samme import DiscreteAdaBoost
from stagewise.boosting.rule import PERFECT_FIT_REASON
from stagewise.data.schema import Schema
from stagewise.estimators.adaboost import AdaBoostClassifier, AdaBoostRegressor
from stagewise.model.ensemble import Ensemble
from stagewise.model.serialization.sklearn_tree import convert_sklearn_tree
from stagewise.model.terms import FittedEstimator, SklearnEstimator, Term, is_sklearn_tree
from stagewise.runtime.span import Floats


def from_sklearn(fitted: Any) -> AdaBoostClassifier | AdaBoostRegressor:
    """Return scikit-learn's fitted ``AdaBoostClassifier`` or ``AdaBoostRegressor`` as a stagewise estimator.

    It has the same parameters, ``predict``, ``decision_function`` and ``predict_proba``, and ``fitted`` is
    unchanged. Decision trees with numeric splits become built-in trees. Any other weak learner is copied, and
    such a model has no SHAP values or ONNX export.

    Examples
    --------
    >>> from sklearn import ensemble
    >>> import stagewise
    >>> fitted = ensemble.AdaBoostClassifier().fit([[1], [2], [3], [4]], ["no", "no", "yes", "yes"])
    >>> stagewise.from_sklearn(fitted).predict([[1.5], [3.5]]).tolist()
    ['no', 'yes']
    """
    if type(fitted) not in (ensemble.AdaBoostClassifier, ensemble.AdaBoostRegressor):
        raise TypeError(
            "from_sklearn takes scikit-learn's AdaBoostClassifier or AdaBoostRegressor, and no subclass. "
            f"Got {type(fitted).__module__}.{type(fitted).__name__}. "
            "For a pipeline or a search, pass the fitted estimator inside it."
        )
    check_is_fitted(fitted, "estimators_")
    if not (round_count := len(fitted.estimators_)):
        raise ValueError(f"This {type(fitted).__name__} has no estimators_, because its fit failed.")
    parameters = clone(fitted).get_params(deep=False)
    model: AdaBoostClassifier | AdaBoostRegressor
    if is_classifier(fitted):
        model, classes = AdaBoostClassifier(**parameters, probability="sklearn"), fitted.classes_.copy()
        model.__dict__.update(classes_=classes, calibration_=None, is_multilabel_=False)
    else:
        model, classes = AdaBoostRegressor(**parameters), None
    rule = AdaBoostR2 if classes is None else DiscreteAdaBoost
    # After an early termination, these arrays are longer than `estimators_`.
    votes, errors = fitted.estimator_weights_[:round_count], fitted.estimator_errors_[:round_count]
    learners = [_convert_weak_learner(estimator, classes) for estimator in fitted.estimators_]
    rounds = [
        [Term(learner, "value" if classes is None else "vote", vote)]
        for learner, vote in zip(learners, votes.tolist(), strict=True)
    ]
    score_count = 1 if classes is None or len(classes) == 2 else len(classes)
    names = tuple(fitted.feature_names_in_.tolist()) if hasattr(fitted, "feature_names_in_") else None
    model.__dict__.update(
        ensemble_=Ensemble(np.zeros(score_count), rounds, rule.median),
        schema_=Schema(int(fitted.n_features_in_), names, derived=()),
        history_={"round": np.arange(1, round_count + 1), "error": errors.copy(), "vote": votes.copy()},
        stop_reason_=PERFECT_FIT_REASON if errors[-1] == 0 else "scikit-learn's fit ended",
        stopped_early_=False,
        estimator_=clone(fitted.estimator_),
        initial_random_state_=deepcopy(check_random_state(fitted.random_state)),
        algorithm_name_=rule.name,
        output_type_=rule.answers[0],
        target_shape_=(),
        passes_raw_input_=isinstance(learners[0], SklearnEstimator),
    )
    return model


def _convert_weak_learner(estimator: Any, classes: Any) -> FittedEstimator:
    """Return a built-in tree with the predictions of ``estimator`` if there is one, and otherwise a copy."""
    if getattr(estimator, "is_categorical_", None) is not None and is_sklearn_tree(estimator):
        raise ValueError(
            f"from_sklearn cannot convert a {type(estimator).__name__} with categorical_features. "
            "Fit a stagewise estimator, which reads categories itself."
        )
    if not is_sklearn_tree(estimator) or is_classifier(estimator) != (classes is not None):
        return SklearnEstimator(deepcopy(estimator), "number" if classes is None else "class", classes, False)
    tree = convert_sklearn_tree(estimator.tree_, {})
    is_split = tree.nodes["feature"] >= 0
    tree.nodes["threshold"][is_split] = _convert_thresholds(tree.nodes["threshold"][is_split])
    tree.nodes["cover"] = tree.nodes["n_rows"]  # scikit-learn's node weights include the boosting weights
    tree.seed = int(estimator.random_state)
    return tree


def _convert_thresholds(thresholds: Floats) -> Floats:
    """Return, for each threshold t, the largest float64 x with ``float32(x) <= t``.

    scikit-learn rounds X to float32 before it compares, and built-in trees do not.
    """
    with np.errstate(over="ignore", under="ignore"):
        nearest = thresholds.astype(np.float32)
        lower = np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        midpoints = (lower.astype(np.float64) + np.nextafter(lower, np.float32(np.inf))) / 2
        return np.where(midpoints.astype(np.float32) == lower, midpoints, np.nextafter(midpoints, -np.inf))
