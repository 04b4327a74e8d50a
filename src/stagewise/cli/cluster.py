"""The connection to the Dask cluster of `--scheduler`. Dask is imported only on connecting."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from textwrap import shorten
from typing import Any

from stagewise.cli.console import InputError, prefix_errors
from stagewise.cli.paths import InputFile
from stagewise.tables.parquet_dataset import ParquetDataset, is_parquet

_CONNECT_TIMEOUT_SECONDS = 5

type ClusterMap = Callable[..., Iterator[Any]]
"""Takes `(function, items, *arguments)`, and yields `function(item, *arguments)` from workers, in order."""


class _BoundFunction:
    """A function with its trailing arguments, which are sent to the cluster once for all items."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def apply_to(self, item: Any) -> Any:
        return self._function(item, *self._arguments)


def _map_on_workers(
    client: Any, function: Callable[..., Any], items: Iterable[Any], *arguments: Any
) -> Iterator[Any]:
    """Implement `ClusterMap`. About two tasks per worker thread are pending, which bounds memory."""
    from stagewise.distributed.cluster import gather_results, get_worker_threads

    pending = deque[Any]()
    max_pending = 2 * sum(get_worker_threads(client).values())
    bound_function = client.submit(_BoundFunction, function, *arguments, pure=False)
    for item in items:
        pending.append(client.submit(_BoundFunction.apply_to, bound_function, item, pure=False))
        if len(pending) > max_pending:
            yield from gather_results(client, [pending.popleft()])
    while pending:
        yield from gather_results(client, [pending.popleft()])


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[ClusterMap]:
    """Make a client of `address` the current Dask client, and convert cluster failures to `InputError`."""
    try:
        distributed = import_module("distributed")
        import_module("dask.dataframe")
    except ImportError as error:
        raise InputError('--scheduler needs Dask. Install it with: pip install "stagewise[dask]"') from error
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address!r}: {str(error).rstrip('.')}. "
            "Give --scheduler the tcp://HOST:PORT that `dask scheduler` prints."
        ) from error
    try:
        with client, client.as_current():
            yield partial(_map_on_workers, client)
    except (CancelledError, ImportError) as error:  # shortened, since a `CancelledError` lists every task
        raise InputError(
            f"The Dask cluster at {address} cancelled the job: {shorten(str(error), 200)} Check that the "
            "scheduler is running, and that it and the workers have this version of stagewise."
        ) from error
    except (OSError, RuntimeError, distributed.KilledWorker) as error:
        raise InputError(f"The job on the Dask cluster at {address} failed: {error}") from error


def is_parquet_input(data: InputFile) -> bool:
    """Return whether `data` is a directory or a Parquet file, which workers can read directly."""
    try:
        return data.is_directory or (data.source != "-" and is_parquet(Path(str(data.source))))
    except OSError as error:
        raise InputError(f"{data.name}: The file cannot be opened: {error.strerror}.") from error


def open_parquet_dataset(data: InputFile) -> ParquetDataset:
    """Return the Parquet files of `data`. Raise if there are none, or if their columns differ."""
    if not is_parquet_input(data):
        raise InputError(
            f"{data.name}: With --scheduler, the workers read a Parquet file or a directory of them. "
            "Save the rows as Parquet, or leave out --scheduler."
        )
    with prefix_errors(data.name):
        return ParquetDataset(str(data.source))
