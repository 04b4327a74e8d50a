"""`fit --report`, `report` and `demo --report`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import stagewise


def read_report():
    return Path("report.html").read_text("utf-8")


def read_label_errors():
    matches = re.findall(r'<tr><th>(\d+)</th><td class="text">(.*?)</td>', read_report())
    return [(int(row), label) for row, label in matches]


@pytest.fixture
def noisy_lines(run_command):
    """Write `noisy.csv` and return its lines: one is blank, some have no label, three are mislabelled."""
    lines = ["level,ward,code", ""]
    for i in range(200):
        is_high = (i % 10 >= 5) != (i in (42, 97, 151))
        lines.append(f"{i % 10},{'abc'[i % 3]},{'' if i % 25 == 3 else '007' if is_high else '+1'}")
    Path("noisy.csv").write_text("\n".join(lines) + "\n")
    return lines


@pytest.mark.parametrize("data", ["noisy.csv", "-"])
def test_label_errors_use_file_row_numbers_and_labels(run_command, noisy_lines, data):
    line = f"fit {data} --algorithm adaboost --rounds 20 --report report.html --json"
    assert json.loads(run_command(line, stdin="\n".join(noisy_lines)).stdout)["report"] == "report.html"
    assert read_label_errors()[0][0] - 3 in (42, 97, 151)
    assert all(noisy_lines[row - 1].endswith("," + label) for row, label in read_label_errors())
    assert "∏Z" in read_report()


def test_report_of_saved_model_on_training_and_other_rows(run_command, noisy_lines):
    run_command("fit noisy.csv --algorithm adaboost --rounds 20 -o model")
    Path("test.csv").write_text("\n".join([noisy_lines[0], "1,a,new", *noisy_lines[1:60]]))
    run_command("report model noisy.csv --test test.csv -o report.html")
    assert {row - 3 for row, _ in read_label_errors()[:3]} == {42, 97, 151}
    assert "not trained on" not in read_report()
    assert "excludes 1 row of a class" in read_report()
    run_command("report model test.csv -o report.html")
    assert read_label_errors()[0][0] == 42 + 4
    assert "not trained on" in read_report()


def test_report_does_not_change_saved_classes(run_command, noisy_lines):
    Path("test.csv").write_text("\n".join(noisy_lines[:60]))
    run_command("fit noisy.csv --algorithm gbdt --rounds 5 --test test.csv -o model --report report.html")
    assert stagewise.load("model").classes_.tolist() == ["+1", "007"]
    assert {label for _, label in read_label_errors()} <= {"+1", "007"} != set()


def test_class_only_in_test_rows_is_excluded(run_command):
    with Path("data.csv").open("a") as file:
        file.write("3,a,gone\n")
    run_command("fit data.csv --algorithm gbdt --rounds 5 --ordered --report report.html")
    assert "excludes 1 row of a class" in read_report()
    assert "gone" not in {label for _, label in read_label_errors()}


def test_report_of_regressor_fitted_in_python(run_command):
    table = np.random.default_rng(0).normal(size=(50, 4))
    np.savetxt("numbers.csv", table, delimiter=",")
    model = stagewise.GradientBoostingRegressor(n_estimators=5).fit(table[:, :3], table[:, 3])
    model.save("model")
    run_command("report model numbers.csv -o report.html")
    assert f"{np.sqrt(np.mean((model.predict(table[:, :3]) - table[:, 3]) ** 2)):.4f}" in read_report()


def test_demo_writes_report(run_command):
    assert "report.html" in run_command("demo --report report.html").stdout
    assert {label for _, label in read_label_errors()} == {"benign", "malignant"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit data.csv --target nope --report ./data.csv", "same file as DATA"),
        ("fit data.csv --target nope --test model --report model", "same file as --test"),
        ("fit data.csv --target nope -o new --report ./new", "same file as -o"),
        ("fit data.csv --target nope -o model --report link", "same file as -o"),
        ("fit data.csv --target nope --report absent/report.html", "Cannot write"),
        ("demo --report -", "--report requires a file"),
        ("report model data.csv -o link", "same file as MODEL"),
        ("report model data.csv -o data.csv", "same file as DATA"),
        ("report model data.csv --test data.csv -o report.html", "DATA itself"),
    ],
)
def test_invalid_report_path_is_rejected_before_reading(run_command, line, message):
    Path("model").write_text("never read")
    Path("link").symlink_to("model")
    before = {path.name: path.read_bytes() for path in Path().iterdir()}
    assert message in run_command(line, 2).stderr
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == before
