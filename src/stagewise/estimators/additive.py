"""LogitBoost and L2Boosting."""

from dataclasses import replace
from typing import Any, ClassVar

from stagewise.boosting.algorithms.l2 import L2Boost
from stagewise.boosting.algorithms.logit import LogitBoost
from stagewise.boosting.rule import Rule
from stagewise.boosting.trainer import FitConfig
from stagewise.data.schema import Schema
from stagewise.estimators.base import Booster
from stagewise.estimators.coefficients import LinearCoefficients
from stagewise.estimators.reweighting import ReweightingClassifier
from stagewise.estimators.tasks import Regressor
from stagewise.validation import Constraint, one_of


class LogitBoostClassifier(ReweightingClassifier, LinearCoefficients):
    """LogitBoost: Newton steps on the log-loss. ``decision_function`` gives log-odds, or logits.

    Parameters
    ----------
    estimator : Tree, Linear, scikit-learn regressor, list of them or None, default=None
        The weak learner. None is a stump.
    n_estimators : int, default=100
        The maximum number of boosting rounds.
    learning_rate : float, default=1.0
        Trees deeper than stumps do better with a lower rate.

    The other parameters are `AdaBoostClassifier`'s, except that ``resample`` is True or False.

    Examples
    --------
    >>> from stagewise import LogitBoostClassifier
    >>> X, y = [[0], [0], [0], [0], [1], [1]], ["a", "a", "a", "b", "a", "b"]
    >>> LogitBoostClassifier().fit(X, y).predict_proba([[0], [1]]).round(3)
    array([[0.75, 0.25],
           [0.5 , 0.5 ]])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 100,
        learning_rate: float = 1.0,
        target_accuracy: float | None = None,
        weight_trimming: float = 0.0,
        trim_by: str = "weight",
        resample: bool = False,
        class_weight: Any = None,
        min_weight_fraction_leaf: float = 0.0,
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

    def _get_rule_class(self) -> type[Rule]:
        return LogitBoost


class L2BoostRegressor(Regressor, Booster, LinearCoefficients):
    """L2Boosting: each weak learner is fitted to the residuals.

    Parameters
    ----------
    estimator : Tree, Linear, scikit-learn regressor, list of them or None, default=None
        The weak learner. None is a stump. With `Linear`, the model has ``coef_``, ``intercept_``,
        ``coef_path_``, ``intercept_path_`` and ``category_coef_``.
    n_estimators : int, default=100
        The maximum number of boosting rounds.
    learning_rate : float, default=0.1
        Multiplies each weak learner's predictions.
    init : {"mean", "zero"}, default="mean"
        The prediction before the first round.

    The other parameters are `AdaBoostClassifier`'s.

    Examples
    --------
    >>> from stagewise import L2BoostRegressor
    >>> L2BoostRegressor().fit([[1], [2], [3], [4]], [5, 5, 9, 9]).predict([[1], [4]]).round(2)
    array([5., 9.])
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = Booster.parameter_constraints | {
        "init": one_of("mean", "zero")
    }
    init: str

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        init: str = "mean",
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

    def _get_rule_class(self) -> type[Rule]:
        return L2Boost

    def _complete_config(self, config: FitConfig, schema: Schema) -> FitConfig:
        return replace(config, rule_options={"init": self.init})
