"""The package in a read-only installation."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stagewise

# The user has no passwd entry, as in a container that runs with an arbitrary UID.
SCRIPT_WITHOUT_HOME = """
import pwd
pwd.getpwuid = {}.__getitem__

import stagewise
print(stagewise.__file__, *stagewise.load("model").predict([[0.5], [2.5]]), sep="\\n")
"""


def test_read_only_installation_predicts_without_home_directory(tmp_path):
    pytest.importorskip("pwd")
    package_copy = tmp_path / "stagewise"
    shutil.copytree(
        Path(stagewise.__file__).parent, package_copy, ignore=shutil.ignore_patterns("__pycache__")
    )
    for init_file in list(package_copy.rglob("__init__.py")):
        init_file.with_name("__pycache__").touch()  # a file with this name blocks even root
    stagewise.AdaBoostClassifier().fit([[0.0], [1.0], [2.0], [3.0]], list("aabb")).save(tmp_path / "model")
    before = set(tmp_path.rglob("*"))
    cache_variables = {"HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX"}
    environment = {name: value for name, value in os.environ.items() if name not in cache_variables}

    run = subprocess.run(
        [sys.executable, "-c", SCRIPT_WITHOUT_HOME],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )

    assert run.stdout.splitlines() == [str(package_copy / "__init__.py"), "a", "b"], run.stderr
    assert set(tmp_path.rglob("*")) == before
    assert run.stderr.count("Set NUMBA_CACHE_DIR") == 1
    assert "reuse" not in run.stderr
