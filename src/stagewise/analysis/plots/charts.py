"""The plots that fill a single Axes: errors, edges, margins, losses, reliability and importances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from stagewise.analysis.diagnostics import Diagnostics
from stagewise.analysis.performance import Performance
from stagewise.analysis.plots import style

_GAMMA = "\N{GREEK SMALL LETTER GAMMA}"
_MAX_CDF_STEPS = 400


def _get_training_label(diagnostics: Diagnostics) -> str:
    return "Given rows" if diagnostics.trained_on_rows is False else "Training rows"


def plot_errors(diagnostics: Diagnostics, ax: Any) -> Axes:
    """Plot the training and test error by round, with the bounds that apply."""
    rounds, training_label = diagnostics.rounds, _get_training_label(diagnostics)
    axes = style.prepare_round_axes(ax, diagnostics.error_name)
    for key, label, color in (
        ("train_error", training_label, style.BLUE),
        ("test_error", "Test rows", style.RED),
    ):
        if key in rounds:
            style.draw_curve(axes, rounds["round"], rounds[key], label=label, color=color, zorder=3)
    for key, formula, color, linestyle in (
        ("z_product", "∏Z", style.GREEN, "--"),
        ("edge_bound", f"exp(\N{MINUS SIGN}2Σ{_GAMMA}²)", style.GREY, ":"),
    ):
        if key in rounds:
            label = f"Bound {formula}" + " (above 100% throughout)" * bool(rounds[key].min() > 1)
            values = np.minimum(rounds[key], 2)
            style.draw_curve(axes, rounds["round"], values, label=label, color=color, linestyle=linestyle)
    top = axes.get_ylim()[1]
    if diagnostics.is_classifier:
        top = min(top, 1.02)  # a bound above 1 is vacuous, and would flatten the other curves
        style.format_as_percent(axes.yaxis)
    axes.set_ylim(-0.015 * top, top)
    style.add_legend(axes)
    return axes


def plot_edges(diagnostics: Diagnostics, ax: Any) -> Axes:
    """Plot each round's edge and vote. Both are dimensionless and of similar size, so they share an axis."""
    rounds = diagnostics.rounds
    curves = [
        ("alpha", "Vote \N{GREEK SMALL LETTER ALPHA}", style.RED),
        ("edge", f"Edge {_GAMMA}", style.BLUE),
    ]
    curves = [curve for curve in curves if curve[0] in rounds]
    axes = style.prepare_round_axes(ax, "Edge and vote" if len(curves) == 2 else curves[0][1])
    for key, label, color in curves:
        style.draw_curve(axes, rounds["round"], rounds[key], label=label, color=color)
    axes.update_datalim([(1, 0)])
    axes.autoscale_view()
    style.add_legend(axes)
    return axes


def plot_margins(diagnostics: Diagnostics, round_counts: Sequence[int], ax: Any) -> Axes:
    """Plot the cumulative distribution of the margins, under the sample weights, for each round count."""
    weights, ylabel = diagnostics.weights(0), f"{_get_training_label(diagnostics)} at or below the margin"
    axes = style.prepare_axes(ax, "Normalised margin", ylabel)
    colors = colormaps["viridis"](np.linspace(0, 0.72, len(round_counts))[::-1])
    axes.axvline(0, color=style.GREY, linewidth=0.8, zorder=1)
    for k, color in zip(round_counts, colors, strict=True):
        margins, inverse = np.unique(diagnostics.margins(k), return_inverse=True)
        cdf = np.cumsum(np.bincount(inverse, weights))
        if len(margins) > _MAX_CDF_STEPS:
            indices = np.unique(np.searchsorted(cdf, np.linspace(0, cdf[-1], _MAX_CDF_STEPS)))
            margins, cdf = margins[indices], cdf[indices]
        width, label = 2 if k == round_counts[-1] else 1.4, f"After {k:,} round{'s' * (k != 1)}"
        axes.step(np.r_[-1, margins, 1], np.r_[0, cdf, 1], where="post", color=color, lw=width, label=label)
    axes.set(xlim=(-1.02, 1.02), ylim=(-0.015, 1.015), xticks=np.linspace(-1, 1, 5))
    style.format_as_percent(axes.yaxis)
    style.add_legend(axes, loc="upper left")
    return axes


def plot_losses(ax: Any) -> Axes:
    """Plot five textbook losses against the margin, each scaled to pass through (0, 1)."""
    axes = style.prepare_axes(ax, "Margin y·F(x)", "Loss")
    margins = np.linspace(-2, 2.5, 181)
    axes.plot([-2, 0, 0, 2.5], [1, 1, 0, 0], color=style.BLACK, linewidth=1.6, label="0\N{EN DASH}1")
    for label, losses, color, linestyle in (
        ("Exponential", np.exp(-margins), style.RED, "-"),
        ("Logistic", np.log2(1 + np.exp(-2 * margins)), style.BLUE, "--"),
        ("Squared", (1 - margins) ** 2, style.GREEN, "-."),
        ("Hinge", np.maximum(0, 1 - margins), style.PINK, ":"),
    ):
        axes.plot(margins, losses, color=color, linestyle=linestyle, linewidth=1.8, label=label)
    axes.set(xlim=(-2, 2.5), ylim=(-0.08, 5))
    style.add_legend(axes, loc="upper right")
    return axes


def plot_reliability(diagnostics: Performance, ax: Any) -> Axes:
    """Plot observed frequency against predicted probability, with 95% confidence intervals."""
    rare_bins, classes = diagnostics.compute_rare_calibration(), diagnostics.model.classes_
    bins = rare_bins or diagnostics.reliability()
    predicted, observed, count = bins["predicted"], bins["observed"], bins["count"]
    xlabel, ylabel = "Predicted probability", "Observed frequency"
    if not diagnostics.is_multilabel and len(classes) == 2:
        xlabel += f" of “{style.shorten_text(diagnostics.positive_class if rare_bins else classes[1], 20)}”"
    elif not diagnostics.is_multilabel:
        xlabel, ylabel = "Probability of the predicted class", "Accuracy"
    axes = style.prepare_axes(ax, "", ylabel, grid_axis="both")
    axes.set_xlabel(xlabel, **style.get_literal_properties(xlabel))
    label = "Test rows" if diagnostics.n_test else _get_training_label(diagnostics)
    axes.plot([0, 1], [0, 1], color=style.GREY, linestyle=":", label="Perfect calibration")
    axes.plot(predicted, observed, color=style.BLUE, linewidth=1.2, marker="o", ms=5, label=label)
    # The Wilson score interval keeps its coverage in a bin of few rows.
    z = 1.96
    center = (count * observed + z**2 / 2) / (count + z**2)
    radius = z * np.sqrt(count * observed * (1 - observed) + z**2 / 4) / (count + z**2)
    low, high = center - radius, center + radius
    axes.vlines(predicted, low, high, color=style.BLUE, alpha=0.25, linewidth=4, label="95% interval")
    top = max(predicted.max(), high.max()) if rare_bins else 1.0
    axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
    axes.set(xlim=(-0.03 * top, 1.03 * top), ylim=(-0.04 * top, 1.04 * top))
    style.format_as_percent(axes.xaxis, axes.yaxis)
    style.add_legend(axes)
    return axes


def plot_importances(diagnostics: Diagnostics, max_count: int, ax: Any) -> Axes:
    """Plot up to ``max_count`` of the largest non-zero importances as bars."""
    importances = np.asarray(diagnostics.importances)
    top = np.argsort(-importances, kind="stable")[: min(max_count, np.count_nonzero(importances))]
    note = f" (top {len(top)} of {len(importances):,})" if len(top) < len(importances) else ""
    axes = style.prepare_axes(ax, f"Importance{note}", "", grid_axis="x")
    if ax is None and len(top) > 20:
        axes.figure.set_size_inches(6.4, 0.2 * len(top))  # type: ignore[union-attr]
    names = [style.shorten_text(diagnostics.feature_names[j], 26) for j in top]
    bars = axes.barh(np.arange(len(top)), importances[top], height=0.7, color=style.BLUE)
    axes.bar_label(bars, fmt="{:.1%}", padding=3, fontsize=8, color=style.GREY)
    axes.set_yticks(np.arange(len(top)), names, **style.get_literal_properties(*names))
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=5)
    axes.set(xlim=(0, 1.22 * importances.max()), ylim=(max(len(top), 4) - 0.4, -0.6))
    style.format_as_percent(axes.xaxis)
    return axes
