"""A step allocates, then commits: whichever allocation fails, a retry gives the unbroken run."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from nd.optim.pytorch import tensors  # noqa: E402
from nd.tables.history import History  # noqa: E402
from opreg import torch_nn, torch_optim  # noqa: E402

STEPS = 4


class Run:
    """Two tables, a dense parameter, and one whose gradient is PyTorch's sparse tensor."""

    def __init__(self, name, options, keyed, ids):
        torch.manual_seed(0)
        rows = {"capacity": 12, "seed": 1} if keyed else {}
        second = torch_nn.Embedding(None if keyed else 40, 4, **rows)
        self.tables = torch_nn.EmbeddingDict({"a": torch_nn.EmbeddingBag(40, 4), "b": second})
        self.dense, self.sparse = torch.ones(8, requires_grad=True), torch.nn.Embedding(40, 8)
        self.sparse.sparse = True
        self.params = [*self.tables.parameters(), self.dense, self.sparse.weight]
        self.optimizer = getattr(torch_optim, name)(self.params, lr=0.05, **options)
        self.batches = torch.randint(40, (STEPS, 5, ids))

    def backward(self, step):
        self.optimizer.zero_grad()
        batch = self.batches[step]
        rows = self.tables({"a": batch, "b": batch[:, 0]}, concat=True)
        (rows * self.dense * self.sparse(batch).mean(1)).sin().sum().backward()

    def end(self):
        return [each.detach().clone() for each in self.params], self.optimizer.state_dict()["state"]


def trained(cuda, failing, *arguments):
    """Fails one allocation, and does again the part of the step that raised."""
    run, failures = Run(*arguments), 0
    cuda.allocations, cuda.failing = 0, failing
    for step in range(STEPS):
        for work in (lambda step=step: run.backward(step), run.optimizer.step):
            try:
                work()
            except torch.OutOfMemoryError:
                failures += 1
                work()
    cuda.failing = None
    return run.end(), failures


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options", "keyed", "ids"),
    [
        ("AdamW", {"amsgrad": True}, False, 2),
        pytest.param("Adam", {"weight_decay": 0.1, "max_grad_norm": 0.1}, False, 2, marks=SLOW),
        pytest.param("Adafactor", {}, False, 2, marks=SLOW),
        pytest.param("SGD", {"momentum": 0.9}, True, 2, marks=SLOW),
        pytest.param("Adagrad", {}, False, 220, marks=SLOW),
        pytest.param("Adagrad", {"capturable": True, "skip_nonfinite": True}, False, 2, marks=SLOW),
    ],
)
def test_each_allocation_fails_in_turn(name, options, keyed, ids, cuda, monkeypatch):
    zeros = tensors._zeros

    def state(*arguments):
        cuda.storage(0, device=torch.device("cuda", cuda.number))
        return zeros(*arguments)

    monkeypatch.setattr(tensors, "_zeros", state)
    monkeypatch.setattr(History, "capacity_for", lambda rows: 2)  # It fills during the run.
    unbroken, _ = trained(cuda, None, name, options, keyed, ids)
    for failing in itertools.count(1):
        found, failures = trained(cuda, failing, name, options, keyed, ids)
        torch.testing.assert_close(found, unbroken, rtol=0, atol=0, msg=f"allocation {failing}")
        if not failures:
            break
    assert failing > 10 * STEPS
