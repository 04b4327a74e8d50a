"""`save` and `load` with binary file objects."""

import gzip
import io

import pytest

import stagewise


class ShortStream(io.RawIOBase):
    """An unseekable stream that transfers at most 7 bytes in each call."""

    def __init__(self):
        self.pending = bytearray()

    def write(self, data):
        self.pending += data[:7]
        return len(data[:7])

    def readinto(self, buffer):
        size = min(7, len(buffer), len(self.pending))
        buffer[:size], self.pending = self.pending[:size], self.pending[size:]
        return size


@pytest.fixture(scope="module")
def model():
    return stagewise.AdaBoostClassifier().fit([[1], [2]], ["no", "yes"])


def test_unseekable_stream_holds_consecutive_models(model, tmp_path):
    model.save(tmp_path / "model")
    model.save(stream := ShortStream())
    model.save(stream)
    assert stream.pending == 2 * (tmp_path / "model").read_bytes()
    assert [stagewise.load(stream).predict([[value]])[0] for value in (0, 3)] == ["no", "yes"]
    assert not stream.pending
    assert not stream.closed


def test_compressed_file_round_trips(model, tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        model.save(file)
    with gzip.open(tmp_path / "model.gz") as file:
        assert stagewise.load(file).predict([[3]]).tolist() == ["yes"]


def test_invalid_file_objects_raise_descriptive_errors(model):
    model.save(file := io.BytesIO())
    with pytest.raises(stagewise.ModelFileError, match=r"BytesIO.*5 bytes are missing"):
        stagewise.load(io.BytesIO(file.getvalue()[:-5]))
    with pytest.raises(stagewise.ModelFileError, match=r"seek\(0\)"):
        stagewise.load(file)
    with pytest.raises(TypeError, match=r"io\.BytesIO"):
        stagewise.load(file.getvalue())
    with pytest.raises(TypeError, match='"wb"'):
        model.save(io.StringIO())
    with pytest.raises(TypeError, match='"rb"'):
        stagewise.load(io.StringIO())
