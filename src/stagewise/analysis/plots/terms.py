"""The terms of a GAMBoost model: a curve or points for a main effect, and a heat map for a pair."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from stagewise.analysis.dependence import get_category_name
from stagewise.analysis.diagnostics import Diagnostics
from stagewise.analysis.plots import style
from stagewise.analysis.plots.ticks import prepare_value_axis, set_edge_ticks
from stagewise.analysis.terms import NamedTerm, TermColumn
from stagewise.data.matrix import get_column_values
from stagewise.runtime.span import Floats, Ints

type Indices = NDArray[np.intp]
type Limits = tuple[float, float]

PANEL_SIZE = (4.0, 3.4)
_MAX_CATEGORIES, _MAX_DENSE_CATEGORIES = 16, 10  # the second is for heat maps and for several classes
_MAX_CLASSES = 4
_MAX_SCALE_RATIO = 8  # of the largest to the smallest range on one scale
_MIN_LINEAR_FRACTION = 0.15  # of a linear axis, for the narrowest range that holds 80% of the rows
_MAX_HISTOGRAM_BINS, _HISTOGRAM_HEIGHT = 50, 0.16  # the height is a fraction of the Axes
_HISTOGRAM_COLOR = "#C4CAD2"


class _Cells(NamedTuple):
    """The drawn cells of one column: their ``indices`` in the table, and their extents along an axis."""

    indices: Indices
    starts: Floats
    stops: Floats
    has_missing: bool  # in the last cell, which is set apart

    @property
    def centers(self) -> Floats:
        return (self.starts + self.stops) / 2


def plot_terms(diagnostics: Diagnostics, terms: Sequence[NamedTerm], ax: Any) -> list[Axes]:
    """Plot one panel for each of ``terms``. Main effects share scales with each other, and so do pairs."""
    panels = style.prepare_panels(ax, len(terms), (6.4, 4.0) if len(terms) == 1 else PANEL_SIZE)
    for column_count, draw in (1, _draw_main_effect), (2, _draw_pair):
        indices = [i for i, term in enumerate(terms) if len(term.columns) == column_count]
        scores = [_select_scores(terms[i]) for i in indices]
        ranges = [_compute_range(terms[i], shown) for i, shown in zip(indices, scores, strict=True)]
        for i, shown, (limits, is_finer) in zip(indices, scores, _share_scales(ranges), strict=True):
            draw(panels[i], diagnostics, terms[i], shown, limits)
            _set_title(panels[i], terms[i], is_finer)
    if ax is None:
        style.enlarge_for_legends(panels, style.compute_grid_shape(len(panels))[0])
    return panels


def _select_scores(term: NamedTerm) -> Indices:
    """Return the indices of the scores that ``term`` changes most: one for a pair, and otherwise several."""
    values = term.table.values
    variances = np.average(values.reshape(-1, values.shape[-1]) ** 2, 0, term.table.weights.ravel())
    return np.sort(np.argsort(-variances, kind="stable")[: _MAX_CLASSES if len(term.columns) == 1 else 1])


def _compute_range(term: NamedTerm, scores: Indices) -> Limits:
    """Return a range that holds 0 and a main effect's band, or a symmetric one that holds a pair's values."""
    values, spreads = term.table.values[..., scores], term.table.spreads[..., scores]
    if not term.importance:
        return 0.0, 0.0
    if len(term.columns) == 2:
        return -np.abs(values).max(), np.abs(values).max()
    return (values - spreads).min(initial=0), (values + spreads).max(initial=0)


def _share_scales(ranges: Sequence[Limits]) -> list[tuple[Limits, bool]]:
    """Return the limits for each of ``ranges``, and whether they are finer than those of the widest.

    A range starts a new scale if it would fill under 1 / `_MAX_SCALE_RATIO` of the current one.
    """
    bounds = np.reshape(ranges, (-1, 2))
    widths, groups, group, group_width = np.ptp(bounds, axis=1), np.zeros(len(bounds), np.intp), -1, np.inf
    for index in np.argsort(-widths, kind="stable"):
        if group < 0 or 0 < widths[index] < group_width / _MAX_SCALE_RATIO:
            group, group_width = group + 1, widths[index]
        groups[index] = group
    shared = [(bounds[groups == group].min(), bounds[groups == group].max()) for group in groups]
    return [
        ((low, high) if low < high else (-1.0, 1.0), bool(group))
        for (low, high), group in zip(shared, groups, strict=True)
    ]


def _set_title(ax: Axes, term: NamedTerm, is_finer: bool) -> None:
    """Write the name of ``term`` above ``ax``, with its importance and whether the scale ``is_finer``."""
    title = style.shorten_text(term.name, 30)
    if title != term.name and len(term.columns) == 2:
        title = " \N{MULTIPLICATION SIGN} ".join(
            style.shorten_text(column.name, 14) for column in term.columns
        )
    ax.set_title(title, fontsize=10, fontweight="bold", pad=17, **style.get_literal_properties(title))
    importance = "under 0.1%" if 0 < term.importance < 0.001 else f"{term.importance:.1%}"
    text = f"Importance {importance}" + ", finer scale" * is_finer
    properties: dict[str, Any] = {"ha": "center", "va": "bottom", "fontsize": 8, "color": style.GREY}
    ax.annotate(text, (0.5, 1), (0, 3), xycoords="axes fraction", textcoords="offset points", **properties)


def _set_label(axis: Axis, label: str) -> None:
    axis.set_label_text(label, fontsize=9, **style.get_literal_properties(label))


def _get_score_label(diagnostics: Diagnostics, scores: Indices) -> str:
    if not diagnostics.is_classifier:
        return "Effect on prediction"
    classes = diagnostics.model.classes_
    if len(classes) <= 2:
        return f"Log-odds of “{style.shorten_text(classes[-1], 12)}”"
    return f"Score of “{style.shorten_text(classes[scores[0]], 12)}”" if len(scores) == 1 else "Class score"


def _draw_main_effect(
    ax: Axes, diagnostics: Diagnostics, term: NamedTerm, scores: Indices, limits: Limits
) -> None:
    """Draw the ``scores`` of ``term`` within ``limits``, beside its training rows."""
    (column,), score_count = term.columns, term.table.values.shape[-1]
    # A class keeps its colour in every panel, if there are enough colours.
    style_indices = scores if score_count <= len(style.PALETTE) else range(len(scores))
    styles = {score: style.get_class_style(i) for score, i in zip(scores, style_indices, strict=True)}
    label, (low, high) = _get_score_label(diagnostics, scores), limits
    margins = 0.05 * (high - low), (2 * _HISTOGRAM_HEIGHT) * (high - low)
    if is_categorical := column.kind == "category":
        label += _draw_categories(ax, term, styles)
        ax.set_xlim(low - margins[0], high + margins[1])
        ax.axvline(0, color=style.GREY, linewidth=0.6, zorder=1)
    else:
        _draw_steps(ax, term, styles, get_column_values(diagnostics.source_matrix, column.source))
        ax.set_ylim(low - margins[1], high + margins[0])
        ax.axhline(0, color=style.GREY, linewidth=0.6, zorder=1)
    axis = ax.xaxis if is_categorical else ax.yaxis
    _set_score_ticks(axis, limits, 3 if is_categorical else 6)
    axis.grid(color=style.GRID_COLOR, linewidth=0.8)
    _set_label(axis, label)
    if len(scores) > 1:
        handles = [Line2D([], [], ms=4, **properties) for properties in styles.values()]
        title = f"The {len(scores)} most affected classes" if len(scores) < score_count else None
        style.add_legend(ax, handles, diagnostics.model.classes_[scores], max_width=14, title=title)


def _set_score_ticks(axis: Axis, limits: Limits, max_intervals: int) -> None:
    """Give ``axis`` ticks only within ``limits``, so that none appears to measure the row counts."""
    ticks = np.asarray(MaxNLocator(max_intervals, steps=[1, 2, 2.5, 5, 10]).tick_values(*limits))
    ticks = ticks[(ticks >= limits[0]) & (ticks <= limits[1])]
    axis.set_ticks(ticks, [style.format_tick(tick, np.abs(limits).max()) for tick in ticks])


def _draw_steps(ax: Axes, term: NamedTerm, styles: dict[int, Any], row_values: Floats) -> None:
    """Draw a step curve with its band for each score in ``styles``, above a histogram of the rows."""
    (column,), table = term.columns, term.table
    row_values, counts = row_values[np.isfinite(row_values)], table.row_counts
    bounds, has_missing = _compute_bounds(column.edges, row_values), bool(counts[-1])
    label = style.shorten_text(column.name, 28)
    if _is_skewed(bounds, counts[:-1]):
        cells = _prepare_interval_axis(ax.xaxis, column, has_missing)
        bounds = bins = np.arange(len(bounds), dtype=np.float64)
        heights, missing_x = counts[:-1].astype(np.float64), cells.centers[-1]
        label += "\n(intervals drawn at equal widths)"
    else:
        missing_x = prepare_value_axis(ax, bounds[[0, -1]], column.kind, has_missing)
        bins, heights = _compute_histogram(bounds, counts[:-1], row_values)
    _set_label(ax.xaxis, label)
    # The bar of the missing values is on the histogram's scale by area, as far as it fits.
    missing_width, peak = 0.08 * np.ptp(bounds), heights.max() or 1
    properties: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "color": _HISTOGRAM_COLOR, "lw": 0}
    ax.stairs(_HISTOGRAM_HEIGHT * heights / peak, bins, fill=True, **properties)
    if has_missing:
        height = min(counts[-1] * np.diff(bins).max() / missing_width / peak, 1)
        ax.bar(missing_x, _HISTOGRAM_HEIGHT * height, missing_width, **properties)
        ax.axvline(bounds[-1] + 0.4 * (missing_x - bounds[-1]), color=style.GREY, linewidth=0.6, ls=":")
    for i, (score, properties) in enumerate(styles.items()):
        values, spreads, color = table.values[:, score], table.spreads[:, score], properties["color"]
        lower, upper = (values - spreads)[:-1], (values + spreads)[:-1]
        ax.stairs(upper, bounds, baseline=lower, fill=True, color=color, alpha=0.22, lw=0)
        ax.stairs(values[:-1], bounds, baseline=None, color=color, linewidth=1.5, zorder=3)
        if has_missing:
            x = missing_x + missing_width * ((i + 0.5) / len(styles) - 0.5)
            ax.vlines(x, values[-1] - spreads[-1], values[-1] + spreads[-1], color=color, alpha=0.3, lw=4)
            ax.plot([x], values[-1:], linestyle="", ms=5, **properties)


def _compute_bounds(edges: Floats, row_values: Floats) -> Floats:
    """Return ``edges`` between two ends, which hold nearly all the ``row_values`` of the outer intervals."""
    known = edges if len(edges) else row_values if len(row_values) else np.zeros(1)
    first, last = (edges[0], edges[-1]) if len(edges) else (np.median(known),) * 2
    below, above = row_values[row_values <= first], row_values[row_values > last]
    low = np.quantile(below, 0.01, method="lower") if len(below) else first
    high = np.quantile(above, 0.99, method="higher") if len(above) else last
    padding = 0.03 * (high - low) or 0.5 * max(abs(low), 1.0)
    return np.r_[low - padding * (low == first), edges, high + padding * (high == last)]


def _is_skewed(bounds: Floats, counts: Ints) -> bool:
    """Return whether a linear axis would compress most of the rows, given the intervals' ``counts``."""
    if len(bounds) < 4 or not counts.any():
        return False
    starts = np.linspace(0.001, 0.199, 5)
    low, high = np.interp([starts, starts + 0.8], np.r_[0, counts.cumsum()] / counts.sum(), bounds)
    return bool((high - low).min() < _MIN_LINEAR_FRACTION * np.ptp(bounds))


def _compute_histogram(bounds: Floats, counts: Ints, row_values: Floats) -> tuple[Floats, Floats]:
    """Return bins and their numbers of training rows, given the ``counts`` of the intervals in ``bounds``.

    Within an interval the rows are distributed like the ``row_values`` there, or evenly if there are none.
    """
    low, high = bounds[[0, -1]]
    bins = np.linspace(low, high, _MAX_HISTOGRAM_BINS + 1)
    if len(row_values) and high - low < 1e6 and not (row_values % 1).any():  # equally many integers per bin
        step = np.ceil((high - low) / _MAX_HISTOGRAM_BINS)
        bins = np.unique(np.arange(np.floor(low) - 0.5, high + step, step).clip(low, high))
    cells = np.searchsorted(bounds[1:-1], row_values)
    given_counts = np.bincount(cells, minlength=len(counts))
    heights = np.histogram(row_values, bins, weights=counts[cells] / given_counts[cells])[0]
    return bins, heights + np.diff(np.interp(bins, bounds, np.r_[0, (counts * (given_counts == 0)).cumsum()]))


def _draw_categories(ax: Axes, term: NamedTerm, styles: dict[int, Any]) -> str:
    """Draw a row of points and a bar of the row count for each category. Return a suffix for the label."""
    (column,), table, scores = term.columns, term.table, list(styles)
    priorities = table.weights * (table.values**2).sum(axis=1)
    has_missing = bool(table.row_counts[column.missing_cell]) or column.edges is not None
    order = -table.values[:, scores[0]] if len(scores) == 1 else -table.row_counts
    max_count = _MAX_CATEGORIES if len(scores) == 1 else _MAX_DENSE_CATEGORIES
    cells, note = _prepare_category_axis(ax.yaxis, column, priorities, order, has_missing, max_count)
    for i, (score, properties) in enumerate(styles.items()):
        values, spreads = table.values[cells.indices, score], table.spreads[cells.indices, score]
        y, size = cells.centers + 0.7 * ((i + 0.5) / len(styles) - 0.5), 5 if len(styles) == 1 else 3
        ax.hlines(y, values - spreads, values + spreads, color=properties["color"], alpha=0.3, lw=size)
        ax.plot(values, y, linestyle="", ms=size, **properties)
    counts = table.row_counts[cells.indices]
    if column.edges is not None:  # the missing values share a cell, whose rows are not theirs
        counts[-1] = 0
    widths = _HISTOGRAM_HEIGHT * counts / (counts.max(initial=0) or 1)
    height = min(0.7, 0.1 * len(counts))
    ax.barh(
        cells.centers, widths, height, 1 - widths, transform=ax.get_yaxis_transform(), color=_HISTOGRAM_COLOR
    )
    if has_missing:
        ax.axhline(cells.starts[-1] - 0.15, color=style.GREY, linewidth=0.6, linestyle=":")
    return f"\n({note})" if note else ""


def _arrange_cells(indices: Indices, missing_cell: int | None, gap: float, missing_width: float) -> _Cells:
    """Give each of ``indices`` one unit of an axis, and append any ``missing_cell`` after a ``gap``."""
    starts = np.arange(len(indices), dtype=np.float64)
    if missing_cell is None:
        return _Cells(indices, starts, starts + 1, False)
    start = len(indices) + gap
    return _Cells(
        np.r_[indices, missing_cell], np.r_[starts, start], np.r_[starts + 1, start + missing_width], True
    )


def _prepare_category_axis(
    axis: Axis,
    column: TermColumn,
    priorities: NDArray[Any],
    order: NDArray[Any],
    has_missing: bool,
    max_count: int,
) -> tuple[_Cells, str]:
    """Label ``axis`` with the ``max_count`` cells of the highest ``priorities``, sorted by ``order``.

    Also return a note on the omitted cells, or "".
    """
    candidates = np.flatnonzero([len(names) for names in column.categories])
    indices = candidates[np.argsort(-priorities[candidates], kind="stable")[:max_count]]
    indices = indices[np.argsort(order[indices], kind="stable")]
    cells = _arrange_cells(indices, column.missing_cell if has_missing or not len(indices) else None, 0.3, 1)
    is_vertical, is_grouped = axis is axis.axes.yaxis, column.edges is not None
    members = [column.categories[index] for index in indices]
    suffixes = [f" +{len(names) - 1:,}" if is_grouped and len(names) > 1 else "" for names in members]
    width = ((20 if max_count == _MAX_CATEGORIES else 16) if is_vertical else 12) - max(
        map(len, suffixes), default=0
    )
    labels = style.shorten_labels(
        [names[0] if is_grouped else get_category_name(names) for names in members], width
    )
    labels = [label + suffix for label, suffix in zip(labels, suffixes, strict=True)]
    labels += ["missing"] * cells.has_missing
    properties = style.get_literal_properties(*labels)
    if not is_vertical and len(labels) * (max(map(style.measure_width, labels)) + 1) > 14:
        properties["rotation"] = 90
    axis.set_ticks(cells.centers, labels, fontsize=8, **properties)
    axis.axes.set(**{"ylim": (cells.stops[-1], 0)} if is_vertical else {"xlim": (0, cells.stops[-1])})
    noun = "groups" if is_grouped else "categories"
    return cells, f"{len(indices)} of {len(candidates):,} {noun}" * (len(indices) < len(candidates))


def _prepare_interval_axis(axis: Axis, column: TermColumn, has_missing: bool) -> _Cells:
    """Give each interval of ``column`` one unit of ``axis``, and label the edges between them."""
    count = len(column.edges) + 1
    cells = _arrange_cells(np.arange(count), count if has_missing else None, count / 16, count / 5)
    set_edge_ticks(axis, column.edges, column.kind, cells.centers[-1] if has_missing else None)
    (axis.axes.set_ylim if axis is axis.axes.yaxis else axis.axes.set_xlim)(0, cells.stops[-1])
    return cells


def _draw_pair(ax: Axes, diagnostics: Diagnostics, term: NamedTerm, scores: Indices, limits: Limits) -> None:
    """Draw one score of ``term`` as a heat map, with a dot in each cell that has no training rows."""
    columns, values, counts = term.columns, term.table.values[..., scores[0]], term.table.row_counts
    if columns[0].kind == "category":  # names are easier to read on the y-axis
        columns, values, counts = columns[::-1], values.T, counts.T
    all_cells = []
    for dimension, (axis, column) in enumerate(zip((ax.xaxis, ax.yaxis), columns, strict=True)):
        totals, note = counts.sum(axis=1 - dimension), ""
        has_missing = bool(totals[column.missing_cell])
        if column.kind == "category":
            cells, note = _prepare_category_axis(
                axis, column, totals, -totals, has_missing, _MAX_DENSE_CATEGORIES
            )
        else:
            cells = _prepare_interval_axis(axis, column, has_missing)
        _set_label(axis, style.shorten_text(column.name, 22) + f"\n({note})" * bool(note))
        all_cells.append(cells)
    x, y = all_cells
    # Every second row and column of the mesh is the gap between two cells, which is usually empty.
    mesh = np.full((2 * len(y.indices) - 1, 2 * len(x.indices) - 1), np.nan)
    mesh[::2, ::2] = values[np.ix_(x.indices, y.indices)].T
    bounds = [np.column_stack([cells.starts, cells.stops]).ravel() for cells in all_cells]
    image = ax.pcolormesh(*bounds, mesh, cmap="RdBu_r", vmin=limits[0], vmax=limits[1], rasterized=True)
    empty_x, empty_y = np.nonzero(counts[np.ix_(x.indices, y.indices)] == 0)
    ax.scatter(x.centers[empty_x], y.centers[empty_y], 1.5, style.GREY, linewidths=0, rasterized=True)
    colorbar = ax.figure.colorbar(image, ax=ax, fraction=0.06, pad=0.03)
    colorbar.outline.set_visible(False)
    colorbar.ax.tick_params(color=style.GREY, labelsize=8)
    _set_score_ticks(colorbar.ax.yaxis, limits, 6)
    _set_label(colorbar.ax.yaxis, _get_score_label(diagnostics, scores))
