"""Fixtures that run a test on every estimator and algorithm."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

import stagewise as sw

EXACT_SPLITS = {"max_depth": 2, "max_bins": None}
MODELS = {
    "samme": sw.AdaBoostClassifier(sw.Tree(2)),
    "real": sw.AdaBoostClassifier(sw.Tree(2), algorithm="SAMME.R", learning_rate=0.5),
    "gentle": sw.AdaBoostClassifier(sw.Tree(2), algorithm="gentle"),
    "mh": sw.AdaBoostClassifier(sw.Tree(2), algorithm="MH"),
    "logit": sw.LogitBoostClassifier(sw.Tree(2)),
    "newton": sw.GradientBoostingClassifier(**EXACT_SPLITS),
    "gradient": sw.GradientBoostingClassifier(method="gradient", **EXACT_SPLITS),
    "r2": sw.AdaBoostRegressor(),
    "l2": sw.L2BoostRegressor(sw.Tree(2)),
    "linear": sw.L2BoostRegressor(sw.Linear()),
    "squared": sw.GradientBoostingRegressor(**EXACT_SPLITS),
    "poisson": sw.GradientBoostingRegressor(loss="poisson", **EXACT_SPLITS),
    "quantile": sw.GradientBoostingRegressor(loss="quantile", **EXACT_SPLITS),
    "huber": sw.GradientBoostingRegressor(loss="huber", **EXACT_SPLITS),
    "auto classifier": sw.AutoBoostClassifier(),
    "auto regressor": sw.AutoBoostRegressor(),
}


def pytest_generate_tests(metafunc):
    """Parametrise the `model` fixture over `MODELS`, minus the name prefixes in an `exclude_models` mark."""
    if "model" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("exclude_models")
        names = [name for name in MODELS if not (mark and name.startswith(mark.args))]
        metafunc.parametrize("model", names, indirect=True)


@pytest.fixture
def model(request):
    model = clone(MODELS[request.param]).set_params(random_state=0)
    return model if request.param.startswith("auto") else model.set_params(n_estimators=8)


@pytest.fixture
def make_data(model):
    """Return a factory of ``(X, y, weights)`` for the model, with noise, NaNs and a discrete feature."""

    def generate_data(seed=0, n_rows=300):
        random = np.random.default_rng(seed)
        X = random.normal(size=(n_rows, 5))
        signal = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + random.normal(size=n_rows)
        X[:, 3] = np.round(X[:, 3])
        X[random.random(n_rows) < 0.2, 1] = np.nan
        y = np.digitize(signal, [0, 1.2][: 1 + seed % 2]) if is_classifier(model) else np.exp(signal / 3)
        return X, y, random.uniform(0.5, 2, n_rows)

    return generate_data


@pytest.fixture
def predict_outputs():
    """Return a function that gives a classifier's probabilities or a regressor's predictions."""
    return lambda model, X: model.predict_proba(X) if is_classifier(model) else model.predict(X)


def pytest_configure(config):
    config.addinivalue_line("markers", "exclude_models(*prefixes): skip the models with these name prefixes")
