"""Conversion of the parameters ``monotonic_cst`` and ``interaction_cst`` to column indices."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from stagewise.boosting.problem import InteractionConstraints
from stagewise.data.schema import Schema
from stagewise.runtime.span import Ints
from stagewise.validation import integer_range

INTERACTION_ORDERS = {"no_interactions": 1, "pairwise": 2}


def parse_monotonic_constraints(constraints: Any, schema: Schema, n_classes: int) -> Ints | None:
    """Return ``monotonic_cst`` as 1, -1 or 0 for each feature, or None if no feature is constrained."""
    if constraints is None:
        return None
    if isinstance(constraints, Mapping):
        if unknown := [name for name in constraints if name not in (schema.names or ())]:
            raise ValueError(f"monotonic_cst names {unknown[0]!r}, but X has no column of that name.")
        constraints = [constraints.get(name, 0) for name in schema.names or range(schema.n_features)]
    directions = np.asarray(constraints)
    if directions.shape != (schema.n_features,) or not np.isin(directions, (-1, 0, 1)).all():
        raise ValueError(
            f"monotonic_cst must hold 1, -1 or 0 for each of the {schema.n_features} features. "
            f"Got {constraints!r}."
        )
    if not directions.any():
        return None
    if n_classes > 2:
        raise ValueError(f"monotonic_cst needs regression or two classes, but y has {n_classes} classes.")
    if (unordered := np.flatnonzero(schema.is_categorical & (directions != 0))).size:
        raise ValueError(
            f"{schema.describe_column(int(unordered[0]))} holds categories, which "
            "have no order for monotonic_cst."
        )
    return directions.astype(np.int64)


def is_list(value: Any) -> bool:
    """Return whether ``value`` is a collection of items, as opposed to text or a mapping."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def parse_interaction_constraints(constraints: Any, schema: Schema) -> InteractionConstraints | None:
    """Return ``interaction_cst`` with groups of column indices. The unlisted columns form one more group."""
    if constraints is None:
        return None
    if isinstance(constraints, str):
        return InteractionConstraints(max_order=INTERACTION_ORDERS[constraints])
    indices = {name: index for index, name in enumerate(schema.names or ())}

    def get_index(feature: Any) -> int:
        if isinstance(feature, str) and feature in indices:
            return indices[feature]
        if integer_range(0, schema.n_features - 1).accepts(feature):
            return int(feature)
        raise ValueError(
            f"interaction_cst holds {feature!r}, which is neither a column name of X nor an index from 0 to "
            f"{schema.n_features - 1}."
        )

    groups = [set(map(get_index, group)) for group in constraints]
    groups.append(set(range(schema.n_features)).difference(*groups))
    return InteractionConstraints(groups=tuple(tuple(sorted(group)) for group in groups if group))
