"""Conversion of typed columns to the text and Float64 columns that an equivalent CSV file would give."""

from collections.abc import Collection
from contextlib import suppress

import polars as pl

from stagewise.tables.messages import TableError, quote_value

HEAD_ROWS = 10_000
_BATCH_ELEMENTS = 1 << 21
_DATETIME_FORMAT = "%Y-%m-%d %H:%M:%S%.f"


def get_batch_row_count(column_count: int) -> int:
    """Return the number of rows of `column_count` columns in one batch."""
    return max(1, _BATCH_ELEMENTS // column_count)


def to_raw_frame(frame: pl.DataFrame, as_text: Collection[str]) -> pl.DataFrame:
    """Return `frame` as `RawTable` holds it: numbers as Float64, and the rest and `as_text` as text."""
    columns = []
    for column in frame:
        try:
            columns.append(_convert_column(column, column.name in as_text))
        except pl.exceptions.PanicException as error:  # a timestamp outside the calendar's range
            name = quote_value(column.name)
            raise TableError(
                f"Column {name} holds a {column.dtype.base_type()} value that is out of range. "
                f"Correct it, or leave the column out of training with --drop {name}."
            ) from error
    return normalize_frame(pl.DataFrame(columns))


def normalize_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Strip text, and replace empty text and NaN by null.

    A column with an infinity becomes text, so that parsing it later reports the row.
    """
    sums = frame.select(pl.col(pl.Float64).sum())
    non_finite = [frame[column.name].fill_nan(None) for column in sums if not column.is_finite().all()]
    frame = frame.with_columns(
        column.cast(pl.String) if column.is_infinite().any() else column for column in non_finite
    )
    return frame.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))


def _convert_column(column: pl.Series, as_text: bool) -> pl.Series:
    """Return `column` as Float64 if it is numeric and `as_text` is false, and otherwise as text."""
    dtype = column.dtype
    if dtype == pl.Duration:
        return _convert_column(column.dt.total_seconds(fractional=True), as_text)
    if dtype.is_decimal() and not as_text:  # through text, which rounds as the same number in a CSV does
        return column.cast(pl.String).cast(pl.Float64)
    if dtype.is_numeric() and not as_text:
        return column.cast(pl.Float64)
    if dtype.is_float():  # spreadsheets store integers as floats, as does pandas in a column with NaN
        return column.cast(pl.Float64).fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if isinstance(dtype, pl.Datetime):
        return _format_datetimes(column.dt.convert_time_zone("UTC") if dtype.time_zone else column)
    if dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    if not dtype.is_nested():
        with suppress(pl.exceptions.PolarsError):
            return column.cast(pl.String)
    name = quote_value(column.name)
    raise TableError(
        f"Column {name} holds {dtype.base_type()} values, not numbers, dates or text. "
        f"Split it into scalar columns, or leave it out of training with --drop {name}."
    )


def _format_datetimes(column: pl.Series) -> pl.Series:
    """Return ISO text with a four-digit year.

    A local 9999-12-31 or 0001-01-01 can fall into the year 10000 or 0 in UTC. Such a value is written one day
    further inside the range, with an offset of 24 hours that restores it.
    """
    text = column.dt.to_string(_DATETIME_FORMAT).str.strip_suffix(" 00:00:00")
    for prefix, shift, offset in ("+10000-01-01", "-1d", "-24:00"), ("0000-12-31", "1d", "+24:00"):
        if (is_outside := text.str.starts_with(prefix).fill_null(False)).any():
            text = (
                column.dt.offset_by(shift).dt.to_string(_DATETIME_FORMAT + offset).zip_with(is_outside, text)
            )
    return text
