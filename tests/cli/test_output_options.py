"""`predict --id`, `--threshold`, `--explain` and `--interval`."""

import csv
import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import stagewise
from stagewise.tables import delimited, parquet
from tests.tables.writers import write_xlsx

IDS = ["007", "12345678901234567890123", "1.50", "NA", "1e3", "a,b", None, "000"]


@pytest.fixture
def houses(run_command):
    """Write and return `houses.csv`, which has a missing value and a category."""
    rng = np.random.default_rng(0)
    area, town = rng.uniform(30, 200, 200), rng.choice(["Leeds", "York"], 200)
    price = area + 60 * (town == "York") + rng.normal(0, 5, 200)
    frame = pl.DataFrame({"area": [None, *area[1:].tolist()], "town": town, "price": price})
    frame.write_csv("houses.csv")
    return frame


def read_output(path):
    return {".csv": pl.read_csv, ".parquet": pl.read_parquet, ".xlsx": pl.read_excel}[Path(path).suffix](path)


@pytest.mark.parametrize("source", ["new.csv", "new.xlsx", "new.parquet", "parts"])
def test_ids_are_copied_as_written_from_and_to_every_format(run_with_model, monkeypatch, source):
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 32)
    monkeypatch.setattr(delimited, "_BATCH_BYTES", 32)
    monkeypatch.setattr(parquet, "get_batch_row_count", lambda _: 3)
    frame = pl.DataFrame({"ward": ["a"] * 8, "key": IDS, "level": range(2, 10)})
    frame.write_csv("new.csv")
    frame.write_parquet("new.parquet")
    Path("new.xlsx").write_bytes(write_xlsx(data=[frame.columns, *frame.rows()]))
    Path("parts").mkdir()
    frame.write_parquet("parts/0.parquet")
    expected = [(key, str(level), "ill" if level >= 7 else "well") for _, key, level in frame.rows()]
    for output in "out.csv", "out.parquet", "out.xlsx":
        run_with_model(f"predict model {source} --id key --id level -o {output}")
        rows = pl.read_csv(output, infer_schema=False) if output == "out.csv" else read_output(output)
        if output == "out.xlsx":  # the reader takes the text NA as a missing value
            expected[3] = (rows["key"][3], *expected[3][1:])
        assert rows[:, :3].rows() == expected


def test_long_integer_ids_stay_exact(run_with_model):
    frame = pl.DataFrame({"key": [2**53 + 1, 2**62 + 1], "level": [1, 9], "ward": ["a", "b"]})
    frame.write_csv("new.csv")
    frame.write_parquet("new.parquet")
    for source in "new.csv", "new.parquet":
        assert pl.read_csv(run_with_model(f"predict model {source} --id key").stdout_bytes)["key"].equals(
            frame["key"]
        )


def test_ids_are_never_formulas_and_stay_aligned_above_footer(run_with_model):
    Path("new.csv").write_text("level,ward,key\n1,a,=1+1\n9,b,-5\n8,b,x\nTotal,,y\n")
    rows = list(csv.reader(io.StringIO(run_with_model("predict model new.csv --id key").stdout)))
    assert [row[:2] for row in rows[1:]] == [["'=1+1", "well"], ["-5", "ill"], ["x", "ill"]]


def test_threshold_is_inclusive_and_leaves_probabilities_unchanged(run_command, houses):
    run_command("fit houses.csv --target town --algorithm newton --rounds 5 -o model")
    default = pl.read_csv(run_command("predict model houses.csv").stdout_bytes)
    probabilities = default["probability_York"]
    threshold = probabilities.sort()[30]
    output = pl.read_csv(run_command(f"predict model houses.csv --threshold {threshold!r}").stdout_bytes)
    assert (output["prediction"] == "York").to_list() == (probabilities >= threshold).to_list()
    assert output.drop("prediction").equals(default.drop("prediction"))


def test_reasons_and_intervals_match_python_in_every_format(run_command, houses):
    printed = run_command("fit houses.csv -o model").stdout
    assert "NEW.csv-opredictions.xlsx--explain2--interval0.9" in "".join(printed.split())
    model, X = stagewise.load("model"), houses.drop("price")
    values = stagewise.shap_values(model, X).values
    order = np.argsort(-np.abs(values), axis=1)
    for path in "out.csv", "out.parquet", "out.xlsx":
        run_command(f"predict model houses.csv --explain 2 --interval 0.8 -o {path}")
        output = read_output(path)
        np.testing.assert_allclose(output["lower", "upper"], model.predict_interval(X, 0.8))
        np.testing.assert_array_equal(output["reason_1", "reason_2"], np.array(X.columns)[order])
        np.testing.assert_allclose(
            output["contribution_1", "contribution_2"], np.take_along_axis(values, order, 1)
        )
    assert "Cannot use --interval" in run_command("predict model houses.csv --interval 0.9999", 2).stderr


def test_feature_without_contribution_is_not_a_reason(run_command):
    run_command("fit data.csv --algorithm adaboost --depth 1 -o model")
    output = pl.read_csv(run_command("predict model data.csv --explain 2").stdout_bytes)
    assert output["reason_1", "reason_2", "contribution_2"].unique().rows() == [("level", None, 0)]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("price", "--threshold 0.5", "but the model is a regressor"),
        ("price", "--interval 0.9", "fitted with --algorithm auto"),
        ("price", "--explain 1", "Cannot use --explain"),
        ("town", "--interval 0.9", "a classifier of 2 classes"),
        ("town", "--interval 90", "not in the range"),
        ("town", "--threshold york=0.5", 'names "york", but the model\'s classes are'),
        ("town", "--threshold York=2", "not in the range"),
        ("town", "--threshold nan", "not a finite number"),
        ("town", "--explain 3", "exceeds the model's 2 features"),
        ("town", "--id area --id area", "two output columns"),
        ("town", "--id prediction", "two output columns"),
        ("town", "--id key", 'no column "key" (--id)'),
    ],
)
def test_unsupported_options_are_rejected_without_output(run_command, houses, target, options, message):
    run_command(f"fit houses.csv --target {target} --algorithm adaboost --rounds 3 -o model")
    result = run_command(f"predict model houses.csv {options}", 2)
    assert message in result.stderr
    assert not result.stdout
