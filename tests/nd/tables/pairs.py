"""One model twice: from opreg's layers and optimizers, and from PyTorch's."""

import torch

from opreg import torch_nn, torch_optim

OURS, THEIRS = (torch_nn, torch_optim), (torch.nn, torch.optim)


def matrix(seed, *shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def layer_pair(kind="Embedding", rows=30, width=5, dtype=torch.float64, **options):
    return [
        getattr(layers, kind).from_pretrained(matrix(0, rows, width, dtype=dtype), False, **options)
        for layers, _ in (OURS, THEIRS)
    ]


def distance(found, expected):
    """The norm of the difference, as a share of the expected norm."""
    found, expected = (each.detach().to_dense().double() for each in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm().clamp(min=1e-300))


class Run:
    """An Embedding under an optimizer. Runs with one seed see the same batches."""

    def __init__(self, side, name="AdamW", rows=30, dtype=torch.float64, scale=1.0, **options):
        layers, optimizers = side
        self.layer = layers.Embedding(rows, 5, dtype=dtype)
        self.layer.load_state_dict({"weight": scale * matrix(0, rows, 5)})
        self.optimizer = getattr(optimizers, name)(self.layer.parameters(), **options)
        self.random, self.targets = (
            torch.Generator().manual_seed(1),
            matrix(1, rows, 5, dtype=dtype),
        )

    def loss(self, layer=None):
        """Low ids come often, and high ones seldom."""
        ids = (len(self.targets) ** torch.rand(4, generator=self.random)).long() - 1
        return ((layer or self.layer)(ids) - self.targets[ids]).square().mean()

    def train(self, steps=8, factor=1.0):
        for _ in range(steps):
            self.optimizer.zero_grad()
            (factor * self.loss()).backward()
            self.optimizer.step()
        return self


def run_pair(name="AdamW", **options):
    return [Run(side, name, **({"lr": 0.05} | options)) for side in (OURS, THEIRS)]
