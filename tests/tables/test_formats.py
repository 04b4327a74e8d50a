"""Errors and limits in each file format."""

import gzip

import polars as pl
import pytest

from stagewise.tables import ReadOptions, TableError, read_like, read_training, schema_for
from tests.tables.writers import (
    ARFF,
    SMALL_WORKBOOK,
    replace_workbook_xml,
    write_parquet,
    write_xlsx,
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (write_parquet(x=[1, 2], y=[0, 1])[:-20], "Parquet file is damaged"),
        (write_parquet(x=[1.0, float("inf")], y=[0, 1]), '"inf" in row 2'),
        (write_parquet(x=[b"\xff", b"\xfe"], y=[0, 1]), '"x" holds Binary'),
        (write_xlsx(data=[["x", "y"], [1, 2]])[:-40], "not a readable spreadsheet"),
        (write_xlsx(data=[]), "empty"),
        (ARFF + b"1, 3, a, ?, yes\n", 'Line 12 .* "3" for "grade"'),
        (ARFF + b"1, 5%\n", "Line 12 .* 5 values"),
        (ARFF.partition(b"@DATA")[0], "no @data"),
        (b"1 1:2\n\n0 2:1 1:3\n1 1:1\n", "Row 3 of the LIBSVM"),
        (b"".join(b"1 %d:1\n" % index for index in range(1, 30_000)), "limit .* 20,000 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_cause(data, message):
    with pytest.raises(TableError, match=message):
        read_training(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            replace_workbook_xml(SMALL_WORKBOOK, b'"B3"', b'"XFD1048576"'),
            "row 1,048,576 and column XFD, past the limit",
        ),
        (replace_workbook_xml(SMALL_WORKBOOK, b"45292", b"-1e308"), "not a readable spreadsheet"),
        (
            write_parquet(a=pl.Series([2**62, 0]).cast(pl.Datetime("ms")), y=[0, 1]),
            '"a" holds a Datetime.*range',
        ),
        (b"a," * 100_000 + b"y\n1,2\n", "100,001 columns, and the limit is 100,000"),
        (b"a,y\n" + b"x" * 140_000 + b",1\nz,2\n", "Row 2 .* more than 131,072 characters"),
    ],
    ids=["far cell", "xlsx date", "parquet date", "wide", "long cell"],
)
def test_input_beyond_library_limits_raises_table_error(data, message):
    with pytest.raises(TableError, match=message):
        read_training(data)


def test_memory_error_becomes_table_error(monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr("gzip.GzipFile.read", raise_memory_error)
    with pytest.raises(TableError, match="does not fit in memory"):
        read_training(gzip.compress(b"a,y\n1,p\n2,q\n"))


@pytest.mark.parametrize("name", ["^($", "^a.*$"])
def test_column_name_is_not_interpreted_as_regex(name):
    text = f"{name},y\n1.5,p\n2.5,q\n".encode()
    schema = read_training(text, ReadOptions(keep=(name,))).schema
    for data in (text, write_parquet(**{name: [1.5, 2.5], "y": ["p", "q"]})):
        assert read_like(data, schema).features.to_dict(as_series=False) == {f"{name}_": [1.5, 2.5]}
    with pytest.raises(TableError, match="Rename them"):
        schema_for([name], 1, (), None)


@pytest.mark.parametrize("row", [b"1,2\n", b"\n"])
def test_wide_header_above_many_short_rows_is_rejected(row):
    header = b",".join(b"c%d" % index for index in range(3000))
    with pytest.raises(TableError, match="3,000 columns, but 20,001 rows have fewer cells"):
        read_training(header + b"\n3,4\n" + row * 20_000)
