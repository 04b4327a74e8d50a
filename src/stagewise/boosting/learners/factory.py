"""Validate the ``estimator`` parameter against a boosting algorithm, and create its `Learner`."""

import sys
from collections.abc import Sequence
from typing import Any

from sklearn.utils import get_tags

from stagewise.boosting.learners.base import Learner, TrainingData
from stagewise.boosting.learners.linear import Linear, LinearLearner
from stagewise.boosting.learners.selector import LearnerSelector
from stagewise.boosting.learners.sklearn_learner import SklearnLearner, find_weight_keyword
from stagewise.boosting.learners.tree import CLASS_CRITERIA, Tree, TreeLearner
from stagewise.model.terms import OutputType

OUTPUT_TYPE_DESCRIPTIONS = {
    "class": "a classifier",
    "probabilities": "a classifier with predict_proba",
    "number": "a regressor",
}
_REQUIRED_METHODS = "fit", "predict", "get_params"
_COMMON_PARAMETERS = Tree().get_params().keys() - {"criterion", "max_bins", "max_categories"}


def as_tree(estimator: Any) -> Tree | None:
    """Return ``estimator`` if it is a `Tree`, the equivalent `Tree` of a scikit-learn tree, or else None."""
    if isinstance(estimator, Tree):
        return estimator
    trees = sys.modules.get("sklearn.tree")  # slow to import, and loaded already if the estimator is from it
    if trees is None or type(estimator) not in (trees.DecisionTreeClassifier, trees.DecisionTreeRegressor):
        return None
    parameters, defaults = estimator.get_params(), type(estimator)().get_params()
    criterion = parameters.pop("criterion")
    if type(estimator) is trees.DecisionTreeClassifier:
        is_supported = criterion in ("gini", "entropy", "log_loss")
    else:
        is_supported, criterion = criterion in ("squared_error", "friedman_mse"), "squared_error"
    if not is_supported or parameters["min_samples_split"] == 1.0:
        return None
    for name in parameters.keys() - {*_COMMON_PARAMETERS, "random_state"}:
        if parameters[name] is not None if defaults[name] is None else parameters[name] != defaults[name]:
            return None  # a parameter that `Tree` lacks has been set
    if parameters["max_depth"] == 1:
        parameters["max_leaf_nodes"] = None
    return Tree(criterion=criterion, **{name: parameters[name] for name in _COMMON_PARAMETERS})


def as_estimator_list(estimator: Any) -> list[Any]:
    """Return the ``estimator`` parameter, which is one weak learner or several, as a list."""
    return list(estimator) if isinstance(estimator, list | tuple) else [estimator]


def is_built_in(estimator: Any) -> bool:
    """Return whether ``estimator`` is fitted by the built-in tree or linear learner."""
    return isinstance(estimator, Linear) or as_tree(estimator) is not None


def supports_sample_weight(estimator: Any) -> bool:
    """Return whether ``estimator`` can be fitted with sample weights."""
    return is_built_in(estimator) or find_weight_keyword(estimator) is not None


def _get_output_types(estimator: Any) -> set[OutputType]:
    """Return the output types that ``estimator`` supports, or raise an error if it is not valid."""
    if isinstance(estimator, Linear):
        return {"number"}
    if (tree := as_tree(estimator)) is not None:
        tree.check()
        is_classifier, is_regressor = tree.criterion != "squared_error", tree.criterion not in CLASS_CRITERIA
    elif isinstance(estimator, type) or not all(hasattr(estimator, name) for name in _REQUIRED_METHODS):
        raise TypeError(
            "estimator must be a Tree, a Linear, a scikit-learn estimator with fit and predict, "
            f"or a list of them. Got {estimator!r}."
        )
    else:
        task = get_tags(estimator).estimator_type if hasattr(estimator, "__sklearn_tags__") else None
        is_classifier, is_regressor = task in ("classifier", None), task in ("regressor", None)
    support: dict[OutputType, bool] = {
        "class": is_classifier,
        "probabilities": is_classifier and (tree is not None or hasattr(estimator, "predict_proba")),
        "number": is_regressor,
    }
    return {output_type for output_type in support if support[output_type]}


def select_output_type(
    estimator: Any, preferred: Sequence[OutputType], weights_advice: str | None, algorithm: str
) -> OutputType:
    """Return the first ``preferred`` output type that all the weak learners support, or raise ValueError.

    ``algorithm`` is a name for messages. ``weights_advice`` ends the message for a weak learner that does
    not support sample weights; None means that they are not required.
    """
    if not as_estimator_list(estimator):
        raise ValueError("estimator is an empty list. Give at least one weak learner, or None.")
    needed, common = " or ".join(OUTPUT_TYPE_DESCRIPTIONS[key] for key in preferred), list(preferred)
    for item in as_estimator_list(estimator):
        supported = _get_output_types(item)
        name = f"Tree(criterion={item.criterion!r})" if isinstance(item, Tree) else type(item).__name__
        if supported.isdisjoint(preferred):
            raise ValueError(
                f"{name} is incompatible with {algorithm}, which needs {needed}. Tree() always works."
            )
        if weights_advice and not supports_sample_weight(item):
            raise ValueError(
                f"{name} doesn't support sample_weight, which {algorithm} needs. {weights_advice}"
            )
        common = [output_type for output_type in common if output_type in supported]
    if not common:
        raise ValueError(
            f"The weak learners in estimator must share an output type. {algorithm} needs {needed}."
        )
    return common[0]


def create_learner(estimator: Any, training: TrainingData, output_type: OutputType) -> Learner:
    """Return the `Learner` for an ``estimator`` parameter that `select_output_type` has validated."""
    if isinstance(estimator, list | tuple):
        learners = [create_learner(item, training, output_type) for item in estimator]
        return LearnerSelector(learners, training.parallel)
    if isinstance(estimator, Linear):
        return LinearLearner(training)
    if (tree := as_tree(estimator)) is not None:
        return TreeLearner(tree, training, output_type)
    return SklearnLearner(estimator, training, output_type)
