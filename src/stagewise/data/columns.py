"""Read one column of an array or data frame as numbers, as dictionary-encoded text, or as seconds."""

import datetime as dt
import math
import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray

from stagewise.data.column_types import Kind
from stagewise.data.matrix import select_float_dtype

_EPOCH = dt.datetime(1970, 1, 1)
_NUMERIC_TYPES = {float, int, bool, np.float64, np.float32, np.int64, np.int32, type(None)}
_TEMPORAL_CLASSES: dict[Kind, tuple[type, ...]] = {
    "date": (dt.date, np.datetime64),
    "time": (dt.time,),
    "duration": (dt.timedelta, np.timedelta64),
}
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9, "ps": 10**12, "fs": 10**15, "as": 10**18}


class DictionaryColumn(NamedTuple):
    """A text or categorical column. Row ``i`` is ``dictionary[indices[i]]``; index -1 is missing."""

    dictionary: list[str]  # distinct
    indices: NDArray[Any]
    kind: Kind | None = None  # "text" for a categorical dtype; a temporal kind if some values are seconds

    def map_values(self, numbers: Sequence[float] | NDArray[Any], dtype: type) -> NDArray[Any]:
        """Return `numbers`, one for each dictionary entry, by row: shape (n_rows,), NaN if missing."""
        column: NDArray[Any] = np.array([*numbers, math.nan], dtype)[self.indices]
        return column

    def count_rows(self, rows: NDArray[np.bool_] | slice = slice(None)) -> NDArray[np.intp]:
        """Return how many of `rows` hold each dictionary entry."""
        return np.bincount(self.indices[rows] + 1, minlength=len(self.dictionary) + 1)[1:]


class TemporalColumn(NamedTuple):
    """A column of dates, times of day or durations, with NaN for missing values."""

    seconds: NDArray[np.float64]  # since 1970 in UTC for dates, and since midnight for times
    kind: Kind


type Column = NDArray[Any] | DictionaryColumn | TemporalColumn


def read_series(series: nw.Series[Any]) -> Column:
    """Read a data frame's column. Raise TypeError for a nested dtype."""
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        is_categorical = dtype != nw.String
        column = _read_text(series, is_categorical)
        if is_categorical and isinstance(column, DictionaryColumn):
            return column._replace(kind="text")
        return column
    if dtype == nw.Decimal:
        # Parsing rounds correctly, so every library gives the same number; their direct casts do not.
        series = series.cast(nw.String).cast(nw.Float64)
    elif dtype in (nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    elif dtype == nw.Boolean and series.null_count():
        series = series.cast(nw.Float32)
    elif dtype.is_integer() and series.null_count():
        float_dtype = select_float_dtype(series.drop_nulls().to_numpy())
        return series.cast(nw.Float64).to_numpy().astype(float_dtype)
    elif dtype.is_nested():
        raise _create_type_error(str(dtype))
    return read_array(series.to_numpy())


def read_array(values: NDArray[Any]) -> Column:
    """Read a one-dimensional array of any dtype. Dates, times and durations become seconds."""
    kind = values.dtype.kind
    if kind in "biufc":
        return values
    if kind in "mM":
        return TemporalColumn(_to_seconds(values), "date" if kind == "M" else "duration")
    elements = values.tolist()
    types = set(map(type, elements))
    if types <= _NUMERIC_TYPES and types != {type(None)}:
        return np.array(elements, np.float64)
    if types <= {str, type(None)}:
        return _encode_elements(elements)
    temporal_kind = _find_temporal_kind(types)
    elements = [_read_element(element) for element in elements]
    if str in set(map(type, elements)) or all(element is None for element in elements):
        return _encode_elements(elements)._replace(kind=temporal_kind)
    floats = np.array(elements, np.float64)
    return TemporalColumn(floats, temporal_kind) if temporal_kind else floats


def as_dictionary_column(column: NDArray[Any] | TemporalColumn) -> DictionaryColumn:
    """Return a numeric or temporal column as categories. Dates are formatted as ISO 8601 text."""
    is_date = isinstance(column, TemporalColumn) and column.kind == "date"
    values = column.seconds if isinstance(column, TemporalColumn) else column
    distinct, indices = np.unique(values, return_inverse=True)
    elements = distinct.tolist()
    return _take_rows(_encode_elements(list(map(_format_date, elements)) if is_date else elements), indices)


def _format_date(seconds: float) -> str | None:
    if math.isnan(seconds):
        return None
    return str(_EPOCH + dt.timedelta(seconds=seconds)).removesuffix(" 00:00:00")


def _find_temporal_kind(types: set[type]) -> Kind | None:
    """Return the first of "date", "time" and "duration" that occurs among `types`, or None."""
    for kind, classes in _TEMPORAL_CLASSES.items():
        # pandas' NaT is an instance of datetime, but marks a missing value in a column of any type.
        if any(issubclass(type_, classes) and type_.__name__ != "NaTType" for type_ in types):
            return kind
    return None


def _read_text(series: nw.Series[Any], is_categorical: bool) -> Column:
    """Dictionary-encode a string column or, with `is_categorical`, one of a categorical dtype."""
    if not series.implementation.is_pandas_like():
        series = series.cast(nw.String)
        dictionary = series.drop_nulls().unique().to_list()
        if not dictionary:
            return DictionaryColumn([], np.full(len(series), -1))
        indices = series.replace_strict(dictionary, list(range(len(dictionary))), return_dtype=nw.Int32)
        return DictionaryColumn(dictionary, indices.fill_null(-1).to_numpy())
    # A pandas column may mix types after its first rows, and its categories may be of any type.
    try:
        indices, distinct = series.to_native().factorize()
    except TypeError:
        return read_array(series.to_native().to_numpy())
    elements = distinct.tolist()
    if is_categorical:
        elements = [element if isinstance(element, numbers.Real) else str(element) for element in elements]
    column = _take_rows(_encode_elements([_read_element(element) for element in elements]), indices)
    return column._replace(kind=_find_temporal_kind(set(map(type, elements))))


def _take_rows(column: DictionaryColumn, rows: NDArray[Any]) -> DictionaryColumn:
    """Return the `rows` of a column. A row index of -1 gives a missing value."""
    return DictionaryColumn(column.dictionary, np.append(column.indices, -1)[rows])


def _encode_elements(elements: list[Any]) -> DictionaryColumn:
    """Dictionary-encode strings and numbers, in order of first occurrence. None and NaN are missing."""
    dictionary: dict[str, int] = {}
    index_by_element = dict.fromkeys(elements, -1)
    for element in index_by_element:
        if element is not None and element == element:
            index_by_element[element] = dictionary.setdefault(_format_category(element), len(dictionary))
    indices = np.fromiter(map(index_by_element.__getitem__, elements), np.intp, len(elements))
    return DictionaryColumn(list(dictionary), indices)


def _format_category(element: str | float) -> str:
    """Return a category's text. 1, 1.0 and True agree, since a missing value makes integers floats."""
    if isinstance(element, str):
        return element
    return str(int(element)) if element % 1 == 0 else str(element)


def _read_element(element: Any) -> str | float | None:
    """Return an element of an object array as a string, a number, or None if it is missing."""
    if isinstance(element, str):
        return str.__str__(element)
    if isinstance(element, bytes):
        return element.decode(errors="backslashreplace")
    if element is None or type(element).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(element, (dt.date, dt.time, dt.timedelta, np.datetime64, np.timedelta64)):
        return float(_to_seconds(np.array([_to_numpy_time(element)]))[0])
    if isinstance(element, (numbers.Integral, np.bool_)):
        return int(element)
    if isinstance(element, (numbers.Real, Decimal)):
        return float(element)
    if isinstance(element, numbers.Complex):
        select_float_dtype(np.array(element))  # raises the ValueError for complex data
    raise _create_type_error(type(element).__name__)


def _create_type_error(type_name: str) -> TypeError:
    # scikit-learn's estimator checks match "argument must be .* string.* number".
    return TypeError(
        f"Each element of the X argument must be a string, a number, a date or missing, not {type_name}."
    )


def _to_numpy_time(element: Any) -> Any:
    """Return a date as `np.datetime64` or an offset from 1970 in UTC; a time or duration as an offset."""
    if hasattr(element, "to_numpy"):  # pandas' scalars, which have nanoseconds
        return element.to_numpy()
    if isinstance(element, dt.time):
        element = dt.datetime.combine(_EPOCH, element)
    if isinstance(element, dt.datetime):
        element = element.replace(tzinfo=None) - _EPOCH - (element.utcoffset() or dt.timedelta())
    if isinstance(element, dt.timedelta):
        return np.timedelta64(element)
    return np.datetime64(element) if isinstance(element, dt.date) else element


def _to_seconds(times: NDArray[Any]) -> NDArray[np.float64]:
    """Return a datetime64 or timedelta64 array as float64 seconds, with NaN for NaT."""
    unit = np.datetime_data(times.dtype)[0]
    ticks = times.astype(f"{times.dtype.kind}8[{unit if unit in _TICKS_PER_SECOND else 's'}]").view(np.int64)
    ticks_per_second = _TICKS_PER_SECOND.get(unit, 1)
    # Converting the integer seconds and the fraction separately rounds an instant equally in every unit.
    seconds, remainder = np.divmod(ticks, ticks_per_second)
    return np.where(np.isnat(times), np.nan, seconds + remainder / ticks_per_second)
