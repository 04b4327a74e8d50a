"""A disk cache of compiled code, in the directory that Numba selects.

Numba's cache is invalidated only by a function's own file, has an index that concurrent processes can
corrupt, and imports the whole compiler before it loads anything. Here each entry is one file, which is
named by its key and replaced atomically.
"""

import dis
import hashlib
import logging
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.extending import is_jitted

from stagewise.runtime.numba_internals import (
    create_dispatcher,
    get_target_description,
    list_cache_directories,
)

_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_storage_errors: list[str] = []


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a function of arrays, on first use, to run without the interpreter lock.

    Read-only arrays share the code of writable ones, so it must write only to arrays that the caller owns.
    """
    return cast(F, create_dispatcher(function, DiskCache(function)))


def get_storage_errors() -> list[str]:
    """Return the reason for each entry that this process compiled but could not store."""
    return list(_storage_errors)


def iterate_globals(function: Any) -> Iterator[Any]:
    """Yield the global values that ``function`` reads, and recursively those of its Numba dispatchers."""
    for name in _get_global_names(function.__code__):
        value = function.__globals__.get(name)
        yield value
        if is_jitted(value) and value.py_func is not function:
            yield from iterate_globals(value.py_func)


@cache
def _get_global_names(code: Any) -> list[str]:
    """``co_names`` includes attribute names, and `dis` would take longer than loading the kernels."""
    if len(code.co_names) > 128:  # the name's index no longer fits in the instruction's argument byte
        return list(code.co_names)
    pairs = zip(code.co_code[::2], code.co_code[1::2], strict=True)
    return list(dict.fromkeys(code.co_names[arg >> 1] for op, arg in pairs if op == _LOAD_GLOBAL))


def _hash_values(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@cache
def _hash_file(file: str) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    except OSError:  # for example, in a zip archive
        return _hash_values(file, sys.modules["stagewise"].__version__)


@cache
def _hash_runtime() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return _hash_values(numba.__version__, [_hash_file(str(file)) for file in files])


@cache
def _log_compilation(is_cached: bool) -> None:
    outlook = (
        "Later runs reuse the result."
        if is_cached
        else "No cache directory is writable, so every run recompiles. Set NUMBA_CACHE_DIR to one that is."
    )
    # Logging writes this to standard error, unless the program has configured it otherwise.
    logging.getLogger("stagewise").warning(
        "stagewise: compiling for this machine, which can take some seconds. %s", outlook
    )


class DiskCache:
    """The compiled code of ``function``, by signature. Entries go to the first writable directory.

    With ``has_one_signature``, the function has one entry, which is replaced when its structs change.
    """

    def __init__(self, function: Any, has_one_signature: bool = False) -> None:
        self._function, self._has_one_signature = function, has_one_signature

    def load(self, signature: Any) -> bytes | None:
        """Return the stored payload, or log that compilation begins and return None."""
        for directory in list_cache_directories(self._function):
            with suppress(Exception):  # a corrupt pickle can raise anything, and is treated as missing
                fingerprint, checksum, payload = pickle.loads(
                    Path(directory, self._get_file_name(signature)).read_bytes()
                )
                if (fingerprint, checksum) == (
                    self._compute_fingerprint(signature),
                    hashlib.sha256(payload).digest(),
                ):
                    return payload
            if directory == self._directory:  # the ones before it are read-only, as in a container image
                break
        _log_compilation(is_cached=self._directory is not None)
        return None

    def has_entries(self) -> bool:
        """Return whether any signature is stored for the current version of the source file."""
        pattern = f"{self._prefix}{self._function.__name__}.*.nbc"
        return any(any(Path(path).glob(pattern)) for path in list_cache_directories(self._function))

    def save(self, signature: Any, payload: bytes) -> None:
        """Store ``payload``, and delete the entries of earlier versions of the source file."""
        if self._directory is None:
            _storage_errors.append("no cache directory is writable")
            return
        path = Path(self._directory, self._get_file_name(signature))
        entry = pickle.dumps(
            (self._compute_fingerprint(signature), hashlib.sha256(payload).digest(), payload)
        )
        temporary_path = path.with_name(f"{self._prefix}{uuid.uuid4().hex[:16]}.nbt")
        try:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(entry)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            for other in path.parent.glob(f"{Path(self._file).stem}.*.nb[cit]"):
                if not other.name.startswith(self._prefix):
                    other.unlink(missing_ok=True)
        except OSError as error:  # after a full disk, the next process compiles again
            _storage_errors.append(str(error))

    @cached_property
    def _directory(self) -> str | None:
        """The first writable cache directory."""
        for directory in list_cache_directories(self._function):
            with suppress(OSError):
                Path(directory).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()
                return directory
        return None

    @property
    def _file(self) -> str:
        return self._function.__code__.co_filename

    @property
    def _prefix(self) -> str:
        return f"{Path(self._file).stem}.{_hash_file(self._file)[:8]}."

    def _get_file_name(self, signature: Any) -> str:
        """Entries that must coexist have different file names."""
        target = get_target_description(), sys.implementation.cache_tag, numba.config.BOUNDSCHECK
        key = _hash_values(target, self._function.__qualname__, self._has_one_signature or str(signature))
        return f"{self._prefix}{self._function.__name__}.{key}.nbc"

    def _compute_fingerprint(self, signature: Any) -> str:
        """Hash every source file and constant that the function depends on."""
        values = list(iterate_globals(self._function))
        files = [value.py_func.__code__.co_filename for value in values if hasattr(value, "py_func")]
        constants = [value for value in values if isinstance(value, int | float | np.generic | np.dtype)]
        return _hash_values(_hash_runtime(), str(signature), [*map(_hash_file, files)], constants)
