"""A classifier's confusion matrix, ROC curves and precision-recall curves."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D

from stagewise.analysis.curves import divide_or_nan
from stagewise.analysis.performance import Performance
from stagewise.analysis.plots import style
from stagewise.analysis.replay import Columns
from stagewise.runtime.span import Floats

_MAX_MATRIX_CLASSES = 30
_MAX_COLORED_CURVES, _MAX_CURVES = 5, 40
_MAX_CURVE_POINTS = 300
_MIN_FONT_SIZE = 4.5
_COLORMAP = LinearSegmentedColormap.from_list("fraction", ["white", "#00568A"])


def get_matrix_size(analysis: Performance) -> tuple[float, float]:
    """Return the size, in inches, of a figure in which the confusion matrix is legible."""
    count = min(len(analysis.model.classes_), _MAX_MATRIX_CLASSES)
    side = 2.0 + 0.28 * count
    return (5.2, max(3.8, side - 1)) if analysis.is_multilabel or count <= 6 else (max(side, 5.2), side)


def plot_confusion_matrix(analysis: Performance, threshold: float | None, ax: Any) -> Axes:
    """Plot the counts, shaded by their fraction of the true class, so that a rare class stays visible."""
    counts, classes = analysis.compute_confusion_matrix(threshold), analysis.model.classes_
    totals = counts.sum(axis=-1, keepdims=True)
    fractions, support = divide_or_nan(counts, totals), totals.reshape(len(classes), -1)[:, -1]
    shown = np.sort(np.argsort(-support, kind="stable")[:_MAX_MATRIX_CLASSES])
    row_labels = column_labels = [style.shorten_text(label, 18) for label in classes[shown]]
    if analysis.is_multilabel:
        counts, fractions = (values[shown].reshape(-1, 4)[:, ::-1] for values in (counts, fractions))
        column_labels = ["True\npositive", "False\nnegative", "False\npositive", "True\nnegative"]
        xlabel, ylabel = "", "Label"
    else:
        counts, fractions = (values[np.ix_(shown, shown)] for values in (counts, fractions))
        xlabel, ylabel = "Predicted class", "True class"
    if len(shown) < len(classes):
        ylabel += f" ({len(shown)} most frequent of {len(classes):,})"
    (axes,) = style.prepare_panels(ax, 1, get_matrix_size(analysis))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    row_count, column_count = counts.shape
    edges = np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5
    axes.pcolormesh(*edges, np.nan_to_num(fractions), cmap=_COLORMAP, vmin=0, vmax=1, ec="#E8E8E8", lw=0.4)
    axes.set_ylim(row_count - 0.5, -0.5)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)

    # The layout has not run yet, so the cell sizes, in points, are estimates.
    label_width = 6 * max(map(style.measure_width, row_labels))
    width, height = np.array(axes.bbox.size) * 72 / axes.figure.dpi / 0.8 - 40
    cell_width = max(width - label_width, 1) / column_count
    is_rotated = not analysis.is_multilabel and label_width + 4 > cell_width
    cell_height = max(height - label_width * is_rotated, 1) / row_count
    for axis, labels, cell_size in (
        (axes.xaxis, column_labels, cell_width),
        (axes.yaxis, row_labels, cell_height),
    ):
        properties = style.get_literal_properties(*labels)
        axis.set_ticks(np.arange(len(labels)), labels, fontsize=min(9, 0.8 * cell_size), **properties)
    axes.tick_params(axis="x", labelrotation=90 * is_rotated)

    is_large = cell_width >= 55 and cell_height >= 32
    texts = {
        (i, j): style.format_count(count, compact=cell_width < 55)
        + f"\n{fractions[i, j]:.1%}" * bool(is_large and count)
        for (i, j), count in np.ndenumerate(counts)
        if count or row_count <= 6
    }
    length = max((len(line) for text in texts.values() for line in text.split("\n")), default=1)
    font_size = min(10, cell_width / (0.68 * length), 0.8 * cell_height)
    for (i, j), text in texts.items() if font_size >= _MIN_FONT_SIZE else ():
        color = "white" if fractions[i, j] > 0.6 else style.BLACK
        axes.text(j, i, text, ha="center", va="center", fontsize=font_size, color=color, in_layout=False)
    return axes


def plot_roc(analysis: Performance, class_index: int | None, ax: Any) -> Axes:
    """Plot recall against the false positive rate, for one class or for each."""
    axes = style.prepare_axes(ax, "False positive rate", "Recall (true positive rate)", grid_axis="both")

    def get_points(metrics: Columns) -> tuple[Floats, Floats]:
        return metrics["false_positive_rate"], metrics["recall"]

    lines = _draw_curves(axes, analysis, class_index, get_points, "roc_auc", "AUC")
    lines += axes.plot([0, 1], [0, 1], color=style.GREY, linestyle=":", label="Random ranking")
    _finish_axes(axes, lines)
    return axes


def plot_precision_recall(analysis: Performance, class_index: int | None, ax: Any) -> Axes:
    """Plot precision against recall, for one class or for each."""
    axes = style.prepare_axes(ax, "Recall", "Precision", grid_axis="both")

    def get_points(metrics: Columns) -> tuple[Floats, Floats]:
        return metrics["recall"], np.r_[metrics["precision"][1], metrics["precision"][1:]]

    lines = _draw_curves(axes, analysis, class_index, get_points, "average_precision", "AP")
    for line in lines:
        line.set_drawstyle("steps-pre")  # the area under the steps is the average precision
    if class_index is not None:
        rate = np.asarray(lines[0].get_ydata())[-1]
        label = f"Random ranking ({100 * rate:.3g}%)"
        lines += axes.plot([0, 1], [rate, rate], color=style.GREY, linestyle=":", label=label)
    _finish_axes(axes, lines)
    return axes


def _draw_curves(
    ax: Axes,
    analysis: Performance,
    class_index: int | None,
    get_points: Callable[[Columns], tuple[Floats, Floats]],
    area_key: str,
    area_name: str,
) -> list[Line2D]:
    """Draw the curve of ``class_index`` or of each class, with colours for those of the smallest area."""
    areas, classes = analysis.compute_class_metrics()[area_key], analysis.model.classes_
    indices = np.argsort(areas, kind="stable")[: np.count_nonzero(~np.isnan(areas))]
    if class_index is not None:
        if np.isnan(areas[class_index]):
            label = classes.tolist()[class_index]
            raise ValueError(f"The curve of label={label!r} needs rows both with and without that label.")
        indices = np.array([class_index])
    lines, colored_count = [], len(indices) if len(indices) <= len(style.PALETTE) else _MAX_COLORED_CURVES
    for rank, index in enumerate(indices[:_MAX_CURVES]):
        x, y = get_points(analysis.compute_curve(index).compute_metrics())
        # Points are evenly spaced along the curve, so the steep start of a rare class keeps its detail.
        lengths = np.r_[0, np.hypot(np.diff(x), np.diff(y)).cumsum()]
        ends = np.searchsorted(lengths, np.linspace(0, lengths[-1], _MAX_CURVE_POINTS))
        kept = np.unique(np.r_[np.maximum(ends - 1, 0), ends, len(x) - 1])
        if rank < colored_count:
            label = f"{style.shorten_text(classes[index], 16)}: {area_name} {areas[index]:.3f}"
            lines += ax.plot(x[kept], y[kept], color=style.PALETTE[rank], lw=1.6, zorder=3, label=label)
        else:
            count = min(len(indices), _MAX_CURVES) - colored_count
            label = f"{count} with higher {area_name}"
            (line,) = ax.plot(x[kept], y[kept], color="#BBBBBB", linewidth=0.7, label=label)
            lines += [line] * (rank == colored_count)
    return lines


def _finish_axes(ax: Axes, lines: list[Line2D]) -> None:
    top = ax.dataLim.ymax if ax.dataLim.ymax < 0.5 else 1.0  # a rare class can have low precision throughout
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02 * top, 1.02 * top))
    style.format_as_percent(ax.xaxis, ax.yaxis)
    style.add_legend(ax, lines, [line.get_label() for line in lines], max_width=32)
