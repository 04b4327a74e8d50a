"""The selection of test rows, with `stagewise.data.splits`, and the `--group` column.

The split modules are imported on use, since they load Numba, which the command imports while it reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.cli.console import InputError
from stagewise.cli.labels import encode_targets
from stagewise.tables import ReadOptions, Table
from stagewise.tables.identifiers import find_entity_column
from stagewise.tables.messages import quote_value
from stagewise.tables.names import find_column, normalize_name

HOLDOUT_FRACTION = 0.2
_PROBE_ROWS, _PROBE_COLUMNS = 1000, 3


class LabeledRows(NamedTuple):
    """Features, shape (n_rows, n_features), and target values or class indices, shape (n_rows,).

    `weights` and `offsets` have shape (n_rows,), or are None.
    """

    X: pl.DataFrame
    y: NDArray
    weights: NDArray | None = None
    offsets: NDArray | None = None

    @classmethod
    def from_table(cls, table: Table, labels: Sequence[str]) -> LabeledRows:
        """Return the rows of `table`. For classification, `y` holds indices into `labels`."""
        return cls(table.features, encode_targets(table, labels), table.weights, table.offsets)

    @classmethod
    def concatenate(cls, parts: Sequence[LabeledRows]) -> LabeledRows:
        """Return the rows of `parts`, in order."""
        frames, *fields = zip(*parts, strict=True)
        arrays: list[Any] = [None if values[0] is None else np.concatenate(values) for values in fields]
        return cls(pl.concat(frames, rechunk=True), *arrays)

    def take_rows(self, X: Any, selection: NDArray | slice) -> LabeledRows:
        """Return the features `X`, with the targets, weights and offsets at `selection`."""
        weights, offsets = (None if values is None else values[selection] for values in self[2:])
        return LabeledRows(X, self.y[selection], weights, offsets)

    def filter_rows(self, mask: NDArray[np.bool_]) -> LabeledRows:
        """Return the rows where `mask` is true, in columns that NumPy reads without another copy."""
        keep = pl.Series(mask)
        if any(column.dtype != pl.Float64 or column.has_nulls() for column in self.X):
            return self.take_rows(pl.DataFrame([column.filter(keep).rechunk() for column in self.X]), mask)
        # polars converts a frame whose columns are adjacent in memory to a matrix without copying it.
        columns = np.empty((self.X.width, np.count_nonzero(mask)))
        for values, column in zip(columns, self.X, strict=True):
            np.concatenate([chunk.to_numpy() for chunk in column.filter(keep).get_chunks()], out=values)
        return self.take_rows(pl.DataFrame(list(map(pl.Series, self.X.columns, columns, strict=True))), mask)


def add_group_option(options: ReadOptions, group: str, names: list[str]) -> ReadOptions:
    """Return `options` under which the reader keeps the column `group`, even if it is an identifier."""
    group = find_column(group, names, "--group")
    target = names[-1] if options.target is None else find_column(options.target, names, "--target")
    if group == target:
        raise InputError(f"--group {quote_value(group)} is the target. Name another column.")
    is_feature = group in (find_column(name, names, "--keep") for name in options.keep)
    return replace(
        options,
        drop=tuple(name for name in options.drop if find_column(name, names, "--drop") != group),
        keep=(*options.keep, group),
        text=options.text if is_feature else (*options.text, group),
    )


def extract_groups(table: Table, group: str | None, keep: tuple[str, ...]) -> tuple[Table, pl.Series | None]:
    """Return `table` without its group column, unless `keep` names it, and that column's values.

    If `group` is None, a repeated identifier that determines the target is the group column.
    """
    kept_names = {normalize_name(name) for name in keep}
    features = table.schema.features
    columns = {column.name: column for column in features if normalize_name(column.name) not in kept_names}
    names, notes = table.features.columns, table.notes
    if group is not None:
        group = find_column(group, names, "--group")
    else:
        group = find_entity_column(columns.values(), table.features, table.labels) if len(names) > 1 else None
        if group is None:
            return table, None
        notes += (
            f"Left out {quote_value(group)} and used it as --group: it is a repeated identifier whose rows "
            "share their target (--keep uses it as a feature).",
        )
    values = table.features[group]
    if group not in columns:
        return table, values
    if len(names) == 1:
        raise InputError(f"--group {quote_value(group)} is the only feature. Add --keep to learn from it.")
    schema = replace(table.schema, features=tuple(column for column in features if column.name != group))
    return replace(table, features=table.features.drop(group), schema=schema, notes=notes), values


def encode_rows(features: pl.DataFrame) -> NDArray[Any]:
    """Return a matrix whose rows are equal where those of `features` are. Text becomes a 52-bit hash."""
    columns = (
        column if column.dtype.is_numeric() else column.cast(pl.String).hash() // 2**12 for column in features
    )
    return pl.DataFrame([column.cast(pl.Float64) for column in columns]).to_numpy()


def _are_rows_distinct(features: pl.DataFrame) -> bool:
    """Return whether a few high-cardinality columns prove all rows distinct, without encoding the rest."""
    from stagewise.data.duplicates import hash_rows

    if features.width < 2 * _PROBE_COLUMNS or features.height < 10 * _PROBE_ROWS:
        return False
    head = features.head(_PROBE_ROWS)
    names = sorted(features.columns, key=lambda name: -head[name].n_unique())[:_PROBE_COLUMNS]
    hash_arrays = (np.sort(hash_rows(encode_rows(rows[names]))) for rows in (head, features))
    return all((hashes[1:] != hashes[:-1]).all() for hashes in hash_arrays)


def select_test_rows(
    features: pl.DataFrame | None,
    y: NDArray[Any],
    is_classification: bool,
    seed: int,
    *,
    ordered: bool = False,
    groups: NDArray[np.int64] | None = None,
) -> NDArray[np.bool_]:
    """Return a mask of the test rows, shape (n_rows,), which selects about `HOLDOUT_FRACTION` of them.

    The rows of a group stay on one side of the split, and so do duplicate rows unless `features` is None.
    With `ordered`, the test rows are the last ones.
    """
    splitter = _create_splitter(features, y, is_classification, groups)
    if ordered:
        return splitter.select_last(HOLDOUT_FRACTION)
    return splitter.select_holdout(HOLDOUT_FRACTION, np.random.default_rng(seed), from_each_class=True)


def make_folds(
    rows: LabeledRows,
    is_classification: bool,
    fold_count: int,
    seed: int,
    *,
    ordered: bool,
    groups: NDArray | None,
) -> list[Any]:
    """Return up to `fold_count` pairs of training and test masks, which split no group or duplicates.

    With `ordered`, each fold trains on the rows before its test rows, and the latest fold comes last.
    """
    splitter = _create_splitter(rows.X, rows.y, is_classification, groups)
    if fold_count > splitter.unit_count:
        return []
    if ordered:
        return list(reversed(splitter.make_ordered_folds(fold_count + 1, fold_count)))
    return list(splitter.make_folds(fold_count, np.random.default_rng(seed)))


def _create_splitter(
    features: pl.DataFrame | None, y: NDArray, is_classification: bool, groups: NDArray | None
) -> Any:
    from stagewise.data.splits import RowSplitter

    matrix = None if features is None or _are_rows_distinct(features) else encode_rows(features)
    return RowSplitter(matrix, y, is_classification, groups)
