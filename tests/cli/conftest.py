"""Fixtures that run the command in a temporary directory that contains `data.csv`."""

import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stagewise.cli.main import main


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Return a function that runs a command line and asserts its exit status.

    In `data.csv`, the target `state` is "ill" where `level` is 7 or more.
    """
    monkeypatch.chdir(tmp_path)
    rows = [f"{i % 10},{'abc'[i % 3]},{'ill' if i % 10 >= 7 else 'well'}\n" for i in range(100)]
    Path("data.csv").write_text("level,ward,state\n" + "".join(rows))

    def run(line, expected_status=0, stdin=None):
        result = CliRunner().invoke(main, line.split(), input=stdin, catch_exceptions=False)
        assert result.exit_code == expected_status, result.stderr
        return result

    return run


@pytest.fixture
def run_with_model(run_command):
    """Return `run_command`, after saving a file `model` that was fitted to `data.csv`."""
    run_command("fit data.csv --algorithm adaboost -o model")
    return run_command


@pytest.fixture
def start_process():
    """Return a function that starts the command as a subprocess, to test its standard streams."""

    def start(line, **streams):
        arguments = [sys.executable, "-m", "stagewise", *line.split()]
        return subprocess.Popen(arguments, **{"stderr": subprocess.PIPE, "text": True} | streams)

    return start
