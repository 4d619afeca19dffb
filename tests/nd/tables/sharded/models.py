"""A model with every kind of lookup, and its batches. The oracle is torch.nn with torch.optim."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from opreg import torch_nn, torch_optim

BATCH, KEYS = 12, 40
"""The joined batch, which 1, 2 and 3 ranks share evenly, and how many ids a keyed table meets."""
# Even, large and negative, so that no few bits of an id will do to tell its owner.
KEY_OF = torch.arange(-KEYS // 2, KEYS // 2) * 2**55


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def first_rows(ids):
    """For keyed tables and those in files."""
    numbers = np.where(abs(ids) > 2**50, ids // 2**55, ids)
    return np.sin(numbers[:, None] * 0.7 + np.arange(4)).astype(np.float32)


def whole(ids, **options):
    weight = torch.from_numpy(first_rows(ids.numpy()))
    return nn.EmbeddingBag.from_pretrained(weight, freeze=False, **options)


class Model(nn.Module):
    """With `ours`, it has an EmbeddingDict, a keyed table and, given a folder, tables in files."""

    def __init__(self, ours, sparse=False, folder=None):
        super().__init__()
        torch.manual_seed(0)
        self.ours = ours
        layers = {
            "item": nn.Embedding(101, 6, padding_idx=-3, sparse=sparse),
            "tags": nn.EmbeddingBag(50, 4, mode="mean", padding_idx=7, sparse=sparse),
            "weighted": nn.EmbeddingBag(31, 4, mode="sum", sparse=sparse),
            "tiny": nn.Embedding(2, 3, sparse=sparse),  # A third rank has none of it.
            "peak": nn.EmbeddingBag(20, 4, mode="max", padding_idx=0),
        }
        self.user, self.head = nn.Embedding(64, 5, sparse=sparse), nn.Linear(44, 1)
        self.gain = nn.Parameter(torch.ones(3))
        options = {"sparse": sparse, "mode": "mean"}
        layers["keyed"] = whole(KEY_OF, **options)
        layers["filed"] = whole(torch.arange(23), **options)
        if ours and folder:
            options |= {"init": first_rows, "device": "meta"}
            layers["keyed"] = torch_nn.EmbeddingBag(None, 4, path=folder / "keyed", **options)
            layers["filed"] = torch_nn.EmbeddingBag(23, 4, path=folder / "filed", **options)
        elif ours:
            layers["keyed"] = torch_nn.EmbeddingBag(None, 4, init=first_rows, **options)
        features = {"seen": "item", "bought": "item", "learnt": "weighted"}
        self.tables = torch_nn.EmbeddingDict(layers, features) if ours else nn.ModuleDict(layers)
        self.features = features

    def forward(self, batch):
        lengths = batch["lengths"]
        ragged = batch["tags"][torch.arange(3) < lengths[:, None]], lengths.cumsum(0) - lengths
        factors = batch["factors"].to(self.gain.dtype)
        inputs = {
            "seen": (batch["seen"],),
            "bought": (batch["bought"].int(),),
            "tags": ragged,
            "weighted": (batch["weighted"], None, factors),
            "learnt": (batch["weighted"].flip(1), None, factors * self.gain),
            "tiny": (batch["tiny"],),
            "peak": (batch["peak"],),
            "keyed": (KEY_OF[batch["keyed"]] if self.ours else batch["keyed"],),
            "filed": (batch["filed"],),
        }
        if self.ours:
            rows = self.tables(inputs, concat=True)
        else:
            each = (self.tables[self.features.get(k, k)](*given) for k, given in inputs.items())
            rows = torch.cat(list(each), 1)
        joined = torch.cat([rows, self.user(batch["user"]).sum(1)], 1)
        return (self.head(joined.tanh())[:, 0] - factors[:, 0]).square().mean()


def batch_of(number, own=False):
    """The joined batch, or this rank's part of it."""
    rng = np.random.default_rng(number)
    limits = {"seen": 101, "bought": 101, "tiny": 2, "lengths": 4}
    batch = {name: rng.integers(limit, size=BATCH) for name, limit in limits.items()}
    limits = {"tags": 50, "weighted": 31, "peak": 20, "keyed": KEYS, "filed": 23, "user": 64}
    batch |= {name: rng.zipf(1.3, (BATCH, 3)) * 7 % limit for name, limit in limits.items()}
    batch["seen"][0], batch["factors"] = 98, rng.normal(size=(BATCH, 3))
    rank, size = place() if own else (0, 1)
    return {name: torch.from_numpy(each[rank::size].copy()) for name, each in batch.items()}


def wrapped(model):
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


class Pair:
    """The sharded model and one process's, each with its optimizer."""

    def __init__(self, name, sparse=False, folder=None, max_grad_norm=None, **options):
        self.theirs, self.ours = Model(False, sparse), torch_nn.shard(Model(True, sparse, folder))
        self.parallel, self.limit = wrapped(self.ours), max_grad_norm
        only_ours = {"max_grad_norm": max_grad_norm, "skip_nonfinite": max_grad_norm is not None}
        self.optimizer = getattr(torch_optim, name)(self.ours.parameters(), **options, **only_ours)
        self.oracle = getattr(torch.optim, name)(self.theirs.parameters(), **options)

    def train_ours(self, steps, passes=1):
        for step in steps:
            self.optimizer.zero_grad(set_to_none=step % 3 != 2)
            for number in range(step * passes, (step + 1) * passes):
                self.parallel(batch_of(number, own=True)).backward()
            self.optimizer.step()

    def train_theirs(self, steps, passes=1):
        for step in steps:
            self.oracle.zero_grad()
            for number in range(step * passes, (step + 1) * passes):
                self.theirs(batch_of(number)).backward()
            if self.limit:
                self.norm = nn.utils.clip_grad_norm_(self.theirs.parameters(), self.limit)
            self.oracle.step()

    def train(self, steps, passes=1):
        self.train_ours(steps, passes)
        self.train_theirs(steps, passes)

    def check(self):
        plain = torch_nn.to_torch(self.ours)
        for name, expected in self.theirs.named_parameters():
            found = plain.get_parameter(name)
            if "keyed" in name:
                ids = plain.tables["keyed"].ids[:-1]
                assert len(ids) > KEYS // 4
                found, expected = found[:-1], expected[torch.searchsorted(KEY_OF, ids)]
            assert_close(found, expected, name)


def assert_close(found, expected, what=""):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, msg=lambda m: f"{what}: {m}")
