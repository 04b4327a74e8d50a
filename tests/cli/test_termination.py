"""Commands that are terminated, or whose standard output is closed."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and descriptors")


def test_sigterm_removes_temporary_file(run_with_model, start_process):
    with start_process("predict model - -o out.csv", stdin=subprocess.PIPE) as process:
        process.stdin.write("level,ward\n")
        while not list(Path().glob(".*.tmp")):
            process.stdin.write("1,a\n" * 10_000)
            time.sleep(0.01)
        process.terminate()
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 143
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "model"]


@pytest.mark.parametrize(
    ("line", "expected_status"),
    [("predict model data.csv", 2), ("predict model data.csv -o out.csv", 0), ("evaluate model data.csv", 0)],
)
def test_closed_standard_output_gives_no_traceback(run_with_model, start_process, line, expected_status):
    process = start_process(line, preexec_fn=lambda: os.close(1))
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == expected_status
