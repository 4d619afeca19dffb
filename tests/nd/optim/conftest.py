import pytest

from opreg.kernel.program import Batch
from opreg.runtime import prepared
from tests.nd.optim.fronts import ARRAYS, DROP_IN


@pytest.fixture(params=[ARRAYS, DROP_IN], ids=["arrays", "drop-in"])
def front(request):
    return request.param


@pytest.fixture
def native_calls(monkeypatch):
    """Lists each call into kernels, as the launches that it ran."""
    calls, packed = [], prepared.packed

    class Noted(Batch):
        def __init__(self, batch):
            self.point, self.run = batch.point, lambda: (calls.append(batch.launches), batch.run())

    def noted(steps, slots):
        return [Noted(step) if isinstance(step, Batch) else step for step in packed(steps, slots)]

    monkeypatch.setattr(prepared, "packed", noted)
    return calls
