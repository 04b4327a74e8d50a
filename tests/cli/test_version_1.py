"""A model that the command saved in format version 1, and its predictions. Never regenerate them."""

import io
import struct
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import stagewise
from stagewise.model.serialization.container import read_container, write_container

DIRECTORY = Path(__file__).parent / "version_1"
MODEL_PATH, TRAINING_PATH = DIRECTORY / "command.stagewise", DIRECTORY / "train.csv"
EXPECTED = pd.read_csv(DIRECTORY / "predictions.csv")["prediction"]


def read_version(path):
    return struct.unpack_from("<I", Path(path).read_bytes(), 12)[0]


@pytest.mark.parametrize("version", [1, 2])
def test_predictions_are_unchanged_by_migration(run_command, version):
    Path("model").write_bytes(MODEL_PATH.read_bytes())
    if version == 2:
        stagewise.load("model").save("model")
    assert read_version("model") == version
    output = run_command("predict model -", stdin=TRAINING_PATH.read_text()).stdout
    assert_allclose(pd.read_csv(io.StringIO(output))["prediction"], EXPECTED, rtol=1e-12)
    model = stagewise.load("model")
    assert_allclose(model.predict(pd.read_csv(TRAINING_PATH, sep=";")), EXPECTED, rtol=1e-12)
    assert model.table_ == stagewise.load(MODEL_PATH).table_


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"types": [{"feature": 9, "kind": "date", "style": ""}]}, "out of range"),
        ({"types": [{"feature": 0, "kind": "date", "style": "comma"}]}, "unknown type"),
        ({"missing_markers": [3]}, "not text"),
        ({"missing_markers": "NA"}, "not a list"),
        ({"source_columns": ["y"]}, "not among its source columns"),
    ],
)
def test_invalid_version_2_schema_is_rejected(tmp_path, change, message):
    path = tmp_path / "model"
    stagewise.load(MODEL_PATH).save(path)
    document, arrays = read_container(path)
    document["schema"] |= change
    write_container(path, document, arrays)
    with pytest.raises(stagewise.ModelFileError, match=message):
        stagewise.load(path)
