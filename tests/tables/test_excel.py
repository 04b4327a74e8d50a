"""Reading xlsx workbooks."""

import io
from datetime import UTC, date, datetime, time, timedelta

import openpyxl
import pytest

from stagewise.tables import ReadOptions, TableError, read_training
from tests.tables.writers import (
    SMALL_WORKBOOK,
    replace_workbook_xml,
    write_xlsx,
)

SECONDS_PER_DAY = 86_400


def test_table_is_found_among_titles_blank_rows_and_other_sheets():
    rows = [
        [],
        [None, "Sales"],
        [None, "size", "day", "at", "code", "y"],
        [None, 1.23456789012e-7, date(1970, 1, 2), time(6), "007", 1],
        [],
        [None, "n/a", date(1970, 1, 3), time(12), 120, 0],
        [None, 3, None, None, "None", 1],
    ]
    table = read_training(write_xlsx(cover=[["Read me"]], data=rows, more=rows))
    assert table.features.rows() == [
        (1.23456789012e-7, SECONDS_PER_DAY, SECONDS_PER_DAY / 4, "007"),
        (None, 2 * SECONDS_PER_DAY, SECONDS_PER_DAY / 2, "120"),
        (3, None, None, "None"),
    ]
    assert table.labels.to_list() == ["1", "0", "1"]
    assert 'Read the sheet "data", and not "cover", "more"' in table.notes[0]


def test_unparsable_cell_error_names_its_row():
    rows = [[], ["x", "y"], *([index / 2, index % 2] for index in range(300)), ["oops", 1]]
    with pytest.raises(TableError, match='"oops" in row 303'):
        read_training(write_xlsx(data=rows))


def test_uncompressed_size_above_limit_raises(monkeypatch):
    monkeypatch.setattr("stagewise.tables.excel._MAX_UNCOMPRESSED_BYTES", 100)
    with pytest.raises(TableError, match="unpacks to"):
        read_training(SMALL_WORKBOOK)


def test_style_only_cell_does_not_count_towards_size_limit():
    far = b'<row r="1048576"><c r="XFD1048576" s="1"/></row></sheetData>'
    assert read_training(replace_workbook_xml(SMALL_WORKBOOK, b"</sheetData>", far)).rows_read == 2


def write_workbook(values):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for row in [["x", "z", "y"], *([value, 0.5, "ab"[index % 2]] for index, value in enumerate(values))]:
        workbook.active.append([None, *row])  # the table starts in column B
    workbook.save(file)
    return file.getvalue()


@pytest.mark.parametrize("marker", [None, "?", "NA", "-", "tbd"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.234e-11, -5e-12, 0.123456789012], [1.234e-11, -5e-12, 0.123456789012]),
        ([1.234e-11, "2.50", 1e20], [1.234e-11, 2.5, 1e20]),
        ([time(0), time(1, 0, 1)], [0, 3601]),
        ([timedelta(hours=3), timedelta(hours=30)], [3 * 3600, 30 * 3600]),
        ([date(1970, 1, 2), datetime(1970, 1, 1, 0, 1)], [SECONDS_PER_DAY, 60]),
        ([date(1920, 1, 1)], [datetime(1920, 1, 1, tzinfo=UTC).timestamp()]),
    ],
)
def test_xlsx_missing_marker_changes_no_other_cell(marker, values, expected):
    table = read_training(write_workbook([marker, *values * 2]), ReadOptions(missing=("tbd",)))
    assert table.features["x"].to_list() == [None, *expected * 2]


@pytest.mark.parametrize(("value", "expected"), [(1.234, 1.234), ("1.234", 1234)])
def test_decimal_comma_applies_only_to_xlsx_text_cells(value, expected):
    table = read_training(write_workbook(["?", value, value]), ReadOptions(decimal="comma"))
    assert table.features["x"].to_list() == [None, expected, expected]
