"""Write batches of rows as an xlsx workbook.

XlsxWriter provides every part of the archive but the sheet. polars builds the sheet's XML a column at a time,
which is several times as fast as a Python call for each cell.
"""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

import polars as pl

from stagewise.cli.console import InputError

_MAX_ROWS, _MAX_COLUMNS, _MAX_TEXT_LENGTH = 1_048_576, 16_384, 32_767
_MAX_INTEGER = 10**15  # spreadsheets keep 15 significant digits
_CELLS_PER_WRITE = 1 << 18
_SHEET_MEMBER = "xl/worksheets/sheet1.xml"
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
# ECMA-376 writes a character that XML forbids as _xHHHH_, and so too the underscore of such a literal text.
_ESCAPED_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4})")
_MAY_NEED_ESCAPE = "[\x00-\x1f\ufffe\uffff]|_x"


def write_xlsx(
    file: IO[bytes],
    schema: pl.Schema,
    batches: Iterable[pl.DataFrame],
    *,
    sheet_name: str = "predictions",
    column_widths: Sequence[int] = (),
) -> None:
    """Write a workbook of one sheet, in which text is never a formula, a link or a number."""
    from xlsxwriter import Workbook

    template_bytes = io.BytesIO()
    with Workbook(template_bytes, {"in_memory": True}) as workbook:
        worksheet = workbook.add_worksheet(sheet_name)
        for index, width in enumerate(column_widths):
            worksheet.set_column(index, index, width)
    with TemporaryDirectory() as spill_directory, ZipFile(template_bytes) as template:
        prefix, suffix = template.read(_SHEET_MEMBER).split(b"<sheetData/>")
        header = pl.DataFrame([schema.names()], list(map(str, range(len(schema)))), orient="row")
        slice_size = max(_CELLS_PER_WRITE // len(schema), 1)
        row_count, sheet_path = 0, Path(spill_directory, "sheet.xml")
        with sheet_path.open("wb") as sheet:
            # The dimension is optional, and is not known until the last batch.
            sheet.write(re.sub(rb"<dimension [^>]*>", b"", prefix) + b"<sheetData>")
            for rows in chain(
                [header], (part for batch in batches for part in batch.iter_slices(slice_size))
            ):
                _validate_limits(rows, row_count)
                sheet.write(_format_rows(rows, row_count + 1).encode())
                row_count += rows.height
            sheet.write(b"</sheetData>" + suffix)
        with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for name in template.namelist():
                if name == _SHEET_MEMBER:
                    archive.write(sheet_path, name)
                else:
                    archive.writestr(name, template.read(name))


def _validate_limits(rows: pl.DataFrame, previous_row_count: int) -> None:
    """Raise if a sheet cannot hold `rows` below `previous_row_count` others."""
    texts = (column for column in rows if column.dtype == pl.String)
    has_long_text = any((text.str.len_chars() > _MAX_TEXT_LENGTH).any() for text in texts)
    if previous_row_count + rows.height > _MAX_ROWS or rows.width > _MAX_COLUMNS or has_long_text:
        raise InputError(
            f"The output exceeds the limits of a sheet: {_MAX_ROWS:,} rows, {_MAX_COLUMNS:,} columns "
            f"and {_MAX_TEXT_LENGTH:,} characters in a cell. Write a .csv or .parquet file."
        )


def _format_rows(rows: pl.DataFrame, first_number: int) -> str:
    """Return the XML of `rows`, numbered from `first_number`. A null has no cell."""
    from xlsxwriter.utility import xl_col_to_name

    numbers = pl.int_range(first_number, first_number + rows.height, eager=True).cast(pl.String)
    cells = [
        (f'<c r="{xl_col_to_name(index)}' + numbers + _format_cell_content(column)).fill_null("")
        for index, column in enumerate(rows)
    ]
    parts = pl.DataFrame(
        {str(index): part for index, part in enumerate(['<row r="' + numbers + '">', *cells])}
    )
    return str(parts.select((pl.concat_str(pl.all()) + "</row>").str.join("")).item())


def _format_cell_content(column: pl.Series) -> pl.Series:
    """Return the XML of each cell after its reference. A number that a sheet cannot hold becomes text."""
    if column.dtype == pl.Boolean:
        return '" t="b"><v>' + column.cast(pl.UInt8).cast(pl.String) + "</v></c>"
    text = column.cast(pl.String)
    if not column.dtype.is_numeric():
        return _format_text_content(text)
    is_exact = column.is_finite() if column.dtype.is_float() else column.cast(pl.Float64).abs() < _MAX_INTEGER
    content = '"><v>' + text + "</v></c>"
    return content if is_exact.all() else content.zip_with(is_exact, _format_text_content(text))


def _format_text_content(text: pl.Series) -> pl.Series:
    if values := text.filter(text.str.contains(_MAY_NEED_ESCAPE)).unique().to_list():
        escaped = [_ESCAPED_CHARACTER.sub(lambda match: f"_x{ord(match[0]):04X}_", value) for value in values]
        text = text.replace(values, escaped)
    return '" t="inlineStr"><is><t xml:space="preserve">' + text.str.replace_many(_ENTITIES) + "</t></is></c>"
