"""Derived features: numeric columns that a `Schema` computes from the user's columns and appends to them."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from stagewise.data.columns import DictionaryColumn
from stagewise.runtime.span import Floats

KINDS = "categories", "calendar", "text", "arithmetic"
CALENDAR_PARTS = "weekday", "hour", "day", "month", "day of the year"
OPERATORS = {"-": np.subtract, "*": np.multiply, "/": np.divide}
MAX_STANDARD_SCORE = 2.5
"""A `CategoryStatistic` clips its standardised multiplier to this magnitude."""

SECONDS_PER_DAY = 86_400
MAX_DAYS = 1e9  # a date further from 1970 has no calendar parts
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0002ffff"  # Chinese and Japanese characters
_TOKEN = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")


class SourceColumns(NamedTuple):
    """The user's columns: encoded as a dense matrix with full category codes, and as text by index."""

    matrix: NDArray[Any]
    texts: Mapping[int, DictionaryColumn]

    def get_values(self, index: int) -> Floats:
        """Return one column as float64, shape (n_rows,)."""
        return self.matrix[:, index].astype(np.float64)


@dataclass(frozen=True, eq=False)
class DerivedFeature(ABC):
    """``width`` columns that are computed from the column ``source``, and possibly from one other."""

    kind: ClassVar[str]  # one of `KINDS`
    source: int

    @property
    def sources(self) -> tuple[int, ...]:
        """The indices of the columns that it reads, which share its importance and its SHAP values."""
        return (self.source,)

    @property
    def width(self) -> int:
        """The number of columns that it adds."""
        return 1

    @abstractmethod
    def compute_values(self, columns: SourceColumns) -> Floats:
        """Return the values, shape (n_rows,) or (n_rows, width)."""

    @abstractmethod
    def get_name(self, column_names: Sequence[str]) -> str:
        """Return a short description, such as ``weekday of order_time``."""


@dataclass(frozen=True, eq=False)
class CalendarPart(DerivedFeature):
    """One of `CALENDAR_PARTS` of a date, in UTC. Monday is 0, and the hour includes its fraction."""

    kind = "calendar"
    part: str

    def compute_values(self, columns: SourceColumns) -> Floats:
        seconds = columns.get_values(self.source)
        days = np.floor(seconds / SECONDS_PER_DAY)
        is_valid = np.abs(days) < MAX_DAYS
        dates = np.where(is_valid, days, 0).astype(np.int64).astype("datetime64[D]")
        if self.part == "hour":
            values = (seconds - days * SECONDS_PER_DAY) / 3600
        elif self.part == "weekday":
            values = (days + 3) % 7
        elif self.part == "month":
            values = dates.astype("datetime64[M]").astype(np.int64) % 12 + 1
        else:
            period_starts = dates.astype("datetime64[M]" if self.part == "day" else "datetime64[Y]")
            values = (dates - period_starts).astype(np.int64) + 1
        return np.where(is_valid, values, np.nan)

    def get_name(self, column_names: Sequence[str]) -> str:
        return f"{self.part} of {column_names[self.source]}"


@dataclass(frozen=True, eq=False)
class Arithmetic(DerivedFeature):
    """``source operator other``, for one of `OPERATORS`."""

    kind = "arithmetic"
    operator: str
    other: int

    @property
    def sources(self) -> tuple[int, ...]:
        return self.source, self.other

    def compute_values(self, columns: SourceColumns) -> Floats:
        return OPERATORS[self.operator](columns.get_values(self.source), columns.get_values(self.other))

    def get_name(self, column_names: Sequence[str]) -> str:
        return f"{column_names[self.source]} {self.operator} {column_names[self.other]}"


@dataclass(frozen=True, eq=False)
class CategoryStatistic(DerivedFeature):
    """A value for each category, optionally multiplied by a standardised numeric column.

    Attributes
    ----------
    statistic : str
        What the values are, for display.
    values : array of shape (n_codes + 1,)
        By category code. The last is for missing values and unseen categories.
    multiplier : int
        The index of the numeric column, or -1 for none. See `standardize_column`.
    """

    kind = "categories"
    statistic: str
    values: Floats
    multiplier: int = -1
    center: float = 0.0
    scale: float = 1.0

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,) if self.multiplier < 0 else (self.source, self.multiplier)

    def compute_values(self, columns: SourceColumns) -> Floats:
        values = self.values[get_category_indices(columns, self.source, len(self.values) - 1)]
        if self.multiplier < 0:
            return values
        return values * standardize_column(columns.get_values(self.multiplier), self.center, self.scale)

    def get_name(self, column_names: Sequence[str]) -> str:
        subject = "" if self.multiplier < 0 else f" of {column_names[self.multiplier]}"
        return f"{self.statistic}{subject} by {column_names[self.source]}"


@dataclass(frozen=True, eq=False)
class TextScore(DerivedFeature):
    """Linear scores of a text's terms (see `build_term_matrix`), followed by its number of distinct terms.

    ``weights`` has shape (len(vocabulary), n_scores). Missing text gives NaN.
    """

    kind = "text"
    vocabulary: tuple[str, ...]
    weights: Floats

    @property
    def width(self) -> int:
        return self.weights.shape[1] + 1

    @cached_property
    def _term_indices(self) -> dict[str, int]:
        return {term: index for index, term in enumerate(self.vocabulary)}

    def compute_values(self, columns: SourceColumns) -> Floats:
        text = columns.texts[self.source]
        terms, term_counts = build_term_matrix(map(extract_terms, text.dictionary), self._term_indices)
        return expand_text_scores(terms @ self.weights, term_counts, text.indices)

    def get_name(self, column_names: Sequence[str]) -> str:
        return f"words of {column_names[self.source]}"


def get_category_indices(columns: SourceColumns, index: int, n_codes: int) -> NDArray[np.intp]:
    """Return the codes of a categorical column, with ``n_codes`` for missing values."""
    return np.fmin(columns.matrix[:, index], n_codes).astype(np.intp)


def standardize_column(values: Floats, center: float, scale: float) -> Floats:
    """Return ``(values - center) / scale``, clipped to `MAX_STANDARD_SCORE`, with 0 for missing values."""
    return np.nan_to_num(
        ((values - center) / scale).clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE), copy=False
    )


def split_tokens(text: str) -> list[str]:
    """Return the case-folded words of ``text``. In Chinese and Japanese, each character is a token.

    >>> split_tokens("Senior DATA-engineer 很好")
    ['senior', 'data', 'engineer', '很', '好']
    """
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


def extract_terms(text: str) -> set[str]:
    """Return the distinct tokens of ``text``, and its distinct pairs of adjacent tokens."""
    tokens = split_tokens(text)
    return {*tokens, *map(" ".join, pairwise(tokens))}


def build_term_matrix(texts: Iterable[set[str]], term_indices: Mapping[str, int]) -> tuple[Any, Floats]:
    """Return a sparse row for each text's terms, and their counts. A known term is 1 / sqrt(that count)."""
    indices, starts, counts = list[int](), [0], []
    for terms in texts:
        indices += sorted(term_indices[term] for term in terms if term in term_indices)
        starts.append(len(indices))
        counts.append(len(terms))
    values = np.repeat(1 / np.sqrt(np.maximum(counts, 1)), np.diff(starts))
    return sparse.csr_array((values, indices, starts), (len(counts), len(term_indices))), np.array(
        counts, float
    )


def expand_text_scores(scores: Floats, term_counts: Floats, indices: NDArray[Any]) -> Floats:
    """Return a `TextScore`'s values for the distinct texts at ``indices``, where -1 means missing."""
    values = np.vstack([np.column_stack([scores, term_counts]), np.zeros(scores.shape[1] + 1)])
    values[values[:, -1] == 0] = np.nan
    return values[indices]


def compute_derived_values(features: Sequence[DerivedFeature], columns: SourceColumns) -> list[Floats]:
    """Return the values of each of ``features``."""
    with np.errstate(all="ignore"):
        return [feature.compute_values(columns) for feature in features]


def append_columns(matrix: NDArray[Any], blocks: Sequence[Floats]) -> NDArray[Any]:
    """Return a column-major copy of ``matrix``, followed by the derived ``blocks`` of values.

    Those are rounded to float32, so that they do not depend on the dtype of ``matrix``. An infinity, such as
    a ratio to zero, becomes a missing value.
    """
    blocks = [block.reshape(len(matrix), -1) for block in blocks]
    result = np.empty((len(matrix), sum(block.shape[1] for block in (matrix, *blocks))), matrix.dtype, "F")
    result[:, : (start := matrix.shape[1])] = matrix
    for block in blocks:
        with np.errstate(over="ignore"):
            rounded = block.astype(np.float32)
        rounded[np.isinf(rounded)] = np.nan
        result[:, start : (start := start + block.shape[1])] = rounded
    return result
