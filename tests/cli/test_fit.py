"""`stagewise fit` and `stagewise demo`: their scores, summaries and option errors."""

import json
import math
import subprocess
import sys

import pytest
from click.testing import CliRunner

from stagewise.cli.main import main

FIT_ARGUMENTS = "fit", "-", "--algorithm", "adaboost"


def run_arguments(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def run_json(*arguments, stdin=None):
    result = run_arguments(*arguments, "--json", stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def make_csv(header, rows):
    return header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


# One row in ten is "ill", and exactly those have a level of 9.
IMBALANCED_CSV = make_csv(
    "id,level,ward,state", [(i, i % 10, "abc"[i % 3], "ill" if i % 10 == 9 else "well") for i in range(200)]
)


def test_json_describes_file_and_test_scores():
    result = run_json(*FIT_ARGUMENTS, stdin=IMBALANCED_CSV)
    described = [result[key] for key in ("rows", "features", "target", "task", "train_rows", "test_rows")]
    assert described == [200, 3, "state", "classification", 160, 40]
    assert result["metrics"]["accuracy"] == result["metrics"]["roc_auc"] == 1
    assert result["importances"] == pytest.approx({"level": 1, "ward": 0})


def test_baseline_metrics_for_imbalanced_classes():
    entropy = -0.9 * math.log(0.9) - 0.1 * math.log(0.1)
    assert run_json(*FIT_ARGUMENTS, stdin=IMBALANCED_CSV)["baseline"] == pytest.approx(
        {
            "accuracy": 0.9,
            "log_loss": entropy,
            "balanced_accuracy": 0.5,
            "roc_auc": 0.5,
            "average_precision": 0.1,
        }
    )


def test_summary_lists_read_and_dropped_columns():
    summary = " ".join(run_arguments(*FIT_ARGUMENTS, stdin=IMBALANCED_CSV).stdout.split())
    for expected in [
        "200 rows",
        '"state" (the last column)',
        'Left out "id"',
        "Balanced accuracy 1.0000 0.5000",
    ]:
        assert expected in summary


def test_unseen_label_in_test_file_counts_as_error(tmp_path):
    test = tmp_path / "test.csv"
    test.write_text("state,ward,level\nill,a,9\nwell,z,1\nwell,b,9\ngone,c,2\n")
    result = run_json(*FIT_ARGUMENTS, "--test", test, stdin=IMBALANCED_CSV)
    assert (result["train_rows"], result["test_rows"], result["metrics"]["accuracy"]) == (200, 4, 0.5)


def test_regression_baseline_predicts_mean():
    data = make_csv("x,y", [(i % 4, 2.5 * (i % 4)) for i in range(100)])
    result = run_json(*FIT_ARGUMENTS, "--ordered", "--rounds", 5, stdin=data)
    assert result["task"] == "regression"
    assert result["metrics"] == pytest.approx({"rmse": 0, "mae": 0, "r2": 1}, abs=1e-6)
    assert result["baseline"] == pytest.approx({"rmse": 2.5 * math.sqrt(1.25), "mae": 2.5, "r2": 0})


def test_ordered_holds_out_last_rows():
    inverted_tail = make_csv("x,y", [(i % 2, i % 2 if i < 80 else 1 - i % 2) for i in range(100)])
    assert run_json(*FIT_ARGUMENTS, "--ordered", stdin=inverted_tail)["metrics"]["accuracy"] == 0


def test_depth_and_rounds_are_passed_to_estimator():
    rows = [(i % 2, i // 2 % 2, i % 2 & i // 2 % 2) for i in range(100)]  # "and" takes two splits
    options = [*FIT_ARGUMENTS, "--ordered", "--rounds", 1, "--criterion", "entropy", "--depth"]
    scores = [
        run_json(*options, depth, stdin=make_csv("a,b,y", rows))["metrics"]["accuracy"] for depth in (1, 2)
    ]
    assert scores == [0.75, 1]


def test_result_is_determined_by_seed():
    noisy = make_csv("x,y", [(i * 7 % 13, i * i % 17 / 2) for i in range(100)])
    first, repeated, other = (
        run_json(*FIT_ARGUMENTS, "--rounds", 3, "--seed", seed, stdin=noisy) for seed in (1, 1, 2)
    )
    assert first["metrics"] == repeated["metrics"] != other["metrics"]


def test_markup_and_escape_sequences_in_file_are_not_interpreted():
    data = IMBALANCED_CSV.replace("level", "[/bold]:smile:\x1b[2J").replace("well", "[red]well")
    summary = run_arguments(*FIT_ARGUMENTS, stdin=data).stdout
    assert "[/bold]:smile:" in summary
    assert 'always "[red]well"' in summary
    assert "\x1b" not in summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "nope"], 'no column "nope"'),
        (["--rounds", "0"], "--rounds"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--algorithm", "magic"], "adaboost"),
        (["--criterion", "squared_error"], "is invalid for classification"),
        (["--encoding", "klingon"], "--encoding"),
        (["--separator", "ab"], "--separator"),
        (["--test", "absent.csv"], "does not exist"),
        (["--test", "-"], "DATA itself"),
        (["--test", __file__, "--ordered"], "Pass only one"),
    ],
)
def test_invalid_option_exits_with_status_2_and_message(options, message):
    result = run_arguments(*FIT_ARGUMENTS, "--json", *options, stdin=IMBALANCED_CSV)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_demo_fits_bundled_data():
    result = run_json("demo")
    assert (result["rows"], result["features"]) == (569, 30)
    assert result["metrics"]["accuracy"] > 0.9


def test_help_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "stagewise", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--target" in result.stdout
    assert "click" in imported
    assert not imported & {"sklearn", "numba", "polars", "numpy", "dask", "distributed"}
