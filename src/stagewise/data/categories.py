"""Which spellings are the same category, and the code of each category."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping

from stagewise.data.column_types import BOOLEANS

MAX_CATEGORIES = 255
"""The codes that a tree can split on, 0 to 254, so that a code or "missing" fits in a byte."""

SHARED_CODE = MAX_CATEGORIES - 1
"""In a column of more categories, trees see this code for all but the frequent ones."""

UNSEEN_CODE = 2**24
"""The code of an unseen category in such a column, and the limit of the others. float32 holds it exactly."""

NUMERIC_CATEGORY = re.compile(r"[-+]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?")
"""The spellings that are matched by numeric value. The bounds keep the value within float64's range."""

_MAX_EXACT_INTEGER = 2**53
_MIDNIGHT = " 00:00:00"
_MIN_FREQUENT_ROWS = 100  # a tree would memorise the rows of a rarer category


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, stripped, with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def assign_codes(row_counts: Mapping[str, int]) -> dict[str, int]:
    """Return the code of each spelling in `row_counts`. Blank text is missing, and has no code.

    Spellings with the same normalized text share a code, as do the letter cases in a column of true and
    false. Codes are in alphabetical order, so they do not depend on the order of the rows. If there are
    more than `MAX_CATEGORIES`, only the most frequent get codes below `SHARED_CODE`.
    """
    keys = {spelling: key for spelling in sorted(row_counts) if (key := normalize_text(spelling))}
    if all(key.lower() in BOOLEANS for key in keys.values()):
        keys = {spelling: key.lower() for spelling, key in keys.items()}
    totals = dict.fromkeys(keys.values(), 0)
    for spelling, key in keys.items():
        totals[key] += row_counts[spelling]
    ordered = sorted(totals)
    codes = {key: code for code, key in enumerate(ordered)}
    if len(ordered) > MAX_CATEGORIES:
        frequent = [key for key in ordered if totals[key] >= _MIN_FREQUENT_ROWS]
        frequent = sorted(sorted(frequent, key=totals.__getitem__, reverse=True)[:SHARED_CODE])
        codes = {key: code for code, key in enumerate(frequent)}
        others = [key for key in ordered if key not in codes]
        codes |= {key: min(code, UNSEEN_CODE - 1) for code, key in enumerate(others, SHARED_CODE)}
    return {spelling: codes[key] for spelling, key in keys.items()}


class CategoryMatcher:
    """Matches text to a column's training categories: exactly, then normalized, then by numeric value.

    File formats and data frame libraries respell values: 02134 becomes 2134, 1 becomes 1.0, and True becomes
    TRUE. A key that would match categories with different codes matches none.

    Attributes
    ----------
    by_text : dict
        The training spelling for each normalized text.
    by_number : dict
        The training spelling for each numeric value, where true is 1 and false is 0.

    Examples
    --------
    >>> matcher = CategoryMatcher({" Private": 0, "02134": 1, "true": 2})
    >>> [matcher.find_spelling(text) for text in ("Private", "2134.0", "TRUE", "State")]
    [' Private', '02134', 'true', None]
    """

    def __init__(self, codes: Mapping[str, int]) -> None:
        self._codes = codes
        normalized = [(normalize_text(spelling), spelling) for spelling in codes]
        # pandas writes a categorical of timestamps without the time if every time is midnight.
        dates = [(text.removesuffix(_MIDNIGHT), spelling) for text, spelling in normalized]
        self.by_text = self._build_index(dates) | self._build_index(normalized)
        self.by_number = self._build_index((_parse_value(text), spelling) for text, spelling in normalized)

    def find_spelling(self, text: str) -> str | None:
        """Return the training spelling of the category that `text` denotes, or None if it is unseen."""
        if text in self._codes:
            return text
        normalized = normalize_text(text)
        if normalized in self.by_text:
            return self.by_text[normalized]
        value = _parse_value(normalized)
        return None if value is None else self.by_number.get(value)

    def _build_index[Key: Hashable](self, pairs: Iterable[tuple[Key | None, str]]) -> dict[Key, str]:
        """Return the spelling for each key of `pairs`, omitting keys that map to several codes."""
        index: dict[Key, str] = {}
        ambiguous = set()
        for key, spelling in pairs:
            if key is not None and self._codes[index.setdefault(key, spelling)] != self._codes[spelling]:
                ambiguous.add(key)
        return {key: spelling for key, spelling in index.items() if key not in ambiguous}


def _parse_value(text: str) -> float | None:
    """Return the value of a number or boolean. Integers that float64 would round are compared as text."""
    if not NUMERIC_CATEGORY.fullmatch(text):
        return BOOLEANS.get(text.lower())
    value = float(text)
    return value if abs(value) < _MAX_EXACT_INTEGER else None
