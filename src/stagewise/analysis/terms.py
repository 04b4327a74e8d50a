"""The terms of a GAMBoost model, with the names, labels and importances that their plots need."""

from typing import Any, NamedTuple

import numpy as np

from stagewise.data.matrix import Matrix, get_column_values
from stagewise.gam.tables import describe_axis, list_term_columns
from stagewise.model.additive import TermTable
from stagewise.runtime.span import Floats

_MIN_IMPORTANCE = 1e-20  # a smaller one is rounding error


class TermColumn(NamedTuple):
    """One column of a term.

    Attributes
    ----------
    name : str
    source : int
        The column's index in X.
    kind : str
        "number", "date", "time", "duration" or "category".
    edges : array or None
        The thresholds between the intervals. If a categorical column has any, its cells group its categories.
    categories : list of lists of str
        For a categorical column, the categories in each cell.
    missing_cell : int
        The cell of missing values and unseen categories.
    """

    name: str
    source: int
    kind: str
    edges: Any
    categories: list[list[str]]
    missing_cell: int


class NamedTerm(NamedTuple):
    """A term. Its ``importance`` is its fraction of the sum of all the terms' variances."""

    name: str
    importance: float
    table: TermTable
    columns: list[TermColumn]


def has_term_tables(model: Any) -> bool:
    """Return whether ``model`` is a fitted GAMBoost model, each of whose rounds is one whole term."""
    return hasattr(model, "term_tables_")


def list_terms(model: Any) -> list[NamedTerm]:
    """Return the terms of ``model`` under the names of ``get_term_tables``, the most important first."""
    tables, schema, classes = model.term_tables_, model.schema_, getattr(model, "classes_", None)
    _, *names = list_term_columns(tables, model.ensemble_.baseline, model.intercept_spread_, schema, classes)
    total_variance, terms = sum(table.variance for table in tables) or 1.0, []
    for name, table, sources in zip(names, tables, model.term_features_, strict=True):
        columns = []
        for axis, source in zip(table.axes, sources, strict=True):
            column_name, cells = describe_axis(axis, schema)
            kind = "category" if "categories" in cells else schema.get_type(source).kind
            categories, missing_cell = cells.get("categories", []), cells["missing"].index(True)
            columns.append(TermColumn(column_name, source, kind, axis.edges, categories, missing_cell))
        importance = table.variance / total_variance
        terms.append(NamedTerm(name, importance * (importance > _MIN_IMPORTANCE), table, columns))
    return sorted(terms, key=lambda term: -term.importance)


def matches_row_counts(model: Any, matrix: Matrix, weights: Floats) -> bool:
    """Return whether the rows of ``matrix`` with positive ``weights`` have every main effect's row counts."""
    for table in model.term_tables_:
        if len(table.axes) == 1:
            (axis,) = table.axes
            values = get_column_values(matrix, axis.feature)[weights > 0, None]
            cells = axis._replace(feature=0).assign_cells(values)
            if not np.array_equal(np.bincount(cells, minlength=axis.n_cells), table.row_counts):
                return False
    return True
