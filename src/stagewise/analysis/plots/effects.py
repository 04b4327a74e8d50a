"""The partial dependence of a model's output on each of several columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from stagewise.analysis.dependence import PartialDependence
from stagewise.analysis.performance import Performance
from stagewise.analysis.plots import style
from stagewise.analysis.plots.ticks import prepare_value_axis
from stagewise.runtime.span import Floats

_MAX_CLASSES = 5


def plot_effects(
    analysis: Performance, effects: Sequence[PartialDependence], mean_output: Floats, ax: Any
) -> list[Axes]:
    """Plot one panel for each of ``effects``, all on the same output scale."""
    panels = style.prepare_panels(ax, len(effects), (6.4, 4.0) if len(effects) == 1 else (4.0, 3.0))
    label = "Mean probability" if analysis.is_classifier else "Mean prediction"
    if analysis.positive_class is not None:
        label = f"Probability of “{style.shorten_text(analysis.positive_class, 12)}”"
    scales, shown_values = [], []
    for panel, effect in zip(panels, effects, strict=True):
        values = effect.average if effect.missing is None else np.vstack([effect.average, effect.missing])
        outputs = _select_outputs(analysis, values)
        values, is_categorical = values[:, outputs], effect.kind == "category"
        (_draw_categories if is_categorical else _draw_numbers)(panel, effect, values)
        shown_values.append(values.ravel())
        if len(outputs) == 1:
            draw_line = panel.axvline if is_categorical else panel.axhline
            draw_line(mean_output[outputs[0]], color=style.GREY, linestyle=":", linewidth=1, zorder=1)
            shown_values.append(mean_output[outputs])
        axis = panel.xaxis if is_categorical else panel.yaxis
        axis.set_label_text(label, **style.get_literal_properties(label))
        axis.grid(color=style.GRID_COLOR, linewidth=0.8)
        if analysis.is_classifier:
            style.format_as_percent(axis)
        else:
            style.format_as_numbers(axis)
        axis.set_major_locator(MaxNLocator(4 if is_categorical else 6, steps=[1, 2, 2.5, 5, 10]))
        title = style.shorten_text(effect.name, 28)
        panel.set_title(title, fontsize=10, fontweight="bold", **style.get_literal_properties(title))
        scales.append(panel.set_xlim if is_categorical else panel.set_ylim)
        if len(outputs) > 1:
            handles = [Line2D([], [], ms=4, **style.get_class_style(i)) for i in range(len(outputs))]
            note = f"The {len(outputs)} most affected classes" * (len(outputs) < len(mean_output))
            style.add_legend(panel, handles, analysis.model.classes_[outputs], title=note or None)
    low, high = np.quantile(np.concatenate(shown_values), [0, 1])
    padding = 0.06 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1.0)
    for set_limits in scales:
        set_limits(low - padding, high + padding)
    if ax is None:
        style.enlarge_for_legends(panels, style.compute_grid_shape(len(panels))[0])
    return panels


def _select_outputs(analysis: Performance, values: Floats) -> NDArray[np.intp]:
    """Return the index of the positive class, or those of the outputs whose ``values`` vary most."""
    if analysis.positive_class is not None:
        return np.array([analysis.find_class_index(analysis.positive_class)])
    return np.sort(np.argsort(-np.ptp(values, axis=0), kind="stable")[:_MAX_CLASSES])


def _draw_numbers(ax: Axes, effect: PartialDependence, values: Floats) -> None:
    """Draw a curve for each column of ``values``, whose last row may be for missing values."""
    count = len(effect.values)
    missing_x = prepare_value_axis(ax, effect.values, effect.kind, effect.missing is not None)
    for i, y in enumerate(values.T):
        properties = style.get_class_style(i)
        ax.plot(effect.values, y[:count], linewidth=1.6, ms=4 if count <= 12 else 2.5, **properties)
        if effect.missing is not None:
            ax.plot([missing_x], y[count:], linestyle="", ms=5, **properties)


def _draw_categories(ax: Axes, effect: PartialDependence, values: Floats) -> None:
    """Draw a row of markers for each category. Horizontal names cannot overlap, whatever their length."""
    labels = [style.shorten_text(name, 18) for name in effect.values]
    labels += ["missing"] * (effect.missing is not None)
    positions, output_count = np.arange(len(labels)), values.shape[1]
    for i, x in enumerate(values.T):
        offset = 0.5 / output_count * (i - (output_count - 1) / 2)
        ax.plot(x, positions + offset, linestyle="", ms=5, **style.get_class_style(i))
    ax.set_yticks(positions, labels, **style.get_literal_properties(*labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.grid(axis="y", color=style.GRID_COLOR, linewidth=0.8)
