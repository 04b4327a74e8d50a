"""The xlsx writer, against an independent reader."""

import io
from xml.etree import ElementTree
from zipfile import ZipFile

import fastexcel
import polars as pl
import pytest

from stagewise.cli import workbook
from stagewise.cli.console import InputError


def write_workbook(frame):
    file = io.BytesIO()
    workbook.write_xlsx(file, frame.schema, frame.iter_slices(3))
    return file.getvalue()


def test_cells_round_trip_with_their_types():
    text = ["=1+1", "007", " <a> & b ", "风险", "a\x01b", "_x0041_", "two\nlines", None]
    numbers = [0.1, -1e-300, 1 / 3, 2.0, None, 1e22, 0.0, 5.5]
    frame = pl.DataFrame({"a<b": text, "number": numbers, "flag": [True, False] * 4})
    content = write_workbook(frame)
    ElementTree.fromstring(ZipFile(io.BytesIO(content)).read("xl/worksheets/sheet1.xml"))
    assert fastexcel.read_excel(content).load_sheet("predictions").to_polars().equals(frame)


def test_numbers_that_sheet_cannot_hold_become_text():
    content = write_workbook(pl.DataFrame({"integer": [2**60 + 1], "float": [float("inf")]}))
    assert fastexcel.read_excel(content).load_sheet(0).to_polars().row(0) == (str(2**60 + 1), "inf")


@pytest.mark.parametrize("limit", ["_MAX_ROWS", "_MAX_COLUMNS", "_MAX_TEXT_LENGTH"])
def test_sheet_limits_are_inclusive(monkeypatch, limit):
    frame = pl.DataFrame({name: ["four"] * 3 for name in "abcd"})
    monkeypatch.setattr(workbook, limit, 4)
    write_workbook(frame)
    monkeypatch.setattr(workbook, limit, 3)
    with pytest.raises(InputError, match="limits of a sheet"):
        write_workbook(frame)
