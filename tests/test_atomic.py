"""Atomic file replacement."""

import os
import stat

import pytest

from stagewise.atomic import replace_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")


def write_file(path, contents, error=None):
    with replace_atomically(path) as file:
        file.write(contents)
        if error:
            raise error


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_failed_write_preserves_old_file_and_removes_temporary_file(tmp_path, error):
    path = tmp_path / "model"
    write_file(path, b"old")
    with pytest.raises(error):
        write_file(path, b"new", error)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@requires_posix
def test_permissions_match_those_of_open(tmp_path):
    reference, path = tmp_path / "reference", tmp_path / "model"
    reference.write_bytes(b"")
    write_file(path, b"old")
    assert path.stat().st_mode == reference.stat().st_mode
    path.chmod(0o640)
    write_file(path, b"new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@requires_posix
def test_symbolic_link_is_followed(tmp_path):
    (tmp_path / "latest").symlink_to("model")
    write_file(tmp_path / "latest", b"new")
    assert (tmp_path / "latest").is_symlink()
    assert (tmp_path / "model").read_bytes() == b"new"


def test_error_names_requested_path(tmp_path):
    path = tmp_path / "absent" / "model"
    with pytest.raises(FileNotFoundError) as caught:
        write_file(path, b"")
    assert caught.value.filename == str(path)
