"""Detection of a file's format from its content."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from stagewise.tables.arff import ArffFile
from stagewise.tables.base import TableFile
from stagewise.tables.delimited import DelimitedFile
from stagewise.tables.excel import ExcelFile
from stagewise.tables.layout import ExpectedLayout
from stagewise.tables.libsvm import LibsvmFile
from stagewise.tables.messages import TableError
from stagewise.tables.options import ReadOptions
from stagewise.tables.parquet import ParquetFile
from stagewise.tables.source import ByteSource, Source, TextStream, open_source

_PARQUET_MAGIC = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]")
_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARFF_START = re.compile(r"(?i)(?:%[^\r\n]*+|\s)*+@relation\s")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_LIBSVM_START = re.compile(
    r"(?:(?:[^\s:,;|]+|[-+]?\d+(?:,[-+]?\d+)+)\s+)?(?:qid:\d+\s+)?\d+:[-+.\deE]+(?:\s+\d+:|$)"
)
_LIBSVM_LABEL = re.compile(r"[-+.\d]+|\d+(,\d+)+")
_MAX_DETECTION_LINES = 20


@contextmanager
def open_table(
    source: Source, options: ReadOptions, expected: ExpectedLayout | None = None, *, streaming: bool = False
) -> Iterator[TableFile]:
    """Open `source` with the reader for its format.

    `expected` describes the model's columns, and is None for a training file. If `streaming`, use the file's
    `read_head` and `iter_batches`; otherwise use its `read`.
    """
    with open_source(source) as byte_source:
        if _PARQUET_MAGIC.match(byte_source.prefix):
            with _ensure_path(byte_source) as path:
                file = ParquetFile(path)
                if expected is None:
                    file.exclude_index(options)
                yield file
            return
        if byte_source.prefix.startswith(_SPREADSHEET_MAGIC):
            yield ExcelFile(byte_source.stream.read(), options, expected)
            return
        text = TextStream(byte_source.stream, options.encoding)
        prefix = text.decode_prefix(byte_source.prefix)
        if _JSON_START.match(prefix):
            raise TableError("This is a JSON file, not a table. Save it as CSV, Parquet or xlsx.")
        if _ARFF_START.match(prefix):
            yield ArffFile(text.read().decode())
        elif options.separator is None and _is_libsvm(prefix):
            yield LibsvmFile(text.read(), options, expected)
        else:
            yield DelimitedFile(text, options, expected, streaming=streaming)


def _is_libsvm(prefix: str) -> bool:
    """Return whether the first line of `prefix` with more than a label continues with `index:value`."""
    lines = filter(None, (line.partition("#")[0].strip() for line in prefix.splitlines()))
    data_lines = filterfalse(_LIBSVM_LABEL.fullmatch, islice(lines, _MAX_DETECTION_LINES))
    return bool(_LIBSVM_START.match(next(data_lines, "")))


@contextmanager
def _ensure_path(byte_source: ByteSource) -> Iterator[Path]:
    """Yield a path with the source's bytes. Parquet is read from its end, so a pipe is copied to disk."""
    if byte_source.path:
        yield byte_source.path
        return
    with TemporaryDirectory() as directory:
        path = Path(directory, "input.parquet")
        with path.open("wb") as file:
            shutil.copyfileobj(byte_source.stream, file)
        yield path
