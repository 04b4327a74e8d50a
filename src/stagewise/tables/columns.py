"""The type of each column of a file: inferring it and parsing by it, with errors that name the row."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from stagewise.data.column_types import VERBATIM_TEXT, ColumnType, Kind
from stagewise.data.inference import (
    GivenStyles,
    TypeCandidates,
    infer_styles,
    infer_types,
    mask_missing,
    parse_feature,
    parse_values,
    resolve_styles,
)
from stagewise.tables.base import RawTable
from stagewise.tables.messages import TableError, quote_value
from stagewise.tables.options import ReadOptions


@dataclass(frozen=True)
class Column:
    """A column's name, with the `kind` and `style` of its `ColumnType`. The fields are model file keys."""

    name: str
    kind: Kind
    style: str = ""

    @property
    def type(self) -> ColumnType:
        """The type by which the column's text is parsed."""
        return ColumnType(self.kind, self.style)

    def mask_missing(self, raw: RawTable, missing: Sequence[str]) -> pl.Series:
        """Return this column of `raw`, with null for the standard missing-value markers and `missing`."""
        return mask_missing(raw.frame[self.name], self.type, missing)

    def read(self, raw: RawTable, missing: Sequence[str], *, is_training: bool = False) -> pl.Series:
        """Return this column of `raw`, parsed. An unparsable field raises; it never becomes a null."""
        fields = self.mask_missing(raw, missing)
        values = (parse_values if is_training else parse_feature)(fields, self.type)
        invalid_count = values.null_count() - fields.null_count()
        if not invalid_count:
            return values
        field, row_number = raw.find_first(self.name, values.is_null() & fields.is_not_null())
        name, field = quote_value(self.name), quote_value(field)
        others = f", and {invalid_count - 1:,} more" if invalid_count > 1 else ""
        expected = f"otherwise holds {self.kind}s" if is_training else f"held {self.kind}s in training"
        text_hint = f", or --text {name} to read the column as categories" if is_training else ""
        raise TableError(
            f"Column {name} holds text ({field} in row {row_number}{others}) but {expected}. "
            f"Empty the cell or correct it, or pass --missing {field} to read it as missing{text_hint}."
        )


def infer_columns(raw: RawTable, names: list[str], options: ReadOptions) -> list[Column]:
    """Return the kind and style of each column in `names`."""
    candidates = [
        TypeCandidates([VERBATIM_TEXT])
        if name in options.text and raw.frame[name].dtype == pl.String
        else infer_types(raw.frame[name], options.missing, _get_given_styles(options))
        for name in names
    ]
    return _resolve_columns(raw, names, candidates)


def restyle_columns(columns: Sequence[Column], raw: RawTable, options: ReadOptions) -> list[Column]:
    """Return `columns` with the same kinds, in the styles of `raw` where those differ from training."""
    candidates = [
        TypeCandidates([column.type])
        if column.kind == "text"
        else infer_styles(raw.frame[column.name], column.kind, options.missing, _get_given_styles(options))
        for column in columns
    ]
    names, styles = [column.name for column in columns], [column.style for column in columns]
    return _resolve_columns(raw, names, candidates, styles)


def _get_given_styles(options: ReadOptions) -> GivenStyles:
    return {"number": options.decimal, "date": options.dates}


def _resolve_columns(
    raw: RawTable, names: list[str], candidates: list[TypeCandidates], default_styles: list[str] | None = None
) -> list[Column]:
    """Choose one of each column's `candidates`, using the other columns and then the separator."""
    resolved = resolve_styles(candidates, default_styles)
    return [
        Column(name, **vars(column_type or _resolve_by_separator(raw, name, candidate.types)))
        for name, candidate, column_type in zip(names, candidates, resolved, strict=True)
    ]


def _resolve_by_separator(raw: RawTable, name: str, types: list[ColumnType]) -> ColumnType:
    """Return the first of two `types` if the file's separator implies it, and otherwise raise."""
    first, second = (parse_values(raw.frame[name], column_type) for column_type in types)
    field, row_number = raw.find_first(name, first.ne_missing(second))
    location = f"Column {quote_value(name)} holds {quote_value(field)} (row {row_number})"
    if types[0].kind == "date":
        raise TableError(
            f"{location}, and no date in the file shows whether the day or the month comes first. "
            "Pass --dates day-first or --dates month-first."
        )
    # Programs that write decimal commas use another separator, usually a semicolon.
    if raw.separator == "," or (raw.separator != ";" and "," not in field):
        return types[0]
    raise TableError(
        f"{location}, and nothing in the file shows whether that is a decimal mark or a thousands separator. "
        "Name the decimal mark with --decimal point or --decimal comma."
    )
