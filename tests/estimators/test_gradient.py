"""LogitBoost, L2Boosting and gradient boosting, through their public interface."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, logsumexp, softmax
from sklearn import metrics
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from stagewise import GradientBoostingClassifier as Classifier
from stagewise import GradientBoostingRegressor as Regressor
from stagewise import L2BoostRegressor, Linear, LogitBoostClassifier, Tree

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

METHODS = ["newton", "gradient"]
LOSSES = ["squared_error", "absolute_error", "huber", "quantile", "poisson"]
MODELS = [
    LogitBoostClassifier(),
    L2BoostRegressor(),
    L2BoostRegressor(Linear()),
    Classifier(),
    Classifier(method="gradient"),
    Classifier(loss="exponential"),
    Regressor(method="gradient"),
    *(Regressor(loss=loss) for loss in LOSSES),
]
parametrize_models = pytest.mark.parametrize("model", MODELS, ids=repr)


def clone_with(model, **parameters):
    return clone(model).set_params(**{"n_estimators": 8, "random_state": 0} | parameters)


def predict_scores(model, X):
    return model.decision_function(X) if is_classifier(model) else model.predict(X)


@pytest.fixture
def make_data_for(make_classification_data, make_regression_data):
    def make_data(model, n_rows=400):
        if is_classifier(model):
            return make_classification_data(2 if getattr(model, "loss", None) == "exponential" else 3, n_rows)
        return make_regression_data(n_rows)

    return make_data


def get_expected_failures(model):
    checks = [f"check_sample_weight_equivalence_on_{layout}_data" for layout in ("dense", "sparse")]
    return dict.fromkeys(checks, "rows are drawn at random") if getattr(model, "subsample", 1) < 1 else {}


@parametrize_with_checks(
    [clone_with(model, n_estimators=15, learning_rate=0.5) for model in [*MODELS, Regressor(subsample=0.7)]],
    expected_failed_checks=get_expected_failures,
)
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


@parametrize_models
@pytest.mark.parametrize("min_count", [0, 2])
def test_integer_weights_equal_repeated_rows(make_data_for, model, min_count):
    X, y, _ = make_data_for(model, 200)
    counts = np.random.default_rng(0).integers(min_count, 6, len(y))
    repeated = clone_with(model).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(
        predict_scores(clone_with(model).fit(X, y, counts), X), predict_scores(repeated, X), atol=1e-9
    )


@parametrize_models
def test_unpenalized_model_does_not_depend_on_weight_scale(make_data_for, model):
    X, y, weights = make_data_for(model)
    if hasattr(model, "method"):
        model = clone_with(model, l2_regularization=0, min_child_weight=0, min_samples_leaf=10)
    expected = predict_scores(clone_with(model).fit(X, y, weights), X)
    for scale in 1e-300, 1e300:
        assert_allclose(predict_scores(clone_with(model).fit(X, y, weights * scale), X), expected, atol=1e-9)


@parametrize_models
def test_wide_weight_range_gives_finite_scores(make_data_for, model):
    X, y, _ = make_data_for(model)
    for exponent in 100, 155, 300:
        weights = np.logspace(-exponent, exponent, len(y))
        assert np.isfinite(predict_scores(clone_with(model).fit(X, y, weights), X)).all()


@parametrize_models
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("learning_rate", [30, 1e90])
def test_huge_learning_rate_gives_finite_results(make_data_for, model, learning_rate):
    X, y, _ = make_data_for(model)
    model = clone_with(model, learning_rate=learning_rate, n_estimators=20).fit(X, y)
    assert np.isfinite(model.predict_proba(X) if is_classifier(model) else model.predict(X)).all()
    assert np.isfinite(model.history_["loss"]).all()
    assert np.isfinite(model.feature_importances_).all()


def test_divergence_warns_and_warm_start_adds_no_rounds(make_regression_data):
    X, y, _ = make_regression_data()
    model, round_counts = Regressor(learning_rate=1e20, warm_start=True), []
    for _ in range(2):
        with pytest.warns(ConvergenceWarning, match="diverging"):
            round_counts.append(len(model.fit(X, y)))
    assert round_counts[0] == round_counts[1] < model.n_estimators


@parametrize_models
def test_warm_start_and_truncation_equal_single_fits(make_data_for, model):
    X, y, weights = make_data_for(model)
    model = clone_with(model, **({"subsample": 0.6, "max_features": 3} if hasattr(model, "method") else {}))
    single_fit, warm = (
        clone_with(model).fit(X, y, weights),
        clone_with(model, n_estimators=3, warm_start=True),
    )
    assert_array_equal(predict_scores(warm.fit(X, y, weights), X), predict_scores(single_fit.truncated(3), X))
    warm = pickle.loads(pickle.dumps(warm)).set_params(n_estimators=8).fit(X, y, weights)
    assert_array_equal(predict_scores(warm, X), predict_scores(single_fit, X))
    assert_array_equal(warm.history_["loss"], single_fit.history_["loss"])


def test_warm_start_rejects_changed_loss(make_regression_data):
    X, y, _ = make_regression_data()
    model = clone_with(Regressor(warm_start=True)).fit(X, y)
    with pytest.raises(ValueError, match="cannot change the loss"):
        model.set_params(loss="poisson").fit(X, y)


@pytest.mark.parametrize(
    ("model", "metric"),
    [
        (LogitBoostClassifier(), metrics.log_loss),
        (Classifier(), metrics.log_loss),
        (L2BoostRegressor(), metrics.mean_squared_error),
        (Regressor(loss="absolute_error"), metrics.mean_absolute_error),
        (Regressor(loss="quantile"), lambda y, actual: metrics.mean_pinball_loss(y, actual, alpha=0.9)),
        (Regressor(loss="poisson"), lambda y, actual: metrics.mean_poisson_deviance(y, actual) / 2),
    ],
)
def test_early_stopping_keeps_round_with_lowest_validation_loss(make_data_for, model, metric):
    X, y, _ = make_data_for(model)
    model = clone_with(model, n_estimators=200, learning_rate=0.8, n_iter_no_change=3, early_stopping=True)
    model.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    longer = clone_with(model, early_stopping=False, n_estimators=len(model) + 3).fit(X[:300], y[:300])
    stages = (longer.staged_predict_proba if is_classifier(model) else longer.staged_predict)(X[300:])
    losses = [metric(y[300:], stage) for stage in stages]
    assert len(model) == np.argmin(losses) + 1
    assert_allclose(model.history_["validation_loss"], losses[:-3])


@pytest.mark.parametrize(
    "model", [LogitBoostClassifier(), Classifier(subsample=0.5, max_features=3), Regressor(loss="huber")]
)
def test_model_does_not_depend_on_n_jobs(make_data_for, model):
    X, y, weights = make_data_for(model, 15_000)
    serial, parallel = (
        clone_with(model, n_estimators=3, n_jobs=n_jobs).fit(X, y, weights) for n_jobs in (1, 3)
    )
    assert_array_equal(predict_scores(serial, X), predict_scores(parallel, X))
    assert_array_equal(serial.history_["loss"], parallel.history_["loss"])


@parametrize_models
def test_sparse_input_with_missing_values_matches_dense(make_data_for, model):
    X, y, weights = make_data_for(model)
    X[X < 0.3], X[::7, 0] = 0, np.nan
    actual = predict_scores(clone_with(model).fit(sparse.csr_array(X), y, weights), sparse.csr_array(X))
    assert_allclose(actual, predict_scores(clone_with(model).fit(X, y, weights), X), atol=1e-9)


@parametrize_models
def test_categories_and_missing_values_are_learned(model):
    frame = pd.DataFrame({"kind": ["a", "b", "c", None] * 30})
    y = np.tile([1, 2, 1, 2], 30)
    assert_array_equal(
        clone_with(model, n_estimators=40, learning_rate=0.5).fit(frame, y).predict(frame).round(), y
    )


@pytest.mark.parametrize("max_bins", [None, 16])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "model",
    [Classifier(), Classifier(subsample=0.5, min_split_gain=0.2), *(Regressor(loss=loss) for loss in LOSSES)],
    ids=repr,
)
def test_constrained_scores_are_monotonic(model, method, max_bins):
    random = np.random.default_rng(0)
    X = random.random((400, 3))
    y = 8 + 3 * (X[:, 0] - X[:, 1]) + np.sin(12 * X).sum(axis=1) + random.normal(0, 0.5, 400)
    X[random.random(X.shape) < 0.1] = np.nan
    model = clone_with(model, method=method, max_bins=max_bins, max_depth=5, learning_rate=0.5)
    model.set_params(monotonic_cst=[1, -1, 0]).fit(X, y > 8 if is_classifier(model) else y)
    for feature, direction in enumerate([1, -1]):
        grid = X[:60].repeat(50, axis=0)
        grid[:, feature] = np.tile(np.linspace(0, 1, 50), 60)
        increments = direction * np.diff(predict_scores(model, grid).reshape(60, 50))
        assert increments.min() >= 0
        assert increments.sum(axis=1).mean() > 0.5


def test_monotonic_cst_accepts_column_names(make_regression_data):
    X, y, _ = make_regression_data()
    frame = pd.DataFrame(X, columns=list("abcdef"))
    by_name = clone_with(Regressor(monotonic_cst={"d": -1})).fit(frame, y)
    by_index = clone_with(Regressor(monotonic_cst=[0, 0, 0, -1, 0, 0])).fit(X, y)
    assert_array_equal(by_name.predict(frame), by_index.predict(X))
    with pytest.raises(ValueError, match="no order"):
        by_name.fit(frame.assign(d=["x", "y"] * 200), y)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson"])
def test_splits_and_leaf_values_use_only_subsampled_rows(loss):
    X, y = np.arange(1000.0)[:, None], np.random.default_rng(0).uniform(1, 2, 1000)
    model = Regressor(method="gradient", loss=loss, subsample=0.3, max_depth=None, max_bins=None)
    model = clone_with(model, n_estimators=1, learning_rate=1).fit(X, y)
    tree = model.estimators_[0, 0].tree_
    assert 250 < tree.n_node_samples[0] < 350
    assert np.isclose(model.predict(X), y, rtol=1e-12).sum() == tree.n_leaves


def test_max_features_samples_features_at_random(make_regression_data):
    X, *_ = make_regression_data()
    for max_features, expected in (None, {2}), (1, set(range(6))):
        model = clone_with(Regressor(max_depth=1, max_features=max_features), n_estimators=40).fit(X, X[:, 2])
        assert {weak_learner.tree_.feature[0] for weak_learner in model.estimators_[:, 0]} == expected


@pytest.mark.parametrize("method", METHODS)
def test_weak_learner_outputs_sum_to_scores(make_classification_data, method):
    X, y, _ = make_classification_data(3)
    model = clone_with(Classifier(method=method, min_split_gain=1)).fit(X, y)
    assert model.estimators_.shape == (8, 3)
    outputs = np.array(
        [[weak_learner.predict(X) for weak_learner in round_learners] for round_learners in model.estimators_]
    )
    log_counts, learning_rate = np.log(np.bincount(y)), 0.1 if method == "gradient" else 0.05
    assert_allclose(
        log_counts - log_counts.mean() + learning_rate * outputs.sum(axis=0).T, model.decision_function(X)
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("means", [(0, 3), (1e-3, 1e6), (1e-30, 5e-30), (1e100, 5e100)])
def test_poisson_converges_to_extreme_means(method, means):
    X, y = np.repeat([0.0, 1], [995, 5])[:, None], np.repeat(means, [995, 5])
    model = Regressor(
        method=method, loss="poisson", learning_rate=0.5, l2_regularization=0, min_child_weight=0
    )
    assert_allclose(model.fit(X, y).predict([[0], [1]]), means, rtol=1e-4, atol=0 if means[0] else 1e-9)


SQUARED = {"loss": lambda y, f: (y - f) ** 2, "gradient": lambda y, f: f - y}
POISSON = {"loss": lambda y, f: np.exp(f) - y * f, "gradient": lambda y, f: np.exp(f) - y, "link": "log"}
LOGISTIC = {"loss": lambda y, f: np.logaddexp(0, f) - y * f, "gradient": lambda y, f: expit(f) - y}
SOFTMAX = {
    "loss": lambda y, f: logsumexp(f, axis=1) - f[np.arange(len(y)), y],
    "gradient": lambda y, f: softmax(f, axis=1) - np.eye(3)[y],
    "hessian": lambda y, f: softmax(f, axis=1) * (1 - softmax(f, axis=1)),
}
ABSOLUTE = {"loss": lambda y, f: abs(y - f), "gradient": lambda y, f: np.where(y < f, 1, -1)}


@pytest.mark.parametrize(
    ("model", "loss_attributes", "n_classes"),
    [
        (Regressor(), SQUARED | {"hessian": lambda y, f: 1.0}, 0),
        (Regressor(method="gradient"), SQUARED, 0),
        (Regressor(loss="poisson"), POISSON | {"hessian": lambda y, f: np.exp(f)}, 0),
        (Regressor(loss="poisson", method="gradient"), POISSON, 0),
        (Classifier(), LOGISTIC | {"hessian": lambda y, f: expit(f) * expit(-f)}, 2),
        (Classifier(method="gradient"), SOFTMAX, 3),
    ],
)
def test_custom_loss_matches_built_in_loss(
    make_classification_data, make_regression_data, model, loss_attributes, n_classes
):
    X, y, weights = make_classification_data(n_classes) if n_classes else make_regression_data()
    model = clone_with(model, n_estimators=5, min_samples_leaf=10)
    custom = clone_with(model, n_estimators=5, loss=SimpleNamespace(**loss_attributes)).fit(X, y, weights)
    assert_allclose(predict_scores(custom, X), predict_scores(model.fit(X, y, weights), X), atol=1e-9)


@pytest.mark.parametrize("scale", [1.0, 1e-40, 1e40])
def test_custom_absolute_loss_gives_leaf_medians(scale):
    y = np.random.default_rng(0).normal([[0], [3]], size=(2, 51)) * scale
    model = Regressor(loss=SimpleNamespace(**ABSOLUTE), n_estimators=1, learning_rate=1)
    assert_allclose(model.fit([[0]] * 51 + [[1]] * 51, y.ravel()).predict([[0], [1]]), np.median(y, axis=1))


def test_custom_loss_with_log_link_does_not_overshoot():
    X, y = np.repeat([0.0, 1], [9999, 1])[:, None], np.repeat([1e-3, 1e6], [9999, 1])
    model = Regressor(loss=SimpleNamespace(**POISSON, hessian=lambda y, f: np.exp(f)), learning_rate=0.5)
    assert_allclose(model.fit(X, y).predict([[1]]), 1e6, rtol=1e-4)


def test_custom_loss_without_minimum_in_pure_leaf_takes_bounded_step(make_classification_data):
    X, y, _ = make_classification_data()
    loss = SimpleNamespace(
        loss=lambda y, f: np.exp((0.5 - y) * f), gradient=lambda y, f: (0.5 - y) * np.exp((0.5 - y) * f)
    )
    model = clone_with(Classifier(loss=loss, subsample=0.5, max_depth=5)).fit(X, y)
    assert model.history_["loss"][-1] < model.history_["loss"][0] < 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Regressor(loss=SimpleNamespace(**SQUARED | {"gradient": lambda y, f: f[:, None]})), "gradient must"),
        (Regressor(loss=SimpleNamespace(**SQUARED, hessian=lambda y, f: f[:3])), r"hessian must .*\(400,\)"),
        (Regressor(loss=SimpleNamespace(**SQUARED | {"loss": lambda y, f: f * np.nan})), "loss returned NaN"),
        (Regressor(loss=SimpleNamespace(**SQUARED | {"gradient": lambda y, f: np.mean(f - y)})), "shape"),
        (Regressor(loss=SimpleNamespace(**SQUARED, link="logit")), "link must be"),
        (Regressor(loss=SimpleNamespace(loss=abs)), "loss and gradient"),
        (Regressor(loss="poisson"), "0 or more"),
        (Regressor(monotonic_cst=[1]), "each of the 6 features"),
        (Regressor(monotonic_cst={"age": 1}), "no column of that name"),
        (Regressor(Ridge(), max_depth=5), "max_depth=5 sets up the default tree"),
        (Regressor(Linear(), l2_regularization=1), "only with the built-in tree"),
        (Classifier(monotonic_cst=[1] * 6), "two classes"),
        (Classifier(loss="exponential"), "binary"),
        (Classifier(KNeighborsRegressor()), 'method="gradient"'),
        (LogitBoostClassifier(KNeighborsRegressor()), "resample=True"),
        (LogitBoostClassifier(LogisticRegression()), "needs a regressor"),
        (L2BoostRegressor(Tree(criterion="gini")), "needs a regressor"),
    ],
)
def test_invalid_configuration_raises_descriptive_error(make_classification_data, model, message):
    X, y, _ = make_classification_data(3)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y - 1)


NETWORK = MLPRegressor(hidden_layer_sizes=4, solver="lbfgs", max_iter=15)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        *(
            estimator_class(learner)
            for estimator_class in (LogitBoostClassifier, Classifier, L2BoostRegressor)
            for learner in (Ridge(), NETWORK)
        ),
        LogitBoostClassifier(KNeighborsRegressor(15), resample=True),
        Classifier(KNeighborsRegressor(), method="gradient"),
        L2BoostRegressor(KNeighborsRegressor()),
        Regressor(KNeighborsRegressor(), subsample=0.5),
        Regressor(Ridge(), loss="poisson", method="gradient"),
    ],
    ids=repr,
)
def test_sklearn_regressor_as_weak_learner_reduces_loss(make_data_for, model):
    X, y, _ = make_data_for(model, 200)
    model = clone_with(model, n_estimators=4, learning_rate=0.3).fit(X, y)
    assert (np.diff(model.history_["loss"]) < 0).all()
    if is_classifier(model):
        assert_allclose(model.history_["loss"][-1], metrics.log_loss(y, model.predict_proba(X)))
