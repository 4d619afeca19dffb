"""An option that a later PyTorch adds goes to PyTorch's own code."""

import copy

import pytest

import opreg
from nd.optim.classes import declared_classes

torch = pytest.importorskip("torch")

from nd.optim.pytorch import _declared  # noqa: E402
from nd.optim.pytorch.adapter import FusedOptimizer  # noqa: E402


class Muon(torch.optim.Optimizer):
    """Has one more name for an option that we know, and one more option."""

    def __init__(self, params, lr=1e-3, adjust_lr_fn=None, boost=1):
        if adjust_lr_fn not in (None, "original", "later"):
            raise ValueError(f"{adjust_lr_fn} is not supported")
        today = torch.optim.Muon([torch.zeros(1, 1)], lr=lr).defaults
        super().__init__(params, {**today, "adjust_lr_fn": adjust_lr_fn, "boost": boost})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= group["boost"] * (10 if group["adjust_lr_fn"] == "later" else 1)


@pytest.fixture(scope="module")
def ours():
    return declared_classes(FusedOptimizer, _declared.__name__, {"Muon": Muon})["Muon"]


def weights(count):
    made = [torch.zeros(2, 2) for _ in range(count)]
    for weight in made:
        weight.grad = torch.eye(2)
    return made


@pytest.mark.parametrize(("options", "move"), [({"adjust_lr_fn": "later"}, 10), ({"boost": 3}, 3)])
def test_its_groups_are_left_to_pytorch_before_and_after_a_resume(options, move, ours):
    first, second = weights(2)
    optimizer = ours([{"params": [first]}, {"params": [second], **options}], lr=0.1)
    optimizer.step()
    resumed = ours([{"params": [first]}, {"params": [second]}])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.step()
    ours([second], **options).step()
    assert (second == -3 * move).all()
    assert -1 < first[0, 0] < 0 == first[0, 1]


def test_a_name_that_neither_knows_is_refused(ours):
    with pytest.raises(opreg.OpregError, match="In PyTorch's words: sooner is not supported"):
        ours(weights(1), adjust_lr_fn="sooner")
