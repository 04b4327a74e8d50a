"""Reading the rows to predict with `read_batches`."""

import gzip
import io
import sys
from types import SimpleNamespace

import polars as pl
import pytest

from stagewise.tables import (
    ReadOptions,
    TableError,
    conversion,
    delimited,
    read_batches,
    read_like,
    read_training,
    schema_for,
)

SCHEMA = read_training(b"code,y,size\n007,a,1.5\n120,b,2.5\n007,a,0.5\n", ReadOptions(target="y")).schema


def read_rows(source, schema=SCHEMA, **options):
    return [row for batch in read_batches(source, schema, ReadOptions(**options)) for row in batch.rows()]


@pytest.fixture(params=[7, 300, 1 << 20])
def batch_size(request, monkeypatch):
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 100)
    monkeypatch.setattr(delimited, "_BATCH_BYTES", request.param)


@pytest.mark.parametrize(
    "data",
    [
        b"Size,extra,code\n3,x,007\n",
        b"code,y,size\n007,,3\n",
        b"New customers\n\ncode;size\n007;3,0\n;\n",
        b"007,a,3\n",
        b"007,3",
    ],
)
def test_one_row_is_read_with_or_without_header_and_target(data):
    assert read_rows(data) == [("007", 3.0)]


def test_rows_of_missing_values_are_kept_in_order():
    data = b"code,size\n007,1\n,\n\n120,2\nNA,NA\n"
    assert read_rows(data) == [("007", 1.0), (None, None), ("120", 2.0), (None, None)]


@pytest.mark.parametrize(
    ("data", "missing", "expected"),
    [
        (b"size,code,note\n1,007,x\nTotal,007,x\n", (), [("007", 1)]),
        (b"size,code,note\n1,007,x\n\nSource: a survey,,\n", (), [("007", 1)]),
        (b"size,code,note\n1,007,x\ntbd,,\n", ("tbd",), [("007", 1), (None, None)]),
        (b"note,code,size\nx,007,1\nTotal,120,2\n", (), [("007", 1), ("120", 2)]),
        (b"note,code,size\nx,007,1\nAnn,,\n", (), [("007", 1), (None, None)]),
        (b"code,size\n007,1\nSum,2\n", (), [("007", 1), ("Sum", 2)]),
    ],
)
def test_last_row_is_dropped_only_if_it_cannot_be_parsed(data, missing, expected):
    assert read_rows(data, missing=missing) == expected


def test_only_the_training_files_units_row_is_skipped():
    header, body = b"name,a,b\n", b"Esso,1,2\nBP,3,4\nEsso,5,6\n"
    training = b"name,a,b,y\n,kg,cm,\n" + b"Esso,1,2,p\nBP,3,4,q\n" * 3
    schema = read_training(training).schema
    assert len(read_rows(training, schema)) == 6
    assert len(read_rows(header + b",kg,cm\n" + body, schema)) == 3
    assert read_rows(header + b"BP,tbd,tbd\n" + body, schema, missing=("tbd",))[0] == ("BP", None, None)
    with pytest.raises(TableError, match='"tbd" in row 2'):
        read_rows(header + b"BP,tbd,tbd\n" + body, schema)


def test_sparse_first_row_of_a_headerless_file_is_data():
    assert read_rows(b"abc,\n007,1\n120,2\n007,3\n120,4\n")[0] == ("abc", None)


def test_header_only_file_gives_no_rows():
    assert read_rows(b"code,size\n") == []


@pytest.mark.parametrize(
    ("data", "message"), [(b"code,y\n007,a\n", 'no column "size"'), (b"1,2,3,4\n5,6,7,8\n", "has 4 columns")]
)
def test_column_mismatch_error_names_the_cause(data, message):
    with pytest.raises(TableError, match=message):
        read_rows(data)


@pytest.mark.usefixtures("batch_size")
@pytest.mark.parametrize("encoding", [None, "utf-16"])
def test_values_do_not_depend_on_batch_size(encoding):
    parsed_fields = {'"a\r\n""é"""': 'a "é"', "007": "007", '5" disk': '5" disk', "": None}
    records = [(list(parsed_fields)[index % 4], "?" if index % 17 == 16 else index) for index in range(60)]
    text = "code,size\r\n" + "".join(f"{code},{size}\r\n" for code, size in records) + "Total,9\r\n,\r\n"
    expected = [(parsed_fields[code], None if size == "?" else size) for code, size in records] + [
        ("Total", 9)
    ]
    assert read_rows(gzip.compress(text.encode(encoding or "utf-8-sig")), encoding=encoding) == expected


@pytest.mark.usefixtures("batch_size")
def test_decimal_mark_of_first_rows_applies_to_all_batches():
    data = b"code\tsize\n" + b"007\t1,5\n" * 40 + b"007\t1.250\n" * 40
    assert [size for _, size in read_rows(data)] == [1.5] * 40 + [1250] * 40


@pytest.mark.usefixtures("batch_size")
@pytest.mark.parametrize("invalid_row", [b"007,big\n", b"007,1,2\n", b'"007,1\n'])
def test_error_row_number_is_relative_to_file(invalid_row):
    with pytest.raises(TableError, match=r"[Rr]ow 103\b"):
        read_rows(b"code,size\n\n" + b"007,1\n" * 100 + invalid_row + b"007,1\n" * 5)


def test_pipe_is_read_incrementally(monkeypatch):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    pipe = Pipe(b"code,size\n" + b"007,1.5\n" * 2_000_000)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
    monkeypatch.setattr(delimited, "_BATCH_BYTES", 1 << 16)
    assert next(read_batches("-", SCHEMA)).row(0) == ("007", 1.5)
    assert pipe.tell() < 3_000_000


def test_parquet_batches_skip_unused_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_BATCH_ELEMENTS", 8)
    path = tmp_path / "rows[1]"
    pl.DataFrame({"size": range(10), "tags": [[1]] * 10, "code": [120] * 10}).write_parquet(path)
    assert [batch.height for batch in read_batches(path, SCHEMA)] == [4, 4, 2]
    assert read_rows(path) == [("120", size) for size in range(10)]


def test_headerless_schema_matches_by_position_with_or_without_target():
    schema = read_training(b"1,a,5\n2,b,7\n1,a,9\n", ReadOptions(target="column_2")).schema
    assert (
        read_rows(b"3,4\n", schema)
        == read_rows(b"3,b,4\n", schema)
        == read_rows(b"p,q\n3,4\n5,6\n", schema)[:1]
        == [(3, 4)]
    )


def test_single_feature_schema_reads_single_column_file():
    assert read_rows(b"x\n1\n\n3\n", schema_for(["x"], 1, (), None)) == [(1,), (None,), (3,)]


@pytest.mark.parametrize(
    ("names", "data", "target"),
    [
        (["a", "b"], b"b,ok,a\n07,1.0,2\n", None),
        (["a", "b"], b"ok,b,a,note\n1,07,2,x\n", "OK"),
        (None, b"2,07,1\n", None),
        (None, b"ok,p,q\n1,2,07\n", "ok"),
    ],
)
def test_schema_without_training_file_matches_features_and_target(names, data, target):
    schema = schema_for(names, 2, [1], ["0", "1"])
    table = read_like(data, schema, ReadOptions(target=target))
    assert table.features.rows() == read_rows(data, schema, target=target) == [(2, "07")]
    assert table.labels.to_list() == ["1"]
