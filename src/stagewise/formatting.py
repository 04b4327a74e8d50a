"""Number formatting shared by the command's summary and the HTML report."""

import math


def format_number(value: float | None, undefined: str = "\N{EN DASH}") -> str:
    """Format ``value`` with four decimals, or return ``undefined`` for None and NaN.

    Magnitudes from 1,000 have no decimals. Those below 1e-3 or from 1e9 use scientific notation.
    """
    if value is None or math.isnan(value):
        return undefined
    if value != 0 and not 1e-3 <= abs(value) < 1e9:
        return f"{value:.2e}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"


def format_threshold_argument(label: object, class_index: int, threshold: float) -> str:
    """Return the value of `predict --threshold` for a `threshold` on the probability of the class `label`.

    A number alone refers to the second class, so the `label` is included if `class_index` is 0.
    """
    return str(threshold) if class_index else f"{label}={threshold}"
