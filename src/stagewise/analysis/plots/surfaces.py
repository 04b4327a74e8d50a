"""Decision regions and regression surfaces of a model of one or two features, for one round."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from stagewise.analysis.diagnostics import Diagnostics
from stagewise.analysis.plots import style
from stagewise.analysis.plots.ticks import prepare_value_axis
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.matrix import get_column_values
from stagewise.model.ensemble import Ensemble
from stagewise.model.probabilities import predict_class_indices
from stagewise.runtime.span import Floats

_MAX_POINTS = 600
_MAX_LEGEND_CLASSES = 56  # further classes repeat a style


class _Markers(NamedTuple):
    """The plotted rows: their features, shape (n_rows, n_features), targets and marker areas."""

    points: Floats
    target: NDArray[Any]
    sizes: Floats


def plot_round(diagnostics: Diagnostics, k: int, ax: Any) -> list[Axes]:
    """Plot round ``k``'s weak learner and the ensemble of ``k`` rounds; on a single Axes, only the latter."""
    model, ensemble = diagnostics.model, diagnostics.model.ensemble_
    matrix = diagnostics.source_matrix
    points = np.column_stack([get_column_values(matrix, j) for j in range(matrix.shape[1])])
    complete_rows = np.flatnonzero(~np.isnan(points).any(axis=1))
    is_line = points.shape[1] == 1
    resolution = 1000 if is_line else 300 if diagnostics.is_classifier else 100
    grid_axes = [_create_grid_axis(values, resolution) for values in points[complete_rows].T]
    grid = _create_grid(diagnostics.inputs, grid_axes).append_derived(model.schema_)
    rows = np.sort(np.random.default_rng(0).permutation(complete_rows)[:_MAX_POINTS])
    target = np.asarray(diagnostics.y).reshape(-1)[rows]
    markers = _Markers(points[rows], target, _compute_marker_sizes(diagnostics, k, rows))
    notes = [f"{len(rows):,} of {len(points):,} rows"] * (len(rows) < len(points))
    notes += ["size shows weight"] * bool(np.ptp(markers.sizes) > 1)

    learner = Ensemble(np.zeros_like(ensemble.baseline), [ensemble.rounds[k - 1]], ensemble.median)
    views = [
        (learner, f"Weak learner of round {k:,}"),
        (ensemble.truncated(k), f"Ensemble after round {k:,}"),
    ]
    panels = style.prepare_panels(ax, 1 if ax is not None and np.size(ax) == 1 else 2, (4.6, 4.0))
    for panel, (predictor, title) in zip(panels, views[-len(panels) :], strict=True):
        scores = predictor.compute_scores(grid)
        if diagnostics.is_classifier:
            class_indices = predict_class_indices(scores, len(model.classes_))
            _draw_classes(panel, grid_axes, class_indices, markers, model.classes_)
        else:
            is_increment = predictor is learner and not ensemble.median
            values = scores[:, 0] if is_increment else model.get_prediction_transform().apply(scores[:, 0])
            _draw_regression(panel, grid_axes, values, markers, is_increment)
        panel.set_title(title + f"\n({', '.join(notes)})" * bool(notes), loc="left", fontsize=10)
        if (kind := model.schema_.get_type(0).kind) != "number":
            prepare_value_axis(panel, points[complete_rows, 0], kind)
        panel.set_xlim(*grid_axes[0][[0, -1]])
        for axis, name in zip((panel.xaxis, panel.yaxis), diagnostics.feature_names, strict=False):
            axis.set_label_text(style.shorten_text(name, 26), **style.get_literal_properties(name))
        if not is_line:
            panel.set_ylim(*grid_axes[1][[0, -1]])
    if diagnostics.is_classifier and not is_line:
        classes = model.classes_[:_MAX_LEGEND_CLASSES]
        handles = [Line2D([], [], linestyle="", **style.get_class_style(i)) for i in range(len(classes))]
        style.add_legend(panels[-1], handles, classes, max_width=14, handletextpad=0.2)
        if ax is None:
            style.enlarge_for_legends(panels)
    return panels


def _draw_classes(
    ax: Axes, grid_axes: list[Floats], class_indices: NDArray[Any], markers: _Markers, classes: NDArray[Any]
) -> None:
    """Draw the predicted ``class_indices`` of the grid and the rows. With one feature, y is the class."""
    xs, is_line = grid_axes[0], len(grid_axes) == 1
    if is_line:
        limits = np.array([-0.6, len(classes) - 0.4])
        _draw_regions(ax, xs, limits, np.tile(class_indices, 2))
        ax.step(xs, class_indices, where="mid", color=style.GREY, linewidth=1.2, zorder=0.7)
        ticks = np.arange(0, len(classes), -(-len(classes) // 13))
        labels = [style.shorten_text(label, 14) for label in classes[ticks]]
        ax.set_yticks(ticks, labels, **style.get_literal_properties(*labels))
        ax.set(ylim=limits, ylabel="Class")
    else:
        _draw_regions(ax, xs, grid_axes[1], class_indices)
    for i, label in enumerate(classes):
        mask = markers.target == label
        x, y = markers.points[mask, 0], np.full(mask.sum(), i) if is_line else markers.points[mask, 1]
        ax.scatter(x, y, s=markers.sizes[mask], edgecolors="white", lw=0.4, **style.get_class_style(i))


def _draw_regression(
    ax: Axes, grid_axes: list[Floats], values: Floats, markers: _Markers, is_increment: bool
) -> None:
    """Draw the grid's predictions, or one round's increments, as a curve or a surface, and the rows."""
    properties: dict[str, Any] = {"s": markers.sizes, "edgecolors": "white", "linewidths": 0.4}
    x = markers.points[:, 0]
    if len(grid_axes) == 2:
        colors = _draw_surface(
            ax, grid_axes[0], grid_axes[1], values, None if is_increment else markers.target
        )
        ax.scatter(x, markers.points[:, 1], **properties, **colors)
        return
    ax.plot(grid_axes[0], values, color=style.RED, linewidth=1.6)
    ax.set_ylabel("Increment" if is_increment else "Prediction and target")
    if is_increment:
        ax.axhline(0, color=style.GREY, linewidth=0.8, zorder=0)
    else:
        ax.scatter(x, markers.target, color=style.BLUE, **properties)


def _create_grid_axis(values: Floats, count: int) -> Floats:
    """Return ``count`` evenly spaced coordinates over the padded range of ``values``."""
    padding = 0.07 * (np.ptp(values) or 1.0)
    return np.linspace(values.min() - padding, values.max() + padding, count)


def _create_grid(inputs: FeatureMatrix, grid_axes: list[Floats]) -> FeatureMatrix:
    """Return a row per grid point, with a data frame for scikit-learn learners if ``inputs`` has one."""
    matrix = np.column_stack([coordinates.ravel() for coordinates in np.meshgrid(*grid_axes)])
    if not nw.dependencies.is_into_dataframe(inputs.table):
        return FeatureMatrix(matrix, matrix)
    frame = nw.from_native(inputs.table, eager_only=True)
    grid = nw.from_dict(dict(zip(frame.columns, matrix.T, strict=True)), backend=frame.implementation)
    return FeatureMatrix(grid.to_native(), matrix)


def _compute_marker_sizes(diagnostics: Diagnostics, k: int, rows: NDArray[Any]) -> Floats:
    """Return marker areas, in points², proportional to the weights that round ``k`` was fitted with."""
    try:
        weights = diagnostics.weights(k - 1)[rows]
    except ValueError:  # the algorithm has no row weights
        weights = np.ones(len(rows))
    mean_size = np.clip(5000 / len(rows), 16, 90)
    return np.clip(mean_size * weights / (weights.mean() or 1.0), 7, 600)


def _draw_regions(ax: Axes, xs: Floats, ys: Floats, class_indices: NDArray[Any]) -> None:
    """Shade and outline each class's region, given the predicted class of each grid point."""
    for i in np.unique(class_indices):
        mask = (class_indices == i).astype(float).reshape(len(ys), len(xs))
        ax.contourf(
            xs, ys, mask, [0.5, 1.5], colors=[style.get_class_style(i)["color"]], alpha=0.15, zorder=0
        )
        if not mask.all():
            ax.contour(xs, ys, mask, [0.5], colors=[style.GREY], linewidths=0.9, zorder=0.5)


def _draw_surface(ax: Axes, xs: Floats, ys: Floats, values: Floats, target: Any) -> dict[str, Any]:
    """Shade the grid's predictions, or one round's increments if ``target`` is None.

    Return the arguments of ``scatter`` that colour the rows on the same scale.
    """
    if target is None:
        high = np.abs(values).max() or 1.0
        low, cmap, label = -high, "RdBu_r", "Increment"
    else:
        low, high = min(values.min(), target.min()), max(values.max(), target.max())
        cmap, label = "viridis", "Prediction and target"
    locator = MaxNLocator(12, steps=[1, 2, 5, 10])
    levels = np.asarray(locator.tick_values(low, high if high > low else low + 1))
    norm = Normalize(levels[0], levels[-1])
    contours = ax.contourf(xs, ys, values.reshape(len(ys), len(xs)), levels, zorder=0, cmap=cmap, norm=norm)
    ax.figure.colorbar(contours, ax=ax, label=label).ax.tick_params(labelsize=9)
    return {"color": style.GREY} if target is None else {"c": target, "cmap": cmap, "norm": norm}
