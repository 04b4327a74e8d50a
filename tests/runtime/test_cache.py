"""The disk cache of compiled code, and the notice that compilation logs."""

import importlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from unittest.mock import Mock

import numba
import numpy as np
import pytest

from stagewise.runtime import compiler

HELPER_SOURCE = """
from stagewise.runtime.kernel import inline

@inline
def scale_value(x):
    return {} * x
"""

MAIN_SOURCE = """
import numpy as np
from stagewise.runtime.cache import jit
from stagewise.runtime.kernel import kernel
from cached_helper import scale_value

@kernel
def inner(x: float) -> float:
    return scale_value(x)

@kernel
def real(x: float) -> float:
    return 0.0

@kernel
def outer(x: float) -> float:
    return inner(x.real) + {}

@jit
def fill_array(x):
    array = np.empty(1)
    array[0] = scale_value(x)
    return array

@jit
def add_ends(first, pair):
    return first[0] + pair[0][2] + pair[1]
"""

OUT_OF_BOUNDS_SOURCE = """
import numpy as np
from stagewise.runtime.kernel import kernel
from stagewise.runtime.span import Ints
from stagewise.runtime.struct import Struct

class Buffer(Struct):
    values: Ints

@kernel
def read(buffer: Buffer, index: int) -> int:
    return buffer.values[index]

buffer = Buffer(values=np.arange(8))
print(read(buffer, 7))
read(buffer, 8)
"""


@pytest.fixture
def import_modules(tmp_path, monkeypatch):
    """Write the two modules and import them again, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()

    def write_and_import(factor=2, offset=1):
        (tmp_path / "cached_helper.py").write_text(HELPER_SOURCE.format(factor))
        (tmp_path / "cached_main.py").write_text(MAIN_SOURCE.format(offset))
        for name in ("cached_helper", "cached_main"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        importlib.import_module("stagewise.runtime.cache")._hash_file.cache_clear()
        return importlib.import_module("cached_main")

    yield write_and_import
    monkeypatch.undo()
    numba.config.reload_config()


def list_entries(directory):
    return sorted(directory.rglob("*.nb?"))


def test_only_called_kernels_are_compiled(import_modules, tmp_path):
    assert import_modules().outer(3.0) == 7
    assert [path.name.split(".")[2] for path in list_entries(tmp_path)] == ["inner", "outer"]


def test_source_edit_recompiles_and_removes_stale_entries(import_modules, tmp_path):
    for factor, offset in (2, 1), (5, 1), (5, 4):
        module = import_modules(factor, offset)
        assert (module.outer(3.0), module.fill_array(3.0)[0]) == (3 * factor + offset, 3 * factor)
        assert len(list_entries(tmp_path)) == 3


def test_corrupt_entry_is_recompiled(import_modules, tmp_path):
    import_modules().outer(3.0)
    truncated, corrupted = list_entries(tmp_path)
    truncated.write_bytes(truncated.read_bytes()[:100])
    corrupted.write_bytes(corrupted.read_bytes().replace(b"outer", b"other"))
    assert import_modules().outer(3.0) == 7


def test_compilation_succeeds_with_an_unwritable_cache_directory(import_modules, tmp_path, monkeypatch):
    monkeypatch.setattr("stagewise.runtime.cache._storage_errors", [])  # later tests must not see this one
    module = import_modules()
    module.fill_array(1.0)
    (entry,) = list_entries(tmp_path)
    entry.unlink()
    entry.parent.rmdir()
    entry.parent.touch()
    assert module.fill_array(4)[0] == 8


def test_working_time_is_paused_during_compilation():
    with compiler.exclude_from_working_time():
        before = compiler.get_working_time()
        time.sleep(0.01)
        assert compiler.get_working_time() == before
    assert compiler.get_working_time() > before


def test_concurrent_processes_compile_and_a_later_one_loads_without_a_notice(import_modules, tmp_path):
    import_modules()

    def start_process(*numbers):
        script = f"import cached_main as m; print(*(m.fill_array(x)[0] for x in {numbers}), m.outer(3.0))"
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **streams)

    for process, expected in zip(
        [start_process(3), start_process(0.25)], ["6.0 7.0\n", "0.5 7.0\n"], strict=True
    ):
        output, notice = process.communicate()
        assert output == expected
        assert (notice.count("\n"), "compiling" in notice) == (1, True)
    assert start_process(3, 0.25).communicate() == ("6.0 0.5 7.0\n", "")


def test_bounds_checking_reports_an_index_out_of_range(tmp_path):
    (tmp_path / "reader.py").write_text(OUT_OF_BOUNDS_SOURCE)
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in ("compiled", "loaded"):
        run = subprocess.run(
            [sys.executable, "reader.py"], cwd=tmp_path, env=environment, capture_output=True
        )
        assert (run.stdout.strip(), run.stderr.count(b"IndexError")) == (b"7", 1)


def test_read_only_arrays_share_the_code_of_writable_ones(import_modules, tmp_path):
    module, values = import_modules(), np.arange(3.0)
    read_only = values.copy()
    read_only.setflags(write=False)
    for first, second in itertools.product((read_only, values), repeat=2):
        assert module.add_ends(first, (second, 10)) == 12
    assert len(list_entries(tmp_path)) == 1


def test_entries_load_from_read_only_cache_directory(import_modules, tmp_path, monkeypatch):
    import_modules().outer(3.0)
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=PermissionError))  # root ignores modes
    monkeypatch.setattr("stagewise.runtime.kernel.translate_kernel", Mock(side_effect=AssertionError))
    assert import_modules().outer(3.0) == 7
