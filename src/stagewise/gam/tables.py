"""An additive model's terms as labelled columns, for display and export."""

from collections.abc import Sequence
from itertools import chain, count, pairwise
from typing import Any

import numpy as np

from stagewise.data.schema import Schema
from stagewise.model.additive import Axis, TermTable
from stagewise.runtime.span import Floats

INTERCEPT_NAME = "(intercept)"
_MAX_LABEL_CATEGORIES = 5

type Columns = dict[str, Any]


def list_term_columns(
    tables: Sequence[TermTable], intercept: Floats, intercept_spread: Floats, schema: Schema, classes: Any
) -> dict[str, Columns]:
    """Return the columns that ``get_term_tables`` describes, by the term's name."""
    suffixes = [""] if len(intercept) == 1 else [f"_{label}" for label in classes.tolist()]

    def list_values(values: Floats, row_counts: Any, spreads: Floats) -> Columns:
        contributions = {
            f"contribution{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)
        }
        deviations = {f"spread{suffix}": column for suffix, column in zip(suffixes, spreads.T, strict=True)}
        return contributions | {"rows": row_counts} | deviations

    n_rows = [int(tables[0].row_counts.sum())]
    result = {
        INTERCEPT_NAME: {
            "label": ["all rows"],
            **list_values(intercept[None], n_rows, intercept_spread[None]),
        }
    }
    for table in tables:
        names, descriptions = zip(*(describe_axis(axis, schema) for axis in table.axes), strict=True)
        # The cells with a label, which excludes codes without a category.
        cells = np.meshgrid(
            *(np.flatnonzero(description["label"]) for description in descriptions), indexing="ij"
        )
        cells = tuple(indices.ravel() for indices in cells)
        columns: Columns = {}
        for position, (description, indices) in enumerate(zip(descriptions, cells, strict=True), 1):
            suffix = f"_{position}" if len(names) > 1 else ""
            columns |= {
                key + suffix: [column[index] for index in indices] for key, column in description.items()
            }
        base_name = " \N{MULTIPLICATION SIGN} ".join(names)
        # For many classes, a high-cardinality column has several terms.
        name = next(
            name
            for name in chain([base_name], (f"{base_name} ({n})" for n in count(2)))
            if name not in result
        )
        result[name] = columns | list_values(
            table.values[cells], table.row_counts[cells], table.spreads[cells]
        )
    return result


def describe_axis(axis: Axis, schema: Schema) -> tuple[str, Columns]:
    """Return the name of an axis's column, and the description of each cell. An unused cell has no label."""
    statistic: Any = schema.get_derived_columns().get(axis.feature)
    source = statistic.source if statistic else axis.feature
    name = schema.get_column_names()[source]
    if source not in schema.categories:
        edges: Any = axis.edges
        texts = [_format_edge(edge, schema.get_type(source).kind) for edge in edges.tolist()]
        middle = [f"over {lower}, up to {upper}" for lower, upper in pairwise(texts)]
        labels = [f"up to {texts[0]}", *middle, f"over {texts[-1]}"] if texts else ["any value"]
        return name, {
            "label": [*labels, "missing"],
            "lower": [-np.inf, *edges.tolist(), None],
            "upper": [*edges.tolist(), np.inf, None],
            "missing": [False] * len(labels) + [True],
        }
    cells_by_code: Any = np.arange(axis.n_cells)
    if statistic:
        cells_by_code = np.searchsorted(axis.edges, statistic.values.astype(np.float32).astype(np.float64))  # type: ignore[arg-type]
    members: list[list[str]] = [[] for _ in range(axis.n_cells)]
    for category, code in schema.categories[source].items():
        members[cells_by_code[code]].append(category)
    is_missing = (np.arange(axis.n_cells) == cells_by_code[-1]).tolist()
    labels = list(map(_format_categories, members, is_missing, strict=True))
    return name, {"label": labels, "categories": members, "missing": is_missing}


def _format_edge(edge: float, kind: str) -> str:
    if kind == "date" and abs(edge) < 2.5e11:
        return str(np.datetime64(int(np.floor(edge)), "s")).replace("T", " ")
    return np.format_float_positional(edge, trim="-") if 1e-5 < abs(edge) < 1e15 or not edge else repr(edge)


def _format_categories(categories: list[str], is_missing: bool) -> str:
    texts = categories[:_MAX_LABEL_CATEGORIES]
    if len(categories) > len(texts):
        texts.append(f"{len(categories) - len(texts):,} more")
    return ", ".join(texts + ["missing or unseen"] * is_missing)
