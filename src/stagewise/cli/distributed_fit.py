"""`stagewise fit --scheduler`. The rows stay on the workers; the client receives statistics and samples."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stagewise.cli.algorithms import ALGORITHMS, EstimatorConfig, format_flags
from stagewise.cli.cluster import ClusterMap, connect_to_scheduler, is_parquet_input, open_parquet_dataset
from stagewise.cli.console import InputError, prefix_errors, show_spinner
from stagewise.cli.fit import (
    FitRequest,
    FitResult,
    TrainingSet,
    TrainTestSplit,
    fit_and_score,
    read_test_file,
    record_duration,
    validate_holdout,
    validate_split_weights,
)
from stagewise.cli.holdout import (
    HOLDOUT_FRACTION,
    LabeledRows,
    add_group_option,
    encode_rows,
    extract_groups,
    select_test_rows,
)
from stagewise.cli.labels import encode_targets, get_class_labels
from stagewise.cli.paths import InputFile
from stagewise.cli.scores import compute_baseline
from stagewise.data.duplicates import RowSketch, hash_rows
from stagewise.data.splits import count_holdout, select_holdout_by_hash
from stagewise.tables import Table
from stagewise.tables.chunked import ChunkReader, get_sample_size, read_rows_at, read_training_sample
from stagewise.tables.conversion import get_batch_row_count
from stagewise.tables.messages import TableError, format_count, quote_value
from stagewise.tables.parquet_dataset import ParquetChunk, ParquetDataset, serialize_rows

_MIN_CHUNK_COUNT = 64  # so that a single large file is distributed too
_MIN_CHUNK_ROWS = 10_000
_MAX_BATCHES_PER_CHUNK = 8
_WEIGHT_NAME, _OFFSET_NAME = "__stagewise_weight__", "__stagewise_offset__"


def run_distributed_fit(request: FitRequest, scheduler: str) -> FitResult:
    """Read and split the table on the workers of `scheduler`, and call `fit_and_score`."""
    config, options, test = request.config, request.options, request.test
    _validate_distributable(config, [options.task] if options.task else ALGORITHMS[config.algorithm].tasks)
    dataset = open_parquet_dataset(request.data)
    test_dataset = open_parquet_dataset(test) if test and is_parquet_input(test) else None
    seconds: dict[str, float] = {}
    with connect_to_scheduler(scheduler) as cluster_map:
        with record_duration("read", seconds):
            with prefix_errors(request.data.name), show_spinner(f"Reading {request.data.name}"):
                chunks = _list_chunks(dataset)
                if request.group is not None:
                    options = add_group_option(options, request.group, dataset.names)
                table = read_training_sample(dataset, chunks, options, cluster_map)
                _validate_distributable(config, [table.schema.target.task])
                split = _split_chunks(request, table, chunks, cluster_map)
            if test is not None:
                if test_dataset is not None:
                    test = _sample_test_file(test.name, test_dataset, request.seed, cluster_map, split.notes)
                test_rows = read_test_file(test, split.table.schema, request.options, split.notes)
                split = split._replace(test=test_rows, test_row_count=len(test_rows.y))
        return fit_and_score(request, split, seconds)


def _validate_distributable(config: EstimatorConfig, tasks: Collection[str]) -> None:
    """Raise if the estimator of `config` supports distributed training for none of `tasks`."""

    def is_local_only(task: str, **settings: Any) -> bool:
        return bool(replace(config, settings=settings).create_estimator(task).find_local_only_setting())

    local_only_tasks = []
    for task in tasks:
        # Options that are invalid for one of several candidate tasks only rule that task out.
        with suppress(InputError) if len(tasks) > 1 else nullcontext():
            if not is_local_only(task, **config.settings):
                return
            local_only_tasks.append(task)
    if not local_only_tasks:
        return
    task = local_only_tasks[0]
    cause = f"{task} with --algorithm {config.algorithm}".capitalize()
    if not is_local_only(task):
        cause = " and ".join(
            f"{format_flags([option])} {value}"
            for option, value in config.settings.items()
            if is_local_only(task, **{option: value})
        )
    raise InputError(f"{cause} cannot be distributed. Change that, or leave out --scheduler.")


def _list_chunks(dataset: ParquetDataset) -> list[ParquetChunk]:
    """Split `dataset` into chunks. They, and so the held-out rows, do not depend on the worker count."""
    chunk_rows = max(_MIN_CHUNK_ROWS, -(-dataset.height // _MIN_CHUNK_COUNT))
    return list(
        dataset.iterate_chunks(
            min(chunk_rows, _MAX_BATCHES_PER_CHUNK * get_batch_row_count(len(dataset.names)))
        )
    )


def _sample_test_file(
    name: str, dataset: ParquetDataset, seed: int, cluster_map: ClusterMap, notes: list[str]
) -> InputFile:
    """Return a random sample of `dataset` as an in-memory file. If it omits rows, append to `notes`."""
    sample_size = min(dataset.height, get_sample_size(len(dataset.names)))
    if sample_size < dataset.height:
        notes.append(f"{name}: Scored on a random sample of {sample_size:,} of its {dataset.height:,} rows.")
    indices = np.sort(np.random.default_rng(seed).choice(dataset.height, sample_size, replace=False))
    with prefix_errors(name), show_spinner(f"Reading {name}"):
        return InputFile(name, serialize_rows(read_rows_at(indices, _list_chunks(dataset), cluster_map)))


class _ChunkCounts(NamedTuple):
    """A chunk's labelled rows, the test rows of a random split, and its first unlabelled row's number."""

    labeled_count: int
    test_count: int
    first_unlabeled_row: int | None


@dataclass(frozen=True)
class _ChunkSplit:
    """A chunk, the number of its labelled rows that are held out, and the number of those that are scored."""

    chunk: ParquetChunk
    test_count: int = 0
    scored_count: int = 0


class _TargetStatistics(NamedTuple):
    """Mergeable statistics of a set of targets. `sums / weight` is their baseline."""

    row_count: int = 0
    weight: float = 0.0
    sums: Any = 0.0
    minimum: float = np.inf
    maximum: float = -np.inf

    @classmethod
    def from_rows(cls, rows: LabeledRows, labels: Sequence[str]) -> _TargetStatistics:
        if not len(y := rows.y):
            return cls()
        weight = len(y) if rows.weights is None else rows.weights.sum()
        return cls(
            len(y), weight, weight * np.array(compute_baseline(y, labels, rows.weights)), y.min(), y.max()
        )

    def merge_with(self, other: _TargetStatistics) -> _TargetStatistics:
        extrema = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        return _TargetStatistics(
            self.row_count + other.row_count, self.weight + other.weight, self.sums + other.sums, *extrema
        )


@dataclass(frozen=True)
class _ChunkLoader:
    """The tasks that workers run on a chunk. Each rereads it, so workers retain only the rows of a fit."""

    reader: ChunkReader
    ordered: bool
    seed: int
    feature_names: list[str]
    group_column: str | None
    has_duplicates: bool = False

    def sketch_rows(self, chunk: ParquetChunk) -> RowSketch:
        """Return a sketch from which duplicate rows are detected across chunks."""
        table = self.reader.read_labelled_rows(chunk)
        return RowSketch.from_rows(encode_rows(table.features), self._encode_targets(table))

    def count_rows(self, chunk: ParquetChunk) -> _ChunkCounts:
        """Count the labelled and test rows of `chunk`. Features are read only if the split hashes them."""
        table = self.reader.read_labelled_rows(
            chunk, features=self.has_duplicates or self.group_column is not None
        )
        row_numbers = np.arange(chunk.before, chunk.before + chunk.size) + 1
        unlabeled_rows = np.setdiff1d(row_numbers, table.row_numbers.to_numpy(), assume_unique=True)
        test_count = int(self._select_test_rows(chunk, table, self._encode_targets(table)).sum())
        return _ChunkCounts(len(table.labels), test_count, next(map(int, unlabeled_rows), None))

    def summarize_split(self, split: _ChunkSplit) -> tuple[_TargetStatistics, _TargetStatistics, LabeledRows]:
        """Return the statistics of all rows, those of the training rows, and the test rows to score."""
        rows, is_test = self._load_rows(split)
        is_scored = np.zeros_like(is_test)
        rng = np.random.default_rng([self.seed, split.chunk.before])
        is_scored[rng.choice(np.flatnonzero(is_test), split.scored_count, replace=False)] = True
        labels = get_class_labels(self.reader.schema)
        total, train = (
            _TargetStatistics.from_rows(part, labels) for part in (rows, rows.take_rows(None, ~is_test))
        )
        return total, train, rows.filter_rows(is_scored)

    def load_training_frame(self, split: _ChunkSplit) -> Any:
        """Return the training rows as a pandas data frame with the target, weights and offsets."""
        rows, is_test = self._load_rows(split)
        return _to_pandas(rows.filter_rows(~is_test), self.reader.schema.target.column.name)

    def _load_rows(self, split: _ChunkSplit) -> tuple[LabeledRows, NDArray[np.bool_]]:
        """Return the labelled rows of the chunk, and a mask of its test rows."""
        table = self.reader.read_labelled_rows(split.chunk)
        y = self._encode_targets(table)
        if split.test_count and not self.ordered:
            is_test = self._select_test_rows(split.chunk, table, y)
        else:
            is_test = np.arange(len(y)) >= len(y) - split.test_count
        return LabeledRows(table.features[self.feature_names], y, table.weights, table.offsets), is_test

    def _encode_targets(self, table: Table) -> NDArray:
        labels = get_class_labels(table.schema)
        y = encode_targets(table, labels)
        if labels and (y == len(labels)).any():  # the schema has every label, unless there are too many
            name = quote_value(table.schema.target.column.name)
            raise TableError(f"The target, {name}, has too many distinct values for classification.")
        return y

    def _select_test_rows(self, chunk: ParquetChunk, table: Table, y: NDArray) -> NDArray[np.bool_]:
        """Return a mask of random test rows. Groups and duplicates span chunks, so a hash selects them."""
        if self.group_column is None and not self.has_duplicates:
            is_classification = bool(self.reader.schema.target.classes)
            return select_test_rows(None, y, is_classification, self.seed + (chunk.before << 32))
        columns = table.features if self.group_column is None else table.features[[self.group_column]]
        return select_holdout_by_hash(hash_rows(encode_rows(columns)), HOLDOUT_FRACTION, self.seed)


def _create_loader(
    request: FitRequest, table: Table, chunks: list[ParquetChunk], cluster_map: ClusterMap
) -> tuple[_ChunkLoader, Table]:
    """Return the loader, and `table` without its group column."""
    reader, group_values = ChunkReader.for_training(table.schema), None
    if not request.ordered:
        table, group_values = extract_groups(table, request.group, request.options.keep)
    group_column = None if group_values is None else group_values.name
    loader = _ChunkLoader(reader, request.ordered, request.seed, table.features.columns, group_column)
    if request.ordered or request.test is not None or group_column is not None:
        return loader, table
    sketch = reduce(lambda *pair: RowSketch.merge(pair), cluster_map(loader.sketch_rows, chunks))
    return replace(loader, has_duplicates=sketch.has_copies()), table


def _split_chunks(
    request: FitRequest, table: Table, chunks: list[ParquetChunk], cluster_map: ClusterMap
) -> TrainTestSplit:
    """Hold out test rows from `chunks`, and fetch a sample of them. `table` is a sample of the chunks."""
    loader, table = _create_loader(request, table, chunks, cluster_map)
    counts: list[_ChunkCounts] = list(cluster_map(loader.count_rows, chunks))
    offsets = np.cumsum([0, *(count.labeled_count for count in counts)])
    labeled_count, notes = int(offsets[-1]), list(table.notes)
    if first_row := next(filter(None, (count.first_unlabeled_row for count in counts)), None):
        rows = format_count(table.rows_read - labeled_count, "row")
        target_name = quote_value(table.schema.target.column.name)
        notes.insert(0, f"Left out {rows} with no {target_name} (first: row {first_row}).")

    if request.ordered:
        test_start = labeled_count - count_holdout(labeled_count, HOLDOUT_FRACTION)
        test_counts = np.diff(np.maximum(offsets, test_start))
    else:
        test_counts = np.array([count.test_count if request.test is None else 0 for count in counts])
    test_total = int(test_counts.sum())
    scored_total = min(test_total, get_sample_size(table.features.width))
    # Each chunk contributes to the scored sample in proportion to its test rows.
    scored_counts = np.diff(np.cumsum([0, *test_counts]) * scored_total // max(test_total, 1))
    splits = [
        _ChunkSplit(chunk, int(test_counts[index]), int(scored_counts[index]))
        for index, chunk in enumerate(chunks)
        if counts[index].labeled_count
    ]

    total, train, samples = _TargetStatistics(), _TargetStatistics(), []
    for chunk_total, chunk_train, sample in cluster_map(loader.summarize_split, splits):
        total, train = total.merge_with(chunk_total), train.merge_with(chunk_train)
        samples.append(sample)
    if request.test is None:
        usable_count = test_total if train.row_count else 0
        validate_holdout(request, usable_count, train.minimum < train.maximum, loader.group_column)
    test = LabeledRows.concatenate(samples)
    if test.weights is not None:
        validate_split_weights(request, train.weight, test.weights.sum() if request.test is None else 1.0)
    all_rows = _create_training_set(loader, [_ChunkSplit(split.chunk) for split in splits], total, test)
    train_set = _create_training_set(loader, splits, train, test)
    return TrainTestSplit(table, notes, all_rows, train_set, test, test_total, None, loader.group_column)


def _create_training_set(
    loader: _ChunkLoader, splits: list[_ChunkSplit], statistics: _TargetStatistics, template: LabeledRows
) -> TrainingSet:
    """Return the training rows of `splits` as lazy Dask collections with the dtypes of `template`."""
    import dask.dataframe as dd

    target_name = loader.reader.schema.target.column.name
    meta = _to_pandas(template.take_rows(template.X.clear(), slice(0)), target_name)
    frame = dd.from_map(loader.load_training_frame, splits, meta=meta, enforce_metadata=False)
    baseline = tuple((statistics.sums / statistics.weight).tolist())
    weights, offsets = (frame[name] if name in meta else None for name in (_WEIGHT_NAME, _OFFSET_NAME))
    return TrainingSet(
        frame[template.X.columns], frame[target_name], statistics.row_count, baseline, None, weights, offsets
    )


def _to_pandas(rows: LabeledRows, target_name: str) -> Any:
    columns = {target_name: rows.y, _WEIGHT_NAME: rows.weights, _OFFSET_NAME: rows.offsets}
    return rows.X.with_columns(
        pl.Series(name, values) for name, values in columns.items() if values is not None
    ).to_pandas()
