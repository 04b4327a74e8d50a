"""Reading other files by a training file's schema, and serialising that schema."""

import json

import polars as pl
import pytest

from stagewise.tables import TableError, TableSchema, read_like, read_training

TRAINING = b"code,size,day,y\n007,1.5,25/01/1970,1\n120,2.5,26/01/1970,0\n007,0.5,27/01/1970,1\n"
SECONDS_PER_DAY = 86_400


@pytest.fixture
def schema():
    return read_training(TRAINING).schema


def test_columns_are_found_by_name_and_read_as_in_training(schema):
    table = read_like(b"Y,extra,day,Size,code\n1.0,zz,02/01/1970,3,120\n0,zz,03/01/1970,4,120\n", schema)
    assert table.features.columns == ["code", "size", "day"]
    assert table.features.rows() == [("120", 3.0, SECONDS_PER_DAY), ("120", 4.0, 2 * SECONDS_PER_DAY)]
    assert table.labels.to_list() == ["1", "0"]


def test_file_in_another_locale_gives_same_values(schema):
    table = read_like(b"code;size;day;y\n007;1,5;1/25/1970;1\n", schema)
    assert table.features.rows() == [("007", 1.5, 24 * SECONDS_PER_DAY)]


def test_empty_column_keeps_its_training_type(schema):
    table = read_like(b"code,size,day,y\n,,02/01/1970,1\n,,02/01/1970,0\n", schema)
    assert table.features.dtypes == [pl.String, pl.Float64, pl.Float64]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"code,day,y\n1,02/01/1970,1\n", 'no column "size"'),
        (b"code,size,day,y\n1,big,02/01/1970,1\n", r'"big" in row 2\) but held numbers in training'),
        (b"code,size,day,y\n1,1,02/01/1970,5\n", "None of its labels"),
    ],
)
def test_file_that_does_not_match_schema_raises(schema, data, message):
    with pytest.raises(TableError, match=message):
        read_like(data, schema)


def test_unknown_label_is_kept_and_reported(schema):
    table = read_like(TRAINING + b"120,1,28/01/1970,2\n", schema)
    assert table.labels[-1] == "2"
    assert table.notes == ('Found 1 row with a label that training never saw: "2".',)


def test_schema_round_trips_through_json(schema):
    assert TableSchema.from_dict(json.loads(json.dumps(schema.to_dict()))) == schema


@pytest.mark.parametrize(
    "change",
    [
        {"features": []},
        {"features": 3},
        {"features": [{"name": "code", "kind": "colour"}]},
        {"features": [{"name": "size", "kind": "number", "style": "day-first"}]},
        {"features": [{"name": "y", "kind": "number"}]},
        {"features": [{"name": ["size"], "kind": "number"}]},
        {"target": {}},
        {"target": None},
        {"missing": "NA"},
        {"columns": ["y"]},
        {"named": "yes"},
    ],
)
def test_malformed_schema_raises(schema, change):
    with pytest.raises(TableError, match="description of the model's columns"):
        TableSchema.from_dict(schema.to_dict() | change)
