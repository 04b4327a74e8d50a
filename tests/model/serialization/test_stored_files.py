"""Loading of intact and corrupted files. The files in version_1/ must never be regenerated."""

import hashlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import stagewise
from stagewise import ModelFileError
from stagewise.model.serialization.container import read_container, write_container

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

DIRECTORY = Path(__file__).parent / "version_1"
RECORDED = json.loads((DIRECTORY / "predictions.json").read_text())
X, MODELS = pd.DataFrame(RECORDED["X"]), RECORDED["models"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stagewise"


def read_version_1(name):
    """Return the document and writable copies of the arrays of a version 1 file."""
    document, arrays = read_container(DIRECTORY / f"{name}.stagewise")
    return document, {key: array.copy() for key, array in arrays.items()}


@pytest.mark.parametrize("name", MODELS)
def test_version_1_reproduces_recorded_predictions_and_warm_starts(name):
    model = stagewise.load(DIRECTORY / f"{name}.stagewise")
    for method, expected in MODELS[name]["gave"].items():
        actual = getattr(model, method)(X)
        if actual.dtype.kind == "f":
            assert_allclose(actual, expected, rtol=1e-12, atol=1e-14)
        else:
            assert actual.tolist() == expected
    if name.startswith("auto"):  # these have no warm start
        assert model.summary_.startswith("Chose ")
        return
    n_rounds = len(model)
    model.set_params(warm_start=True, n_estimators=n_rounds + 1).fit(X, RECORDED["y"][MODELS[name]["y"]])
    assert len(model) == n_rounds + 1


def test_truncated_or_modified_file_is_rejected(path):
    contents = (DIRECTORY / "linear.stagewise").read_bytes()
    for index in [*range(80), *range(80, len(contents), 97), len(contents) - 1]:
        path.write_bytes(contents[:index])
        with pytest.raises(ModelFileError, match=r"truncated|empty"):
            stagewise.load(path)
        path.write_bytes(contents[:index] + bytes([contents[index] ^ 1]) + contents[index + 1 :])
        with pytest.raises(ModelFileError, match="checksum" if index >= 40 else "Cannot load"):
            stagewise.load(path)
    path.write_bytes(contents + b"\n")
    with pytest.raises(ModelFileError, match="checksum"):
        stagewise.load(path)


@pytest.mark.parametrize(
    ("version", "contents", "document_size", "array_size", "message"),
    [
        (3, b"{}", 2, 0, "version 3, newer.*Upgrade"),
        (1, b"{}", 2, 2**40, "exceeds the limit"),
        (1, b"{}", 2**29, 0, "exceeds the limit"),
        (1, bytes(2**23), 2, 2**23 - 2, "exceeds the limit"),
        (1, bytes(2**23), 2, 0, "bytes that the header declares"),
        (1, b"[" * 100_000, 100_000, 0, "model is invalid"),
        (1, b"{}", 2, 0, "'arrays' is missing"),
    ],
    ids=["version", "size", "document size", "compression ratio", "false size", "nesting", "no arrays"],
)
def test_invalid_container_with_valid_checksum_is_rejected(
    version, contents, document_size, array_size, message, path
):
    stream = zlib.compress(contents)
    header = struct.pack("<12sIQQQ", b"\x89stagewise\r\n", version, len(stream), document_size, array_size)
    path.write_bytes(header + hashlib.sha256(header + stream).digest() + stream)
    with pytest.raises(ModelFileError, match=message):
        stagewise.load(path)


def test_other_file_type_is_reported(path):
    path.write_text("a,b\n1,2\n")
    with pytest.raises(ModelFileError, match="not a stagewise model file"):
        stagewise.load(path)


@pytest.mark.parametrize(
    ("name", "array", "index", "value", "message"),
    [
        ("newton", "node.left", 0, 0, "after its parent"),
        ("newton", "node.left", 0, 2**31 - 1, "outside its tree"),
        ("newton", "node.left", 0, 2, "no parent, or several"),
        ("newton", "node.left", -1, 1, "a leaf has children"),
        ("newton", "node.feature", 0, 3, "node.feature is out of range"),
        ("newton", "node.category_set", 0, 9, "category_set is out of range"),
        ("newton", "node.threshold", 0, np.nan, "NaN"),
        ("newton", "value.number", 0, np.inf, "infinity"),
        ("newton", "tree.n_nodes", 0, 2**31 - 1, "node count is outside"),
        ("newton", "tree.width", 0, 2, "node value counts"),
        ("newton", "term.column", 0, 3, "term.column is out of range"),
        ("newton", "term.column", 0, 1, "in order of term.column"),
        ("newton", "round.n_terms", 0, 2, "term counts do not sum"),
        ("samme", "term.link", 0, 4, "unknown link"),
        ("samme", "term.kind", 0, 1, "term.kind does not match"),
        ("r2", "term.step", 0, -1, "negative weight"),
        ("linear", "line.feature", 0, -1, "line.feature is out of range"),
        ("linear", "line.category", 0, 255, "out of range"),
    ],
)
def test_invalid_array_with_valid_checksum_is_rejected(name, array, index, value, message, path):
    document, arrays = read_version_1(name)
    arrays[array][index] = value
    write_container(path, document, arrays)
    with pytest.raises(ModelFileError, match=message):
        stagewise.load(path)


def iterate_json_keys(node):
    """Yield each container in a JSON document, with each of its keys."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from iterate_json_keys(child)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", MODELS)
def test_random_corruption_raises_model_file_error_or_loads_usable_model(name, path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    random, rejected_count = np.random.default_rng(0), 0
    replacements = [None, True, -1, 0, 2, 255, 2**31, 10**30, 0.5, "", "tuple", [], [1], {}, {"skops": 0}]
    for trial in range(90):
        document, arrays = read_version_1(name)
        key = random.choice([key for key in arrays if arrays[key].size])
        if trial % 3 == 0:
            locations = list(iterate_json_keys(document))
            node, index = locations[random.integers(len(locations))]
            node[index] = replacements[random.integers(len(replacements))]
        elif trial % 9 == 1:
            arrays[key] = arrays[key].ravel()[1:]
        else:
            arrays[key].reshape(-1).view(np.uint8)[random.integers(arrays[key].nbytes)] = random.integers(256)
        write_container(path, document, arrays)
        try:
            model = stagewise.load(path)
        except ModelFileError:
            rejected_count += 1
        else:
            rows = X.set_axis(model.schema_.names or range(3), axis=1)
            if list(model.schema_.categories) == [2] and model.schema_.categories[2]:
                assert len(getattr(model, "predict_proba", model.predict)(rows)) == len(X)
    assert rejected_count > 20
