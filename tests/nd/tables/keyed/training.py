"""Trains any kind of table on the same batches, and PyTorch's plain one as the oracle."""

import numpy as np
import torch

import nd
from opreg import torch_nn, torch_optim
from tests.needs import needs_table_files

ROWS, WIDTH = 200, 4
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, ROWS)
KEYS[:4] = 0, -1, -(2**63), 2**63 - 1
START, TARGETS = np.random.default_rng(1).normal(size=(2, ROWS, WIDTH))
_ROW_OF = dict(zip(KEYS.tolist(), range(ROWS), strict=True))


def from_keys(ids):
    return START[[_ROW_OF[each] for each in ids.tolist()]]


def batch(step):
    """Two lookups, whose ids repeat and reach further as the steps go on."""
    return np.random.default_rng(step).integers(min(3 + 5 * step, ROWS - 9), size=(2, 6))


def arguments(kind, folder):
    """The number of rows, the other arguments, and the id of each of the oracle's rows."""
    if "files" in kind:
        needs_table_files()
    path = {"path": folder} if "files" in kind else {}
    if "keyed" in kind:
        return None, {"init": from_keys, **path}, KEYS
    return ROWS, {"init": START.__getitem__, **path}, np.arange(ROWS)


class TorchRun:
    def __init__(self, kind, folder=None, name="AdamW", sparse=False, library=None, **options):
        rows, more, self.keys = arguments(kind, folder)
        dtype = getattr(torch, options.pop("dtype", "float64"))
        if kind == "oracle":
            self.table = torch.nn.Embedding.from_pretrained(
                torch.tensor(START), freeze=False, sparse=sparse
            )
        else:
            self.table = torch_nn.Embedding(rows, WIDTH, sparse=sparse, dtype=dtype, **more)
        library = library or (torch.optim if kind == "oracle" else torch_optim)
        self.optimizer = getattr(library, name)(self.table.parameters(), **{"lr": 0.05, **options})

    def loss(self, rows):
        found = self.table(torch.from_numpy(self.keys[rows]))
        return (found - torch.from_numpy(TARGETS[rows])).square().mean()

    def train(self, start, stop):
        for step in range(start, stop):
            first, second = batch(step)
            self.optimizer.zero_grad()
            if step % 2:
                (self.loss(first) + self.loss(second)).backward()
            else:
                self.loss(first).backward()
                self.loss(second).backward()
            self.optimizer.step()
        return self

    def values(self):
        return self.table(torch.from_numpy(self.keys)).detach().numpy()


class ArrayRun:
    def __init__(self, kind, folder=None, name="AdamW", sparse=False, **options):
        rows, more, self.keys = arguments(kind, folder)
        dtype = options.pop("dtype", "float64")
        if kind == "plain":
            self.table = nd.Table.from_array(START.astype(dtype), sparse)
        else:
            self.table = nd.Table(rows, WIDTH, sparse=sparse, dtype=dtype, **more)
        self.table.attach_grad("add")
        self.optimizer = getattr(nd.optim, name)([self.table], **{"lr": 0.05, **options})

    def loss(self, rows):
        targets = nd.array(TARGETS[rows], dtype=self.table.dtype)
        return ((self.table(self.keys[rows]) - targets) ** 2).mean()

    def train(self, start, stop):
        for step in range(start, stop):
            self.optimizer.zero_grad()
            for part in [batch(step)] if step % 2 else batch(step)[:, None]:
                with nd.autograd.record():
                    loss = nd.add_n(*map(self.loss, part))
                loss.backward()
            self.optimizer.step()
        return self

    def values(self):
        with nd.autograd.train_mode():
            return self.table(self.keys).asnumpy()


def assert_same(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(found.values(), expected.values(), rtol=0, atol=tolerance)
