"""The entry points: reading a training file, and reading other files by its schema."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl
from numpy.typing import NDArray

from stagewise.data.column_types import VALUE_PREFIX
from stagewise.tables.base import RawTable, TableFile
from stagewise.tables.columns import Column, infer_columns, restyle_columns
from stagewise.tables.formats import open_table
from stagewise.tables.identifiers import FREE_TEXT, drop_identifiers, find_identifier_type
from stagewise.tables.messages import TableError, format_count, format_list, quote_value
from stagewise.tables.names import find_column, find_target_column, normalize_name
from stagewise.tables.options import ReadOptions
from stagewise.tables.row_values import infer_number_column, validate_total_weight
from stagewise.tables.schema import TableSchema, match_columns
from stagewise.tables.source import Source
from stagewise.tables.target import infer_target
from stagewise.tables.trimming import drop_unparsable_footer

_DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Table:
    """The labelled rows of a file.

    Attributes:
        features: Float64 and String columns, with null for a missing value. In a training table, text that
            an estimator could parse as numbers or dates is Categorical.
        labels: String labels for classification, Float64 values for regression, shape (n_rows,).
        row_numbers: The 1-based number of each row in the file, as messages give it.
        schema: The schema by which the rows were read.
        rows_read: The number of data rows in the file, including unlabelled ones.
        features_read: The number of non-empty columns other than the target, including excluded ones.
        notes: Messages on everything that was skipped, excluded or assumed.
        weights, offsets: The values of the schema's weight and offset columns, shape (n_rows,), or None.
    """

    features: pl.DataFrame
    labels: pl.Series
    row_numbers: pl.Series
    schema: TableSchema
    rows_read: int
    features_read: int
    notes: tuple[str, ...]
    weights: NDArray | None = None
    offsets: NDArray | None = None


class RowBatch(NamedTuple):
    """Rows to predict: their features, their offsets or None, and the columns to copy as text."""

    features: pl.DataFrame
    offsets: NDArray | None
    ids: list[pl.Series]


def read_training(source: Source, options: ReadOptions = _DEFAULT_OPTIONS) -> Table:
    """Read the labelled rows of a training file, and infer its schema.

    Examples:
        >>> table = read_training(b"size;ok\\n1,5;yes\\n2,25;no\\n")
        >>> table.features["size"].to_list(), table.schema.target.classes
        ([1.5, 2.25], ('no', 'yes'))
    """
    with open_table(source, options) as file:
        return infer_table(file, options)


def infer_table(
    file: TableFile, options: ReadOptions, *, note_unlabelled: bool = True, sample_fraction: float = 1.0
) -> Table:
    """Read an open training `file`, which holds the fraction `sample_fraction` of a dataset's rows.

    `note_unlabelled` adds a note that counts the rows without a label.
    """
    target_name = find_target_column(options.target, file.names)
    options = replace(
        options,
        drop=tuple(find_column(name, file.names, "--drop") for name in options.drop),
        keep=tuple(find_column(name, file.names, "--keep") for name in options.keep),
        text=(*(find_column(name, file.names, "--text") for name in options.text), *file.categorical),
    )
    if target_name in options.drop:
        raise TableError(
            f"{quote_value(target_name)} is the target, so it cannot be dropped. Name another with --target."
        )
    weight_name = _find_extra_column(options.weight, "--weight", file.names, target_name, options)
    offset_name = _find_extra_column(options.offset, "--offset", file.names, target_name, options)
    extra_names = set(filter(None, (weight_name, offset_name)))
    all_rows = file.read(as_text={target_name, *options.text}, unused=set(options.drop) - extra_names)
    notes = file.notes

    raw_features = [column for column in all_rows.frame if column.name != target_name]
    # Unlabelled rows are removed first, so that a comment in one cannot determine a column's kind.
    raw = all_rows.filter(all_rows.frame[target_name].is_not_null())
    excluded_names = {*options.drop, *extra_names.difference(options.keep)}
    feature_names = [column.name for column in raw_features if column.name not in excluded_names]
    *columns, target_column = infer_columns(raw, [*feature_names, target_name], options)
    raw = _drop_unlabelled_rows(all_rows, target_column, options.missing, notes if note_unlabelled else [])
    target = infer_target(target_column, raw, options)

    values = {column: column.read(raw, options.missing, is_training=True) for column in columns}
    features = _select_features(values, options, sample_fraction, notes)
    notes += _describe_styles(features, raw)
    unread_count = len(set(file.names) - set(all_rows.frame.columns))
    file_order = tuple(dict.fromkeys([*file.get_positional_names(), *all_rows.frame.columns]))
    weight, offset = (infer_number_column(name, raw, options) for name in (weight_name, offset_name))
    schema = TableSchema(
        features, target, options.missing, file_order, file.has_header, file.units_row, weight, offset
    )
    weights = schema.read_weights(raw)
    if weights is not None and sample_fraction == 1:
        validate_total_weight(weight, weights.sum())
    return Table(
        features=pl.DataFrame([_declare_categories(values[column]) for column in features]),
        labels=target.read(raw, options.missing),
        row_numbers=raw.row_numbers,
        schema=schema,
        rows_read=all_rows.frame.height,
        features_read=sum(column.null_count() < len(column) for column in raw_features) + unread_count,
        notes=tuple(notes),
        weights=weights,
        offsets=schema.read_offsets(raw),
    )


def _find_extra_column(
    requested: str | None, flag: str, names: list[str], target_name: str, options: ReadOptions
) -> str | None:
    """Return the element of `names` that the option `flag` names, or None if it is not given."""
    if requested is None:
        return None
    name = find_column(requested, names, flag)
    if name == target_name:
        hint = " (the last column)" if options.target is None else ""
        raise TableError(f"{flag} {quote_value(name)} is the target{hint}. Name the target with --target.")
    if name in options.text:
        raise TableError(f"{flag} needs numbers, but {quote_value(name)} is read as categories or groups.")
    return name


def read_like(source: Source, schema: TableSchema, options: ReadOptions = _DEFAULT_OPTIONS) -> Table:
    """Read labelled rows by a training file's `schema`.

    Columns are matched by name, in any order, and extra columns are ignored. The weight column is optional.
    """
    schema, options = _merge_options(schema, options)
    # No output is aligned with these rows, so any row of units may be skipped.
    with open_table(source, options, replace(schema.get_expected_layout(), units_row=None)) as file:
        if (
            schema.weight
            and file.has_header
            and schema.named
            and normalize_name(schema.weight.name) not in map(normalize_name, file.names)
        ):
            name = quote_value(schema.weight.name)
            file.notes.append(f"The file has no {name}, the model's --weight, so its rows count equally.")
            schema = replace(schema, weight=None)
        file_names = match_columns(file, schema, options, include_target=True)
        as_text = {file_names[name] for name in file_names.keys() - schema.get_numeric_names()}
        all_rows = _rename_columns(file.read(as_text, set(file.names) - set(file_names.values())), file_names)

    raw = _drop_unlabelled_rows(all_rows, schema.target.column, schema.missing, file.notes)
    *columns, target_column = restyle_columns([*schema.list_inputs(), schema.target.column], raw, options)
    schema = replace(schema.with_inputs(columns), target=replace(schema.target, column=target_column))
    labels = schema.target.read(raw, schema.missing)
    if schema.target.classes:
        _check_unknown_labels(labels, schema.target.classes, file.notes)
    features, row_count = schema.read_features(raw), all_rows.frame.height
    weights, offsets = schema.read_weights(raw), schema.read_offsets(raw)
    if weights is not None:
        validate_total_weight(schema.weight, weights.sum())
    feature_count, notes = len(file.names) - 1, tuple(file.notes)
    return Table(features, labels, raw.row_numbers, schema, row_count, feature_count, notes, weights, offsets)


def read_batches(
    source: Source,
    schema: TableSchema,
    options: ReadOptions = _DEFAULT_OPTIONS,
    notes: list[str] | None = None,
) -> Iterator[pl.DataFrame]:
    """Yield the features of every row, labelled or not, in file order and in batches of bounded size.

    Messages on what was skipped or assumed are appended to `notes` after the last batch.

    Examples:
        >>> schema = read_training(b"size,ok\\n1.5,yes\\n2.5,no\\n").schema
        >>> [batch["size"].to_list() for batch in read_batches(b"who,size\\nAl,7\\n", schema)]
        [[7.0]]
    """
    for batch in read_row_batches(source, replace(schema, offset=None), options, notes):
        yield batch.features


def read_row_batches(
    source: Source,
    schema: TableSchema,
    options: ReadOptions = _DEFAULT_OPTIONS,
    notes: list[str] | None = None,
    id_names: Sequence[str] = (),
) -> Iterator[RowBatch]:
    """Yield the batches of `read_batches`, each with its offsets and the text of the columns `id_names`."""
    schema, options = _merge_options(replace(schema, weight=None), options)
    with open_table(source, options, schema.get_expected_layout(), streaming=True) as file:
        file_names = match_columns(file, schema, options, include_target=False)
        id_names = [find_column(name, file.names, "--id") for name in id_names]
        unused = set(file.names) - {*file_names.values(), *id_names}
        as_text = {file_names[name] for name in file_names.keys() - schema.get_numeric_names()}
        # The head fixes each column's style, so that no value depends on its batch.
        head = _rename_columns(file.read_head(as_text, unused), file_names)
        parsed = schema.get_numeric_names() - {
            column.name for column in head.frame if column.dtype == pl.String
        }
        columns = tuple(
            replace(column, style="point") if column.name in parsed else column
            for column in restyle_columns(schema.list_inputs(), head, options)
        )
        schema = schema.with_inputs(columns)
        as_text |= {file_names[column.name] for column in columns if column.style == "comma"}
        for batch in file.iter_batches(as_text.union(id_names), unused):
            raw = drop_unparsable_footer(_rename_columns(batch, file_names), schema, file.notes)
            if raw.frame.height:
                ids = _rename_columns(batch, {str(index): name for index, name in enumerate(id_names)}).frame
                id_columns = ids.head(raw.frame.height).cast(pl.String).get_columns()
                yield RowBatch(schema.read_features(raw), schema.read_offsets(raw), id_columns)
    if notes is not None:
        notes += file.notes


def _merge_options(schema: TableSchema, options: ReadOptions) -> tuple[TableSchema, ReadOptions]:
    """Return both with the union of their missing-value markers, and the training target if it is known."""
    schema = schema.with_missing(options.missing)
    target = schema.target.column.name if schema.columns else options.target
    return schema, replace(options, target=target, missing=schema.missing)


def _rename_columns(raw: RawTable, file_names: dict[str, str]) -> RawTable:
    """Select the values of `file_names` from `raw`, and rename them to its keys, the schema's names."""
    # A column is absent if it was empty and so was dropped as padding.
    empty = pl.repeat(None, len(raw.row_numbers), dtype=pl.String, eager=True)
    columns = [raw.frame.get_column(old, default=empty).alias(new) for new, old in file_names.items()]
    return replace(raw, frame=pl.DataFrame(columns))


def _drop_unlabelled_rows(
    raw: RawTable, target: Column, missing: tuple[str, ...], notes: list[str]
) -> RawTable:
    """Return the rows of `raw` that have a `target` value, and count the others in `notes`."""
    name, is_unlabelled = quote_value(target.name), target.mask_missing(raw, missing).is_null()
    if is_unlabelled.all():
        raise TableError(f"The target, {name}, has no values. Name another with --target.")
    if is_unlabelled.any():
        markers = raw.frame[target.name].filter(is_unlabelled).drop_nulls().unique(maintain_order=True)
        detail = f"; {format_list(markers)} read as missing" if len(markers) else ""
        notes.append(
            f"Left out {format_count(int(is_unlabelled.sum()), 'row')} with no {name} "
            f"(first: row {raw.find_first(target.name, is_unlabelled)[1]}{detail})."
        )
    return raw.filter(~is_unlabelled)


def _select_features(
    values: dict[Column, pl.Series], options: ReadOptions, sample_fraction: float, notes: list[str]
) -> tuple[Column, ...]:
    """Return the columns that are neither empty nor row identifiers, and record the others in `notes`."""
    columns = [column for column, series in values.items() if series.null_count() < len(series)]
    if empty := [column.name for column, series in values.items() if series.null_count() == len(series)]:
        notes.append(f"Left out {format_count(len(empty), 'empty column')}: {format_list(empty)}.")
    # A table's only numeric column is its independent variable, even if it is an arithmetic sequence.
    if len(columns) == 1 and columns[0].kind == "number":
        return tuple(columns)
    identifier_types = dict.fromkeys(columns)
    for column in columns:
        if column.name not in options.keep:
            found = find_identifier_type(column, values[column], sample_fraction)
            identifier_types[column] = None if found == FREE_TEXT and options.free_text else found
    return drop_identifiers(identifier_types, notes)


def _declare_categories(values: pl.Series) -> pl.Series:
    """Cast codes and `--text` columns to Categorical, because an estimator infers a String column's type."""
    may_be_parsed = values.dtype == pl.String and values.str.contains(VALUE_PREFIX.pattern).any()
    return values.cast(pl.Categorical) if may_be_parsed else values


def _describe_styles(columns: tuple[Column, ...], raw: RawTable) -> list[str]:
    """Return notes on the `columns` that were read as anything but unformatted numbers or ordinary text."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        fields = raw.frame[column.name]
        if column.kind in ("date", "time", "duration"):
            description = f"as {column.style} {column.kind}s".replace("  ", " ")
        elif column.kind == "number" and fields.dtype == pl.String and fields.str.contains(",").any():
            description = (
                "with decimal commas" if column.style == "comma" else "with commas between thousands"
            )
        elif column.kind == "text" and fields.str.contains(r"^[0-9]+$").all():
            description = "as codes, not numbers"
        else:
            continue
        groups.setdefault(description, []).append(column.name)
    return [f"Read {format_list(names)} {description}." for description, names in groups.items()]


def _check_unknown_labels(labels: pl.Series, classes: tuple[str, ...], notes: list[str]) -> None:
    """Record in `notes` the `labels` that are not in `classes`, and raise if that is all of them."""
    unknown = labels.filter(~labels.is_in(classes))
    names = format_list(unknown.unique(maintain_order=True))
    if len(unknown) == len(labels):
        raise TableError(
            f"None of its labels ({names}) is a label of the training file ({format_list(classes)}). "
            "Spell them the same way in both."
        )
    if len(unknown):
        notes.append(
            f"Found {format_count(len(unknown), 'row')} with a label that training never saw: {names}."
        )
