"""The input and output files of a command.

Outputs are validated before any work starts: an output must be writable, and must not overwrite an input.
"""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import click

from stagewise.cli.console import InputError, prefix_errors

type FileId = tuple[int, int]
"""A file's device and inode numbers, which all of its paths and links have in common."""


class InputFile(NamedTuple):
    """A table to read.

    Attributes:
        name: The name that messages use.
        source: A path, `-` for standard input, or the content of a file.
    """

    name: str
    source: str | bytes

    @classmethod
    def from_path(cls, path: str) -> InputFile:
        """Return the input for a command-line argument, where `-` is standard input."""
        return cls("standard input" if path == "-" else click.format_filename(path), path)

    @property
    def is_directory(self) -> bool:
        """Whether the source is a directory, which is expected to contain Parquet files."""
        return isinstance(self.source, str) and self.source != "-" and Path(self.source).is_dir()

    def as_single_file(self) -> str | bytes:
        """Return the source, or for a directory the content of one Parquet file with all of its rows."""
        from stagewise.tables.parquet_dataset import ParquetDataset

        return ParquetDataset(str(self.source)).to_bytes() if self.is_directory else self.source


def validate_output(
    path: str | None,
    inputs: Mapping[str, str | None],
    *,
    allow_stream: bool = False,
    option: str = "-o",
) -> None:
    """Raise if `path` is not writable, or if it or a redirected standard output is one of `inputs`.

    Args:
        path: The output path, or None if the command writes only to standard output.
        inputs: Input paths, keyed by their names in the usage line.
        allow_stream: Whether `path` may be a pipe or a character device.
        option: The option that gave `path`, for messages.
    """
    output_ids = {"Standard output": _get_stream_id(sys.stdout)}
    if path is not None:
        output_ids[f"{option} {click.format_filename(path)}"] = _get_path_id(path)
    for input_name, input_path in inputs.items():
        input_ids = set() if input_path is None else _list_input_ids(input_path)
        for output_name, output_id in output_ids.items():
            if output_id in input_ids:
                raise InputError(
                    f"{output_name} is the same file as {input_name}, which would be overwritten. "
                    "Write to another file."
                )
    if path is not None and not (allow_stream and _is_stream(path)):
        _validate_writable(path, option)


def validate_report_path(
    path: str | None, inputs: Mapping[str, str | None], model_path: str | None = None
) -> None:
    """Validate `--report` as an output that must also differ from `model_path` and standard output."""
    if path is None:
        return
    validate_output(path, inputs, option="--report")
    prefix = f"--report {click.format_filename(path)} is the same file as"
    if (file_id := _get_path_id(path)) is not None and file_id == _get_stream_id(sys.stdout):
        raise InputError(f"{prefix} standard output. Write to another file.")
    # The resolved paths are compared too, since neither file need exist yet.
    if model_path is not None and (
        os.path.realpath(path) == os.path.realpath(model_path) or is_same_input(path, model_path)
    ):
        raise InputError(f"{prefix} -o. Write to another file.")


def is_same_input(first: str, second: str) -> bool:
    """Return whether two paths refer to the same file, or to directories with a file in common."""
    return first == second or not _list_input_ids(first).isdisjoint(_list_input_ids(second))


@contextmanager
def handle_write_errors(path: str | None = None) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, to an `InputError`. A `path` of None is standard output."""
    try:
        yield
    except OSError as error:
        if path is None:
            # Python flushes again as it exits, and would print the same failure as a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` closes the pipe on purpose
            name = "standard output" if path is None else click.format_filename(path)
            raise InputError(f"Cannot write {name}: {error.strerror or error}.") from error


def _is_stream(path: str) -> bool:
    """Return whether `path` is a pipe or a character device, which is written to and not replaced."""
    return Path(path).is_fifo() or Path(path).is_char_device()


def _validate_writable(path: str, option: str) -> None:
    """Raise unless `path` is a writable regular file or a new file, in a writable directory."""
    if path == "-":
        raise InputError(f"{option} requires a file name here: it cannot write to standard output.")
    name = click.format_filename(path)
    real_path = Path(os.path.realpath(path))
    with handle_write_errors(path):
        try:
            mode = real_path.stat().st_mode
        except FileNotFoundError:
            mode = None
        if path.endswith(("/", os.sep)) or (mode is not None and not stat.S_ISREG(mode)):
            raise InputError(f'Cannot write "{name}": it is a directory or a device. Name a file.')
        if mode is not None and not os.access(real_path, os.W_OK):
            raise InputError(f"Cannot write {name}: it is read-only. Name another file.")
        tempfile.TemporaryFile(dir=real_path.parent).close()


def _list_input_ids(path: str) -> set[FileId]:
    """Return the identifiers of the regular files that reading `path` opens."""
    data = InputFile.from_path(path)
    if not data.is_directory:
        return set(filter(None, [_get_stream_id(sys.stdin) if path == "-" else _get_path_id(path)]))
    from stagewise.tables.parquet_dataset import list_parquet_files

    with prefix_errors(data.name):
        return set(filter(None, (_get_path_id(str(file)) for file in list_parquet_files(Path(path)))))


def _get_path_id(path: str) -> FileId | None:
    try:
        return _get_file_id(Path(os.path.realpath(path)).stat())
    except OSError:
        return None


def _get_stream_id(stream: IO[Any] | None) -> FileId | None:
    try:
        return None if stream is None else _get_file_id(os.fstat(stream.fileno()))
    except OSError, ValueError:  # a closed or in-memory stream
        return None


def _get_file_id(status: os.stat_result) -> FileId | None:
    """Return None for a terminal or a pipe, which can be both an input and an output without data loss."""
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
