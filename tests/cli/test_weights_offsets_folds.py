"""`fit --weight`, `--offset`, `--power` and `--cv`, and the commands that use such a model."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import stagewise
from stagewise.cli.algorithms import ALGORITHMS
from stagewise.cli.holdout import LabeledRows
from stagewise.cli.scores import _choose_threshold

NEWTON = "--algorithm newton --rounds 8"


@pytest.fixture
def policies(run_command):
    """Write and return `policies.csv`, which has a missing value, a category, weights and an offset."""
    rng = np.random.default_rng(0)
    age, region, exposure = rng.normal(size=300), rng.choice(["a", "b"], 300), rng.uniform(0.2, 9, 300)
    frame = pl.DataFrame(
        {
            "age": [None, *age[1:].tolist()],
            "region": region,
            "count": rng.integers(0, 4, 300),
            "log_exposure": np.log(exposure),
            "cost": rng.gamma(2, exposure * np.exp(age / 2 + (region == "a"))),
        }
    )
    frame.write_csv("policies.csv")
    return frame


def fit_in_python(frame, parameters, **arguments):
    model = stagewise.GradientBoostingRegressor(method="newton", n_estimators=8, max_depth=3, random_state=0)
    return model.set_params(**parameters).fit(frame["age", "region"], frame["cost"], **arguments)


def test_weights_apply_to_fit_scores_and_baseline(run_command, policies):
    run_command(f"fit policies.csv {NEWTON} --weight COUNT --drop log_exposure -o model")
    y, weights = policies["cost"].to_numpy(), policies["count"].to_numpy()
    expected = fit_in_python(policies, {}, sample_weight=weights).predict(policies["age", "region"])
    policies.drop("count").write_csv("unweighted.csv")
    predicted = pl.read_csv(run_command("predict model unweighted.csv").stdout_bytes)["prediction"]
    np.testing.assert_allclose(predicted, expected)

    result = json.loads(run_command("evaluate model policies.csv --json").stdout)
    assert result["weight"] == "count"
    assert result["metrics"]["r2"] == pytest.approx(metrics.r2_score(y, expected, sample_weight=weights))
    assert result["baseline"]["r2"] == pytest.approx(0, abs=1e-12)
    result = json.loads(run_command("evaluate model unweighted.csv --json").stdout)
    assert result["metrics"]["r2"] == pytest.approx(metrics.r2_score(y, expected))
    assert "count equally" in result["notes"][0]


def test_weighted_classification_scores_and_report(run_command, policies):
    run_command("fit policies.csv --target region --weight count --derive none -o model")
    probabilities = stagewise.load("model").predict_proba(policies.drop("region", "count"))
    expected = metrics.log_loss(policies["region"], probabilities, sample_weight=policies["count"])
    result = json.loads(run_command("evaluate model policies.csv --json").stdout)
    assert result["metrics"]["log_loss"] == pytest.approx(expected)
    run_command("report model policies.csv -o page.html")
    assert "Weight" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in ("auto", "gam")])
def test_every_algorithm_accepts_weights(run_command, policies, algorithm):
    target = "region" if ALGORITHMS[algorithm].classification else "cost"
    line = f"fit policies.csv --target {target} --weight count --algorithm {algorithm} --rounds 2 --json"
    assert "count" not in json.loads(run_command(line).stdout)["importances"]


def test_offset_selects_gradient_boosting_and_is_saved(run_command, policies):
    options = "--offset log_exposure --loss tweedie --power 1.7 --rounds 8 --drop count"
    assert (
        json.loads(run_command(f"fit policies.csv {options} -o model --json").stdout)["algorithm"] == "newton"
    )
    offsets = policies["log_exposure"].to_numpy()
    model = fit_in_python(policies, {"loss": "tweedie", "power": 1.7}, offset=offsets)
    expected = model.predict(policies["age", "region"], offset=offsets)
    predicted = pl.read_csv(run_command("predict model policies.csv --explain 1").stdout_bytes)["prediction"]
    np.testing.assert_allclose(predicted, expected)
    result = json.loads(run_command("evaluate model policies.csv --json").stdout)
    assert result["metrics"]["mae"] == pytest.approx(metrics.mean_absolute_error(policies["cost"], expected))

    policies.drop("log_exposure").write_csv("new.csv")
    assert "--offset" in run_command("predict model new.csv", 2).stderr
    assert "--offset" in run_command("report model new.csv -o page.html", 2).stderr
    model.save("python.model")
    assert "names no offset column" in run_command("predict python.model policies.csv", 2).stderr


def test_offset_baseline_is_overall_rate_times_exposure(run_command, policies):
    printed = run_command("fit policies.csv --offset log_exposure --loss poisson --rounds 2 -o model").stdout
    assert "Baseline (offset only)" in printed
    y, exposure = policies["cost"].to_numpy(), np.exp(policies["log_exposure"].to_numpy())
    expected = metrics.mean_absolute_error(y, exposure * y.sum() / exposure.sum())
    result = json.loads(run_command("evaluate model policies.csv --json").stdout)
    assert result["baseline"]["mae"] == pytest.approx(expected, rel=1e-4)


def test_reports_apply_offsets_to_training_and_test_rows(run_command, policies, monkeypatch):
    analyses = []
    monkeypatch.setattr(
        "stagewise.cli.report.render_report", lambda analysis, *_, **__: analyses.append(analysis)
    )
    training, test = policies[:200], policies[200:]
    training.write_csv("training.csv")
    test.write_csv("test.csv")
    options = "--test test.csv --offset log_exposure --loss poisson --rounds 3 --drop count"
    run_command(f"fit training.csv {options} -o model --report page.html")
    run_command("report model training.csv --test test.csv -o page.html")
    assert len(analyses) == 2
    for analysis in analyses:
        np.testing.assert_allclose(analysis.offsets.ravel(), training["log_exposure"])
        expected = analysis.model.predict(test["age", "region"], offset=test["log_exposure"])
        np.testing.assert_allclose(analysis.predictions.predicted, expected)


def test_offset_with_two_classes_and_kept_as_feature(run_command, policies):
    run_command(
        "fit policies.csv --target region --offset log_exposure --keep log_exposure --rounds 3 -o model"
        " --report page.html"
    )
    assert "log_exposure" in Path("page.html").read_text("utf-8")
    expected = stagewise.load("model").predict_proba(policies.drop("region"), offset=policies["log_exposure"])
    output = pl.read_csv(run_command("predict model policies.csv").stdout_bytes)
    np.testing.assert_allclose(output["probability_b"], expected[:, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weight log_exposure", "Each row needs a number that is 0 or more"),
        ("--weight age", "(--weight) is empty in row 2"),
        ("--offset region", '(--offset) holds "a" in row 2'),
        ("--weight cost", "is the target"),
        ("--weight size", 'no column "size" (--weight)'),
        ("--weight count --group count", "needs numbers"),
        ("--offset log_exposure --algorithm auto", "does not accept --offset"),
        ("--offset log_exposure --time-limit 1", "neither accepts --time-limit"),
        ("--offset log_exposure --target count", "has 4 classes"),
        ("--algorithm newton --power 1.2", "without --loss tweedie"),
        ("--algorithm newton --loss tweedie --power 2", "not in the range"),
        ("--cv 1", "not in the range"),
        ("--cv 301", "too few distinct rows"),
        ("--cv 3 --group region", 'too few groups in "region"'),
        ("--cv 3 --test data.csv", "Pass only one"),
    ],
)
def test_invalid_options_are_rejected(run_command, policies, options, message):
    assert message in run_command(f"fit policies.csv {options}", 2).stderr


def test_zero_total_weight_is_rejected(run_command, policies):
    policies.with_columns(count=0).write_csv("zero.csv")
    assert "sums to 0" in run_command("fit zero.csv --weight count", 2).stderr


def test_ordered_folds_match_fits_on_earlier_rows(run_command, policies):
    line = f"fit policies.csv {NEWTON} --cv 2 --ordered --weight count --drop log_exposure"
    result = json.loads(run_command(f"{line} --json").stdout)
    errors = []
    for start in 100, 200:
        train, test = policies[:start], policies[start : start + 100]
        predicted = fit_in_python(train, {}, sample_weight=train["count"]).predict(test["age", "region"])
        errors.append(metrics.mean_absolute_error(test["cost"], predicted, sample_weight=test["count"]))
    assert [fold["mae"] for fold in result["fold_metrics"]] == pytest.approx(errors)
    assert (result["metrics"]["mae"], result["metrics_std"]["mae"]) == pytest.approx(
        (np.mean(errors), np.std(errors))
    )
    printed = run_command(line).stdout
    assert "200 rows in 2 folds in time order" in printed
    assert "+/-" in printed


def test_random_folds_score_every_row_and_save_model_of_all_rows(run_command, policies):
    result = json.loads(
        run_command(f"fit policies.csv {NEWTON} --cv 3 -o folds --report page.html --json").stdout
    )
    assert (result["test_rows"], result["scored_rows"], result["train_rows"]) == (300, 300, 200)
    run_command(f"fit policies.csv {NEWTON} -o holdout")
    assert (
        run_command("predict folds policies.csv").stdout == run_command("predict holdout policies.csv").stdout
    )


@pytest.mark.parametrize("rare_class", [0, 1])
def test_suggested_threshold_has_reported_scores_and_highest_f1(rare_class):
    rng = np.random.default_rng(0)
    risks, weights = rng.integers(1, 30, 500), rng.uniform(size=500)
    y = np.where(rng.uniform(0, 100, 500) < risks, rare_class, 1 - rare_class)
    probabilities = risks / 100
    result = _choose_threshold(probabilities, LabeledRows(None, y, weights), rare_class)

    def compute_scores(threshold):
        options = {"average": "binary", "sample_weight": weights, "zero_division": 0}
        return metrics.precision_recall_fscore_support(y == rare_class, probabilities >= threshold, **options)

    precision, recall, f1_score, _ = compute_scores(result.threshold)
    assert (result.precision, result.recall) == pytest.approx((precision, recall))
    assert f1_score == pytest.approx(max(compute_scores(value)[2] for value in np.unique(probabilities)))


@pytest.mark.parametrize(("rare_label", "prefix"), [("fraud", "fraud="), ("suspect", "")])
def test_summary_and_report_suggest_threshold_of_rare_class(run_command, rare_label, prefix):
    rng = np.random.default_rng(0)
    amounts = rng.normal(size=600)
    is_rare = amounts + rng.normal(size=600) > 1.8
    pl.DataFrame({"amount": amounts, "status": np.where(is_rare, rare_label, "ok")}).write_csv("payments.csv")
    run_command(f"fit payments.csv {NEWTON} -o model")

    def compute_scores(argument):
        output = pl.read_csv(run_command(f"predict model payments.csv --threshold {argument}").stdout_bytes)
        return metrics.precision_recall_fscore_support(
            is_rare, output["prediction"] == rare_label, average="binary"
        )

    suggestion = json.loads(run_command("evaluate model payments.csv --json").stdout)["threshold"]
    assert suggestion["class"] == rare_label
    for argument in suggestion["argument"], suggestion["threshold"]:
        assert compute_scores(argument)[:2] == pytest.approx((suggestion["precision"], suggestion["recall"]))

    run_command("report model payments.csv -o page.html")
    probabilities = pl.read_csv(run_command("predict model payments.csv").stdout_bytes)[
        f"probability_{rare_label}"
    ]
    best_f1 = max(metrics.f1_score(is_rare, probabilities >= value) for value in probabilities.unique())
    for text in run_command("evaluate model payments.csv").stdout, Path("page.html").read_text("utf-8"):
        (argument,) = re.findall(rf"predict --threshold ({prefix}[0-9.]+)", text)
        assert compute_scores(argument)[2] == pytest.approx(best_f1, abs=0.02)
