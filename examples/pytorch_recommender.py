"""Trains one PyTorch recommender twice: with opreg's optimizer, and with torch.optim.

The model has sparse embeddings and dense layers. opreg's Adam takes them all, where torch.optim
needs SparseAdam for the first and Adam for the second. Those two place eps differently, so the
losses are close but not equal. The data is made up: users like what suits their hidden tastes.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from nd.optim import pytorch as optim

WIDTH, RATE, HELD_OUT = 64, 0.01, 10

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Recommender(nn.Module):
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(n, WIDTH, sparse=True) for n in (users, items))
        self.head = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return self.head(self.tables[0](users) * self.tables[1](items)).squeeze(1)


def make_batches(users: int, items: int, count: int, size: int) -> list[Batch]:
    """User ids, item ids and whether the one liked the other. Low ids are the popular ones."""
    tastes, traits = torch.randn(users, 2), torch.randn(items, 2)
    who, what = ((n ** torch.rand(count, size)).long() - 1 for n in (users, items))
    liked = (tastes[who] * traits[what]).sum(-1) > 0
    return list(zip(who, what, liked.float(), strict=True))


def train(model: nn.Module, optimizers: list[torch.optim.Optimizer], batches: list[Batch]) -> float:
    """Returns the median seconds of a whole step: forward, backward and update."""
    seconds = []
    for users, items, liked in batches:
        start = time.perf_counter()
        model.zero_grad()
        log_loss(model(users, items), liked).backward()
        for optimizer in optimizers:
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


@torch.no_grad()
def loss_on(model: nn.Module, batches: list[Batch]) -> float:
    return statistics.mean(log_loss(model(*ids), liked).item() for *ids, liked in batches)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=positive, default=200_000, help="and half as many items")
    parser.add_argument("--batch", type=positive, default=4096)
    parser.add_argument("--steps", type=positive, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    sizes = args.users, (args.users + 1) // 2
    batches = make_batches(*sizes, HELD_OUT + args.steps, args.batch)
    ours = Recommender(*sizes)
    theirs = copy.deepcopy(ours)
    pair = [
        torch.optim.SparseAdam(theirs.tables.parameters(), lr=RATE),
        torch.optim.Adam(theirs.head.parameters(), lr=RATE, fused=True),
    ]
    print(f"{args.steps} steps of {args.batch} examples, on {torch.get_num_threads()} threads")
    for name, model, optimizers in (
        ("opreg: Adam", ours, [optim.Adam(ours.parameters(), lr=RATE)]),
        ("torch.optim: SparseAdam and fused Adam", theirs, pair),
    ):
        seconds = train(model, optimizers, batches[HELD_OUT:])
        loss = loss_on(model, batches[:HELD_OUT])
        print(f"{name:<40}{1000 * seconds:7.2f} ms a step, held-out loss {loss:.3f}")


if __name__ == "__main__":
    main()
