"""Detection of columns that identify a row or an entity, which would inflate the test score."""

import re
from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.tables.columns import Column
from stagewise.tables.messages import TableError, quote_value

_ID_NAME = re.compile(r"(^|[\W_])(?i:id|no|nr|index|row|key|unnamed)($|[\W_])|[a-z]I[dD]$|^#$|编号|序号")
_NAME_SUFFIX = r"[\W_]*(id|no|nr|key|number|num|code|ref|name)?$"
_INDIVIDUAL_NAME = re.compile(
    r"(?i)(?<![a-z])(customer|client|patient|subject|participant|user|member|account|person|student|employee"
    r"|device|session|order|invoice|ticket|record|case|sample)" + _NAME_SUFFIX
)
# Weaker evidence than `_ID_NAME`: it counts only for values that are sorted or that determine the target.
_ENTITY_NAME = re.compile(
    _INDIVIDUAL_NAME.pattern + r"|[a-z_ ](number|code)$|(?<![a-z])(serial|ref|reference|uuid|guid|uid|pid)$"
)
# New rows repeat the values of such a column, so it is a feature even if it determines the target.
_CATEGORY_NAME = re.compile(
    r"(?i)(?<![a-z])(shop|store|outlet|branch|warehouse|merchant|seller|vendor|supplier|product|item|article"
    r"|sku|brand|model|category|type|department|job|route|city|region|country|zip|post|postal)"
    + _NAME_SUFFIX
    + "|门店|店铺|商品|产品|品牌|城市"
)
_URL_OR_CODE_PATTERN = r"(?:[a-z]+://|www\.)\S*|[!-~]*[0-9@_/\\][!-~]*"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # in these scripts, each character counts as a word
_WORD_PATTERN = rf"[{_UNSPACED}]|[\p{{L}}--{_UNSPACED}][^\s{_UNSPACED}]*"
_TIME_NAME = re.compile(r"(?i)time|date|epoch|(?<![a-z])(t|ts|ms|sec|second|minute|hour|day|year)s?(?![a-z])")
_CODE_PATTERN = r"^[A-Za-z]*[-_ #]?[0-9]+$|^[0-9a-fA-F-]{8,}$"
_MIN_SEQUENCE_LENGTH = 30
_MAX_GAP_VARIATION = 0.75
_MIN_EXPECTED_TIES = 10
_MIN_ENTITY_COUNT = 20
_MAX_WITHIN_ENTITY_RATIO = 0.1
# An ordinary category can explain most of a numeric target's variance, but seldom nearly all of it.
_MAX_WITHIN_CATEGORY_RATIO = 0.01
_MAX_ENTITY_ROWS = 200_000
# With fewer rows, any column might be consecutive or unique by chance.
_MIN_ROW_COUNT = 8
_PROBE_ROWS = 100
_MIN_DISTINCT_FRACTION = 0.95
_MIN_RECURRING_VALUES = 20
_MIN_FREE_TEXT_ROWS = 40  # with fewer, the training rows are too few for AutoBoost to score their words
_MIN_MEAN_WORDS = 1.5
_TEXT_SAMPLE_SIZE = 500

FREE_TEXT = "free text"
"""The identifier type of nearly unique text of several words."""


def find_identifier_type(column: Column, values: pl.Series, sample_fraction: float = 1.0) -> str | None:
    """Return a phrase for the type of row identifier that `column` is, or None for a feature.

    `values` are a fraction `sample_fraction` of the column's rows.
    """
    identifier_type = _classify_values(column, values)
    if identifier_type and sample_fraction < 1 and _has_recurring_values(values, sample_fraction):
        return None
    return identifier_type


def _classify_values(column: Column, values: pl.Series) -> str | None:
    """Return `find_identifier_type` of a column whose rows are all in `values`."""
    count = len(values) - values.null_count()
    if count < _MIN_ROW_COUNT:
        return None
    if column.kind == "text":
        if values.drop_nulls().n_unique() < _MIN_DISTINCT_FRACTION * count:
            return None
        return FREE_TEXT if _is_free_text(values.drop_nulls()) else "unique text"
    # Checking the first rows rejects nearly every ordinary column without a pass over all its rows.
    if column.kind != "number" or not _are_distinct_integers(values.head(_PROBE_ROWS)):
        return None
    if not _are_distinct_integers(values):
        return None
    integers = values.drop_nulls().to_numpy()
    density = count / (integers.max() - integers.min() + 1)
    is_sorted = values.drop_nulls().is_sorted() or values.drop_nulls().is_sorted(descending=True)
    if density >= (0.5 if is_sorted else _MIN_DISTINCT_FRACTION) or (
        is_sorted and _is_counter(column.name, integers)
    ):
        return "a running number"
    return "a row's number" if _ID_NAME.search(column.name) else None


def _has_recurring_values(sample: pl.Series, sample_fraction: float) -> bool:
    """Return whether a nearly unique `sample` has too many repeated values for a nearly unique column.

    Sampling scales the fraction of repeats by `sample_fraction`. Adjacent rows are sampled together, so
    consecutive repeats do not count.
    """
    runs = sample.drop_nulls().rle().struct.field("value")
    expected_count = (1 - _MIN_DISTINCT_FRACTION) * sample_fraction * len(runs)
    return bool((runs.unique_counts() > 1).sum() >= _MIN_RECURRING_VALUES + expected_count)


def _is_free_text(values: pl.Series) -> bool:
    """Return whether non-null `values` have several words each, other than codes, URLs and e-mail addresses.

    The words must vary, unlike those of "Purchase order 1041".
    """
    sample = values.gather_every(len(values) // _TEXT_SAMPLE_SIZE + 1).cast(pl.String)
    words = sample.str.replace_all(_URL_OR_CODE_PATTERN, " ").str.extract_all(_WORD_PATTERN)
    has_several_words = words.list.len().sum() >= _MIN_MEAN_WORDS * len(sample)
    return len(values) >= _MIN_FREE_TEXT_ROWS and has_several_words and words.n_unique() > 1


def _describe_exclusion(identifier_type: str) -> str:
    """Return the reason to exclude a column of `identifier_type`, for a note."""
    if identifier_type == FREE_TEXT:
        return "it is free text. --algorithm auto would use its words, unless --derive omits text."
    return f"{identifier_type} only identifies the row (--keep uses it)."


def drop_identifiers(identifier_types: dict[Column, str | None], notes: list[str]) -> tuple[Column, ...]:
    """Return the columns whose identifier type is None, or raise if none is. Record the others in `notes`."""
    notes += [
        f"Left out {quote_value(column.name)}: {_describe_exclusion(description)}"
        for column, description in identifier_types.items()
        if description
    ]
    if all(identifier_types.values()):
        raise TableError(" ".join(["No column is left to learn from.", *notes]))
    return tuple(column for column, description in identifier_types.items() if not description)


def _is_counter(name: str, integers: NDArray) -> bool:
    """Return whether sorted integers come from a counter with gaps rather than from sorted measurements.

    The gaps of a sorted random sample are exponential or more variable, and some are zero if the sample is
    dense. Equal gaps are a measurement grid.
    """
    if _ENTITY_NAME.search(name):
        return True
    gaps = np.abs(np.diff(integers))
    if len(integers) < _MIN_SEQUENCE_LENGTH or _TIME_NAME.search(name) or not gaps.all() or np.ptp(gaps) == 0:
        return False
    expected_ties = len(gaps) / (2 * np.median(gaps) / np.log(2) + 1)
    return bool(gaps.std() < _MAX_GAP_VARIATION * gaps.mean() or expected_ties >= _MIN_EXPECTED_TIES)


def find_entity_column(columns: Iterable[Column], features: pl.DataFrame, labels: pl.Series) -> str | None:
    """Return the name of a repeated identifier, such as a patient's, whose rows share their target.

    A model memorises such a column, and a random split rewards that. ``labels`` are strings for
    classification and floats for regression.
    """
    features, labels = features.head(_MAX_ENTITY_ROWS), labels.head(_MAX_ENTITY_ROWS)
    for column in columns:
        if _CATEGORY_NAME.search(column.name):
            continue
        values = features[column.name]
        has_id_name = bool(_ID_NAME.search(column.name) or _ENTITY_NAME.search(column.name))
        if column.kind == "number":
            # Without such a name, only consecutive runs of one value suggest entities.
            is_candidate = _are_integers(values.head(_PROBE_ROWS)) and (
                (has_id_name or _has_consecutive_runs(values)) and _are_integers(values)
            )
        else:
            probe = values.head(_PROBE_ROWS)
            is_candidate = column.kind == "text" and (
                has_id_name or probe.cast(pl.String).str.contains(_CODE_PATTERN).all()
            )
        may_be_category = labels.dtype != pl.String and not _INDIVIDUAL_NAME.search(column.name)
        max_ratio = _MAX_WITHIN_CATEGORY_RATIO if may_be_category else _MAX_WITHIN_ENTITY_RATIO
        may_be_measurement = column.kind == "number" and not has_id_name
        if is_candidate and _determines_target(values, labels, max_ratio, may_be_measurement):
            return column.name
    return None


def _has_consecutive_runs(values: pl.Series) -> bool:
    """Return whether the rows of each value are adjacent. The probe rejects most columns cheaply."""
    return all(series.rle_id()[-1] + 1 == series.n_unique() for series in (values.head(_PROBE_ROWS), values))


def _determines_target(
    values: pl.Series, labels: pl.Series, max_ratio: float, may_be_measurement: bool
) -> bool:
    """Return whether ``values`` has many repeated values, within which ``labels`` are nearly constant.

    Their mean distance within a value must be under ``max_ratio`` times that of random rows. If ``values``
    ``may_be_measurement``, neighbouring values must also have unrelated labels.
    """
    rows = pl.DataFrame({"value": values, "label": labels}).drop_nulls().sort("value", maintain_order=True)
    is_repeat = (rows["value"] == rows["value"].shift()).to_numpy()[1:].astype(np.bool_)
    if (~is_repeat).sum() + 1 < _MIN_ENTITY_COUNT or is_repeat.sum() < 0.2 * len(rows):
        return False
    label = rows["label"]
    if label.dtype == pl.String:
        distances = (label != label.shift())[1:].to_numpy()
        random_distance = 1 - np.square(label.unique_counts().to_numpy() / len(label)).sum()
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            distances, random_distance = np.square(np.diff(label.to_numpy())), 2 * label.to_numpy().var()
    if may_be_measurement and distances[~is_repeat].mean() < random_distance / 2:
        return False
    return bool(distances[is_repeat].mean() < max_ratio * random_distance)


def _are_integers(values: pl.Series) -> bool:
    return bool((values == values.floor()).all())


def _are_distinct_integers(values: pl.Series) -> bool:
    """Return whether the non-null `values` are integers, nearly all of them distinct."""
    non_null = values.drop_nulls()
    return _are_integers(non_null) and non_null.n_unique() >= _MIN_DISTINCT_FRACTION * len(non_null)
