"""Conversion between a file's text labels, an estimator's `classes_` and class indices."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.tables import Table, TableSchema

_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # fits in 64 bits, and round-trips through `str`


def parse_classes(labels: Sequence[str]) -> NDArray:
    """Return the sorted `classes_` for a file's `labels`. The `str` of each class equals its label.

    Examples:
        >>> parse_classes(["10", "-1", "2"]).tolist(), parse_classes(["7", "007"]).tolist()
        ([-1, 2, 10], ['007', '7'])
    """
    if all(map(_CANONICAL_INTEGER.fullmatch, labels)):
        return np.array(sorted(map(int, labels)), dtype=np.int64)
    return np.array(sorted(labels), dtype=object)


def get_class_labels(schema: TableSchema) -> tuple[str, ...]:
    """Return the target's labels in the order of an estimator's `classes_`, or () for regression."""
    return tuple(map(str, parse_classes(schema.target.classes)))


def encode_targets(table: Table, labels: Sequence[str]) -> NDArray:
    """Return each row's index in `labels`, or its target value if `labels` is empty, shape (n_rows,).

    A label that is not in `labels` gets the index `len(labels)`.
    """
    if not labels:
        return table.labels.to_numpy()
    indices = table.labels.replace_strict(
        labels, range(len(labels)), default=len(labels), return_dtype=pl.Int32
    )
    return indices.to_numpy()
