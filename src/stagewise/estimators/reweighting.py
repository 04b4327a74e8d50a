"""The parameters that AdaBoost and LogitBoost share: weight trimming, resampling and a target accuracy."""

from dataclasses import replace
from typing import Any, ClassVar

from sklearn.base import clone

from stagewise.boosting.learners.factory import as_estimator_list
from stagewise.boosting.trainer import FitConfig
from stagewise.data.schema import Schema
from stagewise.estimators.base import Booster
from stagewise.estimators.tasks import Classifier
from stagewise.validation import IS_BOOLEAN, IS_NONE, Constraint, one_of, real_range


class ReweightingClassifier(Classifier, Booster):
    """A classifier whose algorithm lowers the weights of the rows that it has learned."""

    parameter_constraints: ClassVar[dict[str, Constraint]] = {
        **Booster.parameter_constraints,
        **Classifier.parameter_constraints,
        "target_accuracy": real_range(0, 1, "(]") | IS_NONE,
        "weight_trimming": real_range(0, 1),
        "trim_by": one_of("weight", "rows"),
        "resample": IS_BOOLEAN,
        "min_weight_fraction_leaf": real_range(0, 0.5, "[]"),
    }
    target_accuracy: float | None
    weight_trimming: float
    trim_by: str
    resample: bool | str
    min_weight_fraction_leaf: float

    def _get_weak_learner(self) -> Any:
        learner, fraction = super()._get_weak_learner(), self.min_weight_fraction_leaf
        if not fraction:
            return learner
        clones = [
            clone(item).set_params(min_weight_fraction_leaf=fraction) for item in as_estimator_list(learner)
        ]
        return clones if isinstance(learner, list | tuple) else clones[0]

    def _complete_config(self, config: FitConfig, schema: Schema) -> FitConfig:
        names = "target_accuracy", "weight_trimming", "trim_by", "resample"
        return replace(config, **{name: getattr(self, name) for name in names})

    def _get_weights_advice(self, has_weights: bool) -> str | None:
        return None if self.resample else "Pass resample=True to fit it on rows drawn by their weights."

    def find_local_only_setting(self) -> str | None:
        in_use = (name for name in ("weight_trimming", "resample") if getattr(self, name))
        return next(in_use, None) or super().find_local_only_setting()
