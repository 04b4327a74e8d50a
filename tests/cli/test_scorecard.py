"""`fit --algorithm gam`, and the scorecard that `export` writes, added up as a reader would."""

import csv
import json
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
import pytest
from sklearn.metrics import root_mean_squared_error

import stagewise
from stagewise.cli import scorecard, workbook

WARDS = ["=1+1", "007", "@x", 'a, "b"', "风险"]


def generate_table(row_count):
    """Return features of every kind, and a signal with an interaction of `=level` and `ward`."""
    random = np.random.default_rng(0)
    level, ward = random.normal(size=row_count).round(2), random.integers(5, size=row_count)
    day, shop = random.integers(300, size=row_count), random.permutation(row_count) % 300
    frame = pl.DataFrame(
        {
            "=level": pl.Series(np.where(level < -1.5, np.nan, level), nan_to_null=True),
            "ward": [WARDS[code] for code in ward],
            "seen": [datetime(2024, 1, 1) + timedelta(int(count)) for count in day],
            "shop": [f"shop {code}" for code in shop],
        }
    )
    return frame, level * (ward % 2) + ward / 3 + (day > 150) + shop % 2 + 0.1 * random.normal(size=row_count)


X, SIGNAL = generate_table(900)
TARGETS = {
    "regression": SIGNAL,
    "binary": np.where(SIGNAL > 1.5, "=yes", "007"),
    "multiclass": np.array(["007", "=b", "@c"])[np.digitize(SIGNAL, [1, 2])],
}


def read_scorecard(path):
    """Return the rows of a scorecard as text, with "" for an empty cell."""
    if path.endswith(".csv"):
        with Path(path).open(encoding="utf-8", newline="") as file:
            return [
                {key: text.removeprefix("'") for key, text in row.items()} for row in csv.DictReader(file)
            ]
    sheet = fastexcel.read_excel(path).load_sheet("scorecard", schema_sample_rows=None)
    return sheet.to_polars().cast(pl.String).fill_null("").to_dicts()


def matches_condition(entry, position, row, categories_by_feature):
    cells = {key[:-2]: text for key, text in entry.items() if key.endswith(f"_{position}")}
    if not cells["feature"]:
        return True
    value, known = row[cells["feature"]], categories_by_feature.get(cells["feature"])
    if value is None or (known and value not in known):
        return cells["missing"] == "true"
    if known:
        return json.dumps(value, ensure_ascii=False) in cells["categories"]
    suffix, parse = ("_date", datetime.fromisoformat) if isinstance(value, datetime) else ("", float)
    lower, upper = cells["lower" + suffix], cells["upper" + suffix]
    return (
        cells["missing"] == "false"
        and (not lower or parse(lower) < value)
        and (not upper or value <= parse(upper))
    )


def sum_contributions(entries, frame):
    """Return each row's sums, from the one entry of each term that it matches."""
    categories_by_feature = {}
    for entry in entries:
        if entry["categories_1"]:
            categories_by_feature.setdefault(entry["feature_1"], set()).update(
                json.loads(entry["categories_1"])
            )
    names = [name for name in entries[0] if name.startswith("contribution")]
    sums = np.zeros((len(frame), len(names)))
    for _, group in groupby(entries, lambda entry: entry["term"]):
        term_entries = list(group)
        for index, row in enumerate(frame.iter_rows(named=True)):
            (entry,) = (
                entry
                for entry in term_entries
                if all(matches_condition(entry, position, row, categories_by_feature) for position in (1, 2))
            )
            sums[index] += [float(entry[name]) for name in names]
    return sums.squeeze()


@pytest.mark.parametrize(
    ("task", "meaning"),
    [
        ("regression", 'the predicted value of "y"'),
        ("binary", 'the log-odds that "y" is "=yes", not "007"'),
        ("multiclass", 'Each class of "y" has its own sum'),
    ],
)
def test_scorecard_adds_up_to_raw_prediction(run_command, monkeypatch, task, meaning):
    monkeypatch.setattr(scorecard, "_MAX_LIST_BYTES", 400)
    table = X.with_columns(y=TARGETS[task])
    table.write_csv("shops.csv")
    table.head(20).write_csv("test.csv")  # with --test, there is no second fit
    run_command("fit shops.csv --test test.csv --algorithm gam --pair =LEVEL ward --pair seen shop -o model")
    unusual = {"=level": [None, 99.0], "ward": ["new", None], "seen": [None, datetime(1950, 1, 1)]}
    frame = pl.concat([X.head(8), pl.DataFrame(unusual | {"shop": [None, "new"]})])
    expected = stagewise.load("model").predict_raw(frame)
    for path in "card.csv", "card.xlsx":
        run_command(f"export model -o {path}")
        entries = read_scorecard(path)
        assert entries[0]["term"] == "(intercept)"
        assert meaning in entries[0]["note"]
        np.testing.assert_allclose(sum_contributions(entries, frame), expected, rtol=0, atol=1e-13)
        for _, group in groupby(entries, lambda entry: entry["term"]):
            assert sum(float(entry["rows"] or 0) for entry in group) == len(X)
        assert {entry["label_1"] for entry in entries if entry["term"] == "ward"} >= set(WARDS)
        lists = [entry["categories_1"] or "[]" for entry in entries if entry["term"] == "shop"]
        assert max(map(len, lists)) <= 400
        assert sorted(name for text in lists for name in json.loads(text)) == sorted(set(X["shop"]))
    with Path("card.csv").open(encoding="utf-8", newline="") as file:
        assert not [text for row in csv.reader(file) for text in row if text.startswith(("=", "@"))]


def test_python_model_exports_and_sheet_limit_leaves_no_file(run_command, monkeypatch):
    model = stagewise.GAMBoostRegressor(random_state=0).fit([[1], [2]] * 50, [0.0, 6.0] * 50)
    model.save("model")
    run_command("export model -o card.csv")
    sums = sum_contributions(read_scorecard("card.csv"), pl.DataFrame({"x0": [1.0, 1.5, 2.0]}))
    np.testing.assert_allclose(sums, model.predict([[1], [1.5], [2]]))
    monkeypatch.setattr(workbook, "_MAX_ROWS", 4)
    assert "Write a .csv" in run_command("export model -o card.xlsx", 2).stderr
    assert not Path("card.xlsx").exists()


def test_other_model_has_no_scorecard(run_with_model):
    message = run_with_model("export model -o card.XLSX", 2).stderr
    assert "needs a model fitted with --algorithm gam, but the model is AdaBoostClassifier" in message


def test_ordered_fit_with_weights_and_groups_matches_estimator(run_command):
    features, index = X.select("=level", "ward"), np.arange(len(X))
    weights, groups = 1.0 + index % 3, index // 10
    features.with_columns(w=weights, g=pl.Series([f"g{n:02}" for n in groups]), y=SIGNAL).write_csv(
        "rows.csv"
    )
    line = "fit rows.csv --algorithm gam --interactions 1 --ordered --weight w --group g --json"
    result = json.loads(run_command(line).stdout)
    model = stagewise.GAMBoostRegressor(interactions=1, random_state=0)
    model.fit(features[:720], SIGNAL[:720], weights[:720], groups=groups[:720])
    expected = root_mean_squared_error(
        SIGNAL[720:], model.predict(features[720:]), sample_weight=weights[720:]
    )
    assert result["metrics"]["rmse"] == pytest.approx(expected)
    assert set(result["terms"]) == set(model.get_term_tables()) - {"(intercept)"}
    assert sum(result["terms"].values()) == pytest.approx(1)


def test_saved_model_works_in_the_other_commands(run_command):
    summary = run_command(
        "fit data.csv --algorithm gam --interactions 0 --cv 2 -o model --report fit.html"
    ).stdout
    summary = " ".join(summary.split())
    assert "GAMBoost, 2 main effects and 0 pairs" in summary
    assert "Leading terms level" in summary
    assert "stagewise export model -o scorecard.xlsx" in summary
    assert "GAMBoost" in Path("fit.html").read_text(encoding="utf-8")
    predictions = pl.read_csv(run_command("predict model data.csv --explain 1").stdout.encode())
    assert predictions["prediction"].equals(pl.read_csv("data.csv")["state"])
    assert set(predictions["reason_1"]) == {"level"}
    assert json.loads(run_command("evaluate model data.csv --json").stdout)["metrics"]["accuracy"] == 1
    run_command("export model -o model.onnx")
    assert Path("model.onnx").read_bytes() == stagewise.to_onnx(stagewise.load("model")).SerializeToString()
