"""The tutorial's scripts run, and print the values that the theory predicts."""

import re
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from matplotlib.image import imread
from numpy.testing import assert_allclose
from sklearn.datasets import make_classification

from stagewise.cli.main import main as cli_main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """A function that runs an example script, checks that it saved its plot, and returns its output."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run_example(name, *files, n_rounds=None):
        options = [] if n_rounds is None else ["--rounds", str(n_rounds)]
        script = ROOT / "examples" / f"{name}.py"
        monkeypatch.setattr("sys.argv", [script.name, *map(str, files), str(tmp_path / "out"), *options])
        runpy.run_path(str(script), run_name="__main__")
        image_name = f"{name.replace('_', '-')}.png"
        assert imread(tmp_path / "out" / image_name)[..., :3].std() > 0.01
        assert (ROOT / "docs" / "images" / image_name).is_file()
        return capsys.readouterr().out

    return run_example


def parse_table(output):
    """Return the body of the Markdown table in ``output`` as a float array."""
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    return np.array([[float(re.sub("[%,]", "", field)) for field in row] for row in rows[2:]])


def write_csv(path, X, y):
    pl.DataFrame(X).fill_nan(None).with_columns(target=pl.Series(y)).write_csv(path)
    return path


def write_train_and_test(directory, X, y):
    return write_csv(directory / "train.csv", X[::2], y[::2]), write_csv(
        directory / "test.csv", X[1::2], y[1::2]
    )


def test_ten_points_output_matches_theory_and_tutorial(run_example):
    output = run_example("ten_points")
    table = parse_table(output)
    errors = np.array([3 / 10, 3 / 14, 3 / 22])
    assert_allclose(table[:, 1], errors, atol=5e-4)
    assert_allclose(table[:, 2], np.log((1 - errors) / errors) / 2, atol=5e-4)
    assert_allclose(table[:, 4], np.cumprod(2 * np.sqrt(errors * (1 - errors))), atol=5e-4)
    assert table[:, -1].tolist() == [0.3, 0.3, 0]
    assert output in (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")


def test_letter_ends_with_no_training_error_and_positive_margins(run_example, tmp_path):
    X, y = make_classification(600, 16, n_informative=8, n_classes=4, random_state=0)
    files = write_train_and_test(tmp_path, np.round(X).astype(int), np.array(list("ABCD"))[y])
    first, *_, last = parse_table(run_example("letter", *files, n_rounds=20))
    assert first[1] > 0
    assert last[:2].tolist() == [20, 0]
    assert last[-1] > 0


def test_heart_accepts_graded_labels_and_missing_values(run_example, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 13))
    grade = np.clip(np.round(X[:, 0] + rng.normal(size=100)), 0, 4).astype(int)
    X[:3, 11] = np.nan
    table = parse_table(run_example("heart", write_csv(tmp_path / "heart.csv", X, grade), n_rounds=12))
    assert table[-1, 0] == 12
    assert np.all(np.diff(table[:, 3]) <= 0)
    assert table[-1, 1] < table[-1, 2]


def test_dota2_prints_one_row_per_depth(run_example, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.choice([-1, 0, 1], (2000, 116), p=[0.05, 0.9, 0.05])
    y = np.where(X[:, :40].sum(axis=1) + rng.normal(0, 3, len(X)) > 0, 1, -1)
    table = parse_table(run_example("dota2", *write_train_and_test(tmp_path, X, y), n_rounds=5))
    assert table[:, 0].tolist() == [8, 9, 10, 11, 12]
    assert np.all(table[:, 1] < table[:, 2])


def test_score_converges_to_half_log_odds(run_example):
    rms_errors = parse_table(run_example("half_logit"))[:, -1]
    assert np.all(np.diff(rms_errors) < 0)
    assert rms_errors[-1] < 0.1


def test_readme_plot_uses_demo_model(run_example):
    accuracy = run_example("demo_errors").split()[-1]
    assert re.search(rf"Accuracy\s+{accuracy}", CliRunner().invoke(cli_main, ["demo"]).output)


def test_missing_input_file_is_reported(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("heart", "absent.csv")
    assert "file absent.csv does not exist" in capsys.readouterr().err
