"""Column type inference, ambiguous styles and the exclusion of identifiers."""

import random
from datetime import UTC, datetime

import pytest

from stagewise.tables import ReadOptions, TableError, read_training


def read_column_table(fields, separator=",", name="x", **options):
    rows = [
        [name, "other", "y"],
        *([f'"{field}"', str(i % 3), "ab"[i % 2]] for i, field in enumerate(fields)),
    ]
    return read_training("\n".join(map(separator.join, rows)).encode(), ReadOptions(**options))


def read_column_values(fields, separator=",", **options):
    return read_column_table(fields, separator, **options).features["x"].to_list()


def compute_timestamp(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "fields",
    [
        ["2024-02-01", "1999-12-25"],
        ["2024/2/1", "1999/12/25"],
        ["01/02/2024", "25/12/1999"],
        ["2/1/24", "12/25/99"],
        ["01.02.2024", "25.12.1999"],
        ["1 Feb 2024", "25-DEC-99"],
        ["February 1, 2024", "Dec 25, 1999"],
        ["2024年2月1日", "1999年12月25日"],
        ["2024-02-01T01:30:00+01:30", "1999-12-24T19:00:00.000-0500"],
        ["2/1/2024 12:00 AM", "12/25/1999 0:00"],
    ],
)
def test_dates_become_seconds_since_1970(fields):
    assert read_column_values(fields) == [compute_timestamp(2024, 2, 1), compute_timestamp(1999, 12, 25)]


def test_times_become_seconds_since_midnight():
    assert read_column_values(["00:01", "1:00:30 pm", "18.00.00"]) == [60, 13 * 3600 + 30, 18 * 3600]


def test_ambiguous_date_order_requires_dates_option():
    fields = ["03/03/2024", "01/02/2024"]
    with pytest.raises(TableError, match=r'"01/02/2024" \(row 3\).*--dates day-first'):
        read_column_values(fields)
    assert read_column_values(fields, dates="day-first")[1] == compute_timestamp(2024, 2, 1)
    assert read_column_values(fields, dates="month-first")[1] == compute_timestamp(2024, 1, 2)


def test_ambiguous_decimal_mark_requires_decimal_option():
    fields = ["1.250", "12.500"]
    with pytest.raises(TableError, match="--decimal"):
        read_column_values(fields, ";")
    assert read_column_values(fields, ";", decimal="comma") == [1250, 12500]
    assert read_column_values(fields, ";", decimal="point") == read_column_values(fields, ",") == [1.25, 12.5]


@pytest.mark.parametrize("separator", [";", "\t"])
def test_decimal_mark_is_inferred_from_another_column(separator):
    data = "a;b;y\n1.250;0,5;0\n2.500;1,25;1\n".replace(";", separator)
    assert read_training(data.encode()).features.rows() == [(1250, 0.5), (2500, 1.25)]


def test_percentages_are_divided_by_100():
    assert read_column_values(["50%", "12.5 %", "0.25"]) == [0.5, 0.125, 0.25]


@pytest.mark.parametrize("word", ["twelve", "inf"])
@pytest.mark.parametrize("position", [0, 15, 900])
def test_unparsable_field_error_names_its_row(word, position):
    fields = [f"{i / 8}" for i in range(1000)]
    fields[position] = word
    with pytest.raises(TableError, match=rf'"x" holds text \("{word}" in row {position + 2}\).*--missing'):
        read_column_values(fields)
    assert read_column_values(fields, missing=(word,))[position] is None


def test_row_number_in_error_counts_title_and_blank_rows():
    with pytest.raises(TableError, match="in row 8"):
        read_training(b"Title\n\nx,z,y\n1,1,0\n\n2,1,1\n3,1,0\noops,1,1\n")


def test_missing_marker_after_sampled_rows_is_null():
    assert read_column_values(["1.5"] * 500 + ["N/A", "nan"])[-3:] == [1.5, None, None]


def test_numeric_missing_marker_is_null():
    assert read_column_values(["-200", "-200,0", "2,5"], ";", missing=("-200",)) == [None, None, 2.5]


@pytest.mark.parametrize("preceding_row_count", [1, 500])
def test_leading_zero_makes_column_text(preceding_row_count):
    table = read_column_table(["120"] * preceding_row_count + ["007"])
    assert table.features["x"].to_list()[-2:] == ["120", "007"]
    assert table.notes == ('Read "x" as codes, not numbers.',)


def test_none_is_a_category_and_na_only_with_text_option():
    assert read_column_values(["None", "NA", "EU"]) == ["None", None, "EU"]
    assert read_column_values(["None", "NA", "EU"], text=("X",)) == ["None", "NA", "EU"]


def test_true_and_false_ignore_letter_case():
    assert read_column_values(["TRUE", "true", "False"]) == ["true", "true", "false"]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("x", range(1, 51)),
        ("x", random.Random(0).sample(range(50), 50)),
        ("x", [i for i in range(70) if i % 4]),
        ("CustomerId", random.Random(0).sample(range(10**6), 50)),
        ("x", [f"person {i}" for i in range(50)]),
    ],
)
def test_row_identifier_is_excluded_unless_kept(name, fields):
    table = read_column_table(fields, name=name)
    assert (table.features.columns, table.features_read) == (["other"], 2)
    assert f'Left out "{name}"' in table.notes[0]
    assert read_column_table(fields, name=name, keep=(name,)).features.columns == [name, "other"]


@pytest.mark.parametrize(
    "fields",
    [
        sorted(random.Random(0).sample(range(10**6), 50)),
        [i + 0.5 for i in range(50)],
        [f"2024-01-{day:02}" for day in range(1, 31)],
    ],
)
def test_unique_measurements_and_dates_are_features(fields):
    assert read_column_table(fields).features.columns == ["x", "other"]


def test_empty_and_dropped_columns_are_excluded():
    table = read_training(b"a,b,c,y\n1,,2,0\n3,,4,1\n", ReadOptions(drop=("C",)))
    assert table.features.columns == ["a"]
    assert table.notes == ('Left out 1 empty column: "b".',)
