"""`--scheduler` gives the same results as the command in a single process."""

import json
import socket
import sys
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import stagewise
from stagewise.cli import cluster
from stagewise.cli.main import main
from stagewise.tables import chunked

pytestmark = pytest.mark.xdist_group("cluster")
FILE_OFFSETS = [0, 700, 700, 701, *range(1000, 3001, 250)]  # one file is empty, and part.10 follows part.9


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Return a function that runs a command line, with a sample size of a third of `make_table()`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chunked, "SAMPLE_ROWS", 1000)

    def run(line, status=0):
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture
def scheduler_option(client):
    return f"--scheduler {client.scheduler.address}"


@pytest.fixture
def closed_port_option(monkeypatch):
    """Return a `--scheduler` option for a loopback port that this fixture bound and then closed."""
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"--scheduler tcp://127.0.0.1:{listener.getsockname()[1]}"


def make_table():
    """Return rows sorted by class. Only rows 30 to 49, which are not sampled, have "rare", "z" and `late`."""
    rng, indices = np.random.default_rng(0), np.arange(3000)
    is_unsampled = (indices >= 30) & (indices < 50)
    state = np.where(is_unsampled, "rare", np.where(indices < 1800, "ill", "well"))
    return pl.DataFrame(
        {
            "serial": indices + 500,
            "name": [f"person {i}" for i in indices],
            "level": (rng.normal(size=3000) + (state == "ill")).round(1),
            "State": [None if i % 100 == 7 else label for i, label in enumerate(state.tolist())],
            "ward": np.where(is_unsampled & (indices % 2 == 0), "z", rng.choice(["a", "b"], 3000)),
            "seen": [date(2024, 1, 1) + timedelta(int(days)) for days in rng.integers(0, 90, 3000)],
            "late": [float(i % 3) + 0.5 if unsampled else None for i, unsampled in enumerate(is_unsampled)],
            "cost": rng.integers(0, 200, 3000) / 4 + 10 * (state == "ill"),
        }
    )


def write_dataset(frame, name="data"):
    """Write `frame` as the directory `name`, and as the file `name.parquet`."""
    Path(name).mkdir()
    for index, (start, stop) in enumerate(pairwise(FILE_OFFSETS)):
        frame[start:stop].write_parquet(f"{name}/part.{index}.parquet")
    Path(name, "_SUCCESS").touch()
    frame.write_parquet(f"{name}.parquet")


def assert_same_model(run_command, first, second):
    assert stagewise.load(first).table_["schema"] == stagewise.load(second).table_["schema"]
    assert stagewise.load(first).table_["baseline"] == pytest.approx(
        stagewise.load(second).table_["baseline"]
    )
    predictions = [
        pl.read_csv(run_command(f"predict {name} data.parquet").stdout_bytes) for name in (first, second)
    ]
    np.testing.assert_allclose(*(frame.select(pl.col(pl.Float64)) for frame in predictions), atol=1e-6)


@pytest.mark.parametrize("options", ["--target state --drop COST", "--drop state --subsample 0.7"])
def test_saved_model_matches_local_fit(run_command, scheduler_option, options):
    write_dataset(make_table())
    options += " --rounds 4 --json"
    distributed_fit = json.loads(
        run_command(f"fit data {options} {scheduler_option} -o distributed_fit").stdout
    )
    local_fit = json.loads(run_command(f"fit data.parquet {options} --algorithm newton -o local_fit").stdout)
    assert_same_model(run_command, "distributed_fit", "local_fit")
    for key in "rows", "features", "target", "task", "classes", "unlabelled_rows", "algorithm", "settings":
        assert distributed_fit[key] == local_fit[key]
    assert set(distributed_fit["importances"]) == {"level", "ward", "seen", "late"}
    assert set(local_fit["notes"]) < set(distributed_fit["notes"])
    assert sum("with no" in note for note in distributed_fit["notes"]) == bool(
        distributed_fit["unlabelled_rows"]
    )
    assert "Used --algorithm newton, since auto cannot be distributed." in distributed_fit["notes"]
    assert (
        distributed_fit["train_rows"] + distributed_fit["test_rows"] + distributed_fit["unlabelled_rows"]
        == 3000
    )
    assert distributed_fit["test_rows"] == distributed_fit["scored_rows"] == pytest.approx(600, abs=15)


@pytest.mark.parametrize(
    ("data", "options"),
    [("data", "--ordered"), ("data", "--test holdout"), ("data.parquet", "--test holdout.csv")],
)
def test_scores_match_local_fit(run_command, scheduler_option, data, options):
    write_dataset(make_table().sample(fraction=1, shuffle=True, seed=0).drop("serial", "late"))
    write_dataset(make_table()[::4], "holdout")
    make_table()[::4].write_csv("holdout.csv")
    line = f"fit {data} --target state --algorithm gbdt --rounds 3 --json {options}"
    distributed_fit, local_fit = (
        json.loads(run_command(f"{line} {extra}").stdout) for extra in (scheduler_option, "")
    )
    for key in "metrics", "baseline", "importances", "train_rows", "test_rows":
        assert distributed_fit[key] == pytest.approx(local_fit[key])


def test_summary_reports_scored_row_count(run_command, scheduler_option):
    pl.concat([make_table()] * 4).select("level", "cost").write_parquet("data.parquet")
    make_table().write_parquet("holdout.parquet")
    summary = " ".join(run_command(f"fit data.parquet --rounds 1 {scheduler_option}").stdout.split())
    assert "2,400 rows drawn at random (seed 0); scored on a random sample of 1,000" in summary
    assert "Newton boosting" in summary
    result = json.loads(
        run_command(f"fit data.parquet --rounds 1 --test holdout.parquet --json {scheduler_option}").stdout
    )
    assert (result["train_rows"], result["scored_rows"]) == (12_000, 1000)
    assert "holdout.parquet: Scored on a random sample of 1,000 of its 3,000 rows." in result["notes"]


def test_fit_handles_single_class_sample_and_unlabelled_file(run_command, scheduler_option):
    indices = pl.int_range(3000)
    fraud = pl.when(indices.is_between(30, 49)).then(1).when(indices.is_between(1000, 1249).not_()).then(0)
    write_dataset(make_table().select("level", "serial", fraud=fraud))
    result = json.loads(
        run_command(f"fit data --keep SERIAL --algorithm real --rounds 2 --json {scheduler_option}").stdout
    )
    assert (result["classes"], result["unlabelled_rows"]) == (["0", "1"], 250)
    assert result["metrics"]["roc_auc"] > 0.99


def test_predictions_preserve_row_order(run_command, scheduler_option):
    write_dataset(make_table())
    run_command("fit data --target state --algorithm newton --rounds 3 -o model")
    expected = run_command("predict model data.parquet").stdout
    assert expected.count("\n") == 3001
    for line in "data", f"data {scheduler_option}", f"data.parquet {scheduler_option}":
        assert run_command(f"predict model {line}").stdout == expected
    run_command(f"predict model data {scheduler_option} -o out.csv")
    assert Path("out.csv").read_text() == expected


def test_invalid_value_on_worker_is_reported_with_its_file(run_command, scheduler_option):
    frame = make_table().select(pl.col("level").cast(pl.String), "cost")
    write_dataset(frame, "good")
    run_command("fit good --algorithm l2 --rounds 1 -o model")
    frame[1005, "level"] = "high"
    write_dataset(frame)
    for line in "fit data", "predict model data -o out.csv":
        message = run_command(f"{line} {scheduler_option}", 2).stderr
        assert '"high" in row 1006' in message
        assert '"part.4.parquet" starts at row 1001' in message
    assert not Path("out.csv").exists()


def test_target_dependent_errors_are_raised_after_reading(run_command, scheduler_option):
    write_dataset(make_table())
    message = run_command(f"fit data --algorithm adaboost {scheduler_option}", 2).stderr
    assert "Regression with --algorithm adaboost cannot be distributed" in message
    write_dataset(make_table().select("level", last=pl.int_range(3000) > 2900), "sorted")
    assert "leave out --ordered" in run_command(f"fit sorted --ordered {scheduler_option}", 2).stderr


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--algorithm auto", "--algorithm auto"),
        ("--time-limit 5", "--time-limit"),
        ("--report page.html", "--report"),
        ("--no-header", "--no-header"),
        ("--encoding cp1252", "--encoding"),
        ("--learner linear", "--learner linear"),
        ("--algorithm logit --trim 0.1", "--trim 0.1"),
        ("--algorithm adaboost --resample balanced", "--resample balanced"),
        ("--algorithm gbdt --loss huber", "--loss huber"),
        ("--algorithm adaboost --task regression", "Regression with --algorithm adaboost"),
    ],
)
def test_local_only_option_is_rejected_before_connecting(run_command, closed_port_option, options, name):
    write_dataset(make_table())
    assert f"Error: {name} cannot be" in run_command(f"fit data {options} {closed_port_option}", 2).stderr


def test_unavailable_cluster_gives_error_message(run_command, closed_port_option, monkeypatch):
    write_dataset(make_table())
    make_table().write_csv("data.csv")
    run_command("fit data --algorithm l2 --rounds 1 -o model")
    for start in "fit", "predict model":
        assert "Cannot reach a Dask scheduler" in run_command(f"{start} data {closed_port_option}", 2).stderr
        assert "Save the rows as Parquet" in run_command(f"{start} data.csv {closed_port_option}", 2).stderr
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "distributed", None)
            assert "stagewise[dask]" in run_command(f"{start} data {closed_port_option}", 2).stderr


def test_invalid_directory_is_rejected_before_connecting(run_command, closed_port_option):
    Path("empty").mkdir()
    assert "no Parquet files" in run_command(f"fit empty {closed_port_option}", 2).stderr
    write_dataset(make_table())
    make_table().drop("ward").write_parquet("data/part.3.parquet")
    assert (
        'has "ward", and "part.3.parquet" does not' in run_command(f"fit data {closed_port_option}", 2).stderr
    )


def test_weights_offsets_and_output_options_match_local_run(run_command, scheduler_option):
    rng = np.random.default_rng(1)
    write_dataset(make_table().with_columns(count=rng.integers(0, 4, 3000), exposure=rng.normal(size=3000)))
    options = "--target cost --weight count --offset exposure --loss poisson --rounds 3"
    run_command(f"fit data {options} {scheduler_option} -o distributed_fit")
    run_command(f"fit data.parquet {options} -o local_fit")
    assert_same_model(run_command, "distributed_fit", "local_fit")
    line = "predict local_fit data --id serial --id name --explain 2"
    assert run_command(f"{line} {scheduler_option}").stdout == run_command(line).stdout
    assert "--cv cannot be used" in run_command(f"fit data --cv 3 {scheduler_option}", 2).stderr
