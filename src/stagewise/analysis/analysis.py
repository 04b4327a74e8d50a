"""`analyze`, and the `Analysis` that it returns."""

import os
from typing import Any

from stagewise.analysis.plots.methods import PlotMethods


def analyze(
    model: Any,
    X: Any,
    y: Any,
    X_test: Any = None,
    y_test: Any = None,
    *,
    sample_weight: Any = None,
    sample_weight_test: Any = None,
    offset: Any = None,
    offset_test: Any = None,
) -> Analysis:
    """Compute a fitted model's diagnostics: test metrics, feature effects, bounds, margins and plots.

    Parameters
    ----------
    model : fitted stagewise estimator
    X, y
        The rows to replay the rounds on, usually the training rows.
    X_test, y_test : optional
        Held-out rows.
    sample_weight : array of shape (n_rows,), optional
        As given to ``fit``. The model's ``class_weight`` is applied too, to the per-round metrics of both
        sets of rows.
    sample_weight_test : array of shape (n_test_rows,), optional
        The weights of the held-out rows.
    offset, offset_test : optional
        The offsets of X and of X_test, as given to ``predict``. A model that was fitted with one needs them.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from stagewise import AdaBoostClassifier, analyze
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> analysis = analyze(AdaBoostClassifier(n_estimators=20).fit(X, y), X, y)
    >>> bool((analysis.rounds["train_error"] <= analysis.rounds["z_product"]).all())
    True
    >>> "plot_margins" in analysis.pictures()
    True
    >>> page = analysis.to_html()
    """
    return Analysis(
        model,
        X,
        y,
        X_test,
        y_test,
        sample_weight=sample_weight,
        sample_weight_test=sample_weight_test,
        offset=offset,
        offset_test=offset_test,
    )


class Analysis(PlotMethods):
    """A model's metrics, feature effects, bounds and plots. A notebook displays it as the HTML report.

    Each ``plot_`` method draws on ``ax``, or on a new pyplot figure, and returns the Axes. A plot that does
    not apply to the model raises ValueError; `pictures` lists those that do.
    """

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the report as one self-contained HTML page, and write it to ``path`` if that is given."""
        from stagewise.analysis import report  # deferred, since it imports Matplotlib

        return report.render_report(self, path)

    def _repr_html_(self) -> str:
        from stagewise.analysis import report

        return report.render_iframe(self)
