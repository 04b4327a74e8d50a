"""The term tables are the whole model, and the model is an ordinary ensemble."""

import io
import pickle

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal

import stagewise
from stagewise import GAMBoostRegressor

TIMES = " \N{MULTIPLICATION SIGN} "


def find_entries(table, value, suffix):
    """Return a mask of the table's entries that hold ``value``, as a reader of the table would find them."""
    is_missing = table["missing" + suffix].to_numpy()
    if value is None:
        return is_missing
    if isinstance(value, str):
        is_listed = table["categories" + suffix].list.contains(value).to_numpy()
        return is_listed if is_listed.any() else is_missing
    return (table["lower" + suffix].to_numpy() < value) & (value <= table["upper" + suffix].to_numpy())


def add_up_entries(tables, row):
    total = 0.0
    for name, table in tables.items():
        columns = [] if name == "(intercept)" else [column.split(" (")[0] for column in name.split(TIMES)]
        is_selected = np.ones(len(table), bool)
        for column, suffix in zip(columns, [""] if len(columns) == 1 else ["_1", "_2"], strict=False):
            is_selected &= find_entries(table, row[column], suffix)
        (entry,) = table.select(cs.starts_with("contribution")).to_numpy()[is_selected]
        total += entry
    return total


def test_entries_add_up_to_raw_prediction(model, test_rows):
    tables, rows = model.get_term_tables(), test_rows[:40]
    expected = np.array([add_up_entries(tables, row) for row in rows.iter_rows(named=True)])
    np.testing.assert_allclose(model.predict_raw(rows).reshape(expected.shape), expected, rtol=0, atol=1e-9)


def test_entries_hold_for_values_on_interval_edges():
    x = np.random.default_rng(0).normal(size=500)
    model = GAMBoostRegressor(random_state=0).fit(pl.DataFrame({"x": x}), x)
    tables = model.get_term_tables()
    edges = tables["x"]["upper"][:-2].to_numpy()
    values = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
    expected = [add_up_entries(tables, {"x": value})[0] for value in values]
    np.testing.assert_allclose(model.predict_raw(pl.DataFrame({"x": values})), expected, rtol=0, atol=1e-9)


def test_terms_are_centred_and_pairs_hold_no_main_effect(model):
    _, *tables = model.get_term_tables().items()
    assert any(TIMES in name for name, _ in tables)
    weighted_sums = (cs.starts_with("contribution") * pl.col("rows")).sum()
    for name, table in tables:
        assert table["rows"].sum() == 2000
        assert table.select(cs.starts_with("spread")).to_numpy().max() > 0
        sums = [table.select(weighted_sums)]
        if TIMES in name:
            sums += [table.group_by(label).agg(weighted_sums).drop(label) for label in ("label_1", "label_2")]
        assert max(np.abs(frame.to_numpy()).max() for frame in sums) < 1e-6


def test_row_counts_match_training_rows(model, make_table):
    X, tables = make_table(2000, 0)[0], model.get_term_tables()
    for name in "curve", "town", "shop":
        table = next(table for key, table in tables.items() if key.split(" (")[0] == name)
        values, counts = X[name].value_counts()
        expected = sum(
            count * find_entries(table, value, "") for value, count in zip(values, counts, strict=True)
        )
        assert table["rows"].to_list() == expected.tolist()


def test_step_function_has_short_table():
    random = np.random.default_rng(0)
    x = random.uniform(0, 1, 4000)
    model = GAMBoostRegressor(random_state=0).fit(x[:, None], (x > 0.5) + 0.3 * random.normal(size=len(x)))
    assert len(model.get_term_tables()["x0"]) < 50  # of 255 bins


@pytest.mark.parametrize("method", ["save", "pickle"])
def test_saved_model_has_same_tables_and_predictions(model, test_rows, method):
    if method == "save":
        model.save(file := io.BytesIO())
        loaded = stagewise.load(io.BytesIO(file.getvalue()))
    else:
        loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(loaded.predict_raw(test_rows), model.predict_raw(test_rows))
    for actual, expected in zip(
        loaded.get_term_tables().values(), model.get_term_tables().values(), strict=True
    ):
        assert_frame_equal(actual, expected)


def test_save_rejects_table_that_does_not_match_its_column(model):
    corrupted = pickle.loads(pickle.dumps(model))
    table = corrupted.term_tables_[0]
    corrupted.term_tables_[0] = table._replace(axes=(table.axes[0]._replace(feature=99),))
    with pytest.raises(stagewise.ModelFileError, match="axis of a term"):
        corrupted.save(io.BytesIO())


def test_shap_values_add_up(model, test_rows):
    explanation = stagewise.shap_values(model, test_rows)
    total = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(total, model.predict_raw(test_rows), atol=1e-9)


def test_shap_value_of_main_effect_is_its_contribution(make_table, test_rows):
    model = GAMBoostRegressor(interactions=0, random_state=0).fit(*make_table(500, 0))
    table = model.get_term_tables()["curve"]
    expected = [
        table["contribution"].filter(find_entries(table, value, "")).item() for value in test_rows["curve"]
    ]
    np.testing.assert_allclose(stagewise.shap_values(model, test_rows).values[:, 0], expected, atol=1e-6)


def test_onnx_model_gives_same_predictions(model, test_rows):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    numbers, categories = test_rows.select(cs.numeric()), test_rows.select(cs.string().fill_null(""))
    outputs = session.run(None, {"X": numbers.to_numpy(), "categories": categories.to_numpy()})
    expected = model.predict_raw(test_rows)
    np.testing.assert_allclose(outputs[-1].reshape(expected.shape), expected, atol=1e-6)


def test_table_lookup_of_large_batch_equals_trees(model, test_rows, monkeypatch):
    monkeypatch.setattr("stagewise.gam.lookup._FEATURE_COST", 0)
    edges = model.get_term_tables()["curve"]["upper"][:-2].to_numpy()
    rows = test_rows.with_columns(second=np.resize(edges, 200))
    rows = pl.concat([rows, rows.with_columns(curve="second")])
    actual = model.predict_raw(pl.concat([rows] * 200))  # several chunks, and a partial block
    np.testing.assert_allclose(actual, np.concatenate([model.predict_raw(rows)] * 200), rtol=0, atol=1e-12)
