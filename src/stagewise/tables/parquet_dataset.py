"""A directory of Parquet files as one table, divided into chunks that a worker can read independently."""

import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import polars as pl

from stagewise.tables.base import TableMetadata
from stagewise.tables.messages import TableError, format_list, quote_value
from stagewise.tables.parquet import ROW_NUMBER, ParquetFile, add_row_numbers


class ParquetChunk(NamedTuple):
    """A range of rows in one Parquet file of a dataset.

    Attributes:
        path: The absolute path of the file.
        start: The index of the first row within the file.
        size: The number of rows.
        before: The index of the first row within the dataset.
    """

    path: Path
    start: int
    size: int
    before: int

    def read_rows(self, names: Collection[str] | None = None) -> pl.DataFrame:
        """Return the columns `names`, or all, in their stored types, with the dataset's `ROW_NUMBER`."""
        if not self.path.exists():
            raise TableError(f"A worker cannot find {self.path}. Each needs the files at that same path.")
        with _prefix_errors(self.path):
            rows = ParquetFile(self.path).read_rows(self.start, self.size, names)
        return add_row_numbers(rows, self.before + 1)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Append the file's name and first row number to an error that names a row of the dataset."""
        try:
            yield
        except TableError as error:
            first_row_number = self.before - self.start + 1
            raise TableError(
                f"{error} ({quote_value(self.path.name)} starts at row {first_row_number}.)"
            ) from error


class ParquetDataset(TableMetadata):
    """The Parquet files of a directory, or one file. Opening it reads only their metadata.

    Attributes:
        height: The total number of rows.
    """

    def __init__(self, path: str | Path) -> None:
        self._paths = list_parquet_files(Path(path).absolute())
        self._heights: list[int] = []
        types: dict[str, tuple[pl.DataType, Path]] = {}
        for file_path in self._paths:
            with _prefix_errors(file_path):
                file = ParquetFile(file_path)
            if not self._heights:
                self.names, self.notes, self.index_names = file.names, file.notes, file.index_names
            _validate_names(self.names, self._paths[0], file.names, file_path)
            _validate_names(file.names, file_path, self.names, self._paths[0])
            _validate_types(types, file, file_path)
            self._heights.append(file.height)
        self.height = sum(self._heights)

    def iterate_chunks(self, max_rows: int) -> Iterator[ParquetChunk]:
        """Yield non-empty chunks of at most `max_rows` rows that cover the dataset in order."""
        offsets = accumulate(self._heights, initial=0)
        for path, height, offset in zip(self._paths, self._heights, offsets, strict=False):
            for start in range(0, height, max_rows):
                yield ParquetChunk(path, start, min(max_rows, height - start), offset + start)

    def to_bytes(self) -> bytes:
        """Return every row as the bytes of one Parquet file."""
        return serialize_rows(
            concatenate_rows(chunk.read_rows() for chunk in self.iterate_chunks(self.height or 1))
        )

    def read_first_rows(self, count: int, names: Collection[str]) -> pl.DataFrame:
        """Return up to `count` rows of the columns `names`, in their stored types."""
        chunks = [chunk for chunk in self.iterate_chunks(count or 1) if chunk.before < count]
        frames = [chunk.read_rows(names) for chunk in chunks or [ParquetChunk(self._paths[0], 0, 0, 0)]]
        return concatenate_rows(frames).head(count)


def is_parquet(path: Path) -> bool:
    """Return whether `path` is a file with a Parquet extension or Parquet's magic number."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in (".parquet", ".parq", ".pq") or file.read(4) == b"PAR1"


def list_parquet_files(path: Path) -> list[Path]:
    """Return `[path]` for a file, or a directory's Parquet files, with `part.2` before `part.10`."""
    if not path.is_dir():
        return [path]
    try:
        _reject_table_format(path)
        # Spark and Dask write their metadata files with these prefixes.
        entries = [entry for entry in path.iterdir() if not entry.name.startswith((".", "_"))]
        files = list(filter(is_parquet, entries))
        nested = [
            entry.name for entry in entries if entry.is_dir() and any(map(is_parquet, entry.rglob("*")))
        ]
    except OSError as error:
        raise TableError(f"{error.filename} cannot be opened: {error.strerror}.") from error
    if nested:
        raise TableError(
            f"The directory has Parquet files in subdirectories ({format_list(sorted(nested))}), which are "
            "not read. Name one of those, or write all the files, with all their columns, to one directory."
        )
    if not files:
        raise TableError("The directory has no Parquet files. Name a directory that has some, or a file.")
    return sorted(
        files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file)
    )


def _reject_table_format(directory: Path) -> None:
    """Raise if a transaction log decides which of the Parquet files in `directory` are current."""
    root = directory.resolve()
    while "=" in root.name:  # a partition of the table above it
        root = root.parent
    iceberg_root = root.parent if root.name == "data" else root
    markers = {
        "a Delta": root.glob("_delta_log"),
        "an Iceberg": iceberg_root.glob("metadata/*.metadata.json*"),
        "a Hudi": chain(root.glob(".hoodie"), directory.glob(".hoodie_partition_metadata*")),
    }
    for table_format, paths in markers.items():
        if any(paths):
            raise TableError(
                f"The directory belongs to {table_format} table, whose Parquet files can hold deleted and "
                "outdated rows. Export the current rows to plain Parquet, and name that file."
            )


def concatenate_rows(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `frames` of stored rows, in the order of their `ROW_NUMBER`."""
    if not (frame_list := list(frames)):
        raise TableError("There are columns but no rows of data.")
    return pl.concat(frame_list, how="diagonal_relaxed").sort(ROW_NUMBER)


def serialize_rows(rows: pl.DataFrame) -> bytes:
    """Return `rows` as the bytes of a Parquet file. Messages about it use the rows' `ROW_NUMBER`."""
    content = io.BytesIO()
    rows.write_parquet(content, compression="lz4")
    return content.getvalue()


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Prefix the message of a `TableError` with the file name of `path`."""
    try:
        yield
    except TableError as error:
        raise TableError(f"{quote_value(path.name)}: {error}") from error


def _validate_names(names: list[str], path: Path, other_names: list[str], other_path: Path) -> None:
    """Raise if the file at `path` has any column that the file at `other_path` lacks."""
    if extra := sorted(set(names) - set(other_names)):
        raise TableError(
            f"The files differ in their columns: {quote_value(path.name)} has {format_list(extra)}, and "
            f"{quote_value(other_path.name)} does not. Give every file the same columns."
        )


def _validate_types(first_types: dict[str, tuple[pl.DataType, Path]], file: ParquetFile, path: Path) -> None:
    """Raise if a type in `file` is incompatible with `first_types`, to which new columns are added."""
    for name, dtype in file.types.items():
        if dtype == pl.Null:  # a column with no value in this file
            continue
        first_type, first_path = first_types.setdefault(name, (dtype, path))
        if _get_type_family(dtype) != _get_type_family(first_type):
            raise TableError(
                f"The files differ in their columns: {quote_value(name)} is {first_type} in "
                f"{quote_value(first_path.name)} and {dtype} in {quote_value(path.name)}. "
                "Store it as one type."
            )


def _get_type_family(dtype: pl.DataType) -> object:
    """Return a key that is equal for any two types whose values can be concatenated into one column."""
    if dtype.is_integer() or dtype.is_float():
        return pl.Float64
    if dtype in (pl.Categorical, pl.Enum):
        return pl.String
    return (pl.Datetime, dtype.time_zone) if isinstance(dtype, pl.Datetime) else dtype
