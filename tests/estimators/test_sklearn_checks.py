"""scikit-learn's common estimator checks, run on the AdaBoost estimators."""

import pytest
from sklearn.utils import estimator_checks

from stagewise import AdaBoostClassifier, AdaBoostRegressor


def get_expected_failures(estimator):
    if not isinstance(estimator, AdaBoostRegressor):
        return {}
    checks = [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")]
    return dict.fromkeys(checks, "rows are drawn at random")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@estimator_checks.parametrize_with_checks(
    [AdaBoostClassifier(), AdaBoostRegressor()], expected_failed_checks=get_expected_failures
)
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator_class", [AdaBoostClassifier, AdaBoostRegressor])
def test_sklearn_column_name_check_passes(estimator_class):
    estimator_checks.check_dataframe_column_names_consistency(estimator_class.__name__, estimator_class())
