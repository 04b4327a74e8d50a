"""Render an analysis as one self-contained HTML page, with no scripts and no external resources."""

import io
import os
import re
import shlex
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import matplotlib.style
import numpy as np
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from stagewise import __version__
from stagewise.analysis.losses import get_reported_loss
from stagewise.analysis.plots import style, terms
from stagewise.analysis.plots.classification import get_matrix_size
from stagewise.analysis.plots.methods import PlotMethods
from stagewise.atomic import replace_atomically
from stagewise.data.schema import Schema
from stagewise.formatting import format_number, format_threshold_argument
from stagewise.objectives.losses import ExponentialLoss

# In inches. At a phone's width one point is then about one pixel, so the text stays legible.
_FIGURE_SIZE = (5.2, 3.6)
_PANEL_SIZE = (4.0, 3.0)
_MAX_ROUNDS, _MAX_SUSPECTS, _MAX_IMPORTANCES = 20, 15, 30  # rows of each table
_MAX_CLASSES, _MAX_EFFECTS = 50, 9
_MAX_MAIN_EFFECTS, _MAX_PAIRS = 24, 9
_OMITTED_WITH_TERMS = ("plot_effects", "plot_shapes", "plot_losses")
_MARGIN_THRESHOLDS = (0.0, 0.05, 0.1, 0.2)
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


class TextTable(NamedTuple):
    """A table of formatted text. The first cell of each row is its heading."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class ReportSource:
    """Additional content for the report, from a caller that read the rows from a file.

    Attributes
    ----------
    name : str, optional
        The file's name.
    facts : sequence of (str, str)
        Headings and their text, for the top of the page.
    scores : Grid, optional
        Metrics to show beside those of the analysis.
    row_numbers : array of shape (n_rows,), optional
        The row number in the file of each analysed row.
    """

    name: str | None = None
    facts: Sequence[tuple[str, str]] = ()
    scores: TextTable | None = None
    row_numbers: NDArray[np.integer] | None = None


def render_report(
    analysis: PlotMethods, path: str | os.PathLike[str] | None = None, *, origin: ReportSource | None = None
) -> str:
    """Return the report, and write it atomically to ``path`` if that is given."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": format_number, "count": "{:,}".format, "percent": _format_percent}
    environment.filters["weight"] = style.format_count
    template = environment.from_string((files(__package__) / "report.html.jinja").read_text("utf-8"))
    # A name can hold a lone surrogate, which has no UTF-8 encoding.
    content = template.render(_build_context(analysis, origin or ReportSource())).encode(errors="replace")
    if path is not None:
        with replace_atomically(path) as file:
            file.write(content)
    return content.decode()


def render_iframe(analysis: PlotMethods) -> str:
    """Return the report inside an iframe, which isolates its styles from a notebook's."""
    return (
        f'<iframe title="stagewise analysis" sandbox="" srcdoc="{escape(render_report(analysis))}" '
        'style="width: 100%; height: 720px; border: 1px solid #d5dae1; resize: vertical"></iframe>'
    )


def _build_context(analysis: PlotMethods, origin: ReportSource) -> dict[str, Any]:
    """Return the variables of the template."""
    summary, round_count = getattr(analysis.model, "summary_", None), len(analysis.rounds["round"])
    thresholds = _MARGIN_THRESHOLDS if analysis.has_margins else ()
    # The user's Matplotlib style is ignored, and the browser renders the text, since it has every glyph.
    with matplotlib.style.context(["default", {"svg.fonttype": "none"}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
        plots = _render_plots(analysis, round_count)
    return (
        plots
        | _list_performance(analysis)
        | {
            "analysis": analysis,
            "origin": origin,
            "version": __version__,
            "estimator": type(analysis.model).__name__,
            "summary": summary if isinstance(summary, str) else None,
            "has_exponential_loss": get_reported_loss(analysis.model) is ExponentialLoss,
            "round_count": round_count,
            "rounds": analysis.rounds,
            "round_indices": _select_round_indices(round_count),
            "bounds": analysis.test_bounds(),
            "small_margins": [
                (rho, analysis.margin_share(rho), analysis.margin_bound(rho)) for rho in thresholds
            ],
            "suspects": _list_suspects(analysis, origin.row_numbers),
            "importances": _list_importances(analysis),
            "derived_names": _list_derived_names(analysis.model.schema_),
            "max_importances": _MAX_IMPORTANCES,
        }
    )


def _format_percent(fraction: float) -> str:
    """Format ``fraction`` with one decimal, or with two significant digits if it is under 1%."""
    if np.isnan(fraction):
        return format_number(None)
    if 0 < fraction < 0.01:
        return np.format_float_positional(100 * fraction, 2, fractional=False, trim="-") + "%"
    return f"{fraction:.1%}"


def _list_performance(analysis: PlotMethods) -> dict[str, Any]:
    """Return the template's variables for the tables of residuals, or of classes and thresholds."""
    weights = analysis.predictions.weights
    context: dict[str, Any] = {"is_weighted": bool((weights != 1).any())}
    if not analysis.is_classifier:
        return context | {"residuals": analysis.compute_residual_metrics()}
    metrics = analysis.compute_class_metrics()
    shown = np.sort(np.argsort(-metrics["support"], kind="stable")[:_MAX_CLASSES])
    thresholds = analysis.compute_threshold_metrics()
    best_threshold = analysis.default_curve.find_best_threshold()
    if (label := analysis.positive_class) is not None:
        argument = format_threshold_argument(label, analysis.find_class_index(label), best_threshold)
        context["threshold_argument"] = shlex.quote(argument)
    return context | {
        "classes": _list_records(metrics, shown),
        "thresholds": _list_records(thresholds, range(len(thresholds["threshold"]))),
        "best_threshold": best_threshold,
    }


def _list_records(columns: dict[str, NDArray], indices: Any) -> list[dict[str, Any]]:
    """Return the rows of ``columns`` at ``indices``, each as a dict."""
    return [{name: values[index] for name, values in columns.items()} for index in indices]


def _select_round_indices(round_count: int) -> list[int]:
    """Return the indices of the first five rounds, which change most, evenly spaced ones, and the last."""
    if round_count <= _MAX_ROUNDS:
        return list(range(round_count))
    steps = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    step = next(step for step in steps if round_count <= step * _MAX_ROUNDS)
    return sorted({*range(5), *range(step - 1, round_count, step), round_count - 1})


def _list_suspects(analysis: PlotMethods, row_numbers: NDArray | None) -> list[tuple[Any, ...]]:
    """Return the row, label, prediction and suspicion of each of the most probable label errors."""
    if not analysis.is_classifier:
        return []
    suspects = analysis.suspects(_MAX_SUSPECTS)
    rows = suspects["row"] if row_numbers is None else row_numbers[suspects["row"]]
    return list(zip(rows, suspects["label"], suspects["predicted"], suspects["suspicion"], strict=True))


def _list_importances(analysis: PlotMethods) -> list[tuple[str, float]]:
    """Return the name and importance of each feature that the model uses, the most important first."""
    if analysis.importances is None:
        return []
    pairs = zip(analysis.feature_names, analysis.importances, strict=True)
    return sorted((pair for pair in pairs if pair[1] > 0), key=lambda pair: -pair[1])


def _list_derived_names(schema: Schema) -> dict[str, list[str]]:
    """Return the distinct names of the derived features, by their kind."""
    column_names, names_by_kind = schema.get_column_names(), dict[str, list[str]]()
    for kind, name in dict.fromkeys(
        (item.kind, item.get_name(column_names)) for item in schema.derived or ()
    ):
        names_by_kind.setdefault(kind, []).append(name)
    return names_by_kind


def _render_plots(analysis: PlotMethods, round_count: int) -> dict[str, Any]:
    """Render as SVG the single-Axes plots by name, and the panels of effects, terms, shapes and rounds."""
    charts, effects, shapes, round_plots = dict[str, Markup](), [], [], {}
    term_panels = []
    for name in analysis.pictures():
        if analysis.has_terms and name in _OMITTED_WITH_TERMS:
            continue
        if name == "plot_confusion_matrix":
            charts |= _render_confusion_matrices(analysis)
        elif name == "plot_effects":
            leading = analysis.select_effect_features(_MAX_EFFECTS)
            effects = _render_panels(name, partial(analysis.plot_effects, leading), len(leading))
        elif name == "plot_terms":
            names = _select_term_names(analysis)
            term_panels = _render_panels(
                name, partial(analysis.plot_terms, names), len(names), terms.PANEL_SIZE
            )
        elif name == "plot_shapes":
            features = analysis.shape_features()
            shapes = _render_panels(name, partial(analysis.plot_shapes, features), len(features))
        elif name == "plot_round":
            for k in sorted({1, 2, 3, round_count} & set(range(1, round_count + 1))):
                round_plots[k] = _render_panels(f"{name} {k}", partial(analysis.plot_round, k), 2)
        else:
            charts[name] = _render_svg(name, getattr(analysis, name)(ax=_create_axes(_FIGURE_SIZE)))
    return {
        "charts": charts,
        "effects": effects,
        "shapes": shapes,
        "round_plots": round_plots,
        "term_panels": term_panels,
    }


def _select_term_names(analysis: PlotMethods) -> list[str]:
    """Return the names of the most important main effects and pairs, together in order of importance."""
    remaining, names = {1: _MAX_MAIN_EFFECTS, 2: _MAX_PAIRS}, []
    for term in analysis.terms:
        if term.importance and remaining[len(term.columns)]:
            remaining[len(term.columns)] -= 1
            names.append(term.name)
    return names


def _render_confusion_matrices(analysis: PlotMethods) -> dict[str, Markup]:
    """Render the matrix of ``predict``, and for two classes also that of the threshold of the best F1."""
    thresholds: dict[str, float | None] = {"plot_confusion_matrix": None}
    if analysis.positive_class is not None and analysis.default_curve.is_defined:
        thresholds["best_confusion_matrix"] = analysis.default_curve.find_best_threshold()
    size = get_matrix_size(analysis)
    return {
        name: _render_svg(name, analysis.plot_confusion_matrix(threshold, _create_axes(size)))
        for name, threshold in thresholds.items()
    }


def _render_panels(
    name: str, plot: Callable[..., Any], count: int, size: tuple[float, float] = _PANEL_SIZE
) -> list[Markup]:
    """Render each panel of ``plot`` as a separate figure, so that a narrow screen can stack them."""
    panels = plot(ax=[_create_axes(size) for _ in range(count)])
    return [_render_svg(f"{name} {index}", axes) for index, axes in enumerate(panels)]


def _create_axes(size: tuple[float, float]) -> Axes:
    return Figure(figsize=size, dpi=150, layout="constrained").add_subplot()


def _render_svg(name: str, axes: Axes) -> Markup:
    """Return the figure of ``axes`` as an inline SVG element. Matplotlib escapes the text in it."""
    figure, stream = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    style.enlarge_for_legends([axes])
    # The salt makes the element ids deterministic, and distinct between figures.
    with matplotlib.rc_context({"svg.hashsalt": name}):
        figure.savefig(stream, format="svg", metadata=_NO_METADATA)
    document = stream.getvalue()
    start_tag, body = document[document.index("<svg") :].split(">", 1)
    view_box = re.findall(r'viewBox="[^"]*"', start_tag)[0]
    body = re.sub(r'<g id="[^"]*"', "<g", body)  # group ids are never referenced, and repeat between figures
    return Markup(f"<svg {view_box}>{body}")
