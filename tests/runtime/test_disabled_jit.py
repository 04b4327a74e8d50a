"""With NUMBA_DISABLE_JIT set, the library and the command raise an error that names it."""

import os
import subprocess
import sys


def run_python(*arguments):
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_library_raises_error_that_names_variable():
    result = run_python("-c", "import stagewise; stagewise.AdaBoostClassifier().fit([[0], [1]], [0, 1])")
    assert result.returncode == 1
    assert "Unset NUMBA_DISABLE_JIT" in result.stderr.splitlines()[-1]


def test_command_prints_error_without_traceback(tmp_path):
    path = tmp_path / "train.csv"
    path.write_text("x,y\n" + "".join(f"{index % 7},{index % 2}\n" for index in range(40)))
    result = run_python("-m", "stagewise", "fit", str(path))
    assert result.returncode == 2
    assert "Unset NUMBA_DISABLE_JIT" in result.stderr
    assert "Traceback" not in result.stderr


def test_help_needs_no_compiler():
    result = run_python("-m", "stagewise", "--help")
    assert result.returncode == 0
    assert "Usage:" in result.stdout
