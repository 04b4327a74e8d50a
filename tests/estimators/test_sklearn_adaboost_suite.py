"""scikit-learn's AdaBoost tests, loaded from its installed wheel and run on stagewise's classes."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
from sklearn import ensemble

from stagewise import AdaBoostClassifier, AdaBoostRegressor

with mock.patch.multiple(
    ensemble, AdaBoostClassifier=AdaBoostClassifier, AdaBoostRegressor=AdaBoostRegressor
):
    _sklearn_tests = runpy.run_path(str(Path(ensemble.__file__).parent / "tests" / "test_weight_boosting.py"))

globals().update({name: test for name, test in _sklearn_tests.items() if name.startswith("test_")})
pytest.mark.xfail(reason="stagewise's weights cannot overflow, so there is no overflow warning", strict=True)(
    _sklearn_tests["test_sample_weights_infinite"]
)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def global_random_seed():
    return 42


def test_sklearn_tests_use_stagewise_classes():
    namespace = _sklearn_tests["test_iris"].__globals__
    assert (namespace["AdaBoostClassifier"], namespace["AdaBoostRegressor"]) == (
        AdaBoostClassifier,
        AdaBoostRegressor,
    )
