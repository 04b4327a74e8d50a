"""Parquet files: polars reads the rows, and pyarrow the footer and the types that polars lacks."""

import base64
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import polars as pl

from stagewise.tables.base import RawTable, TableFile
from stagewise.tables.conversion import HEAD_ROWS, get_batch_row_count, to_raw_frame
from stagewise.tables.messages import TableError, format_list
from stagewise.tables.names import make_unique_names, normalize_name
from stagewise.tables.options import ReadOptions

ROW_NUMBER = "__stagewise_row__"
"""In rows that were copied from other files, the column that holds their 1-based numbers in the dataset."""

_UNNAMED_INDEX_PREFIXES = ("__index_level_", "__null_dask_index__")
# In rows that were copied from other files, an empty column `_INDEX_MARKER + name` marks `name` as an index.
_INDEX_MARKER = "__stagewise_index__"
_INDEX_NOTE = "Left out the index that pandas stored"
_MAX_POLARS_PRECISION = 38


class ParquetFile(TableFile):
    """A Parquet file on disk. Only the columns in use are read.

    Attributes:
        height: The number of rows.
        types: The stored type of each of `names`.
        index_names: The named levels of a pandas index, which come first in `names`.
    """

    def __init__(self, path: Path) -> None:
        with _translate_errors():
            self._reader, index_fields, categorical_fields = _inspect_file(path.absolute())
            self.height: int = self._reader.row_count
            empty = self._reader.read_rows(0, 0, list(self._reader.field_names))
        self._fields = dict(zip(make_unique_names(empty.columns), empty.columns, strict=True))
        unnamed = [name for name in self._fields if name.startswith(_UNNAMED_INDEX_PREFIXES)]
        hidden_prefixes = (*_UNNAMED_INDEX_PREFIXES, _INDEX_MARKER)
        names = [name for name in self._fields if name != ROW_NUMBER and not name.startswith(hidden_prefixes)]
        self.index_names: list[str] = [
            name
            for name in names
            if self._fields[name] in index_fields or _INDEX_MARKER + name in self._fields
        ]
        self.names = list(dict.fromkeys(self.index_names + names))
        if len(self.names) == len(self.index_names):
            raise TableError("The file has no columns.")
        self.notes = [f"{_INDEX_NOTE}: {format_list(unnamed)}."] if unnamed else []
        self._excluded: list[str] = []
        self._numeric_categories = [
            name
            for name in self.names
            if self._fields[name] in categorical_fields and empty[self._fields[name]].dtype.is_numeric()
        ]
        empty.columns = list(self._fields)
        types = self._normalize_types(empty).schema
        self.types = {name: types[name] for name in self.names}
        self.categorical = [name for name in self.names if types[name] in (pl.Categorical, pl.Enum)]

    def exclude_index(self, options: ReadOptions) -> None:
        """Make `read` skip the index levels that `options` does not name, since they are not features."""
        names = options.target, options.weight, options.offset, *options.keep, *options.text, *options.drop
        requested = {normalize_name(name) for name in names if name}
        self._excluded = [name for name in self.index_names if normalize_name(name) not in requested]
        if self._excluded:
            self.notes.append(f"{_INDEX_NOTE}: {format_list(self._excluded)} (--keep uses it).")

    def read(self, as_text: Collection[str], unused: Collection[str] = ()) -> RawTable:
        if not self.height:
            raise TableError("The file has a header but no rows of data.")
        return self._read_raw_table(0, self.height, as_text, {*unused, *self._excluded})

    def read_head(self, as_text: Collection[str], unused: Collection[str]) -> RawTable:
        return self._read_raw_table(0, HEAD_ROWS, as_text, unused)

    def iter_batches(self, as_text: Collection[str], unused: Collection[str]) -> Iterator[RawTable]:
        # Slices, unlike polars' own batches, read nothing ahead of a slow consumer.
        size = get_batch_row_count(len(self.names) - len(unused))
        return (self._read_raw_table(start, size, as_text, unused) for start in range(0, self.height, size))

    def read_rows(self, start: int, size: int, names: Collection[str] | None = None) -> pl.DataFrame:
        """Return `size` rows from index `start`, in their stored types: the columns `names`, or all."""
        selected = [name for name in self._fields if names is None or name in names]
        with _translate_errors():
            frame = self._reader.read_rows(start, size, [self._fields[name] for name in selected])
        frame.columns = selected
        markers = [pl.lit(None).alias(_INDEX_MARKER + name) for name in self.index_names if names is None]
        return self._normalize_types(frame).with_columns(markers)

    def _normalize_types(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Give numeric categoricals a type that survives `write_parquet`, and all time zones one name."""
        if names := [name for name in self._numeric_categories if name in frame]:
            frame = frame.with_columns(to_raw_frame(frame[names], names).cast(pl.Categorical))
        return frame.with_columns(pl.selectors.datetime(time_zone="*").dt.convert_time_zone("UTC"))

    def _read_raw_table(
        self, start: int, size: int, as_text: Collection[str], unused: Collection[str]
    ) -> RawTable:
        frame = self.read_rows(start, size, {*self.names, ROW_NUMBER}.difference(unused))
        return to_raw_table(frame if ROW_NUMBER in frame else add_row_numbers(frame, start + 1), as_text)


def add_row_numbers(frame: pl.DataFrame, first_number: int) -> pl.DataFrame:
    """Return `frame` with a `ROW_NUMBER` column that counts from `first_number`."""
    row_numbers = pl.int_range(first_number, first_number + frame.height, dtype=pl.Int64)
    return frame.with_columns(row_numbers.alias(ROW_NUMBER))


def to_raw_table(frame: pl.DataFrame, as_text: Collection[str]) -> RawTable:
    """Convert `frame`, which has stored types and a `ROW_NUMBER` column, to a raw table."""
    return RawTable(to_raw_frame(frame.drop(ROW_NUMBER), as_text), frame[ROW_NUMBER])


class _PolarsReader:
    """Reads row ranges with polars, which skips the pages before a range."""

    def __init__(self, path: Path) -> None:
        self._scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        self.field_names = self._scan.collect_schema().names()
        self.row_count = self._scan.select(pl.len()).collect().item()

    def read_rows(self, start: int, size: int, field_names: list[str]) -> pl.DataFrame:
        indices = {name: index for index, name in enumerate(self.field_names)}
        return self._scan.select(pl.nth([indices[name] for name in field_names])).slice(start, size).collect()


class _ArrowReader:
    """Reads row ranges with pyarrow, which decodes from the start of a range's first row group."""

    def __init__(self, path: Path, metadata: Any) -> None:
        self._path, self._metadata = path, metadata
        self.field_names = metadata.schema.to_arrow_schema().names
        self.row_count = metadata.num_rows

    def read_rows(self, start: int, size: int, field_names: list[str]) -> pl.DataFrame:
        import pyarrow as pa

        groups = range(self._metadata.num_row_groups)
        offsets = list(accumulate((self._metadata.row_group(group).num_rows for group in groups), initial=0))
        overlapping = [group for group in groups if offsets[group + 1] > start and size]
        offset, batches = offsets[overlapping[0]] if overlapping else 0, []
        with _open_arrow_file(self._path, self._metadata) as file:
            schema = pa.schema(map(file.schema_arrow.field, field_names))
            reader = file.iter_batches(row_groups=overlapping, columns=field_names) if overlapping else ()
            for batch in reader:
                if offset + len(batch) > start:
                    batches.append(batch.select(field_names)[max(start - offset, 0) : start + size - offset])
                if (offset := offset + len(batch)) >= start + size:
                    break
        table = pa.Table.from_batches(batches, schema)
        return pl.DataFrame(list(map(_convert_column, field_names, table.columns, strict=True)))


def _open_arrow_file(path: Path, metadata: Any = None) -> Any:
    import pyarrow.parquet as pq

    # In nanoseconds, the default, Spark's INT96 timestamps overflow after the year 2262.
    return pq.ParquetFile(path, metadata=metadata, coerce_int96_timestamp_unit="us")


def _inspect_file(path: Path) -> tuple[_PolarsReader | _ArrowReader, Collection[str], Collection[str]]:
    """Return a reader that supports the file's types, its pandas index fields and its categorical fields."""
    import pyarrow as pa

    try:
        with _open_arrow_file(path) as file:
            metadata, schema = file.metadata, file.schema_arrow
    except pa.ArrowNotImplementedError:  # 128-bit integers, which only polars writes
        return _PolarsReader(path), (), ()
    entries = metadata.metadata or {}
    if encoded := entries.get(b"ARROW:schema"):  # `schema_arrow` restores only dictionaries of strings
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
    categorical = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    pandas_schema = json.loads(entries.get(b"pandas", "{}"))
    categorical.update(
        column.get("field_name", column["name"])
        for column in pandas_schema.get("columns", ())
        if column["pandas_type"] == "categorical"
    )
    # A RangeIndex is described by a dictionary, and has no field.
    index = [level for level in pandas_schema.get("index_columns", ()) if isinstance(level, str)]
    has_int96 = any(column.physical_type == "INT96" for column in metadata.schema)
    needs_arrow = has_int96 or any(map(_is_unsupported, schema.types))
    return _ArrowReader(path, metadata) if needs_arrow else _PolarsReader(path), index, categorical


def _is_unsupported(arrow_type: Any) -> bool:
    """Return whether `arrow_type` contains what polars lacks: an offset time zone or a wide decimal."""
    import pyarrow as pa

    if pa.types.is_timestamp(arrow_type):
        return (arrow_type.tz or "").startswith(("+", "-"))
    if pa.types.is_decimal(arrow_type):
        return arrow_type.precision > _MAX_POLARS_PRECISION
    if pa.types.is_dictionary(arrow_type):
        return _is_unsupported(arrow_type.value_type)
    return any(_is_unsupported(arrow_type.field(index).type) for index in range(arrow_type.num_fields))


def _convert_column(name: str, column: Any) -> pl.Series:
    """Convert an Arrow column to the nearest polars type."""
    import pyarrow as pa

    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    elif pa.types.is_decimal(column.type) and column.type.precision <= _MAX_POLARS_PRECISION:
        column = column.cast(pa.decimal128(column.type.precision, column.type.scale))
    elif pa.types.is_decimal(column.type):  # integers stay text, so that long labels stay exact
        text = column.cast(pa.string())
        column = text.cast(pa.float64()) if column.type.scale else text
    elif pa.types.is_nested(column.type):  # only its type is ever used, in the error that rejects it
        column = pa.nulls(len(column), pa.list_(pa.null()))
    return pl.Series(name, column)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise the errors that a corrupt file causes as `TableError`."""
    import pyarrow as pa

    library_errors = pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError
    pandas_metadata_errors = ValueError, KeyError, TypeError, AttributeError
    try:
        yield
    except library_errors + pandas_metadata_errors as error:
        if isinstance(error, MemoryError):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise TableError(f"The Parquet file is damaged or incomplete: {cause}.") from error
