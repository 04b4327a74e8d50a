"""Opening a path or standard input as bytes, and decoding bytes to UTF-8 text with LF line endings."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from stagewise.tables.messages import TableError, quote_value

Source = str | Path | bytes
"""A path, `"-"` for standard input, or a file's content."""

_PREFIX_BYTES = 1 << 18
_COUNT_BLOCK_BYTES = 1 << 18  # fits in the level 2 cache
_ENCODING_HINT = "Name its encoding with --encoding (cp1252, gb18030, utf-16, ...), or save it as UTF-8."


class ByteSource(NamedTuple):
    """An open binary stream, decompressed if it was gzipped.

    Attributes:
        prefix: The first bytes, from which the format is detected.
        stream: All the bytes, including `prefix`.
        path: A file on disk that holds exactly the same bytes, if there is one.
    """

    prefix: bytes
    stream: IO[bytes]
    path: Path | None


@contextmanager
def open_source(source: Source) -> Iterator[ByteSource]:
    """Open `source`. A failure to read it, here or inside the context, raises `TableError`."""
    with ExitStack() as stack:
        try:
            if isinstance(source, bytes):
                byte_source = _read_prefix(io.BytesIO(source))
            elif source == "-":
                byte_source = _read_prefix(sys.stdin.buffer)
            else:
                path = Path(source)
                byte_source = _read_prefix(stack.enter_context(path.open("rb", buffering=0)), path)
            if byte_source.prefix.startswith(b"\x1f\x8b"):
                decompressed = cast(IO[bytes], gzip.GzipFile(fileobj=byte_source.stream))
                byte_source = _read_prefix(decompressed, is_pipe=True)
            yield byte_source
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TableError(f"The gzip file is damaged or incomplete: {error}.") from error
        except MemoryError as error:
            raise TableError("The table does not fit in memory. Use fewer rows or columns.") from error
        except OSError as error:
            raise TableError(f"The file cannot be opened: {error.strerror or error}.") from error


def _read_prefix(stream: IO[bytes], path: Path | None = None, *, is_pipe: bool = False) -> ByteSource:
    """Read the first bytes of `stream` without consuming them. If `is_pipe`, it is never seeked."""
    prefix = b""
    while len(prefix) < _PREFIX_BYTES and (chunk := stream.read(_PREFIX_BYTES - len(prefix))):
        prefix += chunk
    if is_pipe or not stream.seekable():
        return ByteSource(prefix, io.BufferedReader(_PrefixedStream(prefix, stream)), None)
    stream.seek(-len(prefix), io.SEEK_CUR)
    return ByteSource(prefix, stream, path)


class _PrefixedStream(io.RawIOBase):
    """A non-seekable stream, preceded by the `prefix` that was already read from it."""

    def __init__(self, prefix: bytes, rest: IO[bytes]) -> None:
        self._prefix, self._rest = io.BytesIO(prefix), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._prefix.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._prefix.read() + self._rest.read()


def count_bytes(data: bytes, pattern: bytes, start: int = 0) -> int:
    """Return ``data.count(pattern, start)``. For a one-byte ``pattern``, NumPy is several times as fast."""
    if len(pattern) != 1:
        return data.count(pattern, start)
    codes, size = np.frombuffer(data, np.uint8), _COUNT_BLOCK_BYTES
    blocks = (codes[offset : offset + size] for offset in range(start, len(codes), size))
    return sum(int(np.count_nonzero(block == pattern[0])) for block in blocks)


class TextStream:
    """A stream transcoded to UTF-8 with LF line endings. It returns bytes, which polars does not copy.

    Attributes:
        is_at_end: Whether `read` has reached the end of the stream.
    """

    def __init__(self, stream: IO[bytes], encoding: str | None) -> None:
        self._stream, self._encoding = stream, encoding
        try:
            "".encode(encoding or "UTF-8")  # also rejects binary codecs, such as hex
        except LookupError as error:
            raise TableError(
                f"--encoding {quote_value(str(encoding))} is unknown. Try cp1252, gb18030 or utf-16."
            ) from error
        character_decoder = codecs.getincrementaldecoder(encoding or "UTF-8")()
        self._decoder = io.IncrementalNewlineDecoder(character_decoder, translate=True)
        self._line_count = 0
        self._has_started = self.is_at_end = False

    def decode_prefix(self, prefix: bytes) -> str:
        """Decode the stream's `prefix` for format detection, replacing invalid bytes."""
        try:
            return prefix.decode(self._encoding or "UTF-8", "replace").removeprefix("\ufeff")
        except UnicodeError as error:
            raise self._make_decode_error("line 1") from error

    def read(self, size: int = -1) -> bytes:
        """Return the next `size` bytes of the stream, or all remaining ones, transcoded."""
        data = self._stream.read(size)
        self.is_at_end = size < 0 or not data
        can_skip_decoding = not self._encoding and self._decoder.getstate() == (b"", 0)
        if not (can_skip_decoding and data.isascii() and b"\r" not in data):
            data = self._transcode_bytes(data)
        if not self._has_started:
            data = data.removeprefix(codecs.BOM_UTF8)
            if b"\0" in data[:4096]:
                raise self._make_decode_error("it holds null bytes")
        self._has_started = True
        if not self.is_at_end:
            self._line_count += count_bytes(data, b"\n")
        return data

    def _transcode_bytes(self, data: bytes) -> bytes:
        try:
            return self._decoder.decode(data, self.is_at_end).encode()
        except UnicodeError as error:
            line_number = self._line_count + data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise self._make_decode_error(f"line {line_number:,}") from error

    def _make_decode_error(self, evidence: str) -> TableError:
        return TableError(f"The file is not {self._encoding or 'UTF-8'} text ({evidence}). {_ENCODING_HINT}")
