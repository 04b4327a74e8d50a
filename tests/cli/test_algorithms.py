"""Each algorithm and option of `stagewise fit`, compared with the equivalent estimator."""

import json
from functools import partial

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from sklearn.metrics import log_loss, root_mean_squared_error

from stagewise import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    L2BoostRegressor,
    Linear,
    LogitBoostClassifier,
    Tree,
)
from stagewise.cli.algorithms import ALGORITHMS
from stagewise.cli.main import main

_rng = np.random.default_rng(0)
X = _rng.normal(size=(500, 3)).round(3)
_signal = X[:, 0] + X[:, 1] + 0.3 * _rng.normal(size=len(X))
TARGETS = {"classification": (_signal > 0.3).astype(int), "regression": (_signal + 10).round(3)}
TRAIN, TEST = slice(400), slice(400, None)


def run_fit(task, options, y=None):
    data = pl.DataFrame(X).with_columns(y=TARGETS[task] if y is None else y).write_csv()
    arguments = ["fit", "-", "--ordered", "--algorithm", *options.split()]
    return CliRunner().invoke(main, arguments, input=data, catch_exceptions=False)


def run_fit_json(task, options):
    result = run_fit(task, f"{options} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


make_adaboost = partial(AdaBoostClassifier, estimator=Tree(3))
make_logitboost = partial(LogitBoostClassifier, estimator=Tree(3), learning_rate=0.1)
make_gbdt = partial(GradientBoostingRegressor, method="gradient")
CLASSIFIERS = {
    "adaboost": make_adaboost(),
    "adaboost --trim 0.3": make_adaboost(weight_trimming=0.3),
    "adaboost --trim 0.3 --trim-by rows": make_adaboost(weight_trimming=0.3, trim_by="rows"),
    "adaboost --resample weighted": make_adaboost(resample=True),
    "adaboost --resample balanced": make_adaboost(resample="balanced"),
    "real": make_adaboost(algorithm="SAMME.R"),
    "gentle --criterion entropy": make_adaboost(
        algorithm="gentle", learning_rate=0.3, estimator=Tree(3, criterion="entropy")
    ),
    "gentle --learner linear": make_adaboost(algorithm="gentle", learning_rate=0.3, estimator=Linear()),
    "mh --learning-rate 0.5": make_adaboost(algorithm="MH", learning_rate=0.5),
    "logit --target-accuracy 0.95": make_logitboost(target_accuracy=0.95),
    "logit --trim 0.2 --resample weighted": make_logitboost(weight_trimming=0.2, resample=True),
    "logit --learner linear": make_logitboost(estimator=Linear()),
    "gbdt --loss exponential": GradientBoostingClassifier(method="gradient", loss="exponential"),
    "newton --depth 2 --subsample 0.5": GradientBoostingClassifier(max_depth=2, subsample=0.5),
}
REGRESSORS = {
    "adaboost --loss square": AdaBoostRegressor(loss="square"),
    "adaboost --learner linear": AdaBoostRegressor(Linear()),
    "l2": L2BoostRegressor(Tree(3)),
    "l2 --learner linear": L2BoostRegressor(Linear()),
    "gbdt --loss quantile --alpha 0.3": make_gbdt(loss="quantile", alpha=0.3),
    "gbdt --learner linear": make_gbdt(Linear()),
    "newton --loss poisson": GradientBoostingRegressor(loss="poisson"),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("task", "options"),
    [("classification", options) for options in CLASSIFIERS]
    + [("regression", options) for options in REGRESSORS],
)
def test_command_metrics_match_estimator(task, options):
    y, model = TARGETS[task], (CLASSIFIERS if task == "classification" else REGRESSORS)[options]
    model.set_params(n_estimators=20, random_state=0).fit(X[TRAIN], y[TRAIN])
    result = run_fit_json(task, f"{options} --rounds 20")
    assert result["rounds"] == len(model)
    if task == "classification":
        expected = log_loss(y[TEST], model.predict_proba(X[TEST]))
        assert result["metrics"]["log_loss"] == pytest.approx(expected)
    else:
        expected = root_mean_squared_error(y[TEST], model.predict(X[TEST]))
        assert result["metrics"]["rmse"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "task"), [(name, task) for name, algorithm in ALGORITHMS.items() for task in algorithm.tasks]
)
def test_default_settings_give_accurate_model(name, task):
    # The noise allows an accuracy of about 0.93, and an R² of about 0.96.
    assert run_fit_json(task, name)["metrics"]["accuracy" if task == "classification" else "r2"] > 0.85


def test_adaboost_stops_at_target_accuracy():
    options = "adaboost --criterion error --target-accuracy 0.95 --trim 0.1 --trim-by rows"
    y, model = TARGETS["classification"], make_adaboost(estimator=Tree(3, criterion="error"), random_state=0)
    model.set_params(weight_trimming=0.1, trim_by="rows").fit(X[TRAIN], y[TRAIN])
    reached = np.array(list(model.staged_score(X[TRAIN], y[TRAIN]))) >= 0.95
    assert run_fit_json("classification", options)["rounds"] == reached.argmax() + 1 > 1
    assert "Stopped the training accuracy" in " ".join(run_fit("classification", options).stdout.split())


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("classification", "auto --rounds 5", "add --algorithm adaboost (or real, gentle"),
        ("classification", "auto --subsample 0.5", "add --algorithm gbdt (or newton)."),
        ("regression", "auto --loss huber", "add --algorithm gbdt."),
        ("regression", "auto --rounds 5 --time-limit 9", "No algorithm accepts --rounds, --time-limit"),
        ("regression", "gbdt --time-limit 9", "To use --time-limit, change to --algorithm auto."),
        ("regression", "auto --time-limit 0", "--time-limit"),
        ("regression", "auto --time-limit nan", "--time-limit"),
        (
            "regression",
            "gam --rounds 5 --depth 2",
            "gam does not accept --depth, --rounds. It accepts --inter",
        ),
        ("regression", "gam --time-limit 9", "gam does not accept --time-limit"),
        ("regression", "gam --loss poisson", "gam does not accept --loss"),
        ("regression", "gam --offset column_0", "gam does not accept --offset"),
        ("regression", "gam --scheduler unused", "gam cannot be distributed"),
        ("regression", "gam --interactions -1", "'-1' is not auto, or an integer"),
        ("regression", "gam --interactions 1 --pair column_0 column_1", "Pass only one."),
        ("regression", "gam --pair column_0 age", 'There is no column "age" (--pair)'),
        ("regression", "gam --pair column_0 COLUMN_0", '--pair names "column_0" twice'),
        ("regression", "auto --interactions 0", "To use --interactions, add --algorithm gam."),
        ("classification", "l2", "does not support classification"),
        (
            "regression",
            "logit",
            "does not support regression. These do: auto, adaboost, l2, gbdt, newton, gam.",
        ),
        ("regression", "real", "does not support regression"),
        ("classification", "newton --trim 0.1", "does not accept --trim."),
        (
            "classification",
            "gbdt --criterion gini --resample weighted",
            "does not accept --criterion, --resample",
        ),
        ("classification", "adaboost --subsample 0.5", "does not accept --subsample"),
        ("classification", "adaboost --loss square", "does not accept --loss"),
        ("regression", "adaboost --target-accuracy 0.9", "does not accept --target-accuracy"),
        ("regression", "adaboost --trim 0", "does not accept --trim"),
        ("classification", "adaboost --trim-by rows", "without --trim"),
        ("classification", "adaboost --learner linear", "--learner linear is invalid for classification"),
        ("classification", "logit --resample balanced", "which accepts weighted"),
        ("classification", "gbdt --loss huber", "which accepts log_loss, exponential"),
        ("regression", "newton --loss huber", "--loss huber is invalid for --algorithm newton"),
        ("regression", "gbdt --alpha 0.5", "without --loss quantile"),
        ("regression", "l2 --learner linear --depth 2", "does not accept --depth"),
        ("classification", "adaboost --trim 1", "--trim"),
        ("classification", "adaboost --trim nan", "--trim"),
        ("classification", "adaboost --target-accuracy 95", "--target-accuracy"),
        ("regression", "gbdt --subsample 0", "--subsample"),
    ],
)
def test_invalid_options_give_one_error_message(task, options, message):
    result = run_fit(task, options)
    assert (result.exit_code, result.stdout, result.stderr.count("Error:")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("task", "loss", "y", "message"),
    [
        ("classification", "exponential", np.arange(len(X)) % 3, "3 class"),
        ("regression", "poisson", _signal, "0 or more"),
    ],
)
def test_loss_invalid_for_target_is_rejected(task, loss, y, message):
    result = run_fit(task, f"gbdt --loss {loss}", y)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
