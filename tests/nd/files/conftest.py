import pytest

import nd


@pytest.fixture
def load_bytes(tmp_path):
    def load(data):
        (tmp_path / "in.bin").write_bytes(data)
        return nd.load(tmp_path / "in.bin")

    return load
