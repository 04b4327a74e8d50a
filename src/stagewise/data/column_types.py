"""Column types, and the spellings of missing and boolean values. This module does not import polars."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

Kind = Literal["number", "date", "time", "duration", "text"]

STYLES: dict[Kind, tuple[str, ...]] = {
    "number": ("point", "comma"),
    "date": ("day-first", "month-first"),
    "time": (),
    "duration": (),
    "text": ("verbatim", "caseless"),
}
"""The styles that each kind allows, in addition to the empty style."""

MISSING = frozenset(
    {"", "?", "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "#NA", "<NA>", "\\N"}
    | {"NaN", "nan", "NAN", "NaT", "NULL", "Null", "null", "(null)"}
)
"""The missing-value markers of a file's text column."""

MISSING_AMONG_NUMBERS = frozenset(
    {marker.lower() for marker in MISSING}
    | {"none", "nil", "missing", "unknown", "-", "--", "---", ".", "..", "\N{EN DASH}", "\N{EM DASH}"}
    | {"#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}
)
"""The lowercase markers of every other kind. In a text column, "None" or "-" is a category."""

BOOLEANS = {"false": 0.0, "true": 1.0}

VALUE_PREFIX = re.compile(r"(?i)^(?:\W*|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+)\d")
"""Matches the start of every number, date, time and duration. Other text needs no parser."""


@dataclass(frozen=True)
class ColumnType:
    """How the text of one column is parsed.

    Attributes
    ----------
    kind : str
        Every kind but "text" is parsed to float64. Dates, times and durations are in seconds.
    style : str
        For numbers, the decimal "point" or "comma". For dates, "day-first" or "month-first". For text,
        "verbatim" if `MISSING` markers are categories, or "caseless" for true and false. Empty if the
        values do not depend on a style.
    """

    kind: Kind
    style: str = ""

    def is_valid(self) -> bool:
        """Whether `kind` is known and allows `style`."""
        return self.kind in STYLES and self.style in ("", *STYLES[self.kind])


NUMBER = ColumnType("number", "point")
VERBATIM_TEXT = ColumnType("text", "verbatim")


def parse_numeric_markers(markers: Iterable[str]) -> list[float]:
    """Return the user's missing-value markers that are finite numbers, such as -200."""
    values = []
    for marker in markers:
        with suppress(ValueError):
            values.append(float(marker.replace(",", ".")))
    return list(filter(math.isfinite, values))
