"""Infers a column's type from its text, and parses the text by that type. Files and data frames share it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from stagewise.data.categories import normalize_text
from stagewise.data.column_types import (
    BOOLEANS,
    MISSING,
    MISSING_AMONG_NUMBERS,
    NUMBER,
    STYLES,
    ColumnType,
    Kind,
    parse_numeric_markers,
)
from stagewise.data.parsers import has_leading_zeros, parse_dates, parse_durations, parse_numbers, parse_times

_INFERRED_KINDS: tuple[Kind, ...] = ("number", "date", "time", "duration")
_SAMPLE_SIZE = 200
_MAX_INVALID_FRACTION = 0.1
"""If a larger fraction of a column's values fails to parse, the column is text."""

type GivenStyles = Mapping[Kind, str | None]
"""The styles that the user specified, by kind."""


class TypeCandidates(NamedTuple):
    """The types that parse the most values of a column: one, or two that differ only in style."""

    types: list[ColumnType]
    invalid_count: int = 0


def mask_missing(values: pl.Series, column_type: ColumnType, markers: Sequence[str] = ()) -> pl.Series:
    """Return `values` with null for each standard missing-value marker, and for the user's `markers`."""
    if values.dtype != pl.String:
        if not markers:
            return values
        return values.set(values.is_in(parse_numeric_markers(markers)).fill_null(False), None)
    is_number = column_type.kind == "number"
    if is_number and not markers and values.cast(pl.Float64, strict=False).is_finite().sum() == len(values):
        return values  # the most frequent case, at a fraction of the cost of comparing text
    if column_type.kind == "text":
        is_missing = values.is_in([*markers, *(() if column_type.style == "verbatim" else MISSING)])
    else:
        is_missing = values.str.to_lowercase().is_in([*MISSING_AMONG_NUMBERS, *map(str.lower, markers)])
    if is_number and markers:  # -200 also matches -200.0
        sentinels = parse_values(pl.Series(markers), column_type).drop_nulls()
        is_missing |= parse_values(values, column_type).is_in(sentinels.to_list())
    return values.set(is_missing.fill_null(False), None) if is_missing.any() else values


def parse_values(text: pl.Series, column_type: ColumnType) -> pl.Series:
    """Return the values of stripped `text`, with null where it is not of `column_type`."""
    if text.dtype != pl.String:
        return text
    match column_type.kind:
        case "number":
            return parse_numbers(text, column_type.style or "point")
        case "date":
            return parse_dates(text, column_type.style)
        case "time":
            return parse_times(text)
        case "duration":
            return parse_durations(text)
        case "text" if column_type.style == "caseless":
            return text.str.to_lowercase()
        case "text":
            # Printable ASCII with single spaces is already normalized.
            irregular = text.filter(text.str.contains(r"[^ -~]|  ")).unique().to_list()
            changes = {old: new for old in irregular if (new := normalize_text(old)) != old}
            return text.replace(changes) if changes else text


def parse_feature(text: pl.Series, column_type: ColumnType) -> pl.Series:
    """As `parse_values`, but numbers may also be true or false, and durations may be plain seconds."""
    values = parse_values(text, column_type)
    if values.null_count() == text.null_count():
        return values
    if column_type.kind == "number":
        booleans = text.str.to_lowercase().replace_strict(BOOLEANS, default=None, return_dtype=pl.Float64)
        return values.fill_null(booleans)
    return values.fill_null(parse_values(text, NUMBER)) if column_type.kind == "duration" else values


def infer_types(text: pl.Series, markers: Sequence[str], given_styles: GivenStyles) -> TypeCandidates:
    """Return the candidate types of a column of stripped `text`."""
    if text.dtype != pl.String or _is_plain_integers(text):
        return TypeCandidates([ColumnType("number")])
    present = mask_missing(text, NUMBER, markers).drop_nulls()
    # However frequent, infinity is reported as an invalid value and does not make the column text.
    present = present.filter(~present.is_in(["inf", "-inf", "Inf", "-Inf"]))
    if len(present) and not has_leading_zeros(present):
        sample = present.gather_every(1 + len(present) // _SAMPLE_SIZE)
        for kind in _INFERRED_KINDS:
            if (
                len(sample) < len(present)
                and infer_styles(sample, kind, markers, given_styles).invalid_count > len(sample) / 2
            ):
                continue
            candidates = infer_styles(present, kind, markers, given_styles)
            if candidates.invalid_count <= max(_MAX_INVALID_FRACTION * len(present), len(present) > 3):
                return candidates
    is_boolean = len(present) and present.unique().str.to_lowercase().is_in(list(BOOLEANS)).all()
    return TypeCandidates([ColumnType("text", "caseless" if is_boolean else "")])


def infer_styles(
    text: pl.Series, kind: Kind, markers: Sequence[str], given_styles: GivenStyles
) -> TypeCandidates:
    """Return the styles of `kind` that parse the most values. If they agree on all, the style is empty."""
    if text.dtype != pl.String:
        return TypeCandidates([ColumnType(kind)])
    given = given_styles.get(kind)
    types = [ColumnType(kind, style) for style in ([given] if given else STYLES[kind] or [""])]
    present = mask_missing(text, types[0], markers).drop_nulls()
    parsed = [parse_values(present, column_type) for column_type in types]
    invalid_count = min(values.null_count() for values in parsed)
    if len(parsed) > 1 and parsed[0].equals(parsed[1]):
        return TypeCandidates([ColumnType(kind)], invalid_count)
    best = [
        type_ for type_, values in zip(types, parsed, strict=True) if values.null_count() == invalid_count
    ]
    return TypeCandidates(best, invalid_count)


def resolve_styles(
    columns: Sequence[TypeCandidates], default_styles: Sequence[str] | None = None
) -> list[ColumnType | None]:
    """Return each column's type, or None if its style is ambiguous.

    A column whose own values do not determine its style takes that of the table's other columns. If they
    determine none either, it takes its entry of `default_styles`, which are the styles of training.
    """
    evident = {column.types[0].style for column in columns if len(column.types) == 1}
    resolved = []
    for column, default in zip(columns, default_styles or [""] * len(columns), strict=True):
        table_styles = evident.intersection(STYLES[column.types[0].kind])
        resolved.append(_resolve_style(column.types, table_styles or {default} - {""}))
    return resolved


def _resolve_style(types: list[ColumnType], table_styles: Collection[str]) -> ColumnType | None:
    """Return one of a column's candidate `types`, using `table_styles` if needed; None if ambiguous."""
    first = types[0]
    if len(types) == 1 and (first.style or first.kind == "text"):
        return first
    if len(table_styles) == 1:
        return replace(first, style=next(iter(table_styles)))
    if len(types) == 1:
        return NUMBER if first.kind == "number" else first
    return None


def _is_plain_integers(text: pl.Series) -> bool:
    """Return whether `text` is all unformatted integers: the most frequent case, which needs no style."""
    return text.cast(pl.Int64, strict=False).null_count() == text.null_count() and not has_leading_zeros(text)
