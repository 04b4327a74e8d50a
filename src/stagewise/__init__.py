"""AdaBoost and its family, with exact splits at histogram speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagewise.analysis.analysis import Analysis as Analysis
    from stagewise.analysis.analysis import analyze as analyze
    from stagewise.analysis.bounds import Bound as Bound
    from stagewise.analysis.convergence import Verdict as Verdict
    from stagewise.analysis.dependence import PartialDependence as PartialDependence
    from stagewise.analysis.explanation import Explanation as Explanation
    from stagewise.analysis.shap import shap_values as shap_values
    from stagewise.boosting.learners.linear import Linear as Linear
    from stagewise.boosting.learners.tree import Tree as Tree
    from stagewise.boosting.problem import Problem as Problem
    from stagewise.boosting.rule import Degenerate as Degenerate
    from stagewise.boosting.rule import Rule as Rule
    from stagewise.boosting.rule import Task as Task
    from stagewise.estimators.adaboost import AdaBoostClassifier as AdaBoostClassifier
    from stagewise.estimators.adaboost import AdaBoostRegressor as AdaBoostRegressor
    from stagewise.estimators.additive import L2BoostRegressor as L2BoostRegressor
    from stagewise.estimators.additive import LogitBoostClassifier as LogitBoostClassifier
    from stagewise.estimators.auto import AutoBoostClassifier as AutoBoostClassifier
    from stagewise.estimators.auto import AutoBoostRegressor as AutoBoostRegressor
    from stagewise.estimators.export import to_onnx as to_onnx
    from stagewise.estimators.gam import GAMBoostClassifier as GAMBoostClassifier
    from stagewise.estimators.gam import GAMBoostRegressor as GAMBoostRegressor
    from stagewise.estimators.gradient import GradientBoostingClassifier as GradientBoostingClassifier
    from stagewise.estimators.gradient import GradientBoostingRegressor as GradientBoostingRegressor
    from stagewise.estimators.sklearn_import import from_sklearn as from_sklearn
    from stagewise.model.serialization.container import ModelFileError as ModelFileError
    from stagewise.model.serialization.model_file import load as load
    from stagewise.model.terms import Readout as Readout
    from stagewise.model.terms import Term as Term

__version__ = "0.1.0"

# Names load on first use, so that `stagewise --help` pays for neither scikit-learn nor Numba.
_MODULE_OF = {
    "AdaBoostClassifier": "stagewise.estimators.adaboost",
    "AdaBoostRegressor": "stagewise.estimators.adaboost",
    "Analysis": "stagewise.analysis.analysis",
    "AutoBoostClassifier": "stagewise.estimators.auto",
    "AutoBoostRegressor": "stagewise.estimators.auto",
    "Bound": "stagewise.analysis.bounds",
    "Degenerate": "stagewise.boosting.rule",
    "Explanation": "stagewise.analysis.explanation",
    "GAMBoostClassifier": "stagewise.estimators.gam",
    "GAMBoostRegressor": "stagewise.estimators.gam",
    "GradientBoostingClassifier": "stagewise.estimators.gradient",
    "GradientBoostingRegressor": "stagewise.estimators.gradient",
    "L2BoostRegressor": "stagewise.estimators.additive",
    "Linear": "stagewise.boosting.learners.linear",
    "LogitBoostClassifier": "stagewise.estimators.additive",
    "ModelFileError": "stagewise.model.serialization.container",
    "PartialDependence": "stagewise.analysis.dependence",
    "Problem": "stagewise.boosting.problem",
    "Readout": "stagewise.model.terms",
    "Rule": "stagewise.boosting.rule",
    "Task": "stagewise.boosting.rule",
    "Term": "stagewise.model.terms",
    "Tree": "stagewise.boosting.learners.tree",
    "Verdict": "stagewise.analysis.convergence",
    "analyze": "stagewise.analysis.analysis",
    "from_sklearn": "stagewise.estimators.sklearn_import",
    "load": "stagewise.model.serialization.model_file",
    "shap_values": "stagewise.analysis.shap",
    "to_onnx": "stagewise.estimators.export",
}

__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
