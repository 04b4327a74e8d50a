"""An additive model's term tables as built-in values and arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stagewise.data.derived import CategoryStatistic
from stagewise.data.schema import Schema
from stagewise.model.additive import Axis, TermTable
from stagewise.model.serialization.container import require_valid


def serialize_term_tables(tables: Sequence[TermTable]) -> list[dict[str, Any]]:
    """Return one dict of fields for each of `tables`."""
    return [table._asdict() | {"axes": [axis._asdict() for axis in table.axes]} for table in tables]


def deserialize_term_tables(saved: Sequence[Any]) -> list[TermTable]:
    """Invert `serialize_term_tables`."""
    return [TermTable(**entry | {"axes": tuple(Axis(**axis) for axis in entry["axes"])}) for entry in saved]


def check_term_tables(model: Any) -> None:
    """Raise `ModelFileError` unless the term tables of `model` match its schema and its ensemble's shape."""
    baseline = model.ensemble_.baseline
    require_valid(len(model.term_tables_) == len(model.ensemble_), "terms must have one table for each round")
    require_valid(model.intercept_spread_.shape == baseline.shape, "intercept_spread has a wrong shape")
    for table in model.term_tables_:
        require_valid(len(table.axes) in (1, 2), "a term must have one or two axes")
        shape = tuple(axis.n_cells for axis in table.axes)
        require_valid(
            table.values.shape == table.spreads.shape == (*shape, len(baseline))
            and table.row_counts.shape == table.weights.shape == shape,
            "the arrays of a term do not match its axes",
        )
        require_valid([np.isfinite(array).all() for array in table[1:]], "a term contains NaN or infinity")
        for axis in table.axes:
            require_valid(_is_valid_axis(axis, model.schema_), "the axis of a term does not match its column")


def _is_valid_axis(axis: Axis, schema: Schema) -> bool:
    if type(axis.feature) is not int or not 0 <= axis.feature < schema.n_encoded_features:
        return False
    if axis.feature in schema.categories:
        return axis.edges is None and axis.n_cells > schema.count_codes(axis.feature)
    derived = schema.get_derived_columns().get(axis.feature)
    return (
        isinstance(derived, CategoryStatistic | None)
        and axis.edges is not None
        and axis.edges.shape == (axis.n_cells - 2,)
        and bool((np.diff(axis.edges) > 0).all())
    )
