"""Validate and encode Dask data on the workers that hold it. Only counts are sent to the client."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from numpy.typing import NDArray

from stagewise.data.duplicates import RowSketch, hash_rows
from stagewise.data.feature_matrix import FeatureMatrix
from stagewise.data.labeled_data import LabeledData
from stagewise.data.schema import Schema
from stagewise.data.splits import select_holdout_by_hash
from stagewise.distributed.cluster import gather_results, get_active_client
from stagewise.distributed.collections import get_partition_lengths, is_dask_collection, list_partitions
from stagewise.estimators import targets
from stagewise.estimators.fit_data import DataValidator, FitArguments, FitData, count_scores
from stagewise.runtime.span import Floats, Ints

_MIN_TRAINING_ROWS = 5  # a class that would be left with fewer gives no rows to early stopping

type RawPartition = tuple[Any, Any, Any, Any]  # X, y, the weights and the offsets


class DataPartition(NamedTuple):
    """A partition's encoded rows, with their indices among all rows."""

    data: LabeledData
    global_row_indices: Ints


class RemotePartition(NamedTuple):
    """The future of a `DataPartition`, and its number of rows."""

    future: Any
    n_rows: int


class _PartitionStatistics(NamedTuple):
    """Category and class counts of a partition's rows of positive weight. Regression has one class, 0."""

    columns: Schema
    categories: dict[int, Counter[str]]
    classes: NDArray[Any]
    class_counts: Ints
    class_weights: Floats


def read_distributed_data(
    validator: DataValidator,
    local_only_setting: str | None,
    arguments: FitArguments,
    schema: Schema | None,
    holdout_fraction: float,
    random: np.random.RandomState,
) -> FitData:
    """`DataValidator.read_fit_data` for Dask data. The training and validation rows stay on the workers.

    If the estimator has a ``local_only_setting``, raise `ValueError` before any data is read.
    """
    X, y, X_val = arguments.X, arguments.y, arguments.X_val
    if np.ndim(y) == 2 and np.shape(y)[1] != 1:
        local_only_setting = "A y of several columns"
    elif hasattr(X, "numblocks") and (X.ndim != 2 or type(X._meta) is not np.ndarray):
        local_only_setting = "An X that is sparse, or not two-dimensional,"
    if local_only_setting:
        raise ValueError(f"{local_only_setting} cannot be distributed. Do without it, or pass X.compute().")
    client = get_active_client()
    table = _DistributedTable(
        client, validator, (X, y, arguments.sample_weight, arguments.offset), is_training=True
    )
    schema = schema or table.learn_schema()
    classes = table.weighted_classes if validator.is_classifier else None
    training, validation = table.encode_partitions(schema, classes), None
    if is_dask_collection(X_val):
        columns = X_val, arguments.y_val, arguments.sample_weight_val, arguments.offset_val
        validation_table = _DistributedTable(client, validator, columns, is_training=False)
        if classes is not None:
            validator.encode_target(validation_table.weighted_classes, classes)  # rejects an unknown label
        validation = validation_table.encode_partitions(schema, classes)
    elif data := validator.read_validation_data(arguments, schema, classes):
        validation = [client.submit(DataPartition, data, np.arange(len(data.y)), pure=False)]
    elif holdout_fraction:
        fractions: Any = holdout_fraction
        if classes is not None:
            n_training_rows = table.class_counts[np.isin(table.classes, classes)] * (1 - holdout_fraction)
            fractions = np.where(n_training_rows < _MIN_TRAINING_ROWS, 0.0, holdout_fraction)
        training, validation = _split_partitions(client, training, fractions, random.randint(2**31 - 1))

    sizes = gather_results(client, client.map(_count_rows, [*training, *(validation or ())], pure=False))
    if not sum(sizes[: len(training)]) or (validation and not sum(sizes[len(training) :])):
        raise ValueError(
            f"early_stopping cannot hold out {holdout_fraction:.0%} of {sum(sizes)} rows. "
            "Give more rows, or X_val and y_val."
        )
    non_empty = [RemotePartition(future, size) for future, size in zip(training, sizes, strict=False) if size]
    return FitData(schema, classes, (), non_empty, validation)


def concatenate_partitions(partitions: list[DataPartition]) -> DataPartition:
    """Concatenate the rows of one or more partitions."""
    if len(partitions) == 1:
        return partitions[0]
    blocks, indices = zip(*partitions, strict=True)
    matrix = np.concatenate([block.inputs.matrix for block in blocks])
    weights = None if blocks[0].weights is None else np.concatenate([block.all_weights for block in blocks])
    offsets = None if blocks[0].offsets is None else np.concatenate([block.offsets for block in blocks])
    y = np.concatenate([block.y for block in blocks])
    data = LabeledData(FeatureMatrix(matrix, matrix), y, weights, offsets)
    return DataPartition(data, np.concatenate(indices))


class _DistributedTable:
    """X, y, the weights and the offsets as one future for each non-empty partition.

    Attributes
    ----------
    classes, class_counts : arrays of shape (n_classes,)
        The labels of the rows of positive sample weight, and their numbers of rows.
    weighted_classes : array
        Those of ``classes`` whose class weight is positive.
    """

    def __init__(
        self, client: Any, validator: DataValidator, arguments: RawPartition, is_training: bool
    ) -> None:
        (X, y, weights, offset), suffix = arguments, "" if is_training else "_val"
        self._client, self._owner = client, validator.estimator_name
        y = y if is_dask_collection(y) else targets.validate_target_column(y, validator.estimator_name)
        named_columns = {"y": y, "sample_weight": weights, "offset": offset}
        columns = [align_column(client, X, column, name + suffix) for name, column in named_columns.items()]
        futures = client.compute(
            [
                dask.delayed(_run_in_partition)(
                    _validate_partition, index, *arguments, validator.estimator_name
                )
                for index, arguments in enumerate(zip(list_partitions(X), *columns, strict=True))
            ]
        )
        statistics = gather_results(
            client, client.map(_compute_statistics, futures, has_classes=validator.is_classifier, pure=False)
        )
        self._futures = {index: future for index, future in enumerate(futures) if statistics[index]}
        self._statistics: list[_PartitionStatistics] = list(filter(None, statistics))
        if not self._statistics:
            raise ValueError("X has no rows, or all of their weights are zero.")
        _, _, labels, counts, label_weights = zip(*self._statistics, strict=True)
        self.classes, indices = targets.encode_classes(np.concatenate(labels))
        self.class_counts = np.bincount(indices, np.concatenate(counts))
        targets.validate_class_count(len(self.classes), int(self.class_counts.sum()))
        self._class_factors, self.weighted_classes = None, self.classes
        if validator.class_weights:  # which treat each class as one row with the class's total weight
            totals: Any = np.bincount(indices, np.concatenate(label_weights))
            self._class_factors = validator.apply_class_weights(self.classes, totals, is_training) / totals
            self.weighted_classes = self.classes[self._class_factors > 0]

    def learn_schema(self) -> Schema:
        """Return the schema of the whole table, with the categories of every partition."""
        counts: dict[int, Counter[str]] = {}
        for statistics in self._statistics:
            for column, partition_counts in statistics.categories.items():
                counts.setdefault(column, Counter()).update(partition_counts)
        return self._statistics[0].columns.with_categories(counts)

    def encode_partitions(self, schema: Schema, classes: Any) -> list[Any]:
        """Return the future of a `DataPartition` for each partition."""
        sizes = [
            int(part.class_counts[targets.find_class_indices(part.classes, self.weighted_classes) >= 0].sum())
            for part in self._statistics
        ]
        encoder = self._client.submit(
            _PartitionEncoder, schema, classes, self.classes, self._class_factors, self._owner, pure=False
        )
        return [
            self._client.submit(
                _run_in_partition, _encode_partition, index, future, encoder, start, pure=False
            )
            for (index, future), start in zip(
                self._futures.items(), accumulate(sizes, initial=0), strict=False
            )
        ]


def align_column(client: Any, X: Any, column: Any, name: str) -> list[Any]:
    """Return ``column``, the argument called ``name``, partitioned like X. ``client`` may be None."""
    lengths = get_partition_lengths(X)
    if column is None or np.isscalar(column):
        return [column] * len(lengths)
    if is_dask_collection(column) and any(map(math.isnan, column_lengths := get_partition_lengths(column))):
        if len(column_lengths) != len(lengths):
            raise ValueError(
                f"{name} has {len(column_lengths)} partitions of unknown length and X has "
                f"{len(lengths)}. Take both from one data frame, or call compute_chunk_sizes()."
            )
        return list_partitions(column)
    if any(map(math.isnan, lengths)):
        tasks = list(map(dask.delayed(len), list_partitions(X)))
        lengths = tuple(gather_results(client, client.compute(tasks)) if client else dask.compute(*tasks))
    column = column if is_dask_collection(column) else da.from_array(np.asarray(column), chunks=-1)
    if len(column) != sum(lengths):
        raise ValueError(f"X has {sum(lengths)} rows and {name} has {len(column)}.")
    return list_partitions(column.rechunk({0: lengths}))


def _split_partitions(client: Any, partitions: list[Any], fractions: Any, seed: int) -> tuple[Any, Any]:
    """Return futures of the training and the validation rows, which do not depend on the partitioning."""
    sketch = RowSketch.merge(gather_results(client, client.map(_sketch_partition, partitions, pure=False)))
    options = {"fractions": fractions, "seed": seed, "has_copies": sketch.has_copies(), "pure": False}
    return (
        client.map(_select_rows, partitions, is_holdout=False, **options),
        client.map(_select_rows, partitions, is_holdout=True, **options),
    )


# The rest runs on the workers.


class _PartitionEncoder(NamedTuple):
    """The parameters of `_encode_partition`. ``class_factors`` multiply the weights of ``table_classes``."""

    schema: Schema
    classes: Any
    table_classes: NDArray[Any]
    class_factors: Floats | None
    estimator_name: str


def _run_in_partition(function: Callable[..., Any], index: int, *args: Any) -> Any:
    """Call ``function``, and prefix a `ValueError` with the partition's index."""
    try:
        return function(*args)
    except ValueError as error:
        raise ValueError(f"In partition {index}: {error}") from None


def _validate_partition(
    X: Any, y: Any, weights: Any, offset: Any, estimator_name: str
) -> RawPartition | None:
    """Return None if no row has a positive weight. Otherwise keep all rows, so that all are validated."""
    if y is not None and np.shape(y)[0] != X.shape[0]:
        raise ValueError(f"X has {X.shape[0]} rows, and y has {np.shape(y)[0]}.")
    is_indexed = hasattr(X, "iloc") and hasattr(y, "iloc")
    if is_indexed and not X.index.equals(y.index) and X.index.sort_values().equals(y.index.sort_values()):
        raise ValueError("X and y have their rows in different orders. Take both from one persisted frame.")
    if not X.shape[0] or (weights is not None and not np.any(np.asarray(weights))):
        return None
    return (
        X,
        targets.validate_target_column(y, estimator_name),
        targets.validate_sample_weight(weights, X.shape[0]),
        offset,
    )


def _compute_statistics(partition: RawPartition | None, has_classes: bool) -> _PartitionStatistics | None:
    if partition is None:
        return None
    X, y, weights, _ = partition
    rows = slice(None) if weights is None else weights > 0
    classes, indices = targets.encode_classes(y[rows] if has_classes else np.zeros(len(y), np.int32)[rows])
    if len(classes) > targets.MAX_CLASSES:  # or they would all be sent to the client
        targets.validate_class_count(len(classes), len(y))
    totals = np.bincount(indices, None if weights is None else weights[rows]).astype(np.float64)
    return _PartitionStatistics(*Schema.scan_partition(X, weights), classes, np.bincount(indices), totals)


def _encode_partition(partition: RawPartition, encoder: _PartitionEncoder, first_row: int) -> DataPartition:
    X, y, weights, offset = partition
    if encoder.class_factors is not None:
        factors = encoder.class_factors[targets.find_class_indices(y, encoder.table_classes)]
        weights = factors if weights is None else weights * factors
    matrix = encoder.schema.encode(X, encoder.estimator_name)
    offsets = targets.validate_offset(offset, len(y), count_scores(encoder.classes))
    data = LabeledData(FeatureMatrix(matrix, matrix), y, weights, offsets).drop_zero_weights()
    y = DataValidator(encoder.estimator_name, encoder.classes is not None).encode_target(
        data.y, encoder.classes
    )[1]
    return DataPartition(replace(data, y=y), np.arange(first_row, first_row + len(y)))


def _count_rows(partition: DataPartition) -> int:
    return len(partition.global_row_indices)


def _sketch_partition(partition: Any) -> RowSketch:
    return RowSketch.from_rows(partition.data.inputs.matrix, partition.data.y)


def _select_rows(
    partition: DataPartition, fractions: Any, seed: int, has_copies: bool, is_holdout: bool
) -> DataPartition:
    """Return one side of a split that holds out ``fractions`` of the rows: one, or one for each class."""
    data, indices = partition
    hashes = hash_rows(data.inputs.matrix) if has_copies else indices
    row_fractions = fractions[data.y] if np.ndim(fractions) else fractions
    rows = np.flatnonzero(select_holdout_by_hash(hashes, row_fractions, seed) == is_holdout)
    return DataPartition(data.take(rows), indices[rows])
