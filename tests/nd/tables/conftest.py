import pytest
import torch

from nd.tables.pytorch import functional


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, PyTorch's threads spend their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """The tests' tables are small, and would otherwise all be dense parameters."""
    monkeypatch.setattr(functional, "SMALL", 0)
