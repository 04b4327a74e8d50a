"""The x-axis of a numeric or temporal column, with as many tick labels as fit without overlapping."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import Locator, MaxNLocator

from stagewise.analysis.plots import style
from stagewise.data.derived import SECONDS_PER_DAY
from stagewise.runtime.span import Floats

type Ticks = tuple[Floats, list[str]]

_CHARACTER_WIDTH = 0.078  # inches, at the tick labels' font size
_LINE_HEIGHT = 0.22  # inches, with spacing
_MAX_TICKS = 8
_CLOCK_STEPS = (1, 5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)  # seconds
_DATE_STEPS = (
    *(("s", step) for step in (1, 5, 15)),
    *(("m", step) for step in (1, 5, 15, 30, 60, 180, 360, 720)),
    *(("D", step) for step in (1, 2, 4, 7, 14, 21)),
    *(("M", step) for step in (1, 2, 3, 4, 6)),
    *(("Y", step * 10**power) for power in range(6) for step in (1, 2, 5)),
)


def prepare_value_axis(ax: Axes, values: Floats, kind: str, has_missing: bool = False) -> float:
    """Set the x-axis to the range of ``values``, and return the position of the tick for missing values."""
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    width = (high - low) or max(abs(low), 1.0)
    missing_x = high + 0.22 * width
    limits = low - 0.05 * width, missing_x + 0.1 * width if has_missing else high + 0.05 * width
    # The layout has not run yet, so the width of the Axes is an estimate.
    character_width = (limits[1] - limits[0]) * _CHARACTER_WIDTH / (0.9 * ax.bbox.width / ax.figure.dpi)

    def are_separate(ticks: Floats, labels: list[str]) -> bool:
        lengths = np.array([max(map(len, label.split("\n"))) + 1 for label in labels])
        return bool((np.diff(ticks) >= character_width * (lengths[1:] + lengths[:-1]) / 2).all())

    ticks, labels = np.empty(0), list[str]()
    for ticks, labels in _iterate_ticks(values, kind) if len(values) else ():
        if are_separate(ticks, labels):
            break
    if has_missing:
        if labels and not are_separate(np.array([ticks[-1], missing_x]), [labels[-1], "missing"]):
            ticks, labels = ticks[:-1], labels[:-1]
        ticks, labels = np.r_[ticks, missing_x], [*labels, "missing"]
    ax.set_xticks(ticks, labels)
    ax.set_xlim(limits)
    return float(missing_x)


class _SeparatedLocator(Locator):
    """Selects, at drawing time, as many of the positions in ``labels`` as fit without overlapping."""

    def __init__(self, labels: dict[float, str], is_vertical: bool) -> None:
        self._labels, self._is_vertical = labels, is_vertical

    def __call__(self) -> list[float]:
        axis: Any = self.axis
        inches = axis.axes.bbox.size[int(self._is_vertical)] / axis.axes.figure.dpi
        unit_length, ticks = inches / np.ptp(axis.get_view_interval()), list[float]()
        for position in reversed(self._labels):  # the last, which may be for missing values, is always kept
            if (
                not ticks
                or (ticks[-1] - position) * unit_length
                >= (self._measure_label(position) + self._measure_label(ticks[-1])) / 2
            ):
                ticks.append(position)
        return ticks[::-1]

    def _measure_label(self, position: float) -> float:
        lines = self._labels[position].split("\n")
        return (
            _LINE_HEIGHT * len(lines)
            if self._is_vertical
            else _CHARACTER_WIDTH * (max(map(len, lines)) + 1.5)
        )


def set_edge_ticks(axis: Axis, edges: Floats, kind: str, missing_position: float | None) -> None:
    """Label an ``axis`` on which ``edges[i]`` is at i + 1, and missing values at any ``missing_position``."""
    if kind == "date":
        unit = "D" if len(edges) < 2 or np.ptp(edges) > _MAX_TICKS * SECONDS_PER_DAY else "s"
        dates = np.floor(edges).astype(np.int64).astype("datetime64[s]").astype(f"datetime64[{unit}]")
        labels = list(map(_format_date, dates))
    elif kind in ("time", "duration"):
        labels = [_format_duration(edge, 1) for edge in edges]
    else:
        labels = [style.format_tick(edge, abs(edge)) for edge in edges]
    by_position: dict[float, str] = dict(enumerate(labels, 1))
    if missing_position is not None:
        by_position[missing_position] = "missing"
    axis.set_major_locator(_SeparatedLocator(by_position, axis is axis.axes.yaxis))
    axis.set_major_formatter(lambda position, _: by_position.get(position, ""))


def draw_rug(ax: Axes, values: Floats) -> None:
    """Mark quantiles of ``values`` along the x-axis, which shows their distribution for any row count."""
    rug = np.unique(np.quantile(values, np.linspace(0, 1, 41), method="nearest"))
    ax.vlines(rug, 0, 0.03, transform=ax.get_xaxis_transform(), color=style.GREY, linewidth=0.6)


def _iterate_ticks(values: Floats, kind: str) -> Iterator[Ticks]:
    """Yield candidate ticks for ``values``, from the most to the fewest. The last has a single tick."""
    low, high = values.min(), values.max()
    if kind == "date":
        bounds = np.array([np.ceil(low), np.floor(high)]).astype(np.int64).astype("datetime64[s]")
        is_daily = not (values % SECONDS_PER_DAY).any()
        for unit, step in _DATE_STEPS if high > low else ():
            first, last = bounds.astype(f"datetime64[{unit}]").astype(np.int64) // step
            if last - first <= _MAX_TICKS and not (is_daily and unit in "sm"):
                dates = (np.arange(first, last + 1) * step).astype(f"datetime64[{unit}]")
                if len(dates := dates[dates >= bounds[0]]) > 1:
                    yield dates.astype("datetime64[s]").astype(np.float64), list(map(_format_date, dates))
        unit = "D" if is_daily or high - low > 3 * SECONDS_PER_DAY else "s"
        labels = [_format_date(date) for date in bounds.astype(f"datetime64[{unit}]")]
        if high > low:
            yield np.array([low, high]), labels
        yield np.array([low]), labels[:1]
        return
    if kind in ("time", "duration"):
        for step in (*_CLOCK_STEPS, *(SECONDS_PER_DAY * n * 10**i for i in range(5) for n in (1, 2, 5))):
            if 1 <= (last := high // step) - (first := -(-low // step)) < _MAX_TICKS:
                ticks = np.arange(first, last + 1) * step
                yield ticks, [_format_duration(tick, step) for tick in ticks]
        yield np.array([low]), [_format_duration(low, 1)]
        return
    is_integer, padding = bool((values == values.round()).all()), 0.04 * (high - low)
    for count in range(6, 1, -1) if high > low else ():
        ticks = np.asarray(MaxNLocator(count, steps=[1, 2, 5, 10], integer=is_integer).tick_values(low, high))
        ticks = ticks[(ticks >= low - padding) & (ticks <= high + padding)]
        yield ticks, [style.format_tick(tick, max(-low, high)) for tick in ticks]
    yield np.array([low]), [style.format_tick(low, 0)]


def _format_date(date: np.datetime64) -> str:
    return str(date).replace("T", "\n")


def _format_duration(seconds: float, step: int) -> str:
    """Return ``seconds`` as days or as hours:minutes, with seconds if ``step`` is under a minute."""
    if step >= SECONDS_PER_DAY:
        return f"{style.format_tick(seconds / SECONDS_PER_DAY, 0)} d"
    minutes, remainder = divmod(round(abs(seconds)), 60)
    sign = "\N{MINUS SIGN}" * bool(seconds < 0)
    return f"{sign}{minutes // 60}:{minutes % 60:02}" + f":{remainder:02}" * (step < 60)
