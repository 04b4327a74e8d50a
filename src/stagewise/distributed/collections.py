"""Dask arrays and data frames, a partition at a time. Nothing here imports Dask until it is given one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def is_dask_collection(collection: Any) -> bool:
    """Return whether ``collection`` is a Dask array, data frame or series."""
    return type(collection).__module__.startswith(("dask.array", "dask.dataframe"))


def compute_collections(*columns: Any) -> tuple[Any, ...]:
    """Return ``columns`` with those that are Dask collections computed, in one pass."""
    if not any(map(is_dask_collection, columns)):
        return columns
    import dask

    return dask.compute(*columns, traverse=False)


def list_partitions(collection: Any) -> list[Any]:
    """Return a delayed object for each block of whole rows."""
    if not hasattr(collection, "numblocks"):
        # Optimised apart, a frame and its own column could have their partitions merged differently.
        return list(collection.to_delayed(optimize_graph=False))
    rechunked = (
        collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        if max(collection.numblocks[1:], default=1) > 1
        else collection
    )
    return list(rechunked.to_delayed().ravel())


def get_partition_lengths(collection: Any) -> tuple[Any, ...]:
    """Return each partition's number of rows, or NaN where it would have to be computed."""
    return collection.chunks[0] if hasattr(collection, "numblocks") else (math.nan,) * collection.npartitions


def map_rows(
    function: Callable[..., Any], model: Any, collection: Any, empty: Any, *columns: list[Any]
) -> Any:
    """Return the Dask array of ``function(model, partition, *values)``. ``empty`` is its result for no rows.

    Each of ``columns`` has a value for each partition.
    """
    import dask
    import dask.array as da

    delayed_model, apply = dask.delayed(model, traverse=False), dask.delayed(_apply_to_partition)
    blocks = [
        da.from_delayed(
            apply(function, delayed_model, partition, empty, *values), (length, *empty.shape[1:]), meta=empty
        )
        for partition, length, *values in zip(
            list_partitions(collection), get_partition_lengths(collection), *columns, strict=True
        )
    ]
    return da.concatenate(blocks)


def _apply_to_partition(
    function: Callable[..., Any], model: Any, partition: Any, empty: Any, *values: Any
) -> Any:
    return function(model, partition, *values) if np.shape(partition)[0] else empty
