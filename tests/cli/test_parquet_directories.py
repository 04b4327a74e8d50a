"""A directory of Parquet files is read as one file."""

import json
from pathlib import Path

import polars as pl
import pytest


@pytest.fixture
def frame(run_command):
    """Return `data.csv` as a data frame, and write it to `parts` as two files with different dtypes."""
    frame = pl.read_csv("data.csv")
    Path("parts").mkdir()
    frame[:30].write_parquet("parts/part.9.parquet")
    other = (
        frame[30:].cast({"level": pl.Float32, "ward": pl.Categorical}).with_row_index("__null_dask_index__")
    )
    other.select(reversed(other.columns)).write_parquet("parts/part.10")
    Path("parts/README").write_text("Not a table.")
    return frame


def test_commands_read_directory_like_single_file(run_with_model, frame):
    assert run_with_model("predict model parts").stdout == run_with_model("predict model data.csv").stdout
    for line in "fit {} --algorithm newton --rounds 3 --json", "evaluate model {} --json":
        from_directory, from_file = (
            json.loads(run_with_model(line.format(data)).stdout) for data in ("parts", "data.csv")
        )
        for key in "rows", "target", "metrics", "baseline":
            assert from_directory[key] == from_file[key]


def test_directory_without_rows(run_with_model, frame):
    Path("none").mkdir()
    frame.clear().write_parquet("none/part.parquet")
    assert run_with_model("predict model none").stdout == "prediction,probability_ill,probability_well\n"
    assert "no rows" in run_with_model("fit none", 2).stderr


def test_file_in_input_directory_is_rejected_as_output_or_test(run_with_model, frame):
    assert "same file as DATA" in run_with_model("predict model parts -o parts/part.10", 2).stderr
    assert "--test is DATA" in run_with_model("fit parts --test parts/part.10", 2).stderr


def test_error_names_incompatible_files(run_command, frame):
    frame.cast({"level": pl.String}).write_parquet("parts/z.parquet")
    assert (
        '"level" is Int64 in "part.9.parquet" and String in "z.parquet"' in run_command("fit parts", 2).stderr
    )
    Path("parts/z.parquet").write_text("cut short")
    assert '"z.parquet": The Parquet file is damaged' in run_command("fit parts", 2).stderr
    Path("parts/ward=a").mkdir()
    frame.write_parquet("parts/ward=a/part.parquet")
    assert '"ward=a"' in run_command("fit parts", 2).stderr


@pytest.mark.parametrize(
    ("marker", "directory", "name"),
    [
        ("_delta_log/00000000000000000001.json", ".", "Delta"),
        ("_delta_log/00000000000000000001.json", "year=2024", "Delta"),
        ("metadata/v1.metadata.json", ".", "Iceberg"),
        ("metadata/v1.metadata.json", "data", "Iceberg"),
        (".hoodie/hoodie.properties", ".", "Hudi"),
        ("asia/.hoodie_partition_metadata", "asia", "Hudi"),
    ],
)
def test_table_with_a_transaction_log_is_rejected_by_name(run_command, frame, marker, directory, name):
    for path in Path("table", marker), Path("table", directory, "part.parquet"):
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.write_parquet(path)
    assert f"{name} table" in run_command(f"fit table/{directory}", 2).stderr


@pytest.mark.parametrize("data", ["long.csv", "long"])
def test_labels_beyond_float_precision_survive_every_command(run_command, data):
    frame = pl.DataFrame({"x": [index % 3 for index in range(90)]}).with_columns(y=pl.col("x") + 10**17)
    frame.write_csv("long.csv")
    frame.write_parquet("long/part.parquet", mkdir=True)
    run_command(f"fit {data} --algorithm newton --rounds 10 -o long.model")
    predictions = pl.read_csv(run_command(f"predict long.model {data}").stdout.encode())
    assert predictions["prediction"].to_list() == frame["y"].to_list()
    assert json.loads(run_command(f"evaluate long.model {data} --json").stdout)["metrics"]["accuracy"] == 1
