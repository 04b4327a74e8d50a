"""ARFF files, tokenized and typed by the rules of Weka's loader."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.tables.base import RawTable, TableFile, validate_dense_size
from stagewise.tables.conversion import to_raw_frame
from stagewise.tables.messages import TableError, format_count, quote_value
from stagewise.tables.names import make_unique_names

# A token is a quoted string, a comment, a brace, an unclosed quote or a word. Commas are whitespace.
_TOKEN = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|%.*|[{}"']|[^\x00-\x20,%"'{}]+"""
_DATA_KEYWORD = re.compile(r"(?im)^[ \t]*@data\b")
_ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[0-7]{1,2}|.)")
_CONTROL_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))

_DATE_PATTERN_TOKEN = re.compile(r"'(?:[^']|'')+'|''|([A-Za-z])\1*|.")
# For each field of Java's SimpleDateFormat, the strptime directives that it accepts.
_DATE_DIRECTIVES = {
    "y": ["%Y"],
    "yy": ["%y", "%Y"],
    "M": ["%m"],
    "MMM": ["%b", "%B"],
    "MMMM": ["%B", "%b"],
    "d": ["%d"],
    "D": ["%j"],
    "E": ["%a", "%A"],
    "H": ["%H"],
    "k": ["%H"],
    "h": ["%I"],
    "a": ["%p"],
    "m": ["%M"],
    "s": ["%S"],
    "S": ["%f"],
    **{letter: ["%z"] for letter in "zZX"},
}
_MAX_DATE_FORMATS = 8
_MAX_YEARS_AHEAD = 20  # of a two-digit year, as in SimpleDateFormat


class _Attribute(NamedTuple):
    """An `@attribute` declaration. `arguments` holds the nominal values or the date pattern."""

    name: str
    kind: str
    arguments: list[str]


class ArffFile(TableFile):
    """An ARFF file, dense or sparse."""

    def __init__(self, text: str) -> None:
        if not (keyword := _DATA_KEYWORD.search(text)):
            raise TableError("The ARFF file has no @data line, so it has no rows.")
        attributes = _parse_header(text[: keyword.start()])
        rows = _tokenize_lines(text[keyword.end() :], text.count("\n", 0, keyword.start()) + 1)
        validate_dense_size(rows.height, len(attributes))
        self.names = make_unique_names([attribute.name for attribute in attributes])
        self._attributes = dict(zip(self.names, attributes, strict=True))
        self.categorical = [name for name in self.names if self._attributes[name].kind == "nominal"]
        self.notes = []
        self._line_numbers = rows["line_number"]
        self._values, self._value_indices = _index_values(rows, len(attributes))

    def read(self, as_text: Collection[str], unused: Collection[str] = ()) -> RawTable:
        if self._line_numbers.is_empty():
            raise TableError("The file has a header but no rows of data.")
        return self.read_head(as_text, unused)

    def read_head(self, as_text: Collection[str], unused: Collection[str]) -> RawTable:
        columns = [
            self._read_column(name, indices, name in as_text)
            for name, indices in zip(self.names, self._value_indices, strict=True)
            if name not in unused
        ]
        return RawTable(to_raw_frame(pl.DataFrame(columns), as_text), self._line_numbers)

    def iter_batches(self, as_text: Collection[str], unused: Collection[str]) -> Iterator[RawTable]:
        yield self.read_head(as_text, unused)

    def _read_column(self, name: str, indices: NDArray[np.int32], as_text: bool) -> pl.Series:
        """Return an attribute's typed values. One that a sparse row omits is Weka's internal zero."""
        _, kind, arguments = self._attributes[name]
        text = self._values.gather(indices).alias(name)
        default: object = None
        if kind == "numeric":
            values, default, expected = text.cast(pl.Float64, strict=False), 0.0, "a number"
        elif kind == "nominal":
            values = text.set(~text.is_in(arguments).fill_null(True), None)
            default, expected = next(iter(arguments), None), "one of its declared values"
        elif kind == "date" and arguments:
            values = _parse_dates(text, arguments[0])
            epoch = datetime(1970, 1, 1)
            default = epoch.time() if values.dtype == pl.Time else epoch
            expected = f"a date in its declared format, {quote_value(arguments[0])}"
        else:
            values, default, expected = text, "1970-01-01" if kind == "date" else None, "text"
        if values.null_count() > text.null_count():
            index = (values.is_null() & text.is_not_null()).arg_true()[0]
            raise _make_line_error(
                self._line_numbers[index],
                f"has {quote_value(text[index])} for {quote_value(name)}, which is not {expected}. "
                "Correct it, or write ? for a missing value",
            )
        if len(omitted := np.flatnonzero(indices < 0)):
            values = values.scatter(omitted, default)  # type: ignore[arg-type]
        if as_text and kind == "numeric":  # Float64 would merge integer labels past 2**53
            is_long_integer = text.str.contains(r"^-?[0-9]{16,}$").fill_null(False)
            return text.zip_with(is_long_integer, to_raw_frame(values.to_frame(), {name})[name])
        return values


def _make_line_error(line_number: int, cause: str) -> TableError:
    return TableError(f"Line {line_number} of the ARFF file {cause}.")


def _tokenize_lines(text: str, first_line_number: int) -> pl.DataFrame:
    """Return `line_number` and `tokens` for each line of `text` that holds more than a comment."""
    lines = pl.Series("tokens", text.split("\n")).str.extract_all(_TOKEN).to_frame()
    tokens = pl.col("tokens").list
    token_count = tokens.len() - tokens.last().str.starts_with("%").fill_null(False)
    line_numbers = pl.int_range(first_line_number, first_line_number + lines.height, dtype=pl.Int64)
    return lines.select(line_number=line_numbers, tokens=tokens.head(token_count)).filter(tokens.len() > 0)


def _unquote_token(token: str) -> str:
    """Return a quoted `token` without its quotes and backslash escapes, and any other unchanged."""

    def unescape_character(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code, 8)) if code[0] in "01234567" else _CONTROL_CHARACTERS.get(code, code)

    return _ESCAPE.sub(unescape_character, token[1:-1]) if token[0] in "\"'" else token


def _parse_header(header: str) -> list[_Attribute]:
    """Return the attributes that `header`, the text before `@data`, declares."""
    attributes = [
        _parse_attribute(tokens, line_number)
        for line_number, tokens in _tokenize_lines(header, 1).iter_rows()
        if tokens[0].lower() != "@relation"
    ]
    if not attributes:
        raise TableError("The ARFF file declares no @attribute, so it has no columns.")
    return attributes


def _parse_attribute(tokens: list[str], line_number: int) -> _Attribute:
    """Parse the `tokens` of one `@attribute NAME TYPE` line."""
    if tokens[0].lower() != "@attribute" or len(tokens) < 3:
        raise _make_line_error(line_number, "is not of the form @attribute NAME TYPE. Correct or remove it")
    name, kind, arguments = _unquote_token(tokens[1]), _unquote_token(tokens[2]).lower(), tokens[3:]
    if kind == "{":
        if arguments[-1:] != ["}"] or {"{", "}", '"', "'"}.intersection(arguments[:-1]):
            raise _make_line_error(
                line_number,
                f"declares {quote_value(name)} with a malformed list of values. "
                "Write it as {a, 'b c'}, on one line, with quotes around any value that holds a space",
            )
        return _Attribute(name, "nominal", list(map(_unquote_token, arguments[:-1])))
    if kind in ("numeric", "real", "integer"):
        return _Attribute(name, "numeric", [])
    if kind in ("string", "date"):
        return _Attribute(name, kind, list(map(_unquote_token, arguments[:1])))
    raise _make_line_error(
        line_number,
        f"declares {quote_value(name)} with the type {quote_value(tokens[2])}. The supported types are "
        "numeric, real, integer, string, date and {a, b}. Put quotes around a name that holds a space",
    )


def _index_values(rows: pl.DataFrame, column_count: int) -> tuple[pl.Series, NDArray[np.int32]]:
    """Return the unquoted tokens, and the index of each field among them, shape (n_columns, n_rows).

    A field that a sparse row omits has the index -1, at which the tokens hold a null.
    """

    def validate_rows(is_invalid: pl.Series | NDArray[np.bool_], cause: str) -> None:
        if len(invalid := np.flatnonzero(is_invalid)):
            raise _make_line_error(rows["line_number"][int(invalid[0])], cause)

    lists = rows["tokens"].list
    lengths = lists.len().cast(pl.Int64).to_numpy()
    is_sparse = (lists.first() == "{").to_numpy()
    validate_rows(lists.contains("'") | lists.contains('"'), "has an unclosed quote. Close it, or escape it")
    validate_rows(
        lists.count_matches("{").to_numpy() > is_sparse,
        "has a row weight or a stray brace. Row weights are not supported, so remove it",
    )
    validate_rows(
        ~is_sparse & (lengths != column_count),
        f"does not have {format_count(column_count, 'value')}. Write ? for a missing value, "
        "and put quotes around any value that holds a space, a comma or %",
    )
    sparse_cause = f"is not of the form {{index value, ...}}, with increasing indices below {column_count}"
    validate_rows(is_sparse & ((lengths % 2 == 1) | (lists.last() != "}").to_numpy()), sparse_cause)
    validate_rows(lists.count_matches("}").to_numpy() > is_sparse, "has a stray brace. Quote or remove it")

    tokens = rows["tokens"].explode(empty_as_null=False, keep_nulls=False)
    offsets = np.cumsum(lengths) - lengths
    indices = np.full((column_count, rows.height), -1, np.int32)
    indices[:, ~is_sparse] = np.add.outer(np.arange(column_count), offsets[~is_sparse])

    pair_counts = np.where(is_sparse, lengths // 2 - 1, 0)
    row_indices = np.repeat(np.arange(rows.height), pair_counts)
    pair_indices = np.arange(len(row_indices)) - (np.cumsum(pair_counts) - pair_counts)[row_indices]
    key_indices = offsets[row_indices] + 1 + 2 * pair_indices
    columns = tokens.gather(key_indices).cast(pl.Int64, strict=False).fill_null(-1).to_numpy()
    previous = np.where(pair_indices > 0, np.roll(columns, 1), -1)
    invalid_rows = row_indices[(columns <= previous) | (columns >= column_count)]
    validate_rows(np.bincount(invalid_rows, minlength=rows.height) > 0, sparse_cause)
    indices[columns, row_indices] = key_indices + 1

    quoted_tokens = tokens.filter(tokens.str.contains("^[\"']")).unique()
    values = tokens.replace({"?": None} | {token: _unquote_token(token) for token in quoted_tokens})
    return values.extend_constant(None, 1).rechunk(), indices


def _translate_date_pattern(pattern: str) -> list[str]:
    """Return the strptime formats that together accept what a SimpleDateFormat `pattern` does."""
    alternatives = []
    for match in _DATE_PATTERN_TOKEN.finditer(pattern):
        token, letter = match[0], match[1]
        if not letter:
            literal = token[1:-1] if len(token) > 2 else token
            alternatives.append([literal.replace("''", "'").replace("%", "%%")])
        elif directives := _DATE_DIRECTIVES.get(token) or _DATE_DIRECTIVES.get(letter):
            alternatives.append(directives)
        else:
            raise TableError(
                f"The ARFF date format {quote_value(pattern)} has the unsupported field "
                f"{quote_value(token)}. Write the dates as yyyy-MM-dd'T'HH:mm:ss, "
                "or declare the attribute as string."
            )
    return list(map("".join, islice(product(*alternatives), _MAX_DATE_FORMATS)))


def _parse_dates(text: pl.Series, pattern: str) -> pl.Series:
    """Return UTC datetimes, or times if `pattern` has no date field; null where `text` does not match."""
    formats = _translate_date_pattern(pattern)
    has_year, has_zone = "%y" in formats[0].lower(), "%z" in formats[0]
    max_year = date.today().year + _MAX_YEARS_AHEAD

    def parse_date(value: str) -> datetime | None:
        if has_zone:  # strptime takes only numeric offsets with minutes
            value = re.sub(r"(?:GMT|UTC)(?=[-+])", "", value)
            value = re.sub(r"(?<=[-+]\d\d)$", "00", re.sub("GMT|UTC", "Z", value))
        for date_format in formats:
            with suppress(ValueError, OverflowError, re.PatternError):
                if has_year:
                    parsed = datetime.strptime(value, date_format)
                else:
                    parsed = datetime.strptime(f"1970 {value}", f"%Y {date_format}")
                if "%y" in date_format:
                    parsed = parsed.replace(year=max_year - (max_year - parsed.year) % 100)
                return parsed.astimezone(UTC).replace(tzinfo=None) if has_zone else parsed
        return None

    distinct = text.drop_nulls().unique()
    parsed = pl.Series(list(map(parse_date, distinct)), dtype=pl.Datetime("us"))
    values = text.replace_strict(distinct, parsed, default=None, return_dtype=parsed.dtype)
    return values if re.search("%[YymbBdj]", formats[0]) else values.dt.time()
