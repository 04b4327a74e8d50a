"""Atomic file replacement: readers see the old content or the new, never a partial write."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` if the block exits without an exception.

    As with `open`, a symbolic link is followed, an existing file keeps its permissions, and the umask sets
    those of a new file. A pipe or a device has no content to preserve, so it is written directly.
    """
    requested_path = Path(path)
    if requested_path.exists() and not requested_path.is_file():
        with requested_path.open("wb") as stream:
            yield stream
        return
    real_path = Path(os.path.realpath(requested_path))
    temporary_path = real_path.with_name(f".{real_path.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if real_path.exists():
                temporary_path.chmod(stat.S_IMODE(real_path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(real_path)
    except OSError as error:
        if error.filename == str(temporary_path):  # report the caller's path, not the temporary one
            raise OSError(error.errno, error.strerror, str(requested_path)) from None
        raise
    finally:
        if os.path.lexists(temporary_path):
            temporary_path.unlink()
