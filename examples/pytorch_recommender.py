"""Trains one recommender in three ways, and prints the time and the held-out loss of each.

The first is PyTorch's dense AdamW. The second is lazy: a row moves only when it is looked up.
The third has opreg's layers and optimizer, and reaches the dense loss at about the lazy cost.

Given a ratings file, the model learns to rank what a user rated above a random item. Otherwise it
reads Python's documentation, and learns to rank the next word above a random one.

Under `torchrun --standalone --nproc-per-node 2`, it trains in the third way alone, to the same
loss. Each rank then holds a share of the tables, and takes a share of every batch.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from ratings import read_ratings
from tqdm import trange
from word_vectors import words_in

from opreg import OpregError, torch_nn, torch_optim

WAYS = {  # the layers, whether they are sparse, and the optimizers
    "PyTorch, dense": (torch.nn, False, torch.optim),
    "lazy updates": (torch_nn, True, torch_optim),
    "opreg, dense": (torch_nn, False, torch_optim),
}
CHECKS = 20  # how often the held-out loss is measured


class Recommender(torch.nn.Module):
    """An example is a row of ids: some that describe a user, and last an item."""

    def __init__(self, layers, examples: torch.Tensor, width: int, sparse: bool) -> None:
        super().__init__()
        users, items = int(examples[:, :-1].max()) + 1, int(examples[:, -1].max()) + 1
        self.users = layers.EmbeddingBag(users, width, mode="sum", sparse=sparse)
        self.items = layers.Embedding(items, width, sparse=sparse)
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.05)

    def forward(self, examples: torch.Tensor, rivals: torch.Tensor) -> torch.Tensor:
        """The loss of Bayesian personalised ranking (Rendle et al., 2009)."""
        chosen, other = self.items(torch.stack([examples[:, -1], rivals]))
        margin = (self.users(examples[:, :-1]) * (chosen - other)).sum(1)
        return torch.nn.functional.softplus(-margin).mean()


def documentation() -> np.ndarray:
    """For each word, the last one, two and three before it as three ids, and then the word."""
    words, phrases, following = words_in(" ".join(topics.values())), {}, {}
    return np.array(
        [
            [phrases.setdefault(tuple(words[at - n : at]), len(phrases)) for n in (1, 2, 3)]
            + [following.setdefault(words[at], len(following))]
            for at in range(3, len(words))
        ]
    )


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def train(name: str, examples: torch.Tensor, args: argparse.Namespace) -> list[tuple[float, float]]:
    """The seconds of training so far and the held-out loss, at the start and after each stretch."""
    torch.manual_seed(args.seed)  # All ways get the same weights and the same batches.
    layers, sparse, optimizers = WAYS[name]
    model = Recommender(layers, examples, args.width, sparse)
    rank, ranks = place()
    if ranks > 1:
        # A model that has other parameters too would go on into DistributedDataParallel.
        torch_nn.shard(model)
    optimizer = optimizers.AdamW(model.parameters(), args.lr, weight_decay=args.decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    cut, items = min(len(examples) // 10, 50_000), model.items.num_embeddings
    held_out, seen = examples[torch.randperm(len(examples))].tensor_split([cut])
    rivals, loss_of = torch.randint(items, (cut,)), torch.no_grad()(model)
    seconds, curve = 0.0, [(0.0, loss_of(held_out, rivals).item())]
    for step in trange(1, args.steps + 1, desc=name, leave=False, disable=bool(rank) or None):
        batch = seen[torch.randint(len(seen), (args.batch,))], torch.randint(items, (args.batch,))
        start = time.perf_counter()
        optimizer.zero_grad()
        model(*(each[rank::ranks] for each in batch)).backward()
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - start
        if step * CHECKS // args.steps > (step - 1) * CHECKS // args.steps:
            curve.append((seconds, loss_of(held_out, rivals).item()))
    return curve


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure((7, 4), layout="constrained").subplots()
    for name, curve in curves.items():
        label = "{}: {:.1f} s, loss {:.4f}".format(name, *curve[-1])
        axes.plot(*zip(*curve, strict=True), label=label, marker="o", markevery=[-1])
    axes.set(xlabel="seconds of training", ylabel="held-out loss")
    axes.legend()
    try:
        axes.figure.savefig(path)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


def at_least(least, kind=int):
    def number(text: str):
        if not least <= (value := kind(text)) < 2**63:
            raise argparse.ArgumentTypeError(f"must be {least} or more, and finite")
        return value

    return number


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("ratings", nargs="?", type=Path, help="u.data, ratings.dat, or CSV with a header")
    add("--user", metavar="COLUMN", help="the users' column, if the header does not tell")
    add("--item", metavar="COLUMN", help="the items' column")
    add("--steps", type=at_least(1), default=1000)
    add("--batch", type=at_least(1), default=512)
    add("--width", type=at_least(1), default=128)
    add("--lr", type=at_least(0, float), default=0.01)
    add("--decay", type=at_least(0, float), default=0.5)
    add("--seed", type=at_least(0), default=0)
    add(
        "--plot", metavar="IMAGE", type=Path, help="draws loss against time; needs the extra `plot`"
    )
    args = parser.parse_args()
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install 'opreg[plot]'")
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    rank, ranks = place()
    if args.batch % ranks:
        parser.error(f"--batch must be a multiple of the {ranks} ranks")
    say = print if rank == 0 else lambda _: None

    try:
        pairs = (
            read_ratings(args.ratings, args.user, args.item) if args.ratings else documentation()
        )
    except OpregError as error:
        sys.exit(str(error))
    if len(pairs) < 10:
        sys.exit(f"{args.ratings}: {len(pairs)} ratings are too few to hold a tenth out")
    rows = f"{pairs[:, :-1].max() + 1:,} and {pairs[:, -1].max() + 1:,} rows"
    say(f"{len(pairs):,} examples, tables of {rows}, {args.steps:,} steps of {args.batch:,}")
    curves = {}
    for name in WAYS if ranks == 1 else ["opreg, dense"]:
        curves[name] = train(name, torch.from_numpy(pairs), args)
        seconds, loss = curves[name][-1]
        each = 1000 * seconds / args.steps
        say(f"{name:<16}{seconds:7.1f} s, {each:6.2f} ms a step, held-out loss {loss:.4f}")
    if args.plot and rank == 0:
        plot(curves, args.plot)
    if dist.is_torchelastic_launched():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
