"""Real and Gentle AdaBoost and AdaBoost.MH support the features of discrete AdaBoost."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import parametrize_with_checks

from stagewise import AdaBoostClassifier, LogitBoostClassifier, Tree

ALGORITHMS = ["SAMME.R", "gentle", "MH"]
SAMPLING_OPTIONS = [{}, {"weight_trimming": 0.1}, {"resample": True}, {"resample": "balanced"}]
parametrize_n_classes = pytest.mark.parametrize("n_classes", [2, 3])


@pytest.fixture(params=ALGORITHMS)
def model(request):
    return AdaBoostClassifier(Tree(2), algorithm=request.param, n_estimators=8, random_state=0)


def test_missing_values_and_categories_are_learned(model):
    random = np.random.default_rng(0)
    size, colour = random.normal(size=300), random.choice(list("abcde"), 300)
    size[::4] = np.nan
    X, y = (
        pd.DataFrame({"size": size, "colour": colour}),
        np.where(np.isnan(size), 2, np.isin(colour, ["b", "d"])),
    )
    np.testing.assert_array_equal(model.fit(X, y).predict(X), y)


@parametrize_n_classes
def test_sparse_input_matches_dense(model, make_classification_data, n_classes):
    X, y, weights = make_classification_data(n_classes)
    X[abs(X) < 1] = 0
    dense, X_sparse = clone(model).fit(X, y, weights), sparse.csr_array(X)
    np.testing.assert_allclose(
        model.fit(X_sparse, y, weights).predict_proba(X_sparse), dense.predict_proba(X)
    )


@parametrize_n_classes
def test_integer_weights_equal_repeated_rows(model, make_classification_data, n_classes):
    X, y, _ = make_classification_data(n_classes)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    repeated = clone(model).fit(X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(model.fit(X, y, counts).predict_proba(X), repeated.predict_proba(X), atol=1e-7)


@parametrize_n_classes
@pytest.mark.parametrize("sampling", SAMPLING_OPTIONS, ids=str)
def test_warm_start_equals_single_fit(model, make_classification_data, n_classes, sampling):
    X, y, _ = make_classification_data(n_classes)
    single_fit = clone(model.set_params(**sampling)).fit(X, y)
    model = pickle.loads(pickle.dumps(model.set_params(n_estimators=3, warm_start=True).fit(X, y)))
    model.set_params(n_estimators=8).fit(X, y)
    assert model.history_.keys() == single_fit.history_.keys()
    for name, values in single_fit.history_.items():
        np.testing.assert_allclose(model.history_[name], values, rtol=1e-12)
    np.testing.assert_allclose(model.predict_proba(X), single_fit.predict_proba(X), rtol=1e-10)


@parametrize_n_classes
def test_early_stopping_keeps_best_round(model, make_classification_data, n_classes):
    X, y, _ = make_classification_data(n_classes)
    fit_arguments = {"X": X[:300], "y": y[:300], "X_val": X[300:], "y_val": y[300:]}
    model.set_params(n_estimators=300, early_stopping=True, n_iter_no_change=5).fit(**fit_arguments)
    longer = clone(model).set_params(n_estimators=len(model) + 5, early_stopping=False).fit(**fit_arguments)
    assert len(model) == longer.history_["validation_loss"].argmin() + 1
    errors = 1 - np.array(list(longer.staged_score(X[300:], y[300:])))
    np.testing.assert_allclose(longer.history_["validation_error"], errors)


@parametrize_n_classes
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("learning_rate", [30.0, 1e99])
@pytest.mark.parametrize("probability", ["calibrated", "posterior", "sklearn"])
def test_huge_learning_rate_gives_finite_results(
    model, make_classification_data, n_classes, learning_rate, probability
):
    X, y, _ = make_classification_data(n_classes)
    model.set_params(learning_rate=learning_rate, probability=probability).fit(X, y)
    for values in (model.predict_log_proba(X), model.feature_importances_, *model.history_.values()):
        assert np.isfinite(values).all()
    np.testing.assert_allclose(model.predict_proba(X).sum(axis=1), 1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("sampling", [*SAMPLING_OPTIONS, {"early_stopping": True}], ids=str)
def test_single_class_is_always_predicted(model, make_classification_data, sampling):
    X, _, _ = make_classification_data(n_rows=40)
    sklearn_learners = {"SAMME.R": GaussianNB(), "gentle": LinearRegression(), "MH": RidgeClassifier()}
    for learner in (None, sklearn_learners[model.algorithm]):
        model.set_params(estimator=learner, **sampling).fit(X, ["only"] * 40)
        assert set(model.predict(X)) == {"only"}
        np.testing.assert_array_equal(model.predict_proba(X), np.ones((40, 1)))


@pytest.mark.parametrize("sampling", SAMPLING_OPTIONS[:3], ids=str)
def test_model_does_not_depend_on_n_jobs(model, make_classification_data, sampling):
    X, y, weights = make_classification_data(3, n_rows=14_000)
    model.set_params(n_estimators=3, **sampling)
    serial, parallel = (clone(model).set_params(n_jobs=n_jobs).fit(X, y, weights) for n_jobs in (1, 2))
    np.testing.assert_equal(serial.history_, parallel.history_)
    np.testing.assert_array_equal(serial.predict_proba(X), parallel.predict_proba(X))


def get_expected_failures(estimator):
    checks = [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")]
    return dict.fromkeys(checks, "rows are drawn at random") if estimator.resample else {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [AdaBoostClassifier(algorithm=algorithm) for algorithm in ALGORITHMS]
    + [
        AdaBoostClassifier(n_estimators=10, weight_trimming=0.1, target_accuracy=0.99),
        AdaBoostClassifier(n_estimators=10, resample="balanced"),
        LogitBoostClassifier(n_estimators=10, resample=True),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)
