"""`stagewise fit` derives features from a file's dates, free text and high-cardinality categories."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import stagewise
from stagewise.cli.algorithms import EstimatorConfig
from stagewise.tables import conversion

FILLER_WORDS = ["the", "parcel", "box", "came", "today", "was", "and", "very", "item", "it", "so", "quite"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_orders(rng, row_count):
    """Return orders whose `amount` depends on the weekday in UTC and on one word of `review`."""
    seconds = 1_600_000_000 + rng.integers(10**8, size=row_count)
    ordered = pd.Series(pd.to_datetime(seconds, unit="s", utc=True))
    is_broken = rng.random(row_count) < 0.5
    reviews = [" ".join([*rng.choice(FILLER_WORDS, 6), "Broken" if flag else "完好"]) for flag in is_broken]
    amount = 3 * (ordered.dt.day_of_week >= 5) - 2 * is_broken + rng.normal(0, 0.1, row_count)
    return pd.DataFrame(
        {"ordered": ordered.dt.tz_convert("America/New_York"), "review": reviews, "amount": amount}
    )


def test_saved_model_predicts_equally_from_every_format(run_command, rng, monkeypatch):
    training = make_orders(rng, 400)
    training.loc[::20, ["review", "amount"]] = "N/A", 9.0
    training.to_csv("orders.csv", index=False)
    make_orders(rng, 100).to_csv("test.csv", index=False)
    line = "fit orders.csv --test test.csv --derive calendar,text -o model --json"
    result = json.loads(run_command(line).stdout)
    assert {"weekday of ordered", "words of review"} <= set(result["derived"])
    assert 'the weekday, of "ordered"' in result["summary"]
    assert result["metrics"]["r2"] > 0.9
    assert result["notes"] == ['Read "ordered" as dates.']

    orders, model = make_orders(rng, 30).drop(columns="amount"), stagewise.load("model")
    orders.loc[0, "ordered"], orders.loc[1, "review"], orders.loc[2, "review"] = None, None, "N/A"
    orders.loc[3, "review"] = ' BROKEN,  "box"\ncame '
    expected = model.predict(orders)
    in_kolkata = orders.assign(ordered=orders.ordered.dt.tz_convert("+05:30"))
    in_utc = orders.assign(ordered=orders.ordered.dt.tz_convert(None))
    orders.to_csv("new.csv", index=False)
    orders.to_parquet("zone.parquet")
    in_kolkata.to_parquet("offset.parquet")
    in_utc.to_excel("new.xlsx", index=False)
    for frame in in_kolkata, in_utc, pl.from_pandas(orders), pd.read_csv("new.csv"), pl.read_csv("new.csv"):
        np.testing.assert_array_equal(model.predict(frame), expected)
    for batch_elements in 2, 1000:
        monkeypatch.setattr(conversion, "_BATCH_ELEMENTS", batch_elements)
        for path in "new.csv", "zone.parquet", "offset.parquet", "new.xlsx":
            output = pl.read_csv(io.StringIO(run_command(f"predict model {path}").stdout))
            np.testing.assert_allclose(output["prediction"], expected, rtol=1e-12, err_msg=path)


def test_unseen_text_of_small_table_has_no_warning(run_command, rng):
    orders = make_orders(rng, 100)
    orders.assign(amount=orders.review.str.contains("Broken")).to_csv("orders.csv", index=False)
    result = json.loads(run_command("fit orders.csv --derive text --json").stdout)
    assert (result["derived"], result["notes"]) == (["words of review"], ['Read "ordered" as dates.'])


@pytest.mark.parametrize("options", ["--algorithm newton --rounds 2", "--derive none --time-limit 1e-9"])
def test_free_text_is_excluded_if_its_words_are_unused(run_command, rng, options):
    make_orders(rng, 60).to_csv("orders.csv", index=False)
    result = json.loads(run_command(f"fit orders.csv {options} --json").stdout)
    assert (list(result["importances"]), result["derived"]) == (["ordered"], [])
    assert "auto would use its words" in result["notes"][0]


def test_shop_column_is_feature_and_summary_names_its_statistic(run_command, rng):
    shops = rng.integers(400, size=4000)
    sales = rng.normal(size=400)[shops] + rng.normal(0, 0.2, 4000)
    frame = pl.DataFrame({"shop_id": [f"S{shop}" for shop in shops], "x": rng.random(4000), "sales": sales})
    frame.write_csv("sales.csv")
    line = "fit sales.csv --algorithm newton --rounds 40"
    result = json.loads(run_command(f"{line} --json").stdout)
    assert result["metrics"]["r2"] > 0.85
    printed = " ".join(run_command(line).stdout.split())
    assert 'Derived target averages or counts for each "shop_id"' in printed


@pytest.mark.parametrize(
    ("value", "expected"), [("all", "all"), ("none", None), ("calendar,text", ["calendar", "text"])]
)
def test_derive_option_sets_estimator_parameter(value, expected):
    config = EstimatorConfig.from_options("auto", {"derive": value})
    assert config.create_estimator("regression").derive == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--derive words", "any of categories, calendar, text, arithmetic"),
        ("--derive all,text", "'all,text' is not all, none, or"),
        ("--derive text --algorithm newton", "To use --derive, change to --algorithm auto."),
    ],
)
def test_invalid_derive_option_is_rejected(run_command, options, message):
    assert message in " ".join(run_command(f"fit data.csv {options}", 2).stderr.split())


def test_exported_model_reads_markers_among_many_categories_as_missing(run_command):
    onnxruntime = pytest.importorskip("onnxruntime")
    shops = [f"S{index % 300}" for index in range(900)] + ["N/A"] * 100
    pl.DataFrame({"shop": shops, "sales": [0.5] * 900 + [9.5] * 100}).write_csv("sales.csv")
    run_command("fit sales.csv --task regression --algorithm newton --rounds 60 -o model")
    run_command("export model -o model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    inputs = {session.get_inputs()[0].name: np.array([["N/A"], ["S7"], ["new"]], object)}
    np.testing.assert_allclose(session.run(None, inputs)[0].ravel(), [9.5, 0.5, 0.5], atol=0.5)
