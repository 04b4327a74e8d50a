"""Gradient boosting for classification and regression."""

import inspect
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import is_classifier

from stagewise.boosting.algorithms.gradient import GradientBoosting
from stagewise.boosting.algorithms.newton import NewtonBoosting
from stagewise.boosting.learners.factory import as_estimator_list, as_tree
from stagewise.boosting.learners.tree import TREE_PARAMETERS, Tree
from stagewise.boosting.problem import Penalty
from stagewise.boosting.rule import Rule
from stagewise.boosting.trainer import FitConfig, FitResult
from stagewise.data.schema import Schema
from stagewise.estimators.base import Booster
from stagewise.estimators.coefficients import LinearCoefficients
from stagewise.estimators.constraints import (
    INTERACTION_ORDERS,
    is_list,
    parse_interaction_constraints,
    parse_monotonic_constraints,
)
from stagewise.estimators.tasks import Classifier, Regressor
from stagewise.model.output_transform import IDENTITY, OutputTransform
from stagewise.objectives.custom import CustomLoss, is_loss
from stagewise.objectives.losses import LOSSES, Loss, list_losses
from stagewise.validation import IS_NONE, Constraint, one_of, real_range

_DEFAULT_TREE_OPTIONS = (
    "max_depth",
    "max_leaf_nodes",
    "min_samples_split",
    "min_samples_leaf",
    "min_weight_fraction_leaf",
    "max_features",
    "max_bins",
)
_PENALTIES = (
    "l1_regularization",
    "l2_regularization",
    "min_child_weight",
    "min_split_gain",
    "monotonic_cst",
    "interaction_cst",
)
_CUSTOM_LOSS = Constraint("an object with the methods loss and gradient", is_loss)
_COMMON_CONSTRAINTS = {name: TREE_PARAMETERS[name] for name in _DEFAULT_TREE_OPTIONS} | {
    "method": one_of("newton", "gradient"),
    "subsample": real_range(0, 1, "(]"),
    "l1_regularization": real_range(0),
    "l2_regularization": real_range(0) | IS_NONE,
    "min_child_weight": real_range(0) | IS_NONE,
    "min_split_gain": real_range(0),
    "interaction_cst": one_of(*INTERACTION_ORDERS, None)
    | Constraint(
        "a list of groups of features", lambda groups: is_list(groups) and all(map(is_list, groups))
    ),
}


class _GradientBoosting(Booster, LinearCoefficients):
    """The parameters and logic that the classifier and the regressor share."""

    method: str
    loss: Any
    subsample: float
    l1_regularization: float
    l2_regularization: float | None
    min_child_weight: float | None
    min_split_gain: float
    monotonic_cst: Any
    interaction_cst: Any
    loss_name_: str
    _supports_offset = True

    def _create_loss(self, n_classes: int) -> Loss:
        """Return the loss for ``n_classes`` classes, where 0 means regression."""
        if not isinstance(self.loss, str):
            return CustomLoss(self.loss, is_classifier(self))
        loss = LOSSES[self.loss](n_classes, getattr(self, "alpha", 0.9), getattr(self, "power", 1.5))
        if loss.is_binary_only and n_classes != 2:
            raise ValueError(
                f'Only binary classification is supported by loss="{self.loss}", but y has {n_classes} '
                'class(es). Use loss="log_loss".'
            )
        return loss

    def _get_link(self) -> OutputTransform:
        """Return the transform of the fitted model's raw scores."""
        if self.loss_name_ in LOSSES:
            return LOSSES[self.loss_name_].link
        return (
            OutputTransform(link="exp")
            if self.loss_name_ == "own log" and not is_classifier(self)
            else IDENTITY
        )

    def _get_loss_class(self) -> type[Loss]:
        return LOSSES.get(self.loss, Loss) if isinstance(self.loss, str) else CustomLoss

    def _get_loss_name(self) -> str:
        """Return what selects the link: the loss's name or, as model files spell it, a custom loss's link."""
        return self.loss if isinstance(self.loss, str) else f"own {getattr(self.loss, 'link', 'identity')}"

    def _get_rule_class(self) -> type[Rule]:
        # A loss with no second derivative needs the line search.
        return (
            NewtonBoosting
            if self.method == "newton" and self._create_loss(2).is_twice_differentiable
            else GradientBoosting
        )

    def _get_weak_learner(self) -> Any:
        if self.estimator is None:
            return Tree(**{name: getattr(self, name) for name in _DEFAULT_TREE_OPTIONS})
        self._require_defaults(
            _DEFAULT_TREE_OPTIONS, "sets up the default tree, but estimator replaces it. Set it there"
        )
        if not all(map(as_tree, as_estimator_list(self.estimator))):
            self._require_defaults(
                _PENALTIES, "works only with the built-in tree. Leave it out, or use a Tree"
            )
        return self.estimator

    def find_local_only_setting(self) -> str | None:
        # A line search needs all the rows.
        if not isinstance(self.loss, str) or not self._create_loss(2).is_twice_differentiable:
            return f"loss={self.loss!r}"
        return super().find_local_only_setting()

    def _require_defaults(self, names: tuple[str, ...], reason: str) -> None:
        """Raise `ValueError`, giving ``reason``, if a parameter in ``names`` differs from its default."""
        defaults = inspect.signature(type(self).__init__).parameters
        for name in names:
            value = getattr(self, name)
            default = defaults[name].default if name in defaults else value
            if value is not default and (default is None or not np.array_equal(value, default)):
                raise ValueError(f"{name}={value!r} {reason}.")

    def _get_weights_advice(self, has_weights: bool) -> str | None:
        if self._get_rule_class() is NewtonBoosting and self._create_loss(2).has_hessian:
            return 'Pass method="gradient", which needs none.'
        return super()._get_weights_advice(has_weights)

    def _complete_config(self, config: FitConfig, schema: Schema) -> FitConfig:
        n_classes = 0 if config.classes is None else len(config.classes)
        if self.warm_start and getattr(self, "loss_name_", self._get_loss_name()) != self._get_loss_name():
            raise ValueError(f"A warm start cannot change the loss from {self.loss_name_!r}.")
        default = float(self._get_rule_class() is NewtonBoosting)
        penalty = Penalty(
            l1=self.l1_regularization,
            l2=default if self.l2_regularization is None else self.l2_regularization,
            min_weight=default if self.min_child_weight is None else self.min_child_weight,
            min_gain=self.min_split_gain,
            monotone=parse_monotonic_constraints(self.monotonic_cst, schema, n_classes),
            interactions=parse_interaction_constraints(self.interaction_cst, schema),
            relative=("l2",) * (self.l2_regularization is None)
            + ("min_weight",) * (self.min_child_weight is None),
        )
        options = {
            "loss": self._create_loss(n_classes),
            "penalty": penalty,
            "subsample_fraction": self.subsample,
        }
        return replace(config, rule_options=options)

    def _explain_no_split(self) -> str:
        limits = [
            f"{name}={getattr(self, name)!r}"
            for name in _PENALTIES
            if getattr(self, name) is not None and name != "interaction_cst" and np.any(getattr(self, name))
        ]
        if self.min_child_weight is None and self._get_rule_class() is NewtonBoosting:
            limits.append(
                "the default min_child_weight (a log-loss hessian sum of 1, which takes at least 4 rows)"
            )
        causes = super()._explain_no_split()
        return f"{causes} Splits are also limited by {' and '.join(limits)}." if limits else causes

    def _get_fitted_attributes(self, result: FitResult, target_shape: tuple[int, ...]) -> dict[str, Any]:
        return {"loss_name_": self._get_loss_name()}

    @property
    def estimators_(self) -> Any:
        """The weak learners as scikit-learn estimators, in an array of shape (n_rounds, n_scores)."""
        learners = np.empty((len(self), len(self.ensemble_.baseline)), object)
        for round_index, exported in enumerate(super().estimators_):
            for column, learner in enumerate(exported if isinstance(exported, list) else [exported]):
                learners[round_index, column] = learner
        return learners


class GradientBoostingClassifier(Classifier, _GradientBoosting):
    """Gradient boosting, in XGBoost's form or in Friedman's.

    Parameters
    ----------
    estimator : Tree, Linear, scikit-learn regressor, list of them or None, default=None
        The weak learner. None is a tree with the settings below.
    method : {"newton", "gradient"}, default="newton"
        ``"newton"`` splits by XGBoost's regularised second-order objective. ``"gradient"`` fits the
        gradients by least squares and then searches for each leaf's value, as scikit-learn does.
        A loss with no second derivative always uses ``"gradient"``.
    loss : {"log_loss", "exponential"} or object, default="log_loss"
        ``"exponential"`` needs two classes. An object has ``loss(y, scores)``, ``gradient(y, scores)`` and
        optionally ``hessian(y, scores)``, which return one value per row; ``y`` indexes ``classes_``.
    n_estimators : int, default=100
        The maximum number of boosting rounds.
    learning_rate : float, default=0.1
        Multiplies each weak learner's predictions.
    max_depth : int or None, default=3
        None for no limit.
    max_leaf_nodes, min_samples_split, min_samples_leaf, min_weight_fraction_leaf, max_features
        As in `Tree`.
    max_bins : int or None, default=255
        None finds exact splits, except on a cluster.
    subsample : float, default=1.0
        The probability that a row is used in a round.
    l1_regularization : float, default=0.0
        The penalty on the absolute leaf values.
    l2_regularization : float or None, default=None
        The penalty on their squares. None is 0 for ``"gradient"``. For ``"newton"`` it is 1, as in XGBoost,
        in units of one row's weight, and for the Poisson loss of one count.
    min_child_weight : float or None, default=None
        The minimum sum of hessians in a leaf, or for ``"gradient"`` of weights. None is likewise 1 or 0.
    min_split_gain : float, default=0.0
        A split that gains less is pruned, unless it leads to one that gains more.
    monotonic_cst : array of shape (n_features,), dict by column name, or None, default=None
        1 where the score must increase with a feature, -1 where it must decrease, and otherwise 0.
    interaction_cst : {"pairwise", "no_interactions"}, lists of indices or names, or None, default=None
        The features that one path of a tree may combine: any two, only one, or those of one group.
        The features that are in no group form one more.

    The other parameters are `AdaBoostClassifier`'s.

    Examples
    --------
    >>> from stagewise import GradientBoostingClassifier
    >>> X, y = [[x] for x in range(20)], ["low"] * 10 + ["high"] * 10
    >>> GradientBoostingClassifier().fit(X, y).predict([[3], [16]]).tolist()
    ['low', 'high']
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = (
        Booster.parameter_constraints
        | Classifier.parameter_constraints
        | _COMMON_CONSTRAINTS
        | {"loss": one_of(*list_losses(is_classification=True)) | _CUSTOM_LOSS}
    )

    def __init__(
        self,
        estimator: Any = None,
        *,
        method: str = "newton",
        loss: Any = "log_loss",
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | None = 3,
        max_leaf_nodes: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        max_bins: int | None = 255,
        subsample: float = 1.0,
        l1_regularization: float = 0.0,
        l2_regularization: float | None = None,
        min_child_weight: float | None = None,
        min_split_gain: float = 0.0,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        class_weight: Any = None,
        warm_start: bool = False,
        early_stopping: bool = False,
        scoring: Any = "loss",
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def get_logit_transform(self, n_rounds: int) -> OutputTransform:
        return self._get_link()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = not self._get_loss_class().is_binary_only
        return tags


class GradientBoostingRegressor(Regressor, _GradientBoosting):
    """Gradient boosting, in XGBoost's form or in Friedman's.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"} or object
        The first is the default. An object is as for `GradientBoostingClassifier`; if it has
        ``link = "log"``, the prediction is the exponential of the score.
    alpha : float, default=0.9
        The quantile to predict, or for ``"huber"`` the fraction of the errors that are squared.
    power : float, default=1.5
        For ``"tweedie"``, the exponent of the mean to which the variance is proportional. It is strictly
        between 1, which is ``"poisson"``, and 2, which is ``"gamma"``.

    The other parameters are `GradientBoostingClassifier`'s.

    Examples
    --------
    >>> from stagewise import GradientBoostingRegressor
    >>> X, y = [[0]] * 3 + [[1]] * 3, [1, 2, 90, 5, 6, 7]
    >>> GradientBoostingRegressor(loss="absolute_error").fit(X, y).predict([[0], [1]]).round(2)
    array([2., 6.])
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = (
        Booster.parameter_constraints
        | _COMMON_CONSTRAINTS
        | {
            "loss": one_of(*list_losses(is_classification=False)) | _CUSTOM_LOSS,
            "alpha": real_range(0, 1, "()"),
            "power": real_range(1, 2, "()"),
        }
    )
    alpha: float
    power: float

    def __init__(
        self,
        estimator: Any = None,
        *,
        method: str = "newton",
        loss: Any = "squared_error",
        alpha: float = 0.9,
        power: float = 1.5,
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | None = 3,
        max_leaf_nodes: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: float | str | None = None,
        max_bins: int | None = 255,
        subsample: float = 1.0,
        l1_regularization: float = 0.0,
        l2_regularization: float | None = None,
        min_child_weight: float | None = None,
        min_split_gain: float = 0.0,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        warm_start: bool = False,
        early_stopping: bool = False,
        scoring: Any = "loss",
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    def get_prediction_transform(self) -> OutputTransform:
        return self._get_link()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        loss_class = self._get_loss_class()
        tags.target_tags.positive_only = loss_class.needs_positive_target
        # R² measures closeness to the mean, and not to an arbitrary quantile.
        tags.regressor_tags.poor_score = loss_class.predicts_quantile and loss_class.uses_alpha
        return tags
