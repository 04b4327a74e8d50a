"""The target column: inferring its task, and mapping the spellings of each label to one class."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

import polars as pl

from stagewise.data.inference import parse_values
from stagewise.tables.base import RawTable
from stagewise.tables.columns import Column
from stagewise.tables.messages import TableError, format_list, quote_value
from stagewise.tables.options import ReadOptions, Task

_MAX_NUMERIC_CLASSES = 30
_MIN_ROWS_PER_CLASS = 3
_MAX_EXACT_INTEGER = 2**53


@dataclass(frozen=True)
class Target:
    """How to read the target column. The fields are model file keys.

    Attributes:
        column: The column's name and type.
        task: "classification" or "regression".
        classes: The labels in sorted order, each in its most frequent spelling. Empty for regression.
        label_case: "merge" or "keep" for labels that differ only in letter case. If None, they are an error.
    """

    column: Column
    task: Task
    classes: tuple[str, ...] = ()
    label_case: str | None = None

    def read(self, raw: RawTable, missing: Sequence[str]) -> pl.Series:
        """Return Float64 values, or labels spelled as in `classes`. An unknown label is unchanged."""
        values = self.column.read(raw, missing)
        if self.task == "regression":
            return values
        fields = raw.frame[self.column.name] if self.column.kind == "number" else values
        keys = map(self.compute_key, self.classes, _parse_classes(self), strict=True)
        classes = dict(zip(keys, self.classes, strict=True))
        spellings = _count_spellings(fields, values)
        replacements = [
            classes.get(self.compute_key(label, value), label) for label, value, _ in spellings.rows()
        ]
        labels = fields.replace_strict(spellings["label"], replacements, default=None, return_dtype=pl.String)
        if self.label_case is None and self.column.kind == "text":
            _validate_label_case(self.column.name, {*self.classes, *labels.drop_nulls().unique()})
        return labels

    def compute_key(self, label: str, value: Any) -> Any:
        """Return the sortable key that all spellings of a class share. `value` is `label` after parsing."""
        if isinstance(value, str):
            return value.lower() if self.label_case == "merge" else value
        if value is not None and abs(value) >= _MAX_EXACT_INTEGER:
            for digits in label, re.sub(r"[^-0-9]", "", label):  # the second has no thousands separators
                with suppress(InvalidOperation):
                    if float(exact := Decimal(digits)) == value:
                        return exact
        return value


def infer_target(column: Column, raw: RawTable, options: ReadOptions) -> Target:
    """Infer the task and the classes of `column` from `raw`, in which every row is labelled."""
    name = quote_value(column.name)
    if column.kind != "number" and options.task == "regression":
        column = Column(column.name, "number", options.decimal or "point")  # `read` names the invalid field
    elif column.kind in ("date", "time") or column.style == "caseless":
        column = Column(column.name, "text")
    values = column.read(raw, options.missing, is_training=True)
    fields = raw.frame[column.name] if column.kind == "number" else values
    target = Target(column, "classification", label_case=options.label_case)
    distinct_count = values.n_unique()
    if column.kind == "number" and distinct_count <= _MAX_NUMERIC_CLASSES:  # Float64 merges long integers
        distinct_count = len(_choose_classes(target, fields, values))
    if distinct_count == 1:
        raise TableError(
            f"The target, {name}, is {quote_value(raw.frame[column.name][0])} in every row, so there is "
            "nothing to learn. Name another column with --target."
        )
    task = options.task or _infer_task(values, distinct_count)
    if task == "regression":
        return replace(target, task=task)
    if distinct_count > max(_MAX_NUMERIC_CLASSES, len(values) / 2):
        task_hint = ", or pass --task regression" if column.kind == "number" else ""
        raise TableError(
            f"The target, {name}, has {distinct_count:,} different values in {len(values):,} rows, too many "
            f"to be classes. Name another column with --target{task_hint}."
        )
    return replace(target, classes=_choose_classes(target, fields, values))


def _count_spellings(fields: pl.Series, values: pl.Series) -> pl.DataFrame:
    """Return the `label`, `value` and row count of each distinct spelling, the most frequent first."""
    rows = pl.DataFrame({"label": fields.cast(pl.String), "value": values}).drop_nulls()
    counts = rows.group_by("label").agg(pl.col("value").first(), pl.len())
    return counts.sort("len", "label", descending=[True, False])


def _choose_classes(target: Target, fields: pl.Series, values: pl.Series) -> tuple[str, ...]:
    """Return the most frequent spelling of each class, sorted by value."""
    classes: dict[Any, str] = {}
    for label, value, _ in _count_spellings(fields, values).iter_rows():
        classes.setdefault(target.compute_key(label, value), label)
    return tuple(classes[key] for key in sorted(classes))


def _infer_task(values: pl.Series, distinct_count: int) -> Task:
    """Return "classification" for text, two values or a few repeated integers, and otherwise "regression"."""
    if values.dtype == pl.String or distinct_count == 2:
        return "classification"
    has_few_values = distinct_count <= min(_MAX_NUMERIC_CLASSES, len(values) / _MIN_ROWS_PER_CLASS)
    return "classification" if has_few_values and (values == values.floor()).all() else "regression"


def _parse_classes(target: Target) -> pl.Series:
    """Return the parsed classes. Numeric ones have the training file's decimal mark, not this file's."""
    classes = pl.Series(target.classes)
    styles = target.column.style, "point", "comma"
    candidates = [parse_values(classes, replace(target.column, style=style).type) for style in styles]
    return min(candidates, key=pl.Series.null_count)


def _validate_label_case(name: str, labels: Iterable[str]) -> None:
    """Raise if any `labels` of the target column `name` differ only in letter case."""
    spellings = defaultdict(list)
    for label in sorted(labels):
        spellings[label.lower()].append(label)
    if conflicts := [label for group in spellings.values() if len(group) > 1 for label in group]:
        raise TableError(
            f"The target, {quote_value(name)}, has labels that differ only in letter case: "
            f"{format_list(conflicts)}. Pass --label-case merge if they mean the same, "
            "or --label-case keep if they do not."
        )
