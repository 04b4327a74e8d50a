"""Spreadsheets, read with fastexcel."""

import io
import logging
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import IO, Any

import fastexcel
import polars as pl

from stagewise.data.column_types import MISSING_AMONG_NUMBERS
from stagewise.tables.base import MAX_DENSE_CELLS, RawTable
from stagewise.tables.conversion import to_raw_frame
from stagewise.tables.layout import SAMPLE_ROWS, ExpectedLayout, LayoutFile, detect_layout
from stagewise.tables.messages import TableError, format_list, quote_value
from stagewise.tables.options import ReadOptions
from stagewise.tables.trimming import RowBlock, find_null_rows, trim_batches, trim_table

# Without a handler, Python would print fastexcel's warning for each empty column.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())

# How fastexcel formats cells as text. Times and durations count from _DAY_ZERO.
_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]{0,8}[1-9])?$"
_DATETIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?$"
_DAY_ZERO = "1899-12-31 "
_MAX_DURATION_YEAR = "1930"
_GROUPED_INTEGER = r"^-?[0-9]{1,3}(\.[0-9]{3})?$"
_MAX_UNCOMPRESSED_BYTES = 1 << 32
_CHUNK_BYTES = 1 << 22
# A cell that has only a style has a self-closing tag, and uses no memory.
_NON_EMPTY_CELL = re.compile(
    rb"""c\s(?:[^<>]{0,200}\s)??r=["']([A-Za-z]{1,20}+)([0-9]{1,20}+)["'][^<>]{0,200}+(?<!/)>"""
)
# zipfile raises the last three for a member that is encrypted, has an unknown compression or a bad offset.
_ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError


class ExcelFile(LayoutFile):
    """A workbook's first visible sheet that holds a table."""

    def __init__(self, data: bytes, options: ReadOptions, expected: ExpectedLayout | None) -> None:
        try:
            _validate_size(data)
            workbook = fastexcel.read_excel(data)
            sheet, sheet_notes = _choose_sheet(workbook)
            text = sheet.to_polars()
            first_rows = [[cell or "" for cell in row] for row in text.head(SAMPLE_ROWS).rows()]
            layout = detect_layout(first_rows, ",", options, expected)
            text = text.slice(layout.skip_rows)
            text.columns = layout.names
            self._text, self._frame = _read_columns(workbook, sheet, layout.skip_rows, text, options)
        except TableError:
            raise
        except BaseException as error:
            # Each Rust extension defines a separate panic exception, and fastexcel does not export it.
            is_panic = type(error).__name__ == "PanicException"
            if not (is_panic or isinstance(error, (fastexcel.FastExcelError, *_ARCHIVE_ERRORS))):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            raise TableError(
                f"The file is an archive but not a readable spreadsheet ({cause}). "
                "Unpack it, or save it again as xlsx or CSV, with no password."
            ) from error
        super().__init__(replace(layout, notes=sheet_notes + layout.notes))

    def read(self, as_text: Collection[str], unused: Collection[str] = ()) -> RawTable:
        return self._drop_padding(trim_table(self._make_block(as_text), self.notes))

    def read_head(self, as_text: Collection[str], unused: Collection[str]) -> RawTable:
        return trim_table(self._make_block(as_text), [])

    def iter_batches(self, as_text: Collection[str], unused: Collection[str]) -> Iterator[RawTable]:
        return trim_batches([self._make_block(as_text)], self.notes)

    def _make_block(self, as_text: Collection[str]) -> RowBlock:
        text = to_raw_frame(self._text, as_text)
        text_columns = [column for column in text if column.name in as_text]
        frame = to_raw_frame(self._frame, ()).with_columns(text_columns)
        row_numbers = pl.int_range(frame.height, eager=True) + self._layout.skip_rows + 1
        return RowBlock(RawTable(frame, row_numbers), find_null_rows(text))


def _validate_size(data: bytes) -> None:
    """Raise if the workbook `data` exceeds the limits on uncompressed bytes or cells.

    fastexcel allocates each sheet densely up to its farthest cell, and aborts if memory runs out.
    """
    if not data.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > _MAX_UNCOMPRESSED_BYTES:
            raise TableError(
                f"The workbook unpacks to {size:,} bytes, and the limit is {_MAX_UNCOMPRESSED_BYTES:,}. "
                "Save the sheet as CSV."
            )
        for member in archive.infolist():
            if "worksheets/" in member.filename.lower():
                with archive.open(member) as sheet:
                    _validate_extent(sheet)


def _validate_extent(sheet: IO[bytes]) -> None:
    """Raise if the range from A1 to the last non-empty row and column of the `sheet` XML is too large."""
    height, last_column, overlap = 0, b"A", b""
    while chunk := sheet.read(_CHUNK_BYTES):
        if cells := _NON_EMPTY_CELL.findall(overlap + chunk):
            letters, rows = map(set, zip(*cells, strict=True))
            height = max(height, *map(int, rows))
            last_column = max(last_column, *map(bytes.upper, letters), key=lambda name: (len(name), name))
        overlap = chunk[-512:]
        width = sum(
            (letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(last_column))
        )
        if height * width > MAX_DENSE_CELLS:
            raise TableError(
                f"A sheet reaches row {height:,} and column {last_column.decode()}, past the limit of "
                f"{MAX_DENSE_CELLS:,} cells. Delete any stray cell far from the table, "
                "or save the sheet as CSV."
            )


def _choose_sheet(workbook: fastexcel.ExcelReader) -> tuple[fastexcel.ExcelSheet, list[str]]:
    """Return the sheet to read, loaded as text, and a note that names any other non-empty sheets."""
    sheets = (
        workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        for name in workbook.sheet_names
    )
    non_empty = [sheet for sheet in sheets if sheet.height and sheet.width]
    if not non_empty:
        raise TableError("The file is empty.")
    chosen = min(
        non_empty, key=lambda sheet: (sheet.visible != "visible", sheet.width < 2 or sheet.height < 2)
    )
    others = [sheet.name for sheet in non_empty if sheet is not chosen]
    note = f"Read the sheet {quote_value(chosen.name)}, and not {format_list(others)}."
    return chosen, [f"{note} To read another, move it first."] if others else []


def _read_columns(
    workbook: fastexcel.ExcelReader,
    sheet: fastexcel.ExcelSheet,
    skip_rows: int,
    text: pl.DataFrame,
    options: ReadOptions,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the data rows as exact text, and again with the numeric columns as Float64.

    fastexcel gives a column with any text cell the string type, which rounds numbers to nine decimals and
    turns times into dates. So each cell's value is recovered here, whatever the other cells hold.
    """
    if text.is_empty():
        return text, text

    # `dtypes` and `use_columns` count from column A, even if the table starts to its right.
    sheet_indices = [column.absolute_index for column in sheet.selected_columns]

    def load_cells(start: int = 0, **arguments: Any) -> pl.DataFrame:
        cells = workbook.load_sheet(sheet.name, header_row=None, skip_rows=skip_rows + start, **arguments)
        return cells.to_polars()

    def holds_durations(index: int, column: pl.Series) -> bool:
        rows = (column.str.contains(_DATETIME) & (column < _MAX_DURATION_YEAR)).arg_true()
        return len(rows) > 0 and load_cells(rows[0], n_rows=1, use_columns=[index]).dtypes[0] == pl.Duration

    dtypes = {
        index: "duration" if holds_durations(index, column) else "float"
        for index, column in zip(sheet_indices, text, strict=True)
    }
    load_booleans = cache(lambda: load_cells(dtypes="boolean"))  # null for text cells, but not for numbers
    markers = [*MISSING_AMONG_NUMBERS, *map(str.lower, options.missing)]
    exact_columns, typed_columns = [], []
    for index, (column, numbers) in enumerate(zip(text, load_cells(dtypes=dtypes), strict=True)):
        if numbers.dtype == pl.Duration:
            numbers = numbers.dt.total_seconds(fractional=True)
            is_number = needs_text = numbers.is_not_null()
        else:
            is_number = column.str.contains(_NUMBER)
            needs_text = (column.cast(pl.Float64, strict=False) != numbers).fill_null(False)
        numbers = numbers.alias(column.name)
        if needs_text.any():
            column = to_raw_frame(numbers.to_frame(), {column.name}).to_series().zip_with(needs_text, column)
        is_numeric = is_number.any() and (
            column.filter(~is_number).str.strip_chars().str.to_lowercase().is_in(markers).all()
        )
        # In text cells, unlike in numeric ones, the point of 1.234 can be a thousands separator.
        if is_numeric and column.filter(is_number).str.contains(_GROUPED_INTEGER).all():
            has_point = column.str.contains(".", literal=True) & is_number
            is_numeric = not has_point.any() or load_booleans()[:, index].filter(has_point).count() > 0
        exact_columns.append(_shorten_datetimes(column))
        typed_columns.append(
            numbers.set(~is_number.fill_null(False), None) if is_numeric else exact_columns[-1]
        )
    return pl.DataFrame(exact_columns), pl.DataFrame(typed_columns)


def _shorten_datetimes(column: pl.Series) -> pl.Series:
    """Remove the date from a column of times, or else the time from each datetime at midnight."""
    is_datetime = column.str.contains(_DATETIME).fill_null(False)
    if not is_datetime.any():
        return column
    if column.filter(is_datetime).str.starts_with(_DAY_ZERO).all():
        return column.str.strip_prefix(_DAY_ZERO)
    return column.str.strip_suffix(" 00:00:00").zip_with(is_datetime, column)
