"""Reading a Parquet dataset too large for one process: its schema from a sample, and its rows by chunk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.tables.base import RawTable
from stagewise.tables.columns import Column, restyle_columns
from stagewise.tables.conversion import HEAD_ROWS, get_batch_row_count, to_raw_frame
from stagewise.tables.formats import open_table
from stagewise.tables.identifiers import drop_identifiers, find_identifier_type
from stagewise.tables.names import find_column, find_target_column
from stagewise.tables.options import ReadOptions
from stagewise.tables.parquet import ROW_NUMBER, to_raw_table
from stagewise.tables.parquet_dataset import ParquetChunk, ParquetDataset, concatenate_rows, serialize_rows
from stagewise.tables.reading import RowBatch, Table, infer_table
from stagewise.tables.schema import TableSchema, match_columns

MapFunction = Callable[..., Iterator[Any]]
"""Called as `(function, items, *shared)`, it yields each `function(item, *shared)`, possibly from workers."""

SAMPLE_ROWS = 100_000
_SAMPLE_RUN_COUNT = 50  # a sorted column shows its duplicates in consecutive rows, but not in scattered ones
_MAX_LABELS = 10_001  # one more than the maximum class count of distributed training


def get_sample_size(column_count: int) -> int:
    """Return the maximum number of rows of `column_count` columns to collect in one process."""
    return min(SAMPLE_ROWS, max(2 * get_batch_row_count(column_count), 20 * _SAMPLE_RUN_COUNT))


def read_rows_at(
    indices: NDArray[np.int64], chunks: Iterable[ParquetChunk], map_function: MapFunction
) -> pl.DataFrame:
    """Return the rows at the sorted, 0-based dataset `indices`, in their stored types."""
    selections = (
        (chunk, indices[slice(*indices.searchsorted([chunk.before, chunk.before + chunk.size]))])
        for chunk in chunks
    )
    return concatenate_rows(map_function(_read_selection, (pair for pair in selections if len(pair[1]))))


def _read_selection(selection: tuple[ParquetChunk, NDArray[np.int64]]) -> pl.DataFrame:
    chunk, indices = selection
    return chunk.read_rows()[indices - chunk.before]


def read_training_sample(
    dataset: ParquetDataset, chunks: list[ParquetChunk], options: ReadOptions, map_function: MapFunction
) -> Table:
    """Return a sample of `dataset`, with a schema that is valid for all of its rows.

    The sample consists of evenly spaced runs of consecutive rows, and of the rows that `_SampleGaps` selects.
    Its notes do not count the unlabelled rows.
    """
    sample_size = get_sample_size(len(dataset.names))
    run_length, is_complete = sample_size // _SAMPLE_RUN_COUNT, dataset.height <= sample_size
    starts = np.arange(_SAMPLE_RUN_COUNT) * (dataset.height - run_length) // (_SAMPLE_RUN_COUNT - 1)
    indices = (
        np.arange(dataset.height) if is_complete else np.add.outer(starts, np.arange(run_length)).ravel()
    )
    sample = read_rows_at(indices, chunks, map_function)
    if not is_complete:
        gaps = _SampleGaps.from_sample(sample, dataset.names, options)
        extra_rows = sample.clear()
        for rows in map_function(_read_gap_rows, chunks, gaps):
            if rows is not None:
                extra_rows = concatenate_rows([extra_rows, rows])
                extra_rows = extra_rows.filter(gaps.select_rows(extra_rows))
        sample = concatenate_rows([sample, extra_rows])

    with open_table(serialize_rows(sample), options) as file:
        sample_fraction = 1.0 if is_complete else sample_size / dataset.height
        table = infer_table(file, options, note_unlabelled=False, sample_fraction=sample_fraction)
    table = replace(table, rows_read=dataset.height)
    if is_complete:
        return table
    table = _drop_counters(
        table, run_length, {find_column(name, dataset.names, "--keep") for name in options.keep}
    )
    note = f"Inferred the column types from {sample.height:,} rows sampled throughout the data."
    return replace(table, notes=(*table.notes, note))


@dataclass(frozen=True)
class _SampleGaps:
    """What a sample may lack: labels other than `known_labels`, and any value in the `empty_columns`."""

    target: str
    missing: tuple[str, ...]
    known_labels: list[str]
    empty_columns: list[str]

    @classmethod
    def from_sample(cls, sample: pl.DataFrame, names: list[str], options: ReadOptions) -> _SampleGaps:
        """Find the gaps of `sample` among the columns `names`, except those that `options` drops."""
        target = find_target_column(options.target, names)
        excluded = {target, *(find_column(name, names, "--drop") for name in options.drop)}
        gaps = cls(target, options.missing, [], [name for name in names if name not in excluded])
        labels, masks = gaps._scan_rows(sample)
        known_labels = labels.drop_nulls().unique().head(_MAX_LABELS).to_list()
        return cls(target, options.missing, known_labels, [name for name in masks if not masks[name].any()])

    def select_rows(self, rows: pl.DataFrame) -> pl.Series:
        """Return a mask of the first row with each new label, and with a value in each empty column."""
        labels, masks = self._scan_rows(rows)
        is_new = labels.is_first_distinct() & ~labels.is_in(self.known_labels).fill_null(True)
        is_selected = is_new & (is_new.cum_sum() <= _MAX_LABELS - len(self.known_labels))
        for has_value in masks.values():
            is_selected |= has_value & has_value.is_first_distinct()
        return is_selected

    def _scan_rows(self, rows: pl.DataFrame) -> tuple[pl.Series, dict[str, pl.Series]]:
        """Return the labels as text, and for each empty column a mask of the labelled rows with a value."""
        names = [self.target, *self.empty_columns]
        raw = to_raw_table(rows[[name for name in (*names, ROW_NUMBER) if name in rows]], {self.target})
        masks = {name: Column(name, "text").mask_missing(raw, self.missing).is_not_null() for name in names}
        return raw.frame[self.target], {name: masks[self.target] & masks[name] for name in self.empty_columns}


def _read_gap_rows(chunk: ParquetChunk, gaps: _SampleGaps) -> pl.DataFrame | None:
    """Return the rows of `chunk` that fill `gaps`. The other columns are read only if there are such rows."""
    mask = gaps.select_rows(chunk.read_rows({gaps.target, *gaps.empty_columns}))
    return chunk.read_rows().filter(mask) if mask.any() else None


def _drop_counters(table: Table, run_length: int, keep: set[str]) -> Table:
    """Return a sampled `table` without its row counters, except those in `keep`.

    A counter jumps between the runs of the sample, so it can be detected only within one run.
    """
    identifier_types, notes = {}, list(table.notes)
    for column in table.schema.features:
        values = table.features[column.name]
        is_candidate = column.kind == "number" and column.name not in keep and len(table.schema.features) > 1
        found = find_identifier_type(column, values.head(run_length // 2)) if is_candidate else None
        identifier_types[column] = found if found and values.drop_nulls().is_unique().all() else None
    schema = replace(table.schema, features=drop_identifiers(identifier_types, notes))
    features = table.features[[column.name for column in schema.features]]
    return replace(table, features=features, schema=schema, notes=tuple(notes))


@dataclass(frozen=True)
class ChunkReader:
    """Parses the chunks of one dataset by a fixed schema, so that no value depends on its chunk.

    Attributes:
        schema: The columns, in the styles of this dataset.
        names: Maps the schema's name of each column to read to its name in the dataset.
        id_names: The dataset's columns to copy as text.
    """

    schema: TableSchema
    names: dict[str, str]
    id_names: tuple[str, ...] = ()

    @classmethod
    def for_training(cls, schema: TableSchema) -> ChunkReader:
        """Return a reader for the dataset from which `schema` was inferred."""
        return cls(
            schema, {column.name: column.name for column in (*schema.list_inputs(), schema.target.column)}
        )

    @classmethod
    def for_prediction(
        cls, dataset: ParquetDataset, schema: TableSchema, options: ReadOptions, id_names: Sequence[str] = ()
    ) -> ChunkReader:
        """Return a reader for the features of another `dataset`, whose first rows determine the styles."""
        schema = replace(schema.with_missing(options.missing), weight=None)
        id_names = tuple(find_column(name, dataset.names, "--id") for name in id_names)
        reader = cls(schema, match_columns(dataset, schema, options, include_target=False), id_names)
        head = reader._to_raw_table(dataset.read_first_rows(HEAD_ROWS, reader.names.values()))
        columns = restyle_columns(schema.list_inputs(), head, replace(options, missing=schema.missing))
        return replace(reader, schema=schema.with_inputs(columns))

    def read_batch(self, chunk: ParquetChunk) -> RowBatch:
        """Return every row of `chunk`, to predict."""
        rows = chunk.read_rows({*self.names.values(), *self.id_names})
        raw = self._to_raw_table(rows)
        with chunk.locate_errors():
            ids = [to_raw_frame(rows[name].to_frame(), {name}).to_series() for name in self.id_names]
            return RowBatch(self.schema.read_features(raw), self.schema.read_offsets(raw), ids)

    def read_labelled_rows(self, chunk: ParquetChunk, *, features: bool = True) -> Table:
        """Return the labelled rows of `chunk`. If `features` is false, only the labels are read."""
        schema, target = self.schema, self.schema.target.column
        raw = self._to_raw_table(chunk.read_rows(self.names.values() if features else [target.name]))
        raw = raw.filter(target.mask_missing(raw, schema.missing).is_not_null())
        with chunk.locate_errors():
            frame = schema.read_features(raw) if features else pl.DataFrame()
            labels = schema.target.read(raw, schema.missing)
            weights, offsets = (
                (schema.read_weights(raw), schema.read_offsets(raw)) if features else (None, None)
            )
        frame = frame.cast({pl.String: pl.Categorical})  # or the estimator would infer the types again
        return Table(frame, labels, raw.row_numbers, schema, chunk.size, frame.width, (), weights, offsets)

    def _to_raw_table(self, rows: pl.DataFrame) -> RawTable:
        """Convert stored `rows` to a raw table with the schema's column names."""
        columns = [rows[old].alias(new) for new, old in self.names.items() if old in rows]
        as_text = self.names.keys() - self.schema.get_numeric_names()
        return to_raw_table(pl.DataFrame([rows[ROW_NUMBER], *columns]), as_text)
