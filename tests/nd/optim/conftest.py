import pytest

from opreg.kernel.batches import Batch
from opreg.kernel.program import Launch
from tests.nd.optim.fronts import ARRAYS, DROP_IN


@pytest.fixture(params=[ARRAYS, DROP_IN], ids=["arrays", "drop-in"])
def front(request):
    return request.param


@pytest.fixture
def native_calls(monkeypatch):
    """Lists each call into kernels, as the launches that it ran."""
    calls, at, launch = [], Batch.at, Launch.__call__

    def noted_at(batch, addresses):
        step = at(batch, addresses)
        return lambda: (calls.append(batch._launches), step())

    monkeypatch.setattr(Batch, "at", noted_at)
    monkeypatch.setattr(Launch, "__call__", lambda own: (calls.append([own]), launch(own)))
    return calls
