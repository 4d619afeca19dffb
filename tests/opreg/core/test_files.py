"""What a save does to the file that is there."""

import os
import stat

import pytest

import nd
from opreg.core.files import replacing


@pytest.mark.parametrize("format", ["params", "safetensors", "npz"])
def test_a_save_writes_into_a_pipe(format, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        nd.save(pipe, {"a": nd.arange(3)}, format=format)
        (tmp_path / "copy").write_bytes(reader.read())
    assert pipe.is_fifo()
    assert nd.load(tmp_path / "copy")["a"].asnumpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_the_temporary_file_has_the_targets_permissions_before_any_content(mode, tmp_path):
    (target := tmp_path / "secret").write_bytes(b"old")
    target.chmod(mode)
    with replacing(target) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert (stat.S_IMODE(target.stat().st_mode), target.read_bytes()) == (mode, b"new")


def test_a_new_file_gets_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    nd.save(tmp_path / "new", nd.ones(1))
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
