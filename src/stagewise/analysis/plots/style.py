"""Helpers shared by the plots: colours, axes, legends, and literal rendering of user-supplied text.

Every property is set on the artists, so no plot depends on pyplot's state or changes rcParams.
"""

import os.path
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation
from numpy.typing import NDArray

# The palette of Okabe and Ito, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED, GREEN, PINK, _, _, BLACK = PALETTE
GREY, GRID_COLOR = "#666666", "#E8E8E8"
_SUFFIXES = (1e9, "G"), (1e6, "M"), (1e3, "k")
_MARKERS = "o^sDvPX<"

_CJK_FONTS = (
    *(f"Noto Sans CJK {region}" for region in ("SC", "TC", "JP", "KR")),
    "Source Han Sans SC",
    "PingFang SC",
    "Hiragino Sans GB",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Arial Unicode MS",
    "Droid Sans Fallback",
)


def compute_grid_shape(panel_count: int) -> tuple[int, int]:
    """Return the row and column counts of a grid of ``panel_count`` panels, with at most three columns.

    >>> compute_grid_shape(2), compute_grid_shape(4), compute_grid_shape(7)
    ((1, 2), (2, 2), (3, 3))
    """
    if panel_count < 1:
        raise ValueError(f"panel_count must be at least 1. Got {panel_count!r}.")
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    return -(-panel_count // column_count), column_count


def prepare_panels(ax: Any, count: int, size: tuple[float, float] = (6.4, 4.0)) -> list[Axes]:
    """Style and return ``count`` Axes of ``ax``, or of a new figure with about ``size`` inches per panel."""
    if ax is None:
        from matplotlib import pyplot

        row_count, column_count = compute_grid_shape(count)
        figure = pyplot.figure(figsize=(size[0] * column_count, size[1] * row_count), layout="constrained")
        panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]
    else:
        panels = list(np.ravel(ax))
        if not all(isinstance(panel, Axes) for panel in panels):
            raise TypeError(f"ax must be Matplotlib Axes. Got {type(ax).__name__}.")
        if len(panels) < count:
            raise ValueError(f"The plot has {count} panels, but ax holds {len(panels)}. Pass one Axes each.")
    for panel in panels[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color(GREY)
        panel.tick_params(color=GREY, labelsize=9)
        panel.set_axisbelow(True)
    return panels[:count]


def prepare_axes(ax: Any, xlabel: str, ylabel: str, grid_axis: Any = "y") -> Axes:
    """Return the Axes of a single-panel plot, with labels and grid lines."""
    (axes,) = prepare_panels(ax, 1)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(axis=grid_axis, color=GRID_COLOR, linewidth=0.8)
    return axes


def prepare_round_axes(ax: Any, ylabel: str) -> Axes:
    """Return the Axes of a single-panel plot whose x-axis is the round."""
    axes = prepare_axes(ax, "Round", ylabel)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return axes


def draw_curve(ax: Axes, x: NDArray[Any], y: NDArray[Any], **properties: Any) -> None:
    """Draw a line, with markers if it has few points and downsampled if it has many."""
    indices = downsample_curve(y)
    properties.setdefault("marker", "o" if len(x) <= 12 else "")
    ax.plot(x[indices], y[indices], linewidth=1.6, markersize=4, **properties)


def downsample_curve(y: NDArray[Any], max_points: int = 600) -> NDArray[Any]:
    """Return about ``max_points`` indices: each segment's extrema, and the first points for a log axis."""
    indices = np.arange(len(y))
    if len(y) <= max_points:
        return indices
    segments = np.array_split(indices, max_points * 9 // 20)
    extrema = (segment[select(y[segment])] for segment in segments for select in (np.argmin, np.argmax))
    return np.unique([*indices[: max_points // 10], len(y) - 1, *extrema])


def format_as_percent(*axes: Axis) -> None:
    """Label the ticks of ``axes`` as percentages, without trailing zeros."""
    for axis in axes:
        axis.set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 6) + 0:g}%")


def format_tick(value: float, magnitude: float) -> str:
    """Format a tick of an axis that reaches ``magnitude``, with a suffix if that is 100,000 or more.

    >>> format_tick(1500.0, 2e3), format_tick(250_000.0, 5e5), format_tick(0.0, 5e5)
    ('1,500', '250k', '0')
    """
    scale, suffix = next((item for item in _SUFFIXES if magnitude >= max(item[0], 1e5)), (1, ""))
    if abs(value) <= 1e-12 * magnitude:
        return "0"
    return f"{value / scale:,.10g}{suffix}".replace("-", "\N{MINUS SIGN}")


def format_as_numbers(*axes: Axis) -> None:
    """Give ``axes`` a few short tick labels, with no offset text."""
    for axis in axes:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(partial(_format_axis_tick, axis))


def _format_axis_tick(axis: Axis, value: float, _: int) -> str:
    return format_tick(value, np.abs(axis.get_view_interval()).max())


def format_count(count: float, compact: bool = False) -> str:
    """Format a weighted count. If ``compact``, thousands, millions and billions get a suffix.

    >>> format_count(12345.0), format_count(12345.0, compact=True), format_count(0.254)
    ('12,345', '12k', '0.254')
    """
    for scale, suffix in _SUFFIXES if compact else ():
        if count >= scale:
            return f"{count / scale:.{int(count < 9.95 * scale)}f}{suffix}"
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def get_class_style(index: int) -> dict[str, Any]:
    """Return a class's colour and marker. The lists' lengths are coprime, so 56 classes all differ."""
    return {"color": PALETTE[index % len(PALETTE)], "marker": _MARKERS[index % len(_MARKERS)]}


def add_legend(ax: Axes, handles: Any = None, labels: Any = (), max_width: int = 20, **options: Any) -> None:
    """Add a legend of the labelled artists, or of ``handles`` with literal ``labels`` of up to ``max_width``.

    It goes below the x-axis, which must be complete, so that it covers no data. A figure with no layout
    engine would clip it there, and gets it inside ``ax`` instead.
    """
    if handles is None:
        handles, labels = ax.get_legend_handles_labels()
    else:
        labels = [shorten_text(label, max_width) for label in labels]
    figure = ax.get_figure(root=True)
    assert figure is not None
    options.update(fontsize=9, title_fontsize=9, edgecolor="none", framealpha=0.85)
    if figure.get_layout_engine() is not None and (axis_box := ax.xaxis.get_tightbbox()):
        entry_width = (5.2 * max(map(measure_width, labels)) + 32) / 72  # inches
        column_count = int(np.clip(1.1 * ax.bbox.width / figure.dpi // entry_width, 1, len(labels)))
        offset = ScaledTranslation(0, (axis_box.y0 - ax.bbox.y0) / figure.dpi, figure.dpi_scale_trans)
        options.update(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=ax.transAxes + offset)
        options.update(ncols=column_count, borderaxespad=0.2, columnspacing=1.0, handlelength=1.6)
    # Matplotlib may drop a label that starts with an underscore, so the labels are set afterwards.
    legend = ax.legend(handles, ["-"] * len(handles), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **get_literal_properties(label))


def enlarge_for_legends(panels: Sequence[Axes], row_count: int = 1) -> None:
    """Add the height of the tallest legend to each of the ``row_count`` rows of the figure of ``panels``."""
    figure = panels[0].get_figure(root=True)
    assert figure is not None
    heights = [legend.get_window_extent().height for panel in panels if (legend := panel.get_legend())]
    figure.set_figheight(figure.get_figheight() + row_count * max(heights, default=0) / figure.dpi)


def measure_width(text: str) -> int:
    """Return the width of ``text`` in Latin letters. An East Asian wide character counts as two."""
    return sum(1 + _is_wide(character) for character in text)


def shorten_text(value: Any, max_width: int = 32) -> str:
    """Return ``value`` as one line, with an ellipsis in its middle if it is wider than ``max_width``.

    A Latin letter has width 1, and an East Asian wide character has width 2.
    """
    text = "".join(character if character.isprintable() else " " for character in str(value))
    widths = np.array([1 + _is_wide(character) for character in text])
    if widths.sum() <= max_width:
        return text
    tail_length = int((widths[::-1].cumsum() <= max_width // 3).sum())
    head_length = int((widths.cumsum() < max_width - max_width // 3).sum())
    return f"{text[:head_length]}…{text[len(text) - tail_length :]}"


def shorten_labels(texts: Sequence[str], max_width: int) -> list[str]:
    """Apply `shorten_text` to each of ``texts``. Those that would become equal lose their common prefix.

    >>> shorten_labels(["Department 12 of sales", "Department 7 of sales", "Other"], 12)
    ['…12 of sales', '…7 of sales', 'Other']
    """
    labels, results = [shorten_text(text, max_width) for text in texts], []
    for text, label in zip(texts, labels, strict=True):
        group = [other for other, shortened in zip(texts, labels, strict=True) if shortened == label]
        prefix_length = len(os.path.commonprefix(group).rstrip("0123456789"))  # noqa: RUF071
        is_ambiguous = len(set(group)) > 1 and prefix_length > 1
        results.append(shorten_text(f"…{text[prefix_length:]}", max_width) if is_ambiguous else label)
    return results


def get_literal_properties(*texts: Any) -> dict[str, Any]:
    """Return text properties that render ``texts`` literally: no TeX or mathtext, and with CJK glyphs."""
    properties: dict[str, Any] = {"parse_math": False, "usetex": False}
    if any(_is_wide(character) for text in texts for character in str(text)):
        properties["fontfamily"] = [*rcParams["font.family"], *_find_cjk_font()]
    return properties


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


@cache
def _find_cjk_font() -> list[str]:
    """Return a list of the preferred installed Chinese, Japanese and Korean font, or an empty list."""
    manager = font_manager.fontManager
    if set(_CJK_FONTS).isdisjoint(manager.get_font_names()):
        # Matplotlib caches its list of system fonts, which then lacks those installed later.
        for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
            with suppress(OSError, RuntimeError, ValueError):
                manager.addfont(path)
    installed = set(manager.get_font_names())
    return [name for name in _CJK_FONTS if name in installed][:1]
