"""The container of a model file: a header, a SHA-256 checksum, and a compressed JSON document and arrays."""

import hashlib
import io
import json
import math
import os
import re
import struct
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any, TypeIs

import numpy as np
from numpy.typing import NDArray

from stagewise.atomic import replace_atomically

MAGIC = b"\x89stagewise\r\n"
VERSION = 2
HEADER = struct.Struct("<12sIQQQ")
"""The magic number, the version, and the sizes in bytes of the zlib stream, the document and the arrays."""

_CHECKSUM_BYTES = 32
_MAX_BYTES = 1 << 32
_MAX_DOCUMENT_BYTES = 1 << 28
# Contents of more than _MAX_UNCHECKED_BYTES must not exceed this ratio, which rejects decompression bombs.
_MAX_COMPRESSION_RATIO = 64
_MAX_UNCHECKED_BYTES = 1 << 22
_DTYPE = re.compile(r"\|(b1|[iu]1|S[1-9]\d{0,6})|<([iu][248]|f[248]|U[1-9]\d{0,6}|[mM]8\[\d*[a-zA-Z]{1,2}\])")

_READ_CHUNK_BYTES = 1 << 24

Arrays = dict[str, NDArray[Any]]
PathOrFile = str | os.PathLike[str] | IO[bytes]


class ModelFileError(ValueError):
    """A file is not a model that this release can load, or a model cannot be saved to a file."""


def require_valid(condition: Any, reason: str) -> None:
    """Raise `ModelFileError` with `reason` unless `condition`, or every element of it, is true."""
    if not np.all(condition):
        raise ModelFileError(f"The model is invalid: {reason}.")


def is_path(path: PathOrFile) -> TypeIs[str | os.PathLike[str]]:
    """Return whether `path` is a file system path, and not a file object."""
    return isinstance(path, str | os.PathLike)


def validate_path_or_file(path: Any, method: str) -> None:
    """Raise TypeError unless `path` is a path, or a binary file object with `method`, "read" or "write"."""
    if is_path(path):
        return
    if isinstance(getattr(path, "file", path), io.TextIOBase):  # `tempfile` wraps its files
        raise TypeError(f'path is a text file, but a model file is binary. Open it with mode "{method[0]}b".')
    if not hasattr(path, method):
        advice = " Wrap it in io.BytesIO." if method == "read" and isinstance(path, bytes | bytearray) else ""
        raise TypeError(f"path must be a path or a binary file object. Got {type(path).__name__}.{advice}")


def write_container(path: PathOrFile, document: dict[str, Any], arrays: Arrays) -> None:
    """Write the JSON `document` and the named `arrays` to a file object, or atomically to a path."""
    entries, buffers = [], []
    for name, array in arrays.items():
        dtype = array.dtype.newbyteorder("<")
        if not _DTYPE.fullmatch(dtype.str):
            raise ModelFileError(f"A model file cannot store an array of dtype {array.dtype}.")
        entries.append({"name": name, "dtype": dtype.str, "shape": array.shape})
        buffers.append(array.astype(dtype, copy=False).tobytes())
    text = json.dumps(document | {"arrays": entries}, allow_nan=False, separators=(",", ":")).encode()
    contents = b"".join([text, *buffers])
    _check_sizes(len(text), len(contents), len(contents))
    stream = zlib.compress(contents, 1)
    if len(contents) > _compute_size_limit(len(stream)):
        stream = zlib.compress(contents, 0)
    header = HEADER.pack(MAGIC, VERSION, len(stream), len(text), len(contents) - len(text))
    with replace_atomically(path) if is_path(path) else nullcontext(path) as file:
        _write_all(file, header + _compute_checksum(header, stream))
        _write_all(file, stream)


def _write_all(file: IO[bytes], data: bytes) -> None:
    """Write `data`, of which an unbuffered `file` may accept only a part in each call."""
    if not isinstance(file, io.RawIOBase):
        file.write(data)
        return
    remaining = memoryview(data)
    while remaining:
        if not (byte_count := file.write(remaining)):
            raise BlockingIOError("The file object accepted no bytes. Pass one in blocking mode.")
        remaining = remaining[byte_count:]


def _read_up_to(file: IO[bytes], size: int) -> bytes:
    """Return `size` bytes, or fewer at the end of `file`. A corrupt `size` allocates at most one chunk."""
    chunks = []
    while size and (chunk := file.read(min(size, _READ_CHUNK_BYTES))):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def read_container(path: PathOrFile) -> tuple[dict[str, Any], Arrays]:
    """Return the JSON document and the read-only arrays. A file object is read only to the model's end."""
    with Path(path).open("rb") if is_path(path) else nullcontext(path) as file:
        header, checksum = _read_up_to(file, HEADER.size), _read_up_to(file, _CHECKSUM_BYTES)
        if not header and not is_path(path):
            raise ModelFileError(
                "The file is empty, or its position is at the end. Call seek(0) to rewind it."
            )
        stream_size, document_size, content_size = _parse_header(header, len(checksum))
        stream = _read_up_to(file, stream_size + is_path(path))  # a trailing byte then fails the checksum
    if (missing := stream_size - len(stream)) > 0:
        raise ModelFileError(f"The file is truncated: {missing:,} bytes are missing. Copy it again.")
    if _compute_checksum(header, stream) != checksum:
        raise ModelFileError("The file was modified or corrupted: its checksum is wrong. Copy it again.")
    decompressor = zlib.decompressobj()
    contents = decompressor.decompress(stream, content_size + 1)
    require_valid(
        len(contents) == content_size and decompressor.eof,
        f"the contents do not have the {content_size:,} bytes that the header declares",
    )
    document = json.loads(contents[:document_size].decode())
    return document, _read_arrays(document.pop("arrays"), memoryview(contents)[document_size:])


def _parse_header(header: bytes, checksum_size: int) -> tuple[int, int, int]:
    """Validate `header`. Return the sizes in bytes of the zlib stream, the document and all contents."""
    if not header:
        raise ModelFileError("The file is empty.")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise ModelFileError("It is not a stagewise model file. Create one with save() or `stagewise fit`.")
    if checksum_size < _CHECKSUM_BYTES:
        raise ModelFileError("The file is truncated: it ends inside its header. Copy it again.")
    _, version, stream_size, document_size, array_size = HEADER.unpack(header)
    if version > VERSION:
        raise ModelFileError(
            f"The file has format version {version}, newer than the version {VERSION} that this release "
            "reads. Upgrade stagewise."
        )
    require_valid(version > 0, "the format version is 0")
    _check_sizes(document_size, document_size + array_size, stream_size)
    return stream_size, document_size, document_size + array_size


def _compute_size_limit(stream_size: int) -> int:
    """Return the maximum number of bytes that a zlib stream of `stream_size` bytes may decompress to."""
    return min(max(_MAX_UNCHECKED_BYTES, _MAX_COMPRESSION_RATIO * stream_size), _MAX_BYTES)


def _check_sizes(document_size: int, content_size: int, stream_size: int) -> None:
    for section, size, limit in (
        ("document", document_size, _MAX_DOCUMENT_BYTES),
        ("contents", content_size, _compute_size_limit(stream_size)),
        ("compressed contents", stream_size, _MAX_BYTES + _MAX_BYTES // 1000),  # allows for zlib's overhead
    ):
        if size > limit:
            raise ModelFileError(
                f"The size of the {section}, {size:,} bytes, exceeds the limit of {limit:,}."
            )


def _compute_checksum(header: bytes, stream: bytes) -> bytes:
    checksum = hashlib.sha256(header)
    checksum.update(stream)
    return checksum.digest()


def _read_arrays(entries: list[dict[str, Any]], data: memoryview) -> Arrays:
    """Return views of `data` with the name, dtype and shape of each of `entries`, which must cover it."""
    arrays, start = {}, 0
    for entry in entries:
        name, shape = entry["name"], entry["shape"]
        require_valid(_DTYPE.fullmatch(entry["dtype"]) is not None, f"array {name} has an unsupported dtype")
        require_valid(
            len(shape) <= 8 and all(type(size) is int and 0 <= size <= len(data) + 4 for size in shape),
            f"array {name} has an invalid shape",
        )
        dtype = np.dtype(entry["dtype"])
        stop = start + math.prod(shape) * dtype.itemsize
        require_valid(stop <= len(data), f"array {name} extends past the end of the file")
        if dtype.kind in "bU":
            code_dtype, max_code = ("u1", 1) if dtype.kind == "b" else ("<u4", sys.maxunicode)
            codes = np.frombuffer(data[start:stop], code_dtype)
            require_valid(codes <= max_code, f"array {name} has bytes that are not values of dtype {dtype}")
        arrays[name], start = np.frombuffer(data[start:stop], dtype).reshape(shape), stop
    require_valid(start == len(data), f"{len(data) - start:,} bytes belong to no array")
    return arrays
