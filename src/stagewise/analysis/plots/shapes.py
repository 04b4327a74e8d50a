"""The shape functions of an additive model, whose weak learners read one column of X each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from stagewise.analysis.dependence import find_spellings, get_category_name
from stagewise.analysis.diagnostics import Diagnostics
from stagewise.analysis.plots import style
from stagewise.analysis.plots.ticks import draw_rug, prepare_value_axis
from stagewise.data.categories import UNSEEN_CODE
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.matrix import get_column_values
from stagewise.data.schema import Schema
from stagewise.model.ensemble import Ensemble
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import Term
from stagewise.model.tree import FittedTree
from stagewise.runtime.span import Floats

_MAX_CATEGORIES = 10
_MAX_CLASSES = len(style.PALETTE)


class _ShapeFunction:
    """The sum of the ``terms`` that read the column ``source`` of X, centred over the analysed rows.

    Attributes
    ----------
    values : array of shape (n_rows,)
        The rows' values or full category codes.
    row_effects : array of shape (n_rows, n_scores)
        The function at each row.
    """

    def __init__(self, diagnostics: Diagnostics, source: int, terms: list[Term]) -> None:
        model = diagnostics.model
        self.values = get_column_values(diagnostics.source_matrix, source)
        self._scale = model.get_decision_transform(len(model)).scale if diagnostics.is_classifier else 1.0
        self._schema, columns = _select_column(model.schema_, source)
        self._terms = [replace(term, member=_remap_features(term.member, columns)) for term in terms]
        self._ensemble = Ensemble(np.zeros_like(model.ensemble_.baseline), [self._terms])
        encoded = [get_column_values(diagnostics.inputs.matrix, j) for j in columns]
        scores = self._compute_scores(np.column_stack(encoded))
        self._mean = scores.mean(axis=0)
        self.row_effects = self._scale * (scores - self._mean)

    def __call__(self, x: NDArray[Any], spellings: Sequence[str] = ()) -> Floats:
        """Evaluate the function at the values ``x``, or at the category codes ``x`` with those ``spellings``.

        The shape is (len(x), n_scores).
        """
        matrix, table = np.array(x, np.float64).reshape(-1, 1), np.array(spellings, object).reshape(-1, 1)
        return self._scale * (self._compute_scores(self._schema.append_derived(matrix, table)) - self._mean)

    def _compute_scores(self, matrix: Any) -> Floats:
        if not self._terms:
            return np.zeros((len(matrix), len(self._ensemble.baseline)))
        return self._ensemble.compute_scores(FeatureMatrix(matrix, matrix))

    def find_breakpoints(self, low: float, high: float) -> Floats:
        """Return the points between which the function is linear: the ends, and both sides of thresholds.

        A derived feature, such as the weekday, can change anywhere, so with one every row's value is added.
        """
        trees = [term.member.nodes for term in self._terms if isinstance(term.member, FittedTree)]
        thresholds = np.concatenate([[], *(nodes["threshold"][nodes["feature"] == 0] for nodes in trees)])
        thresholds = thresholds[(thresholds >= low) & (thresholds < high)]
        row_values = self.values[~np.isnan(self.values)] if self._schema.derived else ()
        return np.unique(np.r_[low, thresholds, np.nextafter(thresholds, np.inf), row_values, high])


def _select_column(schema: Schema, source: int) -> tuple[Schema, list[int]]:
    """Return the schema of the column ``source`` alone, and the indices of its columns in ``schema``.

    It keeps the derived features that read no other column.
    """
    features = {j: item for j, item in schema.get_derived_columns().items() if item.sources == (source,)}
    column_schema = Schema(
        1,
        categories={0: schema.categories[source]} if source in schema.categories else {},
        derived=tuple(replace(feature, source=0) for feature in dict.fromkeys(features.values())),
        free_text=(0,) if source in schema.free_text else (),
    )
    return column_schema, [source, *features]


def _remap_features(learner: Any, columns: list[int]) -> Any:
    """Return a copy of ``learner`` for a matrix of only the ``columns``, which are in increasing order."""
    if isinstance(learner, LinearTerm):
        return replace(learner, feature=columns.index(learner.feature))
    nodes = learner.nodes.copy()
    nodes["feature"] = np.where(nodes["feature"] < 0, -1, np.searchsorted(columns, nodes["feature"]))
    return replace(learner, nodes=nodes)


def plot_shapes(
    diagnostics: Diagnostics, terms_by_feature: dict[int, list[Term]], features: Sequence[int], ax: Any
) -> list[Axes]:
    """Plot one panel for each of ``features``, all with the same y-axis limits."""
    model = diagnostics.model
    score_count, column_count = len(model.ensemble_.baseline), style.compute_grid_shape(len(features))[1]
    shapes = [_ShapeFunction(diagnostics, j, terms_by_feature.get(j, [])) for j in features]
    outputs = _select_classes(shapes) if score_count > _MAX_CLASSES else np.arange(score_count)
    panels = style.prepare_panels(ax, len(features), (6.4, 4.0) if len(features) == 1 else (3.3, 2.7))
    for panel, j, shape in zip(panels, features, shapes, strict=True):
        xlabel = style.shorten_text(diagnostics.feature_names[j], 28)
        panel.axhline(0, color="#CCCCCC", linewidth=0.8, zorder=0)
        if j in model.schema_.categories:
            xlabel += _draw_categorical_shape(panel, shape, outputs, model.schema_.categories[j])
        else:
            _draw_numeric_shape(panel, shape, outputs, model.schema_.get_type(j).kind)
        panel.margins(y=0.1)
        panel.set_xlabel(xlabel, **style.get_literal_properties(xlabel))
    limits, ylabel = np.array([panel.get_ylim() for panel in panels]), _get_score_label(diagnostics)
    for panel in panels:
        panel.set_ylim(limits[:, 0].min(), limits[:, 1].max())
        panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for panel in panels[::column_count]:
        panel.set_ylabel(ylabel, **style.get_literal_properties(ylabel))
    if score_count > 1:
        handles = [Line2D([], [], ms=4, **style.get_class_style(i)) for i in range(len(outputs))]
        title = "Class" if len(outputs) == score_count else f"{len(outputs)} of {score_count} classes"
        style.add_legend(panels[-1], handles, model.classes_[outputs], title=title)
        if ax is None:
            style.enlarge_for_legends(panels)
    return panels


def _get_score_label(diagnostics: Diagnostics) -> str:
    model = diagnostics.model
    if not diagnostics.is_classifier:
        return (
            "Effect on log prediction"
            if model.get_prediction_transform().link == "exp"
            else "Effect on prediction"
        )
    if len(model.ensemble_.baseline) > 1:
        return "Effect on class score"
    return f"Score towards “{style.shorten_text(model.classes_[-1], 14)}”"


def _select_classes(shapes: list[_ShapeFunction]) -> NDArray[Any]:
    """Return the indices of the `_MAX_CLASSES` classes whose ``shapes`` have the highest total variance."""
    variances = [shape.row_effects.var(axis=0) for shape in shapes]
    return np.sort(np.argsort(-np.sum(variances, axis=0), kind="stable")[:_MAX_CLASSES])


def _draw_numeric_shape(ax: Axes, shape: _ShapeFunction, outputs: NDArray[Any], kind: str) -> None:
    """Draw a curve for each score index in ``outputs``, and a marker for missing values if there are any."""
    values = shape.values[~np.isnan(shape.values)]
    has_missing = len(values) < len(shape.values)
    missing_x = prepare_value_axis(ax, values, kind, has_missing)
    if len(values):
        x = shape.find_breakpoints(values.min(), values.max())
        for color, y in zip(style.PALETTE, shape(x).T[outputs], strict=False):
            style.draw_curve(ax, x, y, color=color, marker="o" if len(x) == 1 else "")
        draw_rug(ax, values)
    if has_missing:
        _draw_markers(ax, np.array([missing_x]), shape(np.array([np.nan])).T[outputs], 0)


def _draw_categorical_shape(
    ax: Axes, shape: _ShapeFunction, outputs: NDArray[Any], codes: dict[str, int]
) -> str:
    """Draw the most frequent categories. Return a suffix for the axis label if some are omitted, or ""."""
    known_codes = np.unique(np.fromiter(codes.values(), np.intp))
    counts = np.bincount(
        shape.values[shape.values < UNSEEN_CODE].astype(np.intp), minlength=known_codes.max(initial=0) + 1
    )
    top = np.sort(known_codes[np.argsort(-counts[known_codes], kind="stable")[:_MAX_CATEGORIES]])
    spellings = find_spellings(codes, top)
    labels = [style.shorten_text(get_category_name(group), 14) for group in spellings]
    effects = [shape(top, [group[-1] for group in spellings])] if len(top) else []
    for label, rows in ("(other)", shape.values == UNSEEN_CODE), ("missing", np.isnan(shape.values)):
        if rows.any():
            labels.append(label)
            effects.append(shape.row_effects[rows].mean(axis=0))
    positions = np.arange(len(labels))
    _draw_markers(ax, positions, np.vstack(effects).T[outputs], 0.6 / len(outputs))
    properties = style.get_literal_properties(*labels)
    if len(labels) * max(map(style.measure_width, labels)) > 28:
        properties.update(rotation=45, ha="right", rotation_mode="anchor")
    ax.set_xticks(positions, labels, **properties)
    ax.set_xlim(-0.6, len(labels) - 0.4)
    return f"\n({len(top)} most frequent of {len(known_codes):,})" if len(top) < len(known_codes) else ""


def _draw_markers(ax: Axes, positions: NDArray[Any], values: NDArray[Any], spacing: float) -> None:
    """Draw ``values``, shape (n_classes, n_positions). A ``spacing`` offsets classes and adds stems."""
    for i, y in enumerate(values):
        x = positions + spacing * (i - (len(values) - 1) / 2)
        if spacing:
            ax.vlines(x, 0, y, color=style.PALETTE[i], linewidth=1)
        ax.plot(x, y, linestyle="", ms=5, **style.get_class_style(i))
