"""One rank of a DistributedDataParallel job that votes. Its arguments: rank, size, a file."""

import datetime
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from opreg.kv.ddp import MajorityVoteState, majority_vote_hook


class Given(torch.nn.Module):
    """Its gradients are the tensors that it is called with."""

    def __init__(self, shapes, dtype):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)

    def forward(self, gradients):
        return sum((w * g).sum() for w, g in zip(self.weights, gradients, strict=True))


def majority(ballots, ranks, step):
    """The rule of docs/distributed.md. A zero or NaN alternates by rank, and a tie by step."""
    signs = [
        np.where(abs(ballot) > 0, np.sign(ballot), 1 - 2 * ((step + rank) % 2))
        for rank, ballot in zip(ranks, ballots, strict=True)
    ]
    total = np.sum(signs, axis=0)
    return np.where(total == 0, 1 - 2 * (step % 2), np.sign(total))


def voting(module, group=None, **options):
    model = DistributedDataParallel(module, process_group=group, **options)
    model.register_comm_hook(state := MajorityVoteState(group), majority_vote_hook)
    return model, state


def dense(dtype, group=None, **options):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    rng, shapes = np.random.default_rng(0), [(3,), (100, 700), (13, 1), (5000,)]
    model, state = voting(Given(shapes, dtype), group, bucket_cap_mb=0.01, **options)
    for step in range(3):
        ballots = [rng.choice([-2, -0.5, 0, 0.25, 3, np.nan], (size, *shape)) for shape in shapes]
        model.zero_grad()
        model([torch.tensor(each[rank], dtype=dtype) for each in ballots]).backward()
        for weight, each in zip(model.parameters(), ballots, strict=True):
            np.testing.assert_array_equal(weight.grad.float(), majority(each, range(size), step))
    assert state.step == 3
    bits = 3 * 2 * sum(map(np.prod, shapes)) * (size - 1) / size
    assert bits <= 8 * state.bytes_sent <= 1.1 * bits


def sparse(rank, size):
    rng = np.random.default_rng(1)
    model, _ = voting(torch.nn.Embedding(20, 11, sparse=True))
    for step, counts in enumerate([[6] * size, [0] + [9] * (size - 1), [0] * size]):
        ids = [rng.integers(0, 12, count) for count in counts]
        heads = [rng.integers(-2, 3, (count, 11)).astype("float32") for count in counts]
        model.zero_grad()
        model(torch.from_numpy(ids[rank])).backward(torch.from_numpy(heads[rank]))
        expected = np.zeros((20, 11))
        for row in np.unique(np.concatenate(ids)):
            voters = [each for each in range(size) if row in ids[each]]
            sums = [heads[each][ids[each] == row].sum(0) for each in voters]
            expected[row] = majority(sums, voters, step)
        assert model.module.weight.grad.is_sparse
        np.testing.assert_array_equal(model.module.weight.grad.to_dense(), expected)


def main(rank, size, path):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{path}", timeout, size, rank)
    dense(torch.float32)
    dense(torch.bfloat16, gradient_as_bucket_view=True)
    sparse(rank, size)
    group = dist.new_group(list(range(size))[-2:])
    if rank >= size - 2:
        dense(torch.float64, group)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
