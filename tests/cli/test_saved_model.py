"""Saving a model, and using it in `predict`, `evaluate`, `export` and Python."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import stagewise
from stagewise.cli.prediction_writers import escape_csv_field


def parse_output(result):
    return list(csv.reader(io.StringIO(result.stdout)))


def write_labels(labels):
    """Write `labels.csv`, whose only feature is the index of the row's label in `labels`."""
    indices = list(range(len(labels))) * 20
    pl.DataFrame({"x": indices, "y": [labels[index] for index in indices]}).write_csv("labels.csv")


@pytest.mark.parametrize("options", ["", "--ordered", "--test test.csv"])
def test_saved_model_is_fitted_to_all_rows(run_command, make_regression_data, options):
    X, y, _ = make_regression_data()
    frame = pl.DataFrame(X)
    frame.with_columns(y=y).write_csv("numbers.csv")
    frame.with_columns(y=y).head(9).write_csv("test.csv")
    run_command(f"fit numbers.csv --algorithm l2 --rounds 9 -o model {options}")
    model = stagewise.L2BoostRegressor(stagewise.Tree(3), n_estimators=9, learning_rate=0.1, random_state=0)
    expected = model.fit(frame, y).predict(frame)
    header, *predicted = parse_output(run_command("predict model numbers.csv"))
    assert header == ["prediction"]
    np.testing.assert_allclose(np.array(predicted, float)[:, 0], expected, rtol=1e-12)
    result = json.loads(run_command("evaluate model test.csv --json").stdout)
    assert result["metrics"]["r2"] == pytest.approx(metrics.r2_score(y[:9], expected[:9]))
    assert result["baseline"]["mae"] == pytest.approx(np.abs(y[:9] - y.mean()).mean())


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (["10", "-1", "2"], [10, -1, 2]),
        (["-1", "+1"], None),
        (["10.0", "9.0"], None),
        (["007", "12"], None),
        (["TRUE", "FALSE"], None),
        (["+", "-"], None),
        (['say "no", twice', "是"], None),
    ],
)
def test_labels_round_trip(run_command, written, classes):
    write_labels(written)
    run_command("fit labels.csv --algorithm gbdt --learning-rate 0.3 --rounds 30 -o model")
    header, *predicted = parse_output(run_command("predict model labels.csv"))
    assert [row[0] for row in predicted] == written * 20
    for row in predicted:
        assert float(row[header.index(f"probability_{row[0]}")]) > 0.5
    assert json.loads(run_command("evaluate model labels.csv --json").stdout)["metrics"]["accuracy"] == 1
    model, classes = stagewise.load("model"), classes or written
    assert model.classes_.tolist() == sorted(classes)
    assert model.predict(pl.DataFrame({"x": range(len(written))})).tolist() == classes


def test_class_only_in_test_rows_is_in_saved_model(run_command):
    Path("late.csv").write_text("x,y\n" + "1,b\n2,c\n" * 20 + "3,a\n" * 5)
    result = json.loads(run_command("fit late.csv --algorithm adaboost --ordered -o model --json").stdout)
    assert result["metrics"]["accuracy"] == pytest.approx(4 / 9)
    assert parse_output(run_command("predict model late.csv"))[-1][0] == "a"


def test_columns_are_matched_by_name_and_every_row_is_predicted(run_with_model):
    csv_text = "ward;remark;level\nz;new;9\n;empty;1\na;;8\n"
    assert [row[0] for row in parse_output(run_with_model("predict model -", stdin=csv_text))] == [
        "prediction",
        "ill",
        "well",
        "ill",
    ]
    assert run_with_model("predict model - -o out.csv", stdin=csv_text).stdout == ""
    assert Path("out.csv").read_text() == run_with_model("predict model - -o -", stdin=csv_text).stdout


def test_formula_labels_are_escaped(run_command):
    labels = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-1"]
    write_labels(labels)
    run_command("fit labels.csv --algorithm gbdt --learning-rate 0.3 --rounds 30 -o model")
    header, *predicted = parse_output(run_command("predict model labels.csv"))
    assert [row[0] for row in predicted[:5]] == ["'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd", "-1"]
    assert all(name[0].isalpha() for name in header)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" =A1", "' =A1"), ("\tx", '"\'\tx"'), ("a;=A1", '"a;=A1"'), ("-1e-3", "-1e-3"), ("", '""')],
)
def test_csv_field_is_escaped_for_any_separator(text, expected):
    assert escape_csv_field(text) == expected


def test_evaluate_baseline_uses_training_priors(run_with_model):
    csv_text = "level,ward,state\n9,a,ill\n8,a,ill\n1,b,ill\n2,c,well\n3,c,\n"
    result = json.loads(run_with_model("evaluate model - --json", stdin=csv_text).stdout)
    assert (result["rows"], result["unlabelled_rows"], result["metrics"]["accuracy"]) == (5, 1, 0.75)
    assert result["baseline"] == pytest.approx(
        {"accuracy": 0.25, "log_loss": -np.log([0.3, 0.3, 0.3, 0.7]).mean()}
    )
    assert "Accuracy 0.7500 0.2500" in " ".join(
        run_with_model("evaluate model -", stdin=csv_text).stdout.split()
    )


def test_read_options_extend_saved_schema(run_with_model):
    csv_text = "truth,level,ward\nILL,9,a\nwell,1,b\n,lost,c\n"
    assert len(parse_output(run_with_model("predict model - --missing lost", stdin=csv_text))) == 4
    result = run_with_model("evaluate model - --target truth --label-case merge --json", stdin=csv_text)
    assert json.loads(result.stdout)["metrics"]["accuracy"] == 1


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("classes", [[-1, 1], [0.0, 1.0], [False, True], ["no", "yes"]])
def test_predict_and_evaluate_accept_model_fitted_in_python(
    run_command, make_classification_data, has_names, classes
):
    X, y, _ = make_classification_data()
    y, frame = np.array(classes)[y], pl.DataFrame(X, schema=list("abcdef"))
    X = frame if has_names else X
    model = stagewise.AdaBoostClassifier(n_estimators=9).fit(X, y)
    model.save("model")
    frame.with_columns(truth=y).write_csv("labelled.csv")
    frame.write_csv("new.csv")
    predicted = parse_output(run_command("predict model new.csv"))[1:]
    assert [row[0] for row in predicted] == list(map(str, model.predict(X)))
    np.testing.assert_allclose(np.array([row[1:] for row in predicted], float), model.predict_proba(X))
    assert json.loads(run_command("evaluate model labelled.csv --json").stdout)["metrics"] == pytest.approx(
        {"accuracy": model.score(X, y), "log_loss": metrics.log_loss(y, model.predict_proba(X))}
    )


def test_multilabel_model_predicts_label_indices(run_command):
    X = pl.DataFrame({"a": [0, 0, 1, 1] * 9, "b": [0, 1, 0, 1] * 9})
    stagewise.AdaBoostClassifier(algorithm="MH").fit(X, X.to_numpy()).save("model")
    X.head(4).write_csv("new.csv")
    assert [row[0] for row in parse_output(run_command("predict model new.csv"))[1:]] == ["", "1", "0", "0 1"]
    assert "multilabel" in run_command("evaluate model new.csv", 2).stderr


def test_refit_in_python_discards_file_schema(run_with_model):
    stagewise.load("model").fit(pl.DataFrame({"x": [0, 1] * 9}), ["p", "q"] * 9).save("model")
    assert [row[0] for row in parse_output(run_with_model("predict model -", stdin="x\n1\n0\n"))[1:]] == [
        "q",
        "p",
    ]


def test_onnx_export_predicts_file_labels(run_command):
    onnxruntime = pytest.importorskip("onnxruntime")
    write_labels(["low", "high"])
    run_command("fit labels.csv --algorithm gbdt --learning-rate 0.3 --rounds 30 -o model")
    run_command("export model -o model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (model_input,) = session.get_inputs()
    X = np.array([[0], [1]], np.float64 if "double" in model_input.type else np.float32)
    assert session.run(None, {model_input.name: X})[0].tolist() == ["low", "high"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict data.csv model", "data.csv"),
        ("evaluate truncated data.csv --json", "truncated"),
        ("export truncated -o out.onnx", "truncated"),
        ("predict damaged data.csv", "damaged"),
        ("export model", "--output"),
        ("predict model short.csv", '"ward"'),
        ("predict model empty.csv", "empty.csv"),
        ("evaluate model unlabelled.csv --json", '"state"'),
    ],
)
def test_invalid_input_gives_one_error_and_no_output(run_with_model, line, message):
    Path("truncated").write_bytes(Path("model").read_bytes()[:-50])
    Path("short.csv").write_text("level,state\n1,well\n")
    Path("unlabelled.csv").write_text("level,ward\n1,a\n")
    Path("empty.csv").touch()
    model = stagewise.load("model")
    model.table_ = {"schema": 3}
    model.save("damaged")
    result = run_with_model(line, 2)
    assert (result.stdout, result.stderr.count("Error:")) == ("", 1)
    assert message in result.stderr
