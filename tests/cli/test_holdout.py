"""Held-out scores on tables whose best score without leakage is known by construction."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import log_loss

import stagewise
from stagewise.cli.holdout import select_test_rows
from stagewise.data.splits import RowSplitter

NEWTON_OPTIONS = "--algorithm newton --rounds 60 --depth 6"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def fit_table(run_command):
    def fit(table, options=NEWTON_OPTIONS):
        table.to_csv("table.csv", index=False)
        return json.loads(run_command(f"fit table.csv --json {options}").stdout)

    return fit


def make_noise(rng, row_count):
    """Return a table whose target is independent of its features, so that accuracy is about 0.5."""
    features = pd.DataFrame(rng.normal(size=(row_count, 4)).round(3)).add_prefix("x")
    return features.assign(ward=rng.choice(list("abc"), row_count), y=rng.integers(2, size=row_count))


def make_visits(rng):
    """Return eight nearly equal, consecutive rows for each of 200 entities."""
    table = make_noise(rng, 200).iloc[np.arange(1600) // 8].reset_index(drop=True)
    table.iloc[:, :4] += 0.01 * rng.normal(size=(1600, 4))
    return table


@pytest.mark.parametrize("options", [NEWTON_OPTIONS, f"{NEWTON_OPTIONS} --ordered"])
def test_duplicate_rows_do_not_leak(rng, fit_table, options):
    result = fit_table(pd.concat([make_noise(rng, 400)] * 3), options)
    assert result["test_rows"] == 240
    assert result["metrics"]["accuracy"] < 0.65
    assert any("worse than the baseline" in note for note in result["notes"])


def test_group_option_reaches_holdout_and_auto_validation(rng, fit_table):
    table = make_visits(rng)
    table.insert(0, "Litter", [f"of cat {i // 8}" for i in range(1600)])
    result = fit_table(table, "--group litter -o model")
    assert result["test_rows"] == 320
    assert result["metrics"]["log_loss"] < 0.8
    assert "Litter" not in stagewise.load("model").feature_names_in_


def test_ordered_option_reaches_auto_validation(rng, fit_table):
    """The target is noise. With 40 test groups, the loss without leakage varies from about 0.69 to 0.85."""
    table = make_visits(rng)
    X, y = table.drop(columns="y"), table["y"]
    shuffled_validation = stagewise.AutoBoostClassifier(random_state=0).fit(X[:1280], y[:1280])
    assert log_loss(y[1280:], shuffled_validation.predict_proba(X[1280:])) > 1.3
    assert fit_table(table, "--ordered")["metrics"]["log_loss"] < 0.95


@pytest.mark.parametrize(
    ("name", "values"),
    [("patient_id", np.arange(200) * 37 % 200), ("k", np.arange(200)), ("k", [f"P{i}" for i in range(200)])],
)
def test_repeated_identifier_does_not_leak(rng, fit_table, name, values):
    table = make_visits(rng)
    table.insert(0, name, np.repeat(values, 8))
    result = fit_table(table)
    assert result["metrics"]["accuracy"] < 0.7
    assert any(f'"{name}" and used it as --group' in note for note in result["notes"])
    assert name in fit_table(table, f"{NEWTON_OPTIONS} --keep {name}")["importances"]


@pytest.mark.parametrize(("name", "max_gap"), [("customer_number", 9), ("k", 9), ("k", 5000)])
def test_increasing_identifier_does_not_leak(rng, fit_table, name, max_gap):
    table = make_noise(rng, 400).sort_values("y")
    table.insert(0, name, 1000 + np.cumsum(rng.integers(1, max_gap, 400)))
    assert fit_table(table)["metrics"]["accuracy"] < 0.7


@pytest.mark.parametrize("scale", [20, 1e6])
@pytest.mark.parametrize("is_classification", [True, False])
def test_sorted_measurement_is_kept_and_reported(rng, fit_table, scale, is_classification):
    size = np.sort(rng.normal(size=400) * scale).round()
    result = fit_table(
        make_noise(rng, 400).assign(y=size > 0 if is_classification else size / 7, size=size),
        f"{NEWTON_OPTIONS} --target y",
    )
    assert next(iter(result["importances"])) == "size"
    assert [note.split(" alone")[0] for note in result["notes"]] == ['Column "size"']


def test_leaking_column_of_codes_is_reported_with_test_file(rng, fit_table):
    table = make_noise(rng, 200)
    table.insert(0, "outcome", np.where(table.y, "007", "012"))
    table[100:].to_csv("test.csv", index=False)
    assert (
        'Column "outcome" alone' in fit_table(table[:100], f"{NEWTON_OPTIONS} --test test.csv")["notes"][-1]
    )


def test_ordinary_table_has_no_note(rng, fit_table):
    table = make_noise(rng, 600)
    assert fit_table(table.assign(y=table.x0 + table.x1 > 0))["notes"] == []


def test_constant_model_has_explanatory_note(fit_table):
    result = fit_table(pd.DataFrame({"x": 1.5, "y": np.arange(50) / 7}), "--algorithm l2")
    assert any("No tree has a split" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("column", "message"), [("wart", 'no column "wart" (--group)'), ("state", "is the target")]
)
def test_invalid_group_column_is_rejected(run_command, column, message):
    assert message in run_command(f"fit data.csv --group {column}", 2).stderr


def test_group_column_is_read_from_standard_input(run_command, rng):
    result = run_command(
        f"fit - {NEWTON_OPTIONS} --group ward", stdin=make_noise(rng, 90).to_csv(index=False)
    )
    assert 'grouped by "ward"' in " ".join(result.stdout.split())


@pytest.mark.parametrize("duplicate_count", [0, 1, 3000])
def test_large_table_split_matches_comparison_of_all_columns(duplicate_count):
    values = np.random.default_rng(0).normal(size=(12_000, 8))
    values[len(values) - duplicate_count :] = values[2000 : 2000 + duplicate_count]
    y = (values[:, 0] > 0).astype(np.int32)
    splitter = RowSplitter(values, y, True)
    expected = splitter.select_holdout(0.2, np.random.default_rng(5), from_each_class=True)
    np.testing.assert_array_equal(select_test_rows(pl.DataFrame(values), y, True, 5), expected)
