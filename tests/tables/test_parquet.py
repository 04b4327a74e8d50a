"""Reading Parquet files and datasets."""

import gzip
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stagewise.tables import ReadOptions, TableError, read_batches, read_like, read_training, schema_for
from stagewise.tables.parquet_dataset import ParquetDataset
from tests.tables.writers import (
    write_arrow,
    write_parquet,
)

SECONDS_PER_DAY = 86_400


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ([True, None], ["true", None]),
        ([date(1970, 1, 3), None], [2 * SECONDS_PER_DAY, None]),
        ([datetime(1970, 1, 1, 0, 0, 1, 500_000), datetime(1970, 1, 2)], [1.5, SECONDS_PER_DAY]),
        (
            pl.Series([datetime(1970, 1, 2, tzinfo=UTC), None]).dt.convert_time_zone("Asia/Tokyo"),
            [SECONDS_PER_DAY, None],
        ),
        ([time(1, 0, 1), None], [3601, None]),
        ([timedelta(seconds=1.5), None], [1.5, None]),
        ([Decimal("1.25"), None], [1.25, None]),
        ([0.1, float("nan")], [0.1, None]),
        (pl.Series(["1", "NA"], dtype=pl.Categorical), ["1", "NA"]),
        (["007", " 120"], ["007", "120"]),
    ],
)
def test_typed_parquet_columns_become_numbers_or_text(column, values):
    data = write_parquet(x=column, y=[3, 2**40])
    table = read_training(gzip.compress(data))
    assert table.features["x"].to_list() == values
    assert table.labels.to_list() == ["3", "1099511627776"]
    assert next(read_batches(data, table.schema))["x"].to_list() == values


def test_numeric_missing_marker_applies_to_typed_column():
    table = read_training(write_parquet(x=[-200, 4], y=["a", "b"]), ReadOptions(missing=("-200", "gone")))
    assert table.features["x"].to_list() == [None, 4]


def test_nested_column_raises_unless_dropped():
    data = write_parquet(tags=[[1], [2]], x=[1, 5], y=["a", "b"])
    with pytest.raises(TableError, match=r'"tags" holds List.*--drop'):
        read_training(data)
    table = read_training(data, ReadOptions(drop=("tags",)))
    assert (table.features.columns, table.features_read) == (["x"], 2)


def write_pandas(frame):
    return write_arrow(pa.Table.from_pandas(frame))


OFFSET_ZONE = timezone(timedelta(hours=5, minutes=30))
TIMESTAMPS = [datetime(2024, 1, 1 + index % 5, 10, tzinfo=OFFSET_ZONE) for index in range(50)]
AMOUNTS = [Decimal(index % 7) / 100 + 10**30 * (index % 2) for index in range(50)]


@pytest.mark.parametrize(
    ("column", "options", "expected"),
    [
        (pa.array(TIMESTAMPS), {}, [timestamp.timestamp() for timestamp in TIMESTAMPS]),
        (pa.array(TIMESTAMPS).dictionary_encode(), {}, [timestamp.timestamp() for timestamp in TIMESTAMPS]),
        (pa.array(AMOUNTS, pa.decimal256(50, 2)), {}, list(map(float, AMOUNTS))),
        (pa.array(AMOUNTS, pa.decimal256(76, 38)), {"store_schema": False}, list(map(float, AMOUNTS))),
        (pa.array([Decimal(3), None] * 25, pa.decimal256(50, 0)), {}, [3, None] * 25),
        (pa.array([10, 2] * 25).dictionary_encode(), {}, ["10", "2"] * 25),
        (pa.array([1.5, None] * 25).dictionary_encode(), {}, ["1.5", None] * 25),
        (
            pa.array([datetime(2500, 1, 1), None] * 25),
            {"use_deprecated_int96_timestamps": True, "store_schema": False},
            [datetime(2500, 1, 1, tzinfo=UTC).timestamp(), None] * 25,
        ),
    ],
)
def test_arrow_types_match_across_full_batched_and_directory_reads(
    column, options, expected, tmp_path, monkeypatch
):
    data = write_arrow(pa.table({"x": column, "y": ["a", "b"] * 25}), row_group_size=20, **options)
    table = read_training(data)
    assert table.features["x"].to_list() == expected
    monkeypatch.setattr("stagewise.tables.conversion._BATCH_ELEMENTS", 7)
    assert pl.concat(list(read_batches(data, table.schema)))["x"].to_list() == expected
    for name in "a.parquet", "b.parquet":
        (tmp_path / name).write_bytes(data)
    assert read_training(ParquetDataset(tmp_path).to_bytes()).features["x"].to_list() == expected * 2


@pytest.mark.parametrize("hours", [0, -5, 9])
@pytest.mark.parametrize("is_int96", [False, True])
def test_dates_in_years_1_and_9999_are_read(hours, is_int96):
    zone = timezone(timedelta(hours=hours))
    fields = [(9999, 12, 31, 23, 59, 59), (2024, 1, 1), (1, 1, 1), (9999, 12, 31)]
    seconds = [int(datetime(*values, tzinfo=zone).timestamp()) for values in fields]
    table = pa.table({"x": pa.array(seconds, pa.timestamp("s", "UTC")), "y": list("abab")})
    data = write_arrow(table, use_deprecated_int96_timestamps=is_int96)
    assert read_training(data).features["x"].to_list() == seconds


def test_nested_offset_time_zone_can_be_dropped():
    data = write_arrow(
        pa.table({"log": [[timestamp] for timestamp in TIMESTAMPS[:2]], "x": [1, 5], "y": ["a", "b"]})
    )
    with pytest.raises(TableError, match='"log" holds List'):
        read_training(data)
    assert read_training(data, ReadOptions(drop=("log",))).features.rows() == [(1,), (5,)]


def test_128_bit_integers_are_read():
    data = write_parquet(x=pl.Series([2**100, 1], dtype=pl.Int128), y=["a", "b"])
    assert read_training(data).features["x"].to_list() == [2.0**100, 1]


@pytest.mark.parametrize("is_directory", [False, True])
def test_named_pandas_index_is_read_only_by_name(is_directory, tmp_path):
    frame = pd.DataFrame({"shop": [7, 3, 7, 3], "x": [0.5, 4.5, 1.5, 2.0], "y": list("abab")})
    data = write_pandas(frame.set_index("shop"))
    if is_directory:
        (tmp_path / "part.parquet").write_bytes(data)
        data = ParquetDataset(tmp_path).to_bytes()
    table = read_training(data)
    assert (table.features.columns, table.labels.to_list()) == (["x"], list("abab"))
    assert '"shop"' in table.notes[0]
    assert read_training(data, ReadOptions(target="shop")).labels.to_list() == ["7", "3", "7", "3"]
    assert read_training(data, ReadOptions(keep=("shop",))).features.columns == ["x", "shop"]
    schema = read_training(frame.to_csv(index=False).encode()).schema
    assert read_like(data, schema).features["shop"].to_list() == [7, 3, 7, 3]
    assert next(read_batches(data, schema_for(None, 1, (), None))).to_series().to_list() == list(frame.x)
