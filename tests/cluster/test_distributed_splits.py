"""Duplicate rows and groups that span partitions stay on one side of a distributed split."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import log_loss

import stagewise as sw
from stagewise.cli.main import main

da = pytest.importorskip("dask.array")
_random = np.random.default_rng(0)
X, Y = _random.normal(size=(1400, 4)), _random.integers(2, size=1400)  # the best accuracy is 0.5


def test_early_stopping_does_not_memorise_duplicates(client):
    source = np.tile(np.arange(400), 3)
    model = sw.GradientBoostingClassifier(max_depth=6, early_stopping=True, random_state=0)
    model.fit(da.from_array(X[source], (350, 4)), da.from_array(Y[source], 350))
    assert log_loss(Y[400:], model.predict_proba(X[400:])) < np.log(2) + 0.05


@pytest.mark.parametrize("options", ["", "--group patient"])
def test_command_keeps_duplicates_and_groups_together(client, tmp_path, options):
    for index in range(3):
        frame = pd.DataFrame(X[:400] + 1e-3 * index * bool(options)).add_prefix("x").assign(y=Y[:400])
        if options:
            frame.insert(0, "patient", np.arange(400) + 0.5)
        frame.to_parquet(tmp_path / f"{index}.parquet")
    arguments = f"--scheduler {client.scheduler.address} --rounds 40 --depth 8 --json {options}".split()
    result = json.loads(
        CliRunner().invoke(main, ["fit", str(tmp_path), *arguments], catch_exceptions=False).stdout
    )
    assert result["test_rows"] % 3 == 0
    assert result["metrics"]["accuracy"] < 0.65
    assert "patient" not in result["importances"]
