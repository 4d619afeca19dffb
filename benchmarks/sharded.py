"""Measures torch_nn.shard among gloo processes on loopback: python -m benchmarks.sharded WHAT.

speed   a step of 26 tables of bags on two ranks, in turns with TorchRec if --torchrec is given
memory  how far each rank's resident memory grows for a large table, on 1, 2 and 4 ranks

TorchRec's interpreter needs torchrec and fbgemm-gpu-cpu. This runs on Linux.
"""

import argparse
import functools
import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders.inputs import RATE, WIDTH, normal, popular_ids

TABLES, ROWS, BAGS, BAG = 26, 200_000, 2048, 10
LARGE, AT_ONCE = 4_000_000, 20_000
ROUNDS, STEPS = 3, 40
NAMES = [f"t{number}" for number in range(TABLES)]
KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""Otherwise a step may or may not pay for fresh pages, which slows TorchRec's by half."""


def own_batches():
    """This rank's share of each batch of ids, and of the gradient of the pooled rows."""
    rank, size = dist.get_rank(), dist.get_world_size()
    batches = [ids[:, rank::size].copy() for ids in popular_ids(ROWS, TABLES, BAGS, BAG)]
    head = torch.from_numpy(normal(99, BAGS // size, TABLES * WIDTH))
    return itertools.cycle(list(map(torch.from_numpy, batches))), head


def seconds_a_step(step):
    times = []
    for _ in range(10 + STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-STEPS:])


def opreg_speed():
    from opreg import torch_nn, torch_optim

    layers = {name: torch.nn.EmbeddingBag(ROWS, WIDTH, mode="sum", device="meta") for name in NAMES}
    tables = torch_nn.shard(torch_nn.EmbeddingDict(layers))
    optimizer = torch_optim.RowWiseAdagrad(tables.parameters(), lr=RATE)
    batches, head = own_batches()

    def step():
        optimizer.zero_grad()
        tables(dict(zip(NAMES, next(batches), strict=True)), concat=True).backward(head)
        optimizer.step()

    return seconds_a_step(step)


def torchrec_speed():
    """Its planner gives each rank whole tables, and the update is inside the backward pass."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    configs = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, n, feature_names=[n]) for n in NAMES]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": RATE})
    tables = torchrec.distributed.DistributedModelParallel(tables, device=torch.device("cpu"))
    batches, head = own_batches()
    lengths = torch.full((TABLES * len(head),), BAG)

    def step():
        features = torchrec.KeyedJaggedTensor(NAMES, next(batches).flatten(), lengths=lengths)
        tables(features).values().backward(head)

    return seconds_a_step(step)


def opreg_memory():
    """The most MiB that any rank's peak has grown by, once AdamW has stepped every row."""
    from opreg import torch_nn, torch_optim

    def train(rows):
        layer = torch_nn.shard(torch.nn.Embedding(rows, WIDTH, device="meta"))
        optimizer = torch_optim.AdamW(layer.parameters())
        steps = rows // AT_ONCE
        for step in range(steps):
            ids = torch.arange(step, rows, steps)[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            layer(ids).sum().backward()
            optimizer.step()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before = train(2 * AT_ONCE)  # This loads the libraries and the kernels.
    dist.all_reduce(growth := torch.tensor(train(LARGE) - before), dist.ReduceOp.MAX)
    return growth.item()


def job(function, size, python=sys.executable, **variables):
    """Runs a function on so many ranks, and returns what it gave on rank 0."""
    environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(size), **variables)
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", __spec__.name, "--rank", function.__name__, folder, str(size)]
        with open(log := Path(folder, "log"), "w") as errors:  # TorchRec warns at length.
            start = functools.partial(subprocess.Popen, env=environment, stderr=errors)
            ranks = [start([*command, str(rank)]) for rank in range(size)]
            codes = [process.wait() for process in ranks]
        if any(codes):
            sys.exit(log.read_text())
        return float(Path(folder, "0").read_text())


def as_rank(name, folder, size, rank):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(size)))
    dist.init_process_group("gloo", f"file://{folder}/meeting", None, int(size), int(rank))
    Path(folder, rank).write_text(str(globals()[name]()))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--torchrec", metavar="PYTHON", help="an interpreter that has TorchRec")
    args = parser.parse_args()
    if args.what == "memory":
        print(f"The rows and their states are {3 * 4 * LARGE * WIDTH / 2**20:,.0f} MiB.")
        for size in (1, 2, 4):
            print(f"Among {size}, a rank has grown by {job(opreg_memory, size):,.0f} MiB.")
        return
    for _ in range(ROUNDS):
        line = f"opreg {1000 * (ours := job(opreg_speed, 2, **KEEP_PAGES)):.1f} ms"
        if args.torchrec:
            theirs = job(torchrec_speed, 2, args.torchrec, **KEEP_PAGES)
            line += f", TorchRec {1000 * theirs:.1f} ms: {theirs / ours:.2f}x"
        print(line, flush=True)


if __name__ == "__main__":
    as_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main()
