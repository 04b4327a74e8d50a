"""The ``plot_`` methods of an analysis: which plots apply to a model, and the checks of their arguments."""

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from stagewise.analysis.dependence import DependenceEstimator, PartialDependence
from stagewise.analysis.diagnostics import validate_integer
from stagewise.analysis.performance import Performance
from stagewise.analysis.terms import NamedTerm, list_terms
from stagewise.data.matrix import get_column_values
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import Term
from stagewise.model.tree import FittedTree
from stagewise.validation import integer_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class PlotMethods(Performance):
    """`Performance` with a method for each plot."""

    def pictures(self) -> list[str]:
        """Return the names of the ``plot_`` methods that apply to the model."""
        return [name for name, reason in self._unsupported_reasons.items() if not reason]

    def plot_confusion_matrix(self, threshold: float | None = None, ax: "Axes | None" = None) -> "Axes":
        """Plot `compute_confusion_matrix` for up to 30 classes, shaded by the fraction of each true class."""
        return self._load_plot("plot_confusion_matrix", "classification")(self, threshold, ax)

    def plot_roc(self, label: Any = None, ax: "Axes | None" = None) -> "Axes":
        """Plot the ROC curve of ``label``. The default is `positive_class`, or else every class."""
        return self._load_plot("plot_roc", "classification")(self, self._find_curve_index(label), ax)

    def plot_precision_recall(self, label: Any = None, ax: "Axes | None" = None) -> "Axes":
        """Plot the precision-recall curve of ``label``, with the default of `plot_roc`."""
        plot = self._load_plot("plot_precision_recall", "classification")
        return plot(self, self._find_curve_index(label), ax)

    def plot_predictions(self, ax: "Axes | None" = None) -> "Axes":
        """Plot a regressor's target against its prediction, on the test rows if there are any."""
        return self._load_plot("plot_predictions", "residuals")(self, ax)

    def plot_residuals(self, ax: "Axes | None" = None) -> "Axes":
        """Plot a regressor's residual against its prediction, on the test rows if there are any."""
        return self._load_plot("plot_residuals", "residuals")(self, ax)

    def plot_residual_distribution(self, ax: "Axes | None" = None) -> "Axes":
        """Plot a histogram of a regressor's residuals, on the test rows if there are any."""
        return self._load_plot("plot_residual_distribution", "residuals")(self, ax)

    def plot_effects(self, features: Any = None, ax: Any = None) -> Any:
        """Plot `compute_partial_dependence` for each of ``features`` (names or indices), for any model.

        ``ax`` holds one Axes per feature. The default is the most important features: six, or as many as
        ``ax`` holds.
        """
        plot = self._load_plot("plot_effects", "effects")
        if features is None:
            features = self.select_effect_features(6 if ax is None else np.size(ax))
        effects = [self.compute_partial_dependence(feature) for feature in _as_list("features", features)]
        return _pack_axes(plot(self, effects, self._dependence.mean_output, ax), ax)

    def compute_partial_dependence(self, feature: int | str) -> PartialDependence:
        """Return the mean probabilities or prediction on a sample of X, with ``feature`` set to each value.

        ``feature`` is a column's name or index, or the name of a calendar part that the model derives. The
        result has the fields name, kind, values, average and missing.
        """
        if isinstance(feature, str) and feature in self._dependence.calendar_parts:
            return self._dependence.compute_dependence(feature)
        return self._dependence.compute_dependence(self._find_feature_index(feature))

    def select_effect_features(self, n: int = 6) -> list[int | str]:
        """Return up to ``n`` of the most important columns, by index, and calendar parts, by name."""
        return self._dependence.leading_features[: validate_integer("n", n, 1)]

    def plot_terms(self, terms: Any = None, ax: Any = None) -> Any:
        """For GAMBoost, plot each of ``terms``: a main effect as a curve or points, and a pair as a heat map.

        ``terms`` are keys of ``get_term_tables()``, or indices of columns for their main effects. ``ax``
        holds one Axes per term. The default is the most important terms: six, or as many as ``ax`` holds.
        """
        plot = self._load_plot("plot_terms", "terms")
        if terms is None:
            selected = [term for term in self.terms if term.importance][: 6 if ax is None else np.size(ax)]
        else:
            selected = [self._find_term(key) for key in _as_list("terms", terms)]
        return _pack_axes(plot(self, selected, ax), ax)

    @cached_property
    def terms(self) -> list[NamedTerm]:
        """The terms of a GAMBoost model, the most important first. Any other model has none.

        :meta private:
        """
        return list_terms(self.model) if self.has_terms else []

    def _find_term(self, key: Any) -> NamedTerm:
        is_index = integer_range(0).accepts(key)
        for term in self.terms:
            if [column.source for column in term.columns] == [key] if is_index else term.name == key:
                return term
        raise ValueError(
            f"Each of terms must be the name of a term, such as {self.terms[0].name!r}, or the index of a "
            f"column. Got {key!r}."
        )

    def plot_errors(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the training and test error by round, with the two training-error bounds if they apply."""
        return self._load_plot("plot_errors", "charts")(self, ax)

    def plot_margins(self, rounds: int | Sequence[int] | None = None, ax: "Axes | None" = None) -> "Axes":
        """Plot the cumulative distribution of the margins after each of ``rounds``.

        The default is an early, an intermediate and the last round.
        """
        plot, last = self._load_plot("plot_margins", "charts"), len(self.model)
        if rounds is None:
            rounds = np.geomspace(min(5, max(last // 4, 1)), last, 3).round().astype(int).tolist()
        round_counts = {validate_integer("Each of rounds", k, 1, last) for k in _as_list("rounds", rounds)}
        return plot(self, sorted(round_counts), ax)

    def plot_edges(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each round's edge over chance, and its vote alpha."""
        return self._load_plot("plot_edges", "charts")(self, ax)

    def plot_reliability(self, ax: "Axes | None" = None) -> "Axes":
        """Plot observed frequency against predicted probability, on the test rows if there are any."""
        return self._load_plot("plot_reliability", "charts")(self, ax)

    def plot_importances(self, n: int = 15, ax: "Axes | None" = None) -> "Axes":
        """Plot the importances of the ``n`` most important features."""
        return self._load_plot("plot_importances", "charts")(self, validate_integer("n", n, 1), ax)

    def plot_losses(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the 0-1, exponential, logistic, squared and hinge losses against the margin m = yF.

        F is half the log-odds, so the logistic loss is log2(1 + exp(-2m)).
        """
        return self._load_plot("plot_losses", "charts")(ax)

    def plot_round(self, k: int, ax: Any = None) -> Any:
        """For one or two features, plot round ``k``'s weak learner and the ensemble of ``k`` rounds.

        A marker's area is proportional to the row's weight before that round, if the algorithm has weights.
        ``ax`` is a pair of Axes, or one Axes for the ensemble alone.
        """
        plot = self._load_plot("plot_round", "surfaces")
        return _pack_axes(plot(self, validate_integer("k", k, 1, len(self.model)), ax), ax)

    def plot_shapes(self, features: Any = None, ax: Any = None) -> Any:
        """For stumps or linear learners, plot the shape function of each of ``features`` (names or indices).

        Each function has mean zero over the rows. A row's values of all the functions sum to its
        ``decision_function`` (or prediction, before any link) minus the mean of that. ``ax`` holds one Axes
        per feature. The default is the most important features: six, or as many as ``ax`` holds. A column's
        function includes the features that are derived from it.
        """
        plot = self._load_plot("plot_shapes", "shapes")
        if features is None:
            features = self.shape_features(6 if ax is None else np.size(ax))
        indices = [self._find_feature_index(feature) for feature in _as_list("features", features)]
        return _pack_axes(plot(self, self._terms_by_feature, indices, ax), ax)

    def shape_features(self, n: int = 6) -> list[int]:
        """Return the indices of up to ``n`` features that have a shape function, the most important first."""
        features, importances = sorted(self._terms_by_feature or ()), self.importances
        if importances is not None:
            features.sort(key=lambda j: -importances[j])
        return features[: validate_integer("n", n, 1)]

    def _find_curve_index(self, label: Any) -> int | None:
        label = self.positive_class if label is None else label
        return None if label is None else self.find_class_index(label)

    @cached_property
    def _dependence(self) -> DependenceEstimator:
        if (dimension_count := self.source_matrix.ndim) != 2:
            raise ValueError(f"Partial dependence needs X of two dimensions, but it has {dimension_count}.")
        return DependenceEstimator(self)

    def _load_plot(self, name: str, module: str) -> Any:
        """Import ``module`` and return its function ``name``. Raise ValueError if the plot does not apply."""
        if reason := self._unsupported_reasons[name]:
            raise ValueError(f"{name} does not apply: {reason}. pictures() lists the plots that do.")
        return getattr(import_module(f"stagewise.analysis.plots.{module}"), name)

    @cached_property
    def _terms_by_feature(self) -> dict[int, list[Term]] | None:
        """The terms by the one column of X that each reads, or None unless the model is a sum of those."""
        if self.model.ensemble_.median:
            return None
        groups: dict[int, list[Term]] = {}
        sources = {j: feature.sources for j, feature in self.model.schema_.get_derived_columns().items()}
        for term in self.model.ensemble_.terms:
            if isinstance(term.member, LinearTerm):
                features = {term.member.feature}
            elif isinstance(term.member, FittedTree):
                features = set(term.member.nodes["feature"].tolist()) - {-1}
            else:
                return None
            features = {source for j in features for source in sources.get(j, (j,))}
            if len(features) > 1:
                return None
            for feature in features:
                groups.setdefault(int(feature), []).append(term)
        return groups

    @cached_property
    def _unsupported_reasons(self) -> dict[str, str]:
        """For each ``plot_`` method, the reason why it does not apply, or "" if it does."""
        regressor = "" if self.is_classifier else "the model is a regressor"
        has_edges = "edge" in self.rounds or "alpha" in self.rounds
        has_importances = self.importances is not None and self.importances.any()
        classifier = "the model is a classifier" if self.is_classifier else ""
        curves = regressor or self._check_curve_plots()
        rounds = "a GAMBoost model has terms instead of rounds" if self.has_terms else ""
        return {
            "plot_confusion_matrix": regressor,
            "plot_roc": curves,
            "plot_precision_recall": curves,
            "plot_predictions": classifier,
            "plot_residuals": classifier,
            "plot_residual_distribution": classifier,
            "plot_effects": self._check_effects_plot(),
            "plot_terms": self._check_terms_plot(),
            "plot_errors": rounds,
            "plot_margins": "" if self.has_margins else regressor or "the model has no normalised margins",
            "plot_edges": "" if has_edges else "the model's rounds have no edge or vote",
            "plot_reliability": regressor or self._check_reliability_plot(),
            "plot_importances": "" if has_importances else "the weak learners report no importances",
            "plot_losses": regressor,
            "plot_round": rounds or self._check_round_plot(),
            "plot_shapes": self._check_shapes_plot(),
        }

    def _check_curve_plots(self) -> str:
        has_curve = np.ptp(self.predictions.y, axis=0).any()
        return "" if has_curve else "every evaluated row has the same label"

    def _check_effects_plot(self) -> str:
        if self.source_matrix.ndim != 2:
            return "X has more than two dimensions"
        has_effects = (
            self._dependence.leading_features if self.importances is None else self.importances.any()
        )
        return "" if has_effects else "no feature changes the prediction"

    def _check_terms_plot(self) -> str:
        if not self.has_terms:
            return "it needs a GAMBoost model"
        return "" if self.terms[0].importance else "no term changes the prediction"

    def _check_reliability_plot(self) -> str:
        try:
            self.reliability()
        except ValueError as error:
            return str(error).rstrip(".")
        return ""

    def _check_round_plot(self) -> str:
        matrix = self.source_matrix
        if matrix.shape[1:] not in ((1,), (2,)):
            return f"it needs one or two features, and the model has {np.prod(matrix.shape[1:])}"
        if self.offsets is not None:
            return "the predictions also depend on an offset"
        if self.model.schema_.categories:
            return "it needs numeric features, and the model has a categorical one"
        if self.is_multilabel:
            return "it needs one label per row, and the model is multilabel"
        if np.isnan([get_column_values(matrix, j) for j in range(matrix.shape[1])]).any(axis=0).all():
            return "every row has a missing value"
        return ""

    def _check_shapes_plot(self) -> str:
        if self.model.ensemble_.median:
            return "the model is a median of its weak learners, not a sum of one function per feature"
        if self._terms_by_feature is None:
            return "it needs built-in weak learners that read one column of X each, such as Tree(max_depth=1)"
        return "" if self._terms_by_feature else "no weak learner reads any feature"

    def _find_feature_index(self, feature: Any) -> int:
        if isinstance(feature, str) and feature in self.feature_names:
            return self.feature_names.index(feature)
        if integer_range(0, last := len(self.feature_names) - 1).accepts(feature):
            return int(feature)
        raise ValueError(f"A feature must be a column name or an index from 0 to {last}. Got {feature!r}.")


def _as_list(name: str, values: Any) -> list[Any]:
    """Return the scalar or iterable argument ``name`` as a non-empty list."""
    items = [values] if np.isscalar(values) else list(values)
    if not items:
        raise ValueError(f"{name} is empty. Pass at least one value, or None for the default.")
    return items


def _pack_axes(axes: "list[Axes]", ax: Any) -> Any:
    """Return the argument ``ax`` if it is a single Axes, and otherwise ``axes`` as an array."""
    return ax if ax is not None and np.ndim(ax) == 0 else np.array(axes, dtype=object)
