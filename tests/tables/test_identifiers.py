"""Free text and high-cardinality categories are distinguished from identifiers."""

import uuid
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from stagewise.tables import ReadOptions, read_training
from stagewise.tables.columns import Column
from stagewise.tables.identifiers import find_entity_column, find_identifier_type

WORDS = ["late", "good", "broken", "cheap", "fast", "small", "heavy", "blue"]
CHARACTERS = "很好差快慢贵大小"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("format_value", "is_free_text"),
    [
        (lambda i: f"{WORDS[i % 8]} and {WORDS[i // 8]}", True),
        (lambda i: f"Too {WORDS[i % 8]}, see https://example.com/{i}", True),
        (lambda i: f"用了3天{CHARACTERS[i % 8]}{CHARACTERS[i // 8]}", True),
        (lambda i: str(uuid.uuid5(uuid.NAMESPACE_OID, str(i))), False),
        (lambda i: f"{WORDS[i % 8]}.{WORDS[i // 8]}@example.com", False),
        (lambda i: f"https://example.com/{WORDS[i % 8]}/{CHARACTERS[i // 8]}评论", False),
        (lambda i: f"{WORDS[i % 8]}-{WORDS[i // 8]}", False),
        (lambda i: f"AB {i:04} X{i}", False),
        (lambda i: f"Purchase order {i}", False),
        (lambda i: f"订单{i:05}", False),
    ],
)
def test_only_free_text_is_kept_on_request(format_value, is_free_text):
    values = list(map(format_value, range(64)))
    content = pl.DataFrame({"note": values, "x": [0.5, 1.5] * 32, "y": ["a", "b"] * 32}).write_csv().encode()
    features = read_training(content, ReadOptions(free_text=True)).features
    assert (features["note"].to_list() if "note" in features else None) == (values if is_free_text else None)
    table = read_training(content)
    assert table.features.columns == ["x"]
    assert ("auto would use its words" in table.notes[0]) == is_free_text


@pytest.mark.parametrize(
    ("name", "noise", "is_entity"),
    [
        ("shop_id", 0, False),
        ("ProductCode", 0, False),
        ("门店编号", 0, False),
        ("c7", 0.2, False),
        ("c7", 0, True),
        ("patient_id", 0.2, True),
    ],
)
def test_predictive_category_is_not_an_entity(rng, name, noise, is_entity):
    codes = rng.integers(300, size=3000)
    labels = pl.Series(rng.normal(size=300)[codes] + noise * rng.normal(size=3000))
    features = pl.DataFrame({name: [f"S{code}" for code in codes]})
    assert find_entity_column([Column(name, "text")], features, labels) == (name if is_entity else None)


def test_sample_of_million_categories_is_not_an_identifier(rng):
    column, sample_fraction = Column("product", "text"), 0.001
    categories = pl.Series([f"P{code}" for code in rng.integers(10**6, size=20_000)])
    assert find_identifier_type(column, categories) == "unique text"
    assert find_identifier_type(column, categories, sample_fraction) is None
    # One row in a hundred is a consecutive duplicate, and another is a placeholder.
    codes = np.arange(20_000)
    codes[1::100], codes[50::100] = codes[::100], -1
    assert find_identifier_type(column, pl.Series([f"P{code}" for code in codes]), sample_fraction)


def test_converted_dates_keep_their_microseconds():
    expected = [datetime(2024, 2, 29, 23, 59, 59, 123456), datetime(1969, 12, 31, 1, 2, 3, 250000), None]
    expected += [datetime(9999, 12, 31, 23, 59, 59), datetime(1, 1, 1)]
    rows = "".join(f"{value or ''},{'ab'[index % 2]}\n" for index, value in enumerate(expected))
    table = read_training(f"when,y\n{rows}".encode())
    assert table.schema.convert_dates(table.features)["when"].to_list() == expected
