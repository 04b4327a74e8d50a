"""Probability calibration: its accuracy, its cost and its invariances."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.datasets import load_digits, make_classification
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import ExtraTreeClassifier
from sklearn.utils import estimator_checks

from stagewise import AdaBoostClassifier, Tree
from stagewise.boosting import calibration
from stagewise.boosting.temperature import create_tempered_loss
from stagewise.distributed.communicator import ParallelContext

parametrize_depth = pytest.mark.parametrize("depth", [1, 6], ids=["training rows", "refit"])


def make_noisy_data(n_rows, n_classes=2, **parameters):
    parameters = {"n_informative": 6, "flip_y": 0.1, "random_state": 0} | parameters
    return make_classification(n_rows, 10, n_classes=n_classes, **parameters)


def fit_adaboost(X, y, depth=1, weights=None, **parameters):
    return AdaBoostClassifier(Tree(depth), **{"n_jobs": 1} | parameters).fit(X, y, weights)


def compute_log_loss(logits, y, weights=None):
    return -np.average(log_softmax(logits, axis=1)[np.arange(len(y)), y], weights=weights)


def compute_loss_ratio(logits, y, weights=None):
    """Return the log-loss of ``logits`` divided by their log-loss at the best temperature."""
    best = minimize_scalar(lambda x: compute_log_loss(logits * np.exp(x), y, weights), bounds=(-8, 8)).fun
    return compute_log_loss(logits, y, weights) / best


@pytest.fixture
def refit_rounds(monkeypatch):
    """Return a list that collects the number of rounds requested for each refit."""
    rounds, run_boosting = [], calibration.run_boosting
    monkeypatch.setattr(
        calibration, "run_boosting", lambda *args: rounds.append(args[3]) or run_boosting(*args)
    )
    return rounds


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("depth", [1, 3, 8])
def test_every_stage_is_near_the_best_temperature(depth, n_classes):
    X, y = make_noisy_data(8000, n_classes)
    model = fit_adaboost(X[:3000], y[:3000], depth, n_estimators=100)
    for n_rounds in (1, 10, 40, 100):
        assert compute_loss_ratio(model.truncated(n_rounds).predict_log_proba(X[3000:]), y[3000:]) < 1.05
    assert_array_equal(model.predict_proba(X).argmax(axis=1), model.predict(X))


@parametrize_depth
def test_pure_noise_gives_prior_log_loss(depth):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(10_000, 10)), random.integers(2, size=10_000)
    model = fit_adaboost(X[:5000], y[:5000], depth, n_estimators=200)
    assert compute_log_loss(model.predict_log_proba(X[5000:]), y[5000:]) < 1.02 * np.log(2)
    assert_array_equal(model.predict_proba(X).argmax(axis=1), model.predict(X))


@pytest.mark.parametrize("minority_weight", [1, 300])
def test_sampling_handles_rare_classes_and_large_weights(minority_weight):
    X, y = make_noisy_data(100_000, weights=[0.995], flip_y=0.001)
    weights = np.where(y == 1, minority_weight, 1.0)
    model = fit_adaboost(X[::2], y[::2], weights=weights[::2], n_estimators=20)
    assert compute_loss_ratio(model.predict_log_proba(X[1::2]), y[1::2], weights[1::2]) < 1.08


def test_low_cardinality_rows_are_not_merged_as_duplicates():
    X = np.random.default_rng(0).integers(2, size=(4000, 2))
    y = X[:, 0] ^ X[:, 1]
    assert fit_adaboost(X, y, 2).predict_proba(X)[np.arange(len(y)), y].min() > 0.99


def test_only_large_model_triggers_short_refit(refit_rounds):
    X, y = make_noisy_data(5000)
    fit_adaboost(X, y, n_estimators=200)
    fit_adaboost(X, y, 2)
    AdaBoostClassifier(ExtraTreeClassifier(max_depth=1), random_state=0).fit(X, y)
    assert refit_rounds == []
    fit_adaboost(X, y, 6, n_estimators=200)
    assert refit_rounds == [25]


def test_risky_extrapolation_triggers_refits_on_all_folds(refit_rounds):
    """Shallow trees on many well-separated classes: the best factor is still growing fast after a refit."""
    X, y = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [1200])
    model = fit_adaboost(X[train], y[train], 4, n_estimators=100, random_state=0)
    assert refit_rounds == [13] * 4
    assert compute_loss_ratio(model.predict_log_proba(X[test]), y[test]) < 1.05


def test_sklearn_learner_triggers_one_short_refit(refit_rounds):
    X, y = make_noisy_data(4200)
    model = AdaBoostClassifier(GaussianNB(), learning_rate=0.1, n_estimators=20).fit(X[:200], y[:200])
    assert refit_rounds == [5]
    assert compute_loss_ratio(model.predict_log_proba(X[200:]), y[200:]) < 1.15


def test_learner_with_few_coefficients_triggers_no_refit(refit_rounds):
    X, y = make_noisy_data(12_000)
    model = AdaBoostClassifier(GaussianNB(), learning_rate=0.1, n_estimators=10).fit(X[:8000], y[:8000])
    assert refit_rounds == []
    assert compute_loss_ratio(model.predict_log_proba(X[8000:]), y[8000:]) < 1.02


def test_failed_refit_falls_back_to_training_rows():
    class MinimumRowsClassifier(GaussianNB):
        def fit(self, X, y, sample_weight=None):
            if len(X) < 100:
                raise ValueError("too few rows")
            return super().fit(X, y, sample_weight)

    X, y = make_noisy_data(100)
    assert compute_log_loss(
        AdaBoostClassifier(MinimumRowsClassifier(), n_estimators=3).fit(X, y).predict_log_proba(X), y
    ) < np.log(2)


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_sklearn_sample_weight_equivalence_check_passes(layout):
    check = getattr(estimator_checks, f"check_sample_weight_equivalence_on_{layout}_data")
    check("AdaBoostClassifier", AdaBoostClassifier())


@pytest.mark.parametrize(("n_rows", "depth"), [(4000, 1), (1500, 2)], ids=["training rows", "refit"])
def test_weights_equal_shuffled_relabelled_duplicates(n_rows, depth):
    X, y = make_noisy_data(n_rows, 3)
    random = np.random.default_rng(0)
    counts = random.integers(4, size=n_rows)
    copies = random.permutation(np.repeat(np.arange(n_rows), counts))
    weighted, repeated = (
        fit_adaboost(X, y, depth, counts * 1e-9),
        fit_adaboost(X[copies], 2 - y[copies], depth),
    )
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X)[:, ::-1], atol=1e-6)


@parametrize_depth
def test_calibration_is_invariant_to_threads_seed_and_warm_start(depth):
    X, y = make_noisy_data(6000)
    expected = fit_adaboost(X, y, depth, n_estimators=30, random_state=0).predict_proba(X)
    warm = fit_adaboost(X, y, depth, n_estimators=10, random_state=0, warm_start=True)
    assert_array_equal(warm.set_params(n_estimators=30).fit(X, y).predict_proba(X), expected)
    assert_array_equal(fit_adaboost(X, y, depth, n_estimators=30, n_jobs=2).predict_proba(X), expected)


def test_calibration_does_not_consume_random_state():
    X, y = make_noisy_data(300)
    states = {name: np.random.RandomState(0) for name in ("calibrated", "posterior")}
    for name, state in states.items():
        fit_adaboost(X, y, 3, probability=name, random_state=state)
    assert states["calibrated"].rand() == states["posterior"].rand()


@pytest.mark.parametrize("y", [[0, 0], [0, 1], [0] * 10 + [1] * 10, [0] * 19 + [1], [0] * 9 + [1] * 9 + [2]])
def test_tiny_datasets_give_moderate_probabilities(y):
    X = np.arange(len(y), dtype=float)[:, None]
    model = fit_adaboost(X, y, 2)
    probabilities = model.predict_proba(X)
    assert_array_equal(probabilities.argmax(axis=1), y)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.min() > 1e-3


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_thousands_of_classes_take_less_memory_than_their_scores():
    y = np.arange(30_000) % 3000
    X = y[:, None] + np.random.default_rng(0).normal(size=(len(y), 2))
    fit_adaboost(X[:50], y[:50] % 5, 3, n_estimators=2)  # compiles
    tracemalloc.start()
    model = fit_adaboost(X, y, 6, n_estimators=5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(y) * 3000 * 8 / 3
    assert compute_log_loss(model.predict_log_proba(X[:500]), y[:500]) < np.log(3000)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_tempered_loss_is_optimal_at_any_scale(n_classes):
    random = np.random.default_rng(0)
    logits, weights = random.normal(size=(20_000, n_classes)), random.random(20_000)
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=1).astype(np.int32)
    scores = np.diff(logits) if n_classes == 2 else logits
    loss = create_tempered_loss(y, weights, n_classes, ParallelContext())
    best = compute_log_loss(logits, y, weights) / compute_loss_ratio(logits, y, weights)
    assert_allclose([loss(scores * scale) for scale in (1, 1e-6, 1e6)], best, rtol=1e-3)
    assert loss(-scores) == pytest.approx(np.log(n_classes), rel=1e-2)


def test_tempered_loss_ranks_scores_without_errors():
    loss = create_tempered_loss(np.array([0, 0, 1, 1], np.int32), np.ones(4), 2, ParallelContext())
    assert loss(np.array([[-1], [-0.01], [0.01], [1]])) > loss(np.array([[-1.0], [-1], [1], [1]])) > 0.1


def make_imbalanced_data(prior, signal):
    random = np.random.default_rng(0)
    X = random.normal(size=(11_500, 8))
    y = (np.log(prior) + signal * X[:, : len(prior)] + random.gumbel(size=(len(X), len(prior)))).argmax(
        axis=1
    )
    return X[:1500], y[:1500], X[1500:], y[1500:]


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R", "gentle", "MH"])
@pytest.mark.parametrize("depth", [1, 8])
@pytest.mark.parametrize(
    ("prior", "signal"), [([0.94, 0.06], 0), ([0.94, 0.06], 0.3), ([0.8, 0.14, 0.06], 0.1)]
)
def test_log_loss_does_not_exceed_class_prior(prior, signal, depth, algorithm):
    X, y, X_test, y_test = make_imbalanced_data(prior, signal)
    model = fit_adaboost(X, y, depth, n_estimators=40, algorithm=algorithm)
    prior_loss = -np.log(np.bincount(y) / len(y))[y_test].mean()
    for round_count in 7, len(model):
        assert (
            compute_log_loss(model.truncated(round_count).predict_log_proba(X_test), y_test)
            < 1.005 * prior_loss
        )


def make_rare_class_data(n_rows, rate, signal, seed):
    """Return training and test rows of a logistic model in which about ``rate`` of the rows are positive."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows + 20_000, 8))
    latent = signal * (1.3 * X[:, 0] + 0.6 * X[:, 1] * X[:, 2] - 0.9 * X[:, 3]) + random.logistic(size=len(X))
    y = (latent > np.quantile(latent, 1 - rate)).astype(int)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def compute_prior_loss_ratio(X, y, X_test, y_test, depth, **parameters):
    """Fit a model, and return its test log-loss divided by that of the class prior."""
    logits = fit_adaboost(X, y, depth, random_state=0, **parameters).predict_log_proba(X_test)
    return compute_log_loss(logits, y_test) / -np.log(np.bincount(y) / len(y))[y_test].mean()


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(("n_rows", "rate"), [(8000, 0.005), (4000, 0.02), (12_000, 0.05)])
def test_real_adaboost_beats_prior_on_rare_class(n_rows, rate, depth, early_stopping):
    for seed in range(2):
        data = make_rare_class_data(n_rows, rate, 2.5, seed)
        assert (
            compute_prior_loss_ratio(*data, depth, algorithm="SAMME.R", early_stopping=early_stopping) < 0.9
        )


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("rate", [0.005, 0.02])
def test_real_adaboost_matches_prior_on_rare_class_without_signal(rate, depth):
    assert (
        compute_prior_loss_ratio(*make_rare_class_data(4000, rate, 0, 0), depth, algorithm="SAMME.R") < 1.01
    )


@pytest.mark.parametrize("algorithm", ["SAMME", "SAMME.R", "gentle", "MH"])
def test_single_positive_row_gives_prior_log_loss(algorithm):
    X, _, X_test, y_test = make_rare_class_data(300, 0.005, 0, 0)
    y = (np.arange(len(X)) == 0).astype(int)
    assert compute_prior_loss_ratio(X, y, X_test, y_test, 6, algorithm=algorithm) < 1.01


def test_each_label_is_shrunk_towards_its_own_prior():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(3000, 5)), (random.random((3000, 3)) < [0.05, 0.3, 0.8]).astype(int)
    model = fit_adaboost(X[:1500], y[:1500], 6, algorithm="MH", n_estimators=20)
    assert np.abs(model.predict_proba(X[1500:]) - y[:1500].mean(axis=0)).mean() < 0.01


def test_informative_scores_are_not_shrunk():
    X, y, X_test, _ = make_imbalanced_data([0.94, 0.06], 3)
    model = fit_adaboost(X, y, 3)
    assert_array_equal(model.predict_proba(X_test).argmax(axis=1), model.predict(X_test))
