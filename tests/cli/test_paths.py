"""Output validation: no command overwrites an input or leaves a partial file."""

import json
import os
import select
import subprocess
from pathlib import Path

import pytest


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("line", "input_name"),
    [
        ("fit data.csv", "data.csv"),
        ("fit data.csv --test test.csv", "test.csv"),
        ("predict model data.csv", "data.csv"),
        ("predict model data.csv", "model"),
        ("export model", "model"),
    ],
)
def test_output_equal_to_input_is_rejected(run_with_model, line, input_name, link):
    Path("test.csv").write_text("level,ward,state\n1,a,well\n")
    if link:
        link(Path("alias"), input_name)
    before = read_directory()
    assert "same file" in run_with_model(f"{line} -o {'alias' if link else './' + input_name}", 2).stderr
    assert read_directory() == before


@pytest.mark.parametrize(
    ("line", "stream", "mode"),
    [("fit - -o data.csv", "stdin", "r"), ("predict model data.csv", "stdout", "a")],
)
def test_redirected_stream_equal_to_input_is_rejected(run_with_model, start_process, line, stream, mode):
    before = read_directory()
    with Path("data.csv").open(mode) as file, start_process(line, **{stream: file}) as process:
        assert "same file" in process.stderr.read()
    assert (process.returncode, read_directory()) == (2, before)


@pytest.mark.parametrize("output", ["absent/model", ".", "new/", "data.csv/model", "x" * 300, "-"])
def test_unwritable_output_is_rejected_before_reading(run_command, output):
    message = run_command(f"fit data.csv --target nope -o {output}", 2).stderr
    assert "writ" in message
    assert "nope" not in message


def test_holdout_file_equal_to_data_is_rejected(run_command):
    assert "DATA itself" in run_command("fit data.csv --test ./data.csv", 2).stderr


def test_failure_during_prediction_preserves_existing_output(run_with_model):
    Path("new.csv").write_text("level,ward\n" + "1,a\n" * 400_000 + "oops,a\n")
    Path("out.csv").write_text("old")
    before = read_directory()
    assert '"oops" in row 400002' in run_with_model("predict model new.csv -o out.csv", 2).stderr.replace(
        "400,", "400"
    )
    assert read_directory() == before


def test_broken_pipe_exits_without_error(run_with_model, start_process):
    Path("new.csv").write_text("level,ward\n" + "1,a\n" * 50_000)
    with start_process("predict model new.csv", stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith("prediction,")
        process.stdout.close()
        assert [line for line in process.stderr if "compiling" not in line] == []
    assert process.returncode == 0


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_written_and_not_replaced(run_with_model):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        run_with_model("predict model data.csv -o pipe")
        assert reader.read() == run_with_model("predict model data.csv").stdout
    assert Path("pipe").is_fifo()


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_progress_goes_to_terminal_and_json_to_stdout(run_command, start_process):
    primary_fd, terminal_fd = os.openpty()
    line = "fit data.csv --algorithm newton --rounds 7 --json"
    with start_process(
        line, stdout=subprocess.PIPE, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        terminal_output = b""
        while b"7/7" not in terminal_output and select.select([primary_fd], [], [], 120)[0]:
            terminal_output += os.read(primary_fd, 65536)
        assert json.load(process.stdout)["rounds"] == 7
    os.close(primary_fd)
    os.close(terminal_fd)
    assert b"Reading data.csv" in terminal_output
    assert b"7/7" in terminal_output
