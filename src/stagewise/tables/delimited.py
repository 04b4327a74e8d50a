"""CSV, TSV and other delimited text."""

import csv
import io
import re
from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from stagewise.data.column_types import MISSING
from stagewise.tables.base import RawTable
from stagewise.tables.conversion import normalize_frame
from stagewise.tables.layout import (
    ExpectedLayout,
    Layout,
    LayoutFile,
    detect_text_layout,
    is_word,
    iter_records,
    make_quote_error,
)
from stagewise.tables.messages import TableError, format_count, quote_value
from stagewise.tables.options import ReadOptions
from stagewise.tables.source import TextStream, count_bytes
from stagewise.tables.trimming import RowBlock, find_null_rows, trim_batches, trim_table

# The number format that polars' CSV reader can parse directly.
_FLOAT_LITERAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_HEAD_BYTES = 1 << 20
_BATCH_BYTES = 1 << 23
_MAX_ROW_BYTES = 1 << 26
_MIN_CELL_LIMIT = 10_000_000
_MAX_CELLS_PER_BYTE = 8
_DOS_EOF_MARKER = b"\x1a"


class DelimitedFile(LayoutFile):
    """Delimited text, read at once or, if `streaming`, one block of rows at a time."""

    def __init__(
        self, text: TextStream, options: ReadOptions, expected: ExpectedLayout | None, *, streaming: bool
    ) -> None:
        self._text = text
        self._options = options
        # If the file is small, the second read finds its end.
        self._data = text.read(_HEAD_BYTES) + text.read(_HEAD_BYTES) if streaming else text.read()
        complete_lines = self._data if text.is_at_end else self._data[: self._data.rfind(b"\n") + 1]
        super().__init__(detect_text_layout(complete_lines.removesuffix(_DOS_EOF_MARKER), options, expected))
        self._short_row_count = self._first_short_row = self._empty_line_count = 0

    def read(self, as_text: Collection[str], unused: Collection[str] = ()) -> RawTable:
        block, _ = self._parse_block(self._data, 0, as_text)
        self._note_short_rows()
        return self._drop_padding(trim_table(block, self.notes))

    def read_head(self, as_text: Collection[str], unused: Collection[str]) -> RawTable:
        block, _ = self._parse_block(self._data[: self._find_rows_end(self._data)], 0, as_text)
        self._short_row_count = self._first_short_row = 0
        return trim_table(block, [])

    def iter_batches(self, as_text: Collection[str], unused: Collection[str]) -> Iterator[RawTable]:
        yield from trim_batches(self._iter_blocks(as_text), self.notes)
        self._note_short_rows()
        if self._empty_line_count:
            self.notes.append(f"Skipped {format_count(self._empty_line_count, 'empty line')}.")

    def _iter_blocks(self, as_text: Collection[str]) -> Iterator[RowBlock]:
        """Yield blocks of complete rows, without empty lines, reading `_BATCH_BYTES` at a time."""
        data, row_offset = self._data, 0
        while data or not self._text.is_at_end:
            if end := self._find_rows_end(data):
                block, is_empty_line = self._parse_block(data[:end], row_offset, as_text)
                row_offset = max(row_offset, self._layout.skip_rows) + len(is_empty_line)
                self._empty_line_count += int(is_empty_line.sum())
                yield RowBlock(block.raw.filter(~is_empty_line), block.is_blank.filter(~is_empty_line))
            elif len(data) > _MAX_ROW_BYTES:
                raise make_quote_error(row_offset + 1)
            data = data[end:] + (b"" if self._text.is_at_end else self._text.read(_BATCH_BYTES))

    def _find_rows_end(self, data: bytes) -> int:
        """Return the byte offset after the last complete row of `data`. A quoted line break ends no row."""
        if self._text.is_at_end:
            return len(data)
        if b'"' not in data:
            return data.rfind(b"\n") + 1
        separator = re.escape(self._layout.separator.encode())
        field_pattern = rb' *+(?:"(?:[^"]++|"")*+"|(?!"))[^%s\n]*+' % separator
        match = re.match(rb"(?:%s(?:%s%s)*+\n)*" % (field_pattern, separator, field_pattern), data)
        return match.end() if match else 0

    def _parse_block(
        self, data: bytes, row_offset: int, as_text: Collection[str]
    ) -> tuple[RowBlock, pl.Series]:
        """Parse `data`, which follows `row_offset` rows of the file.

        Return its rows, and a mask of those that are empty lines rather than rows of empty fields.
        """
        layout = self._layout
        parser = _BlockParser(data.removesuffix(_DOS_EOF_MARKER), layout, self._options, row_offset)
        frame = parser.read(as_text)
        self._short_row_count += len(parser.short_rows)
        self._first_short_row = self._first_short_row or next(iter(parser.short_rows), 0)
        row_numbers = pl.int_range(frame.height, eager=True) + max(row_offset, layout.skip_rows) + 1
        is_blank = is_empty_line = find_null_rows(frame)
        if is_blank.any():  # a row of NA is also all null, but is not blank
            widths = parser.get_blank_row_widths()
            is_blank = row_numbers.is_in(list(widths))
            is_empty_line = row_numbers.is_in([key for key in widths if widths[key] <= 1 < frame.width])
        return RowBlock(RawTable(frame, row_numbers, layout.separator), is_blank), is_empty_line

    def _note_short_rows(self) -> None:
        if self._short_row_count:
            self.notes.append(
                f"Found {format_count(self._short_row_count, 'row')} with too few cells "
                f"(first: row {self._first_short_row}); the last columns count as missing there."
            )


class _BlockParser:
    """Parses complete rows of delimited text that follow `row_offset` rows of the file.

    Attributes:
        short_rows: The numbers of the rows that `read` found to have too few fields.
    """

    def __init__(self, data: bytes, layout: Layout, options: ReadOptions, row_offset: int) -> None:
        self._data, self._layout, self._options, self._row_offset = data, layout, options, row_offset
        self._skip_lines = 0 if row_offset else layout.skip_lines
        self.short_rows: list[int] = []

    def read(self, as_text: Collection[str]) -> pl.DataFrame:
        """Return a frame with one row for each row of the text, including blank ones."""
        self._validate_cell_count()
        frame = self._read_with_polars(as_text)
        if frame is None:
            text = self._rewrite_as_csv()
            schema = self._make_schema(())
            frame = pl.read_csv(text, has_header=False, schema=schema) if text else pl.DataFrame({}, schema)
        return normalize_frame(frame)

    def _validate_cell_count(self) -> None:
        """Raise if padded short rows would far outgrow the text. polars aborts when memory runs out."""
        width = len(self._layout.names)
        if width <= _MAX_CELLS_PER_BYTE:
            return
        max_rows = max(_MIN_CELL_LIMIT, _MAX_CELLS_PER_BYTE * len(self._data)) // width
        if count_bytes(self._data, b"\n") <= max_rows:
            return
        widths = {row_number: len(row) for row_number, row in self._iter_numbered_rows(strict=False)}
        short_rows = [row_number for row_number, count in widths.items() if count < width]
        if len(widths) > max_rows and short_rows:
            raise TableError(
                f"The table has {width:,} columns, but {len(short_rows):,} rows have fewer cells "
                f"(row {short_rows[0]} has {widths[short_rows[0]]:,}), and padding them would make "
                f"{len(widths) * width:,} cells. Remove the unused column names and empty lines, "
                "or give each row a cell for each column."
            )

    def get_blank_row_widths(self) -> dict[int, int]:
        """Return the field count of each row whose fields are all empty, by row number."""
        rows = self._iter_numbered_rows(strict=False)
        return {row_number: len(row) for row_number, row in rows if not "".join(row).strip()}

    def _iter_numbered_rows(self, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based row number and the fields of each row below the header."""
        row_number = self._row_offset
        try:
            for row in iter_records(self._data, self._layout.separator, strict=strict):
                row_number += 1
                if row_number > self._layout.skip_rows:
                    yield row_number, row
        except csv.Error as error:
            raise make_quote_error(row_number + 1, error) from error

    def _make_schema(self, numeric_names: Collection[str]) -> dict[str, pl.DataType]:
        return {name: pl.Float64() if name in numeric_names else pl.String() for name in self._layout.names}

    def _read_with_polars(self, as_text: Collection[str]) -> pl.DataFrame | None:
        """Parse the unmodified text with polars. Return None if it is too irregular for a reliable result."""
        layout = self._layout
        if layout.separator == " " or self._has_spaced_quotes():
            return None
        numeric_names = self._find_float_columns(as_text)
        for float_names in (numeric_names, set()) if numeric_names else (numeric_names,):
            try:
                frame = pl.read_csv(
                    self._data,
                    has_header=False,
                    separator=layout.separator,
                    skip_lines=self._skip_lines,
                    schema=self._make_schema(float_names),
                    null_values=self._find_null_markers(float_names) or None,
                )
            except pl.exceptions.PolarsError:
                continue
            return None if self._has_short_rows(frame) else frame
        return None

    def _has_spaced_quotes(self) -> bool:
        """Return whether an opening quote follows a space, as in `1, "a"`, which polars reads as text."""
        separator = re.escape(self._layout.separator.encode())
        return b'"' in self._data and bool(re.search(b' "(?<=[%s\n ] ")' % separator, self._data))

    def _find_float_columns(self, as_text: Collection[str]) -> set[str]:
        """Return the columns to parse directly as Float64, which is several times as fast as through text."""
        layout, options = self._layout, self._options
        if options.missing or options.decimal == "comma" or layout.separator == ";" or not layout.sample:
            return set()
        float_names: set[str] = set()
        integer_names: set[str] = set()
        for name, column in zip(layout.names, zip(*layout.sample, strict=True), strict=True):
            values = set(column) - MISSING
            if values and name not in as_text and all(map(_FLOAT_LITERAL.fullmatch, values)):
                (integer_names if all(map(str.isdecimal, values)) else float_names).add(name)
            elif any("," in value and not is_word(value) for value in values):
                return set()  # the comma may be the decimal mark, in which case 1.234 means 1234
        may_hold_codes = integer_names and _has_leading_zero(self._data, layout.separator)
        return float_names if may_hold_codes else float_names | integer_names

    def _find_null_markers(self, numeric_names: Collection[str]) -> dict[str, str]:
        """Return the missing-value marker that the sample uses in each of `numeric_names`, if any."""
        layout = self._layout
        return {
            name: field
            for row in layout.sample
            for name, field in zip(layout.names, row, strict=True)
            if field and field in MISSING and name in numeric_names
        }

    def _has_short_rows(self, frame: pl.DataFrame) -> bool:
        """Return whether polars silently padded any row of `frame`, by counting the text's separators."""
        if not frame[:, -1].has_nulls():
            return False
        separator = self._layout.separator
        non_null_rows = frame.filter(~find_null_rows(frame))
        if not non_null_rows[:, -1].has_nulls():
            return False
        quoted_count = sum(
            int(column.str.count_matches(separator, literal=True).sum())
            for column in non_null_rows.select(pl.col(pl.String))
        )
        text = io.BytesIO(self._data)
        for _ in range(self._skip_lines):
            text.readline()
        delimiter_count = count_bytes(self._data, separator.encode(), text.tell()) - quoted_count
        # A blank row is either an empty line or a full row of empty fields.
        return delimiter_count / (frame.width - 1) not in (non_null_rows.height, frame.height)

    def _rewrite_as_csv(self) -> bytes:
        """Return the data rows as regular CSV, using the standard library's slower, more lenient parser."""
        layout = self._layout
        width = len(layout.names)
        min_width = 1 + max(index for index, name in enumerate(layout.names) if name not in layout.padding)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for row_number, row in self._iter_numbered_rows(strict=True):
            if "".join(row[width:]).strip():
                raise TableError(
                    f"Row {row_number} has {len(row)} cells, but the table has {width} columns. "
                    f"Put quotes around any cell that holds {quote_value(layout.separator)}, "
                    "or name the right separator with --separator."
                )
            if len(row) < min_width and "".join(row).strip():
                self.short_rows.append(row_number)
            writer.writerow(row[:width] + [""] * (width - len(row)))
        return text.getvalue().encode()


def _has_leading_zero(data: bytes, separator: str) -> bool:
    """Return whether any field starts as `007` does. NumPy on cache-sized blocks is faster than a regex."""
    codes = np.frombuffer(data, np.uint8)
    block_size = 1 << 17
    for start in range(0, len(codes), block_size):
        block = codes[start : start + block_size + 2]
        before, digit, after = block[:-2], block[1:-1], block[2:]
        # Line breaks, spaces and the quote all come no later than `"` in ASCII.
        is_field_start = (before == ord(separator)) | (before <= ord('"'))
        if (is_field_start & (digit == ord("0")) & (after - np.uint8(ord("0")) < 10)).any():
            return True
    return False
