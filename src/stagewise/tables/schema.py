"""The schema of a training file, its serialisation, and the matching of another file's columns to it."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

import polars as pl
from numpy.typing import NDArray

from stagewise.data.column_types import MISSING, NUMBER, VERBATIM_TEXT, ColumnType
from stagewise.data.inference import parse_values
from stagewise.tables.base import RawTable, TableMetadata
from stagewise.tables.columns import Column
from stagewise.tables.layout import ExpectedLayout
from stagewise.tables.messages import TableError, format_count, format_list, quote_value
from stagewise.tables.names import find_column, is_regex_name, make_unique_names, validate_column_count
from stagewise.tables.options import ReadOptions, Task
from stagewise.tables.row_values import read_row_values
from stagewise.tables.target import Target


@dataclass(frozen=True)
class TableSchema:
    """How to read other files as the training file was read. The fields are model file keys.

    Attributes:
        features: The model's columns, in the model's order.
        target: The column to predict.
        missing: The user-defined missing-value markers.
        columns: Every column of the training file in order, to match those of a file without a header.
            Empty if there was no training file, in which case the target's name is not known either.
        named: Whether the names came from a header, rather than from the column positions.
        units_row: The fields of the row of units below the header. None in model format version 1.
        weight, offset: The columns of sample weights and of offsets, if training had them.
    """

    features: tuple[Column, ...]
    target: Target
    missing: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    named: bool = True
    units_row: tuple[str, ...] | None = ()
    weight: Column | None = None
    offset: Column | None = None

    def list_inputs(self) -> list[Column]:
        """Return the features, and then the weight and offset columns that are not features."""
        extra_columns = filter(None, (self.weight, self.offset))
        return list({column.name: column for column in (*self.features, *extra_columns)}.values())

    def with_inputs(self, columns: Sequence[Column]) -> TableSchema:
        """Return the same schema with `columns` in place of those of `list_inputs`."""
        by_name = {column.name: column for column in columns}
        weight, offset = (column and by_name[column.name] for column in (self.weight, self.offset))
        return replace(self, features=tuple(columns[: len(self.features)]), weight=weight, offset=offset)

    def get_numeric_names(self) -> set[str]:
        """Return the names of the input columns of kind "number"."""
        return {column.name for column in self.list_inputs() if column.kind == "number"}

    def get_expected_layout(self) -> ExpectedLayout:
        """Return what header detection should expect in another file."""
        names = tuple(column.name for column in self.features)
        numeric_count = sum(column.kind == "number" for column in self.features)
        return ExpectedLayout(names, numeric_count, self.named, self.units_row)

    def with_missing(self, markers: tuple[str, ...]) -> TableSchema:
        """Return the same schema with these additional missing-value `markers`."""
        return replace(self, missing=tuple(dict.fromkeys(self.missing + markers)))

    def read_features(self, raw: RawTable) -> pl.DataFrame:
        """Return the parsed features. Rows are parsed independently, so `raw` may be any batch of a file."""
        return pl.DataFrame([column.read(raw, self.missing) for column in self.features])

    def read_weights(self, raw: RawTable) -> NDArray | None:
        """Return the sample weights, shape (n_rows,), or None if there is no weight column."""
        return read_row_values(self.weight, "weight", raw, self.missing)

    def read_offsets(self, raw: RawTable) -> NDArray | None:
        """Return the offsets, shape (n_rows,), or None if there is no offset column."""
        return read_row_values(self.offset, "offset", raw, self.missing)

    def convert_dates(self, features: pl.DataFrame) -> pl.DataFrame:
        """Return parsed `features` with each date column as a Datetime in UTC, instead of as seconds."""
        dates = [pl.col(column.name) for column in self.features if column.kind == "date"]
        # The fraction is scaled separately, since a float64 cannot hold the microseconds of the year 9999.
        microseconds = [
            seconds.floor().cast(pl.Int64) * 10**6 + (seconds % 1 * 10**6).round().cast(pl.Int64)
            for seconds in dates
        ]
        return features.with_columns(column.cast(pl.Datetime("us")) for column in microseconds)

    def with_types(self, types: Sequence[ColumnType]) -> TableSchema:
        """Return the same layout with these `types` for the features."""
        pairs = zip(self.features, types, strict=True)
        return replace(self, features=tuple(Column(column.name, **vars(type_)) for column, type_ in pairs))

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as JSON-serialisable data, without the keys of an absent weight or offset."""
        return {key: value for key, value in asdict(self).items() if value or key not in ("weight", "offset")}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> TableSchema:
        """Invert `to_dict`. Raise `TableError` for any `data` that it could not have returned."""
        try:
            target = data["target"]
            column, classes = _parse_column(target["column"]), _parse_strings(target["classes"])
            schema = cls(
                tuple(map(_parse_column, data["features"])),
                Target(column, target["task"], classes, target["label_case"]),
                _parse_strings(data["missing"]),
                _parse_strings(data["columns"]),
                data["named"],
                None if data.get("units_row") is None else _parse_strings(data["units_row"]),
                *(_parse_column(data[key]) if key in data else None for key in ("weight", "offset")),
            )
            _validate_schema(schema)
        except KeyError as error:
            raise TableError(f"The description of the model's columns lacks {error}.") from error
        except (TypeError, ValueError) as error:
            raise TableError(f"The description of the model's columns is damaged: {error}.") from error
        return schema


def schema_for(
    names: Sequence[str] | None, n_features: int, text_columns: Collection[int], classes: Sequence[str] | None
) -> TableSchema:
    """Return a schema for a model that was fitted in Python, and so has no training file.

    The target of a labelled file is then `options.target`, or else the last column that is not a feature.

    Args:
        names: The feature names, or None to match a file's columns by position.
        n_features: The number of features.
        text_columns: The indices of the categorical features.
        classes: The class labels, or None for regression.
    """
    validate_column_count(n_features)
    if patterns := [name for name in map(str, () if names is None else names) if is_regex_name(name)]:
        raise TableError(
            f"The model has columns whose names start with ^ and end with $ ({format_list(patterns)}), "
            "which cannot be read from a file. Rename them and fit again."
        )
    features = tuple(
        Column(name, **vars(VERBATIM_TEXT if index in text_columns else NUMBER))
        for index, name in enumerate(
            make_unique_names([""] * n_features) if names is None else map(str, names)
        )
    )
    target_name = "target"
    while any(column.name == target_name for column in features):
        target_name += "_"
    column = Column(target_name, "number", "point")
    if classes is None:
        return TableSchema(features, Target(column, "regression"), named=names is not None)
    values = parse_values(pl.Series(classes, dtype=pl.String), column.type)
    if values.has_nulls() or values.n_unique() < len(classes):
        column = Column(target_name, "text", "verbatim" if MISSING.intersection(classes) else "")
    is_boolean = sorted(map(str.lower, classes)) == ["false", "true"]
    target = Target(column, "classification", tuple(classes), "merge" if is_boolean else "keep")
    return TableSchema(features, target, named=names is not None)


def match_columns(
    file: TableMetadata, schema: TableSchema, options: ReadOptions, *, include_target: bool
) -> dict[str, str]:
    """Map the schema's name of each input, and of the target if `include_target`, to its name in `file`."""
    features = [column.name for column in schema.list_inputs()]
    target = schema.target.column.name
    required = [*features, target] if include_target else features
    if not file.has_header or not (schema.named or set(required) <= set(file.names)):
        file_names = _match_by_position(file, schema, options, include_target)
        if schema.named or file.has_header:
            subject = "The file" if schema.named else "The model"
            file.notes.append(f"{subject} has no column names, so the columns were taken in order.")
        return {name: file_names[name] for name in required}

    purposes = {schema.offset.name: "the model's --offset"} if schema.offset else {}
    file_names = {
        name: find_column(name, file.names, purposes.get(name, "used in training")) for name in features
    }
    if include_target:
        if options.target is not None:
            file_names[target] = find_column(options.target, file.names, "the target")
        elif unmatched := [name for name in file.names if name not in file_names.values()]:
            file_names[target] = unmatched[-1]
            file.notes.append(f"Took {quote_value(unmatched[-1])} as the target; --target names another.")
        else:
            raise TableError("Every column of the file is a feature, so it has no target to score against.")
    schema_names: dict[str, str] = {}
    for name, file_name in file_names.items():
        if (other := schema_names.setdefault(file_name, name)) != name:
            raise TableError(
                f"Column {quote_value(file_name)} cannot be both {quote_value(other)} and "
                f"{quote_value(name)}. The file needs a column for each."
            )
    return file_names


def _match_by_position(
    file: TableMetadata, schema: TableSchema, options: ReadOptions, include_target: bool
) -> dict[str, str]:
    """Map the training file's column names, with or without the target, to those of `file` in order."""
    target = schema.target.column.name
    order = list(schema.columns or [*(column.name for column in schema.features), target])
    if not schema.columns and options.target is not None and len(file.names) == len(order):
        order.insert(file.names.index(find_column(options.target, file.names, "--target")), order.pop())
    without_target = [name for name in order if name != target]
    for file_names in (file.get_positional_names(), file.padded_names):
        for schema_names in (order,) if include_target else (order, without_target):
            if len(schema_names) == len(file_names):
                return dict(zip(schema_names, file_names, strict=True))
    alternative = "" if include_target else f", or {len(without_target):,} without the target"
    reason = "is read by position" if file.has_header else "has no header"
    raise TableError(
        f"The file {reason} and has {format_count(len(file.get_positional_names()), 'column')}, but the "
        f"model expects {len(order):,}{alternative}. Give it the columns used in training, in the same order."
    )


def _parse_column(data: dict[str, Any]) -> Column:
    column = Column(**data)
    if not isinstance(column.name, str) or not column.type.is_valid():
        raise ValueError(f"{data} is not a column")
    return column


def _parse_strings(data: Any) -> tuple[str, ...]:
    if not isinstance(data, list | tuple) or not all(isinstance(item, str) for item in data):
        raise ValueError(f"{data!r:.60} is not a list of strings")
    return tuple(data)


def _validate_schema(schema: TableSchema) -> None:
    """Raise `ValueError` if a deserialised `schema` violates an invariant."""
    target = schema.target
    names = [column.name for column in (*schema.features, target.column)]
    extra_columns = list(filter(None, (schema.weight, schema.offset)))
    violations = {
        "the weight or offset is not a numeric column of the training file": any(
            column.kind != "number"
            or column.name not in set(schema.columns) - {target.column.name}
            or is_regex_name(column.name)
            for column in extra_columns
        ),
        "there is no feature": not schema.features,
        "a name starts with ^ and ends with $": any(map(is_regex_name, names)),
        "two columns share a name": len(set(names)) < len(names),
        "a column is not among the training file's": schema.columns and set(names) - set(schema.columns),
        "named is neither true nor false": not isinstance(schema.named, bool),
        "the task is unknown": target.task not in get_args(Task),
        "label_case is unknown": target.label_case not in (None, "merge", "keep"),
        "the classes do not suit the task": bool(target.classes) != (target.task == "classification"),
        "a class is repeated": len(set(target.classes)) < len(target.classes),
        "the target's kind does not suit the task": target.column.kind
        not in (("number", "text") if target.classes else ("number",)),
    }
    for message, is_violated in violations.items():
        if is_violated:
            raise ValueError(message)
