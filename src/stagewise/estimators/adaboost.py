"""AdaBoost classification and regression, as drop-in replacements for scikit-learn's estimators."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from stagewise.boosting.algorithms.custom import is_rule_class, wrap_custom_rule
from stagewise.boosting.algorithms.gentle import GentleAdaBoost
from stagewise.boosting.algorithms.mh import AdaBoostMH
from stagewise.boosting.algorithms.r2 import AdaBoostR2
from stagewise.boosting.algorithms.real import RealAdaBoost
from stagewise.boosting.algorithms.relative_losses import RELATIVE_LOSSES
from stagewise.boosting.algorithms.samme import DiscreteAdaBoost
from stagewise.boosting.learners.tree import Tree
from stagewise.boosting.rule import Rule
from stagewise.boosting.trainer import FitConfig, FitResult
from stagewise.data.schema import Schema
from stagewise.estimators.base import Booster
from stagewise.estimators.fit_data import DataValidator
from stagewise.estimators.reweighting import ReweightingClassifier
from stagewise.estimators.tasks import Regressor
from stagewise.model.output_transform import IDENTITY, OutputTransform
from stagewise.model.probabilities import Calibration
from stagewise.runtime.span import Floats
from stagewise.validation import IS_BOOLEAN, Constraint, one_of

_ALGORITHMS: dict[str, type[Rule]] = {
    "SAMME": DiscreteAdaBoost,
    "SAMME.R": RealAdaBoost,
    "gentle": GentleAdaBoost,
    "MH": AdaBoostMH,
}


class _AdaBoost(Booster):
    """Provides scikit-learn's two per-round arrays, which are padded to ``n_estimators``."""

    @property
    def estimator_weights_(self) -> Floats:
        """Each weak learner's weight (its vote): for two classes, twice the textbook's α."""
        return self._pad_history("vote", 0.0)

    @property
    def estimator_errors_(self) -> Floats:
        """Each weak learner's weighted error."""
        return np.where(self.estimator_weights_ > 0, self._pad_history("error", 1.0), 1.0)

    def _pad_history(self, name: str, fill_value: float) -> Floats:
        n_missing = max(self.n_estimators - len(self), 0)
        return np.pad(self.history_[name], (0, n_missing), constant_values=fill_value)


class AdaBoostClassifier(ReweightingClassifier, _AdaBoost):
    """AdaBoost: scikit-learn's model, with missing values, categories and calibrated probabilities.

    Parameters
    ----------
    estimator : Tree, scikit-learn estimator, list of them or None, default=None
        The weak learner. None is a Gini stump. Of a list, each round keeps the one that fits best, and
        ``history_["learner"]`` gives its index.
    n_estimators : int, default=50
        The maximum number of boosting rounds.
    learning_rate : float, default=1.0
        Multiplies each weak learner's weight.
    algorithm : {"SAMME", "SAMME.R", "gentle", "MH"} or a subclass of Rule, default="SAMME"
        Discrete, Real or Gentle AdaBoost, AdaBoost.MH, or a custom algorithm. Only ``"MH"`` takes a
        multilabel ``y``, as columns of 0 and 1.
    probability : {"calibrated", "posterior", "sklearn"}, default="calibrated"
        How scores become probabilities; the trees and ``predict`` are the same for all three.
        ``"calibrated"`` divides them by one fitted temperature, which takes a second, smaller fit
        if the model is large for its data, and shrinks them towards the class prior where they carry
        little information. ``"posterior"`` is their softmax, which is overconfident for deep trees.
        ``"sklearn"`` is scikit-learn's formula, which stays close to 1 / n_classes.
    target_accuracy : float or None, default=None
        Stop at the first round whose training accuracy, under the initial sample weights, reaches this.
    weight_trimming : float, default=0.0
        Exclude the lowest-weight rows from each round's fit. They still count in the error, and can return.
        Rows are ranked by their total weight, so here a row of weight 2 is not the same as two copies.
    trim_by : {"weight", "rows"}, default="weight"
        Whether ``weight_trimming`` is a fraction of the total weight or of the rows.
    resample : bool or "balanced", default=False
        True fits the learner to rows drawn by their weights, so it need not take any. ``"balanced"``
        (RUSBoost) starts every class with the same weight, and each round undersamples every class
        to the size of the smallest.
    class_weight : dict, "balanced" or None, default=None
        Multiplies the initial sample weights.
    min_weight_fraction_leaf : float, default=0.0
        If positive, replaces the weak learner's own. Without it, a tree gives even the lowest-weight class
        any leaf that holds that class alone, which limits what ``class_weight`` can do. ``"SAMME.R"``
        also adds its square to each class's fraction of the weight in a leaf, or a pure leaf would outvote
        any class weight.
    warm_start : bool, default=False
        Keep the fitted rounds, and add to them up to ``n_estimators``.
    early_stopping : bool, default=False
        Stop when the validation ``scoring`` has not improved for ``n_iter_no_change`` rounds,
        and keep the best round.
    scoring : "loss", str, callable or None, default="loss"
        What early stopping follows: the loss, a scikit-learn scorer's name, a function
        ``scorer(estimator, X, y)`` for which higher is better, or None for ``score``.
    validation_fraction : float, default=0.1
        The fraction of the rows that early stopping holds out, if ``fit`` gets no ``X_val``.
    n_iter_no_change : int, default=10
        The number of rounds without improvement after which to stop.
    random_state : int, RandomState or None, default=None
        Seeds the weak learners, resampling and the choice of validation rows.
    n_jobs : int or None, default=None
        The number of threads. None uses every available core, or those allotted to a joblib worker. The
        model does not depend on it.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The labels, in the order of the probabilities.
    calibration_ : object or None
        With ``probability="calibrated"``, the scores' ``factors`` and their ``shrinkage`` towards the
        class ``prior`` after some numbers of ``rounds``.

    Examples
    --------
    >>> from stagewise import AdaBoostClassifier
    >>> X = [[1.0, "red"], [2.0, "red"], [None, "blue"], [4.0, "blue"]]
    >>> AdaBoostClassifier().fit(X, ["no", "no", "yes", "yes"]).predict([[3.5, "blue"]])
    array(['yes'], dtype='<U3')
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = ReweightingClassifier.parameter_constraints | {
        "resample": IS_BOOLEAN | one_of("balanced"),
        "algorithm": one_of(*_ALGORITHMS)
        | Constraint("a subclass of Rule with a name and answers", is_rule_class),
        "probability": one_of("calibrated", "posterior", "sklearn"),
    }
    algorithm: str | type[Rule]
    probability: str
    calibration_: Calibration | None

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        algorithm: str | type[Rule] = "SAMME",
        probability: str = "calibrated",
        target_accuracy: float | None = None,
        weight_trimming: float = 0.0,
        trim_by: str = "weight",
        resample: bool | str = False,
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
        return (
            _ALGORITHMS[self.algorithm]
            if isinstance(self.algorithm, str)
            else wrap_custom_rule(self.algorithm)
        )

    def find_local_only_setting(self) -> str | None:
        return super().find_local_only_setting() if isinstance(self.algorithm, str) else "A custom algorithm"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.algorithm == "MH"
        return tags

    def _complete_config(self, config: FitConfig, schema: Schema) -> FitConfig:
        return replace(
            super()._complete_config(config, schema),
            rule_options={"smoothing": float(self.min_weight_fraction_leaf) ** 2}
            if config.rule_class is RealAdaBoost
            else {},
            is_calibrated=self.probability == "calibrated",
        )

    def _create_validator(self) -> DataValidator:
        validator = super()._create_validator()
        # With unbalanced weights, the weighted error would undo the balance of the weak learner's sample.
        balance = ("balanced",) if self.resample == "balanced" else ()
        class_weights = balance + validator.class_weights
        return replace(validator, allows_multilabel=self.algorithm == "MH", class_weights=class_weights)

    def _get_fitted_attributes(self, result: FitResult, target_shape: tuple[int, ...]) -> dict[str, Any]:
        return {"calibration_": result.calibration, "is_multilabel_": bool(target_shape)}

    def _transform_to_sum(self, scores: Floats) -> Floats:
        # The score of each binary problem is its log-odds, which are 2F.
        has_binary_problems = len(self.classes_) == 2 or len(self.ensemble_.rounds[0]) > 1
        return super()._transform_to_sum(scores / 2 if has_binary_problems else scores)

    def get_decision_transform(self, n_rounds: int) -> OutputTransform:
        # scikit-learn's weighted mean of the weak learners' outputs, which for SAMME are 1 or -1 / (K - 1)
        n_others, total = len(self.classes_) - 1, self.history_["vote"][:n_rounds].sum()
        if self.algorithm_name_ == RealAdaBoost.name:
            return OutputTransform(n_others / total)
        if self.algorithm_name_ != DiscreteAdaBoost.name:
            return OutputTransform(1 / total)
        if n_others <= 1:
            return OutputTransform(2 * n_others / total)
        return OutputTransform((1 + 1 / n_others) / total, -1 / n_others)

    def get_logit_transform(self, n_rounds: int) -> OutputTransform:
        if self.probability == "sklearn":
            decision = self.get_decision_transform(n_rounds)
            divisor = 1 if self.is_multilabel_ else max(self.n_classes_ - 1, 1)
            return OutputTransform(decision.scale / divisor, decision.offset / divisor)
        if self.probability == "posterior":
            # Each class's probability against the rest, which the softmax then scales to sum to 1.
            is_one_vs_rest = len(self.ensemble_.rounds[0]) > 1 and not self.is_multilabel_
            return OutputTransform(link="log_sigmoid") if is_one_vs_rest else IDENTITY
        if self.calibration_ is None:
            raise ValueError(
                'This model was fitted without calibration. Fit it again with probability="calibrated".'
            )
        return self.calibration_.get_transform(n_rounds)


class AdaBoostRegressor(Regressor, _AdaBoost):
    """AdaBoost.R2: scikit-learn's model, with missing values and categories.

    Parameters
    ----------
    estimator : Tree, Linear, scikit-learn estimator, list of them or None, default=None
        The weak learner, which need not take weights. None is a tree of depth 3.
    loss : {"linear", "square", "exponential"}, default="linear"
        How a row's error, relative to the largest, changes its weight.

    The other parameters are `AdaBoostClassifier`'s.

    Examples
    --------
    >>> from stagewise import AdaBoostRegressor
    >>> X, y = [[x] for x in range(20)], [0.0] * 10 + [5.0] * 10
    >>> AdaBoostRegressor(random_state=0).fit(X, y).predict([[2], [17]])
    array([0., 5.])
    """

    parameter_constraints: ClassVar[dict[str, Constraint]] = Booster.parameter_constraints | {
        "loss": one_of(*RELATIVE_LOSSES)
    }
    loss: str

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        loss: str = "linear",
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
        return AdaBoostR2

    def _complete_config(self, config: FitConfig, schema: Schema) -> FitConfig:
        return replace(config, rule_options={"loss": self.loss})

    def find_local_only_setting(self) -> str:
        return "AdaBoost.R2"

    def _get_weak_learner(self) -> Any:
        return Tree(max_depth=3) if self.estimator is None else self.estimator

    def _get_weights_advice(self, has_weights: bool) -> None:
        return None
