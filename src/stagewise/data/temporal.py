"""Conversion of encoded dates, times and durations back to Python objects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.data.column_types import Kind

TEMPORAL_KINDS: tuple[Kind, ...] = "date", "time", "duration"


def decode_seconds(seconds: NDArray[Any], kind: Kind) -> NDArray[np.object_]:
    """Return `seconds` as `datetime` objects in UTC if `kind` is "date", and else as `timedelta` objects.

    They are rounded to microseconds. NaN becomes None.
    """
    microseconds = np.round(np.asarray(seconds, np.float64) * 1e6)
    return microseconds.astype("datetime64[us]" if kind == "date" else "timedelta64[us]").astype(object)
