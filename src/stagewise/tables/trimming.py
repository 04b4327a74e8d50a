"""Removal of the rows that are not data: blank rows, and a footer of totals or comments."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from stagewise.data.inference import parse_feature
from stagewise.tables.base import RawTable
from stagewise.tables.layout import is_word
from stagewise.tables.messages import format_count, quote_value
from stagewise.tables.schema import TableSchema

_TOTAL_LABEL = re.compile(r"(?i)((grand )?totals?|sum|合计|总计):?")
_MAX_FOOTER_ROWS = 10


class RowBlock(NamedTuple):
    """Consecutive rows, with a mask of those whose fields are all empty."""

    raw: RawTable
    is_blank: pl.Series


def find_null_rows(frame: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows in which every value is null."""
    if not all(column.has_nulls() for column in frame):
        return pl.repeat(False, frame.height, eager=True)
    return frame.select(pl.all_horizontal(pl.all().is_null())).to_series()


def trim_table(block: RowBlock, notes: list[str]) -> RawTable:
    """Return an entire table without its blank rows and its footer, and record both in `notes`."""
    _note_blank_rows(block.is_blank, notes)
    raw = block.raw.filter(~block.is_blank)
    footer_row = _find_footer_row(raw, notes)
    return raw if footer_row is None else raw.filter(raw.row_numbers < footer_row)


def trim_batches(blocks: Iterable[RowBlock], notes: list[str]) -> Iterator[RawTable]:
    """Yield `blocks` up to the last row that is not blank. Blank rows before it are data rows.

    A possible footer stays in the last batch, marked by `footer_row`: only the column types can distinguish
    it from data.
    """
    pending = None
    for block in blocks:
        if pending and (~block.is_blank).sum() > _MAX_FOOTER_ROWS:
            yield pending.raw
            pending = None
        pending = _concatenate_blocks(pending, block) if pending else block
    if pending is None:
        return
    tail = pending.raw.filter(~pending.is_blank)
    tail = tail.filter(pl.int_range(len(tail.row_numbers), 0, -1, eager=True) <= _MAX_FOOTER_ROWS + 1)
    is_trailing = pending.raw.row_numbers > max(tail.row_numbers, default=0)
    _note_blank_rows(is_trailing, notes)
    yield replace(pending.raw.filter(~is_trailing), footer_row=_find_footer_row(tail, []))


def drop_unparsable_footer(raw: RawTable, schema: TableSchema, notes: list[str]) -> RawTable:
    """Return `raw` without the rows from `footer_row` on that cannot be data.

    Those have a word, such as "Total", where `schema` expects a number or a date. Only the last rows are
    dropped, so that the predictions stay aligned with the rows.
    """
    if raw.footer_row is None:
        return raw
    footer = raw.filter((raw.row_numbers >= raw.footer_row) & ~find_null_rows(raw.frame))
    is_unparsable = pl.repeat(False, len(footer.row_numbers), eager=True)
    for column in schema.features:
        fields = column.mask_missing(footer, schema.missing)
        is_unparsable |= fields.is_not_null() & parse_feature(fields, column.type).is_null()
    last_data_row = max(footer.row_numbers.filter(~is_unparsable), default=0)
    dropped = footer.row_numbers.filter(footer.row_numbers > last_data_row)
    if dropped.is_empty():
        return raw
    notes.append(f"Skipped {format_count(len(dropped), 'row')} below the data, from row {dropped[0]}.")
    return raw.filter(raw.row_numbers < dropped[0])


def _concatenate_blocks(first: RowBlock, second: RowBlock) -> RowBlock:
    frame = pl.concat([first.raw.frame, second.raw.frame], how="diagonal_relaxed")
    raw = RawTable(frame, pl.concat([first.raw.row_numbers, second.raw.row_numbers]), first.raw.separator)
    return RowBlock(raw, pl.concat([first.is_blank, second.is_blank]))


def _note_blank_rows(is_skipped: pl.Series, notes: list[str]) -> None:
    if count := int(is_skipped.sum()):
        notes.append(f"Skipped {format_count(count, 'blank row')}.")


def _find_footer_row(raw: RawTable, notes: list[str]) -> int | None:
    """Return the row number at which trailing totals or comments, such as a source, start, or None."""
    labels = []
    for label, *fields in reversed(raw.frame.slice(1).tail(_MAX_FOOTER_ROWS).rows()):
        if not isinstance(label, str) or not is_word(label):
            break
        is_comment = len(fields) > 1 and all(field is None for field in fields)
        is_total = _TOTAL_LABEL.fullmatch(label) and (raw.frame[:, 0] == label).sum() == 1
        if not (is_comment or is_total):
            break
        labels.append(label)
    if not labels:
        return None
    count = format_count(len(labels), "row")
    notes.append(f"Skipped {count} below the data, starting {quote_value(labels[-1])}.")
    return int(raw.row_numbers[-len(labels)])
