"""One model gives the same predictions for the same rows, in every container and through every interface."""

import datetime as dt
import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import stagewise
from stagewise.cli.console import InputError
from stagewise.cli.prediction_writers import write_xlsx
from stagewise.tables import conversion

FIT_OPTIONS = "--algorithm newton --task regression --rounds 60 --learning-rate 0.5 -o model"
DATES = [dt.datetime(2024, 1, 5), dt.datetime(2024, 2, 25), dt.datetime(2025, 3, 5)]
# For each kind of column, its three values and its pandas dtype.
COLUMN_KINDS = {
    "NA category": (["NA", "EU", "AS"], "category"),
    "NA string": (["NA", "EU", "AS"], "str"),
    "padded": ([" Private", "State  gov ", "  Self"], "str"),
    "decomposed": (["Cafe\u0301", "Zu\u0308rich", "Ayr"], "str"),
    "boolean": ([True, False, False], "bool"),
    "nullable boolean": ([True, False, None], "boolean"),
    "boolean category": ([True, False, False], "category"),
    "boolean string": (["TRUE", "False", "false"], "str"),
    "float category": ([1.0, 2.5, 1e-05], "category"),
    "integer category": ([10, 20, None], "category"),
    "leading zeros": (["02134", "10001", "94110"], "str"),
    "marker": (["1.5", "?", "30"], "str"),
    "number": ([0.1, None, -7.0], "float64"),
    "date": (DATES, "datetime64[us]"),
    "timestamp": ([DATES[0].replace(hour=9, second=7), DATES[1], None], "datetime64[us]"),
    "date string": (["2024-01-05", "2024-02-25", "?"], "str"),
    "date category": (DATES, "category"),
    "time": ([dt.time(9), dt.time(17, 30), dt.time(23, 0, 5)], "object"),
}


def make_table(kinds, seed):
    """Return features of these `kinds`, and a target that every one of them changes."""
    rng = np.random.default_rng(seed)
    columns, y = {}, np.zeros(150)
    for position, kind in enumerate(kinds):
        values, dtype = COLUMN_KINDS[kind]
        indices = rng.integers(0, 3, len(y))
        columns[f"c{position}"] = pd.Series([values[index] for index in indices], dtype=dtype)
        y += (indices == 0) * (position + 1.5)
    return pd.DataFrame(columns).assign(noise=rng.normal(size=len(y)).round(2)), y


def predict_with_onnx(model, frame):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    numbers = []
    for name, kind in zip(metadata["numeric_columns"], metadata["numeric_kinds"], strict=True):
        column = frame[name].astype(object).replace("?", None)
        if kind == "date":
            column = (pd.to_datetime(column) - pd.Timestamp(0)).dt.total_seconds()
        elif kind == "time":
            column = pd.to_timedelta(column.astype(str)).dt.total_seconds()
        numbers.append(column.fillna(np.nan).to_numpy(float))
    text = frame[metadata["categorical_columns"]].astype(object).fillna("").map(str)
    inputs = {"X": np.transpose(numbers), "categories": text.to_numpy(object)}
    return session.run(None, {item.name: inputs[item.name] for item in session.get_inputs()})[0]


def predict_with_command(run_command, arguments):
    return pl.read_csv(io.StringIO(run_command(f"predict model {arguments}").stdout))["prediction"]


@pytest.mark.filterwarnings("error::stagewise.data.schema.UnseenCategoriesWarning")
@pytest.mark.parametrize("fitted_by", ["python", "csv", "parquet"])
@pytest.mark.parametrize("seed", range(6))
def test_every_interface_gives_same_predictions(run_command, seed, fitted_by):
    kinds = np.random.default_rng(0).permutation(list(COLUMN_KINDS))[seed::6]
    X, y = make_table(kinds, seed)
    table = X.assign(id=range(len(y)), y=y)
    table.to_csv("rows.csv", index=False)
    table.to_excel("rows.xlsx", index=False)
    table.to_parquet("rows.parquet")
    if fitted_by == "python":
        stagewise.GradientBoostingRegressor(n_estimators=60, learning_rate=0.5).fit(X, y).save("model")
    else:
        run_command(f"fit rows.{fitted_by} {FIT_OPTIONS}")
    model = stagewise.load("model")
    expected = model.predict(X)
    assert_allclose(expected, y, atol=0.3)

    frames = {
        "polars CSV": pl.read_csv("rows.csv"),
        "polars strings": pl.read_csv("rows.csv", infer_schema=False),
        "polars Parquet": pl.read_parquet("rows.parquet"),
        "pandas CSV": pd.read_csv("rows.csv", keep_default_na=False, na_values=[""]),
        "pandas xlsx": pd.read_excel("rows.xlsx", keep_default_na=False, na_values=[""]),
    }
    for source, frame in frames.items():
        features = frame[list(X)] if fitted_by == "python" else frame
        assert_allclose(model.predict(features), expected, rtol=1e-12, err_msg=f"{source}: {kinds}")
    for name in ("rows.csv", "rows.xlsx", "rows.parquet"):
        assert_allclose(
            predict_with_command(run_command, name), expected, rtol=1e-12, err_msg=f"{name}: {kinds}"
        )
    for frame in (X, frames["pandas CSV"]):
        assert_allclose(predict_with_onnx(model, frame), expected, atol=1e-9, err_msg=f"ONNX: {kinds}")


def test_durations_are_read_from_files(run_command):
    X = pd.DataFrame({"wait": pd.to_timedelta([-1.5, 2, 30] * 20, unit="h"), "constant": 1.0})
    model = stagewise.GradientBoostingRegressor().fit(X, [1, 2, 3] * 20)
    model.save("model")
    X.to_csv("rows.csv", index=False)
    X.to_parquet("rows.parquet")
    for name in ("rows.csv", "rows.parquet"):
        assert_allclose(predict_with_command(run_command, name), model.predict(X))


def test_reading_options_of_the_fit_apply_in_python_and_onnx(run_command):
    Path("rows.csv").write_text(
        "size;shop;day;y\n" + "1,5;1;25/01/2024;1\n-200;2;01/02/2024;5\n9,5;3;02/01/2024;2\n" * 30
    )
    run_command(f"fit rows.csv --missing -200 --text shop --decimal comma {FIT_OPTIONS}")
    model = stagewise.load("model")
    assert list(model.schema_.categories) == [1]
    expected = predict_with_command(run_command, "rows.csv")
    assert_allclose(model.predict(pd.read_csv("rows.csv", sep=";")), expected)
    rows = pd.DataFrame({"size": [-200, np.nan], "shop": 1, "day": dt.datetime(2024, 1, 25)})
    for predictions in (model.predict(rows), predict_with_onnx(model, rows)):
        assert predictions[0] == predictions[1]


def test_headerless_training_file_is_accepted_in_python(run_command):
    Path("rows.csv").write_text("".join(f"{row},{row % 3}.5,{row % 3 * 2}.25\n" for row in range(60)))
    run_command(f"fit rows.csv {FIT_OPTIONS}")
    frame = pd.read_csv("rows.csv", header=None)
    for X in (frame, frame.iloc[:, :2]):
        assert_allclose(stagewise.load("model").predict(X), frame[2], atol=0.01)


def test_pipeline_learner_receives_training_spellings(run_command):
    pytest.importorskip("skops")
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    X = pl.DataFrame({"job": [" a", " b", " c"] * 20, "grade": ["1", "2"] * 30})
    model = stagewise.L2BoostRegressor(make_pipeline(OneHotEncoder(), Ridge()), n_estimators=2)
    model.fit(X, [1, 2, 4] * 20).save("model")
    X.write_csv("rows.csv")
    assert_allclose(predict_with_command(run_command, "rows.csv"), model.predict(X))


def test_unseen_categories_are_counted_over_the_whole_file(run_with_model, monkeypatch):
    monkeypatch.setattr(conversion, "_BATCH_ELEMENTS", 8)
    for wards, warning_count in (list("abcaxyzw"), 0), (list("stuvxyzw"), 1):
        pl.DataFrame({"level": 1, "ward": wards, "state": "well"}).write_parquet("rows.parquet")
        assert run_with_model("predict model rows.parquet").stderr.count('Column "ward"') == warning_count
        assert (
            run_with_model("evaluate model rows.parquet --json").output.count("training did not see")
            == warning_count
        )


@pytest.mark.parametrize("labels", [["=1+1", "007", "http://a.b", "{=A1}"], [3, -1, 10]])
def test_output_format_follows_the_extension(run_command, monkeypatch, labels):
    monkeypatch.setattr(conversion, "_BATCH_ELEMENTS", 7)
    X = pl.DataFrame({"x": list(range(len(labels))) * 20})
    model = stagewise.GradientBoostingClassifier().fit(X, labels * 20)
    model.save("model")
    X.write_parquet("rows.parquet")
    for name in ("out.XLSX", "out.parquet"):
        run_command(f"predict model rows.parquet -o {name}")
    header, *cells = openpyxl.load_workbook("out.XLSX").active.iter_rows()
    written = pl.read_parquet("out.parquet")
    expected_header = ["prediction", *(f"probability_{label}" for label in sorted(labels))]
    assert [cell.value for cell in header] == written.columns == expected_header
    assert [row[0].value for row in cells] == written["prediction"].to_list() == labels * 20
    assert not any(row[0].data_type == "f" or row[0].hyperlink for row in cells)
    assert_allclose([[cell.value for cell in row[1:]] for row in cells], model.predict_proba(X))
    assert_allclose(written[:, 1:], model.predict_proba(X))


def test_input_without_rows_gives_output_without_rows(run_with_model):
    for name, read in ("out.xlsx", pd.read_excel), ("out.parquet", pd.read_parquet):
        run_with_model(f"predict model - -o {name}", stdin="level,ward\n")
        assert read(name).shape == (0, 3)


def test_sheet_limit_is_an_error():
    batch = pl.DataFrame({"prediction": ["x" * 40_000]})
    with pytest.raises(InputError, match="limits of a sheet"):
        write_xlsx(io.BytesIO(), batch.schema, [batch])
