"""A regressor's targets and residuals against its predictions, and the distribution of the residuals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stagewise.analysis.performance import Performance, compute_quantiles
from stagewise.analysis.plots import style
from stagewise.runtime.span import Floats

_MAX_POINTS = 800
_MAX_BINS, _MIN_BIN_ROWS = 12, 25
_RESIDUAL_LABEL = "Residual (target \N{MINUS SIGN} prediction)"


def plot_predictions(analysis: Performance, ax: Any) -> Axes:
    """Plot the target against the prediction."""
    y, predicted, _, weights = analysis.predictions
    axes = _plot_against_predictions(ax, predicted, y, weights, "Target")
    limits = [predicted.min(), predicted.max()]
    axes.plot(limits, limits, color=style.BLACK, linestyle=":", label="Target = prediction")
    style.add_legend(axes)
    return axes


def plot_residuals(analysis: Performance, ax: Any) -> Axes:
    """Plot the residual against the prediction."""
    y, predicted, _, weights = analysis.predictions
    axes = _plot_against_predictions(ax, predicted, y - predicted, weights, _RESIDUAL_LABEL)
    axes.axhline(0, color=style.BLACK, linestyle=":", linewidth=1.2)
    style.add_legend(axes)
    return axes


def plot_residual_distribution(analysis: Performance, ax: Any) -> Axes:
    """Plot a histogram of the residuals. The outer bins include the 0.5% beyond each end."""
    y, predicted, _, weights = analysis.predictions
    residuals = y - predicted
    low, start, end, high = compute_quantiles(residuals, (0.005, 0.05, 0.95, 0.995), weights)
    axes = style.prepare_axes(ax, _RESIDUAL_LABEL, "Fraction of rows")
    padding = 0 if high - low > 1e-9 * abs(high) else abs(high) or 1.0
    edges = np.linspace(low - padding, high + padding, int(np.clip(np.sqrt(len(y)), 5, 40)) + 1)
    fractions = np.histogram(residuals.clip(low, high), edges, weights=weights / weights.sum())[0]
    axes.stairs(fractions, edges, fill=True, color=style.BLUE, alpha=0.8)
    axes.axvspan(start, end, color=style.RED, alpha=0.12, lw=0, zorder=0, label="5th to 95th percentile")
    axes.axvline(0, color=style.BLACK, linestyle=":", linewidth=1.2)
    style.format_as_numbers(axes.xaxis)
    style.format_as_percent(axes.yaxis)
    style.add_legend(axes)
    return axes


def _plot_against_predictions(ax: Any, predicted: Floats, values: Floats, weights: Floats, name: str) -> Axes:
    """Plot a sample of ``values``, and the weighted mean and percentiles of all of them by prediction."""
    axes = style.prepare_axes(ax, "Prediction", name, grid_axis="both")
    rows = np.random.default_rng(0).permutation(len(values))[:_MAX_POINTS]
    label = f"{len(rows):,} of {len(values):,} rows" if len(rows) < len(values) else "Rows"
    axes.plot(predicted[rows], values[rows], "o", color=style.BLUE, alpha=0.4, ms=3, mew=0, label=label)
    bin_count = min(len(values) // _MIN_BIN_ROWS, _MAX_BINS)
    if bin_count > 1:
        # Equal predictions share a bin, so the result does not depend on the order of the rows.
        edges = compute_quantiles(predicted, np.arange(1, bin_count) / bin_count, weights)
        bins = np.searchsorted(edges, predicted)
        masks = [bins == index for index in np.unique(bins)]
        x, means = (
            [np.average(v[mask], weights=weights[mask]) for mask in masks] for v in (predicted, values)
        )
        low, high = np.array([compute_quantiles(values[m], (0.05, 0.95), weights[m]) for m in masks]).T
        axes.plot(x, means, color=style.RED, marker="o", ms=3, linewidth=1.6, label="Mean")
        axes.fill_between(x, low, high, color=style.RED, alpha=0.15, lw=0, label="5th to 95th percentile")
    style.format_as_numbers(axes.xaxis, axes.yaxis)
    return axes
