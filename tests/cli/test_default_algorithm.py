"""`stagewise fit` with its default algorithm."""

import html
import json
from pathlib import Path

import pytest

import stagewise
from stagewise.runtime import compiler


def test_default_algorithm_reports_its_choice_and_saves_loadable_model(run_command):
    result = json.loads(run_command("fit data.csv -o model --report page.html --json").stdout)
    assert (result["algorithm"], result["settings"], result["metrics"]["accuracy"]) == ("auto", {}, 1)
    assert result["summary"].startswith("Chose ")
    assert html.unescape(Path("page.html").read_text("utf-8")).count(result["summary"]) == 1
    printed = run_command("fit data.csv").stdout
    assert "Chose" not in printed
    assert "100.0% of the predictions are correct" in printed

    assert isinstance(stagewise.load("model"), stagewise.AutoBoostClassifier)
    assert json.loads(run_command("evaluate model data.csv --json").stdout)["metrics"]["accuracy"] == 1
    run_command("report model data.csv -o saved.html")
    assert stagewise.load("model").summary_ in html.unescape(Path("saved.html").read_text("utf-8"))


def test_summary_is_null_for_other_algorithms(run_command):
    result = json.loads(run_command("demo --json").stdout)
    assert (result["algorithm"], result["summary"]) == ("adaboost", None)


def test_unsupported_option_error_lists_algorithms_that_accept_it(run_command):
    message = " ".join(run_command("fit data.csv --rounds 200 --depth 1", 2).stderr.split())
    assert "auto (the default) does not accept --depth, --rounds" in message
    assert "add --algorithm adaboost (or real, gentle, mh, logit, l2, gbdt, newton)" in message


@pytest.fixture
def time_limits(monkeypatch):
    """Record the `time_limit` of each fit. On the mocked clock, each fit takes 30 seconds."""
    recorded_limits, fit = [], stagewise.AutoBoostClassifier.fit

    def record_and_fit(self, X, y):
        recorded_limits.append(self.time_limit)
        return fit(self.set_params(time_limit=1e-9), X, y)

    monkeypatch.setattr(stagewise.AutoBoostClassifier, "fit", record_and_fit)
    monkeypatch.setattr(compiler, "get_working_time", lambda: 30.0 * len(recorded_limits))
    return recorded_limits


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--time-limit 90", [90]),
        ("--time-limit 90 -o model", [40, 60]),  # 80 rows of 180, then the remaining time
        ("--time-limit 9 -o model", [4, 0]),
        ("--time-limit 90 -o model --test test.csv", [90]),
    ],
)
def test_time_limit_is_divided_between_fits(run_command, time_limits, options, expected):
    Path("test.csv").write_text(Path("data.csv").read_text())
    run_command(f"fit data.csv {options}")
    assert time_limits == pytest.approx(expected, abs=1e-3)


def test_expired_time_limit_still_saves_model_and_is_reported(run_command):
    printed = run_command("fit data.csv --time-limit 1e-9 -o model").stdout
    assert "Stopped the time limit was reached" in " ".join(printed.split())
    assert len(run_command("predict model data.csv").stdout.splitlines()) == 101
