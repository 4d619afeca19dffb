"""Counts the bytes that a rank sends in one step: mpiexec -n N python benchmarks/traffic.py.

The last column is the kernel's count for the loopback interface, on Linux. It sees MPI's messages
only if they go over TCP, and also sees any other program's; docs/distributed.md has the command.
"""

from pathlib import Path

import numpy as np

import opreg as mx
from opreg import nd

VALUES, TABLE, ROWS, STEPS = 1_000_000, (1_000_000, 64), 4096, 10
INTERFACES = Path("/proc/net/dev")


def loopback_bytes():
    lines = INTERFACES.read_text().splitlines() if INTERFACES.exists() else []
    return sum(
        int(line.split(":")[1].split()[0]) for line in lines if line.split(":")[0] == "    lo"
    )


def replicated(kv, by, shape, draw_gradient):
    weight = nd.zeros(shape)
    optimizer = mx.kv.DataParallel(nd.optim.SignSGD([weight]), kv, by=by)

    def step():
        weight.grad = draw_gradient()
        optimizer.step()

    return step


def sharded(kv, draw_ids):
    table = mx.kv.ShardedTable(kv, TABLE, nd.optim.RowWiseAdagrad)

    def step():
        ids = draw_ids()
        table.update(ids, table.lookup(ids))

    return step


def per_rank_and_step(kv, step):
    """The mean of what the stores count, and of what crosses the loopback interface."""
    kv.barrier()
    before = np.array([kv.bytes_sent, loopback_bytes()])
    kv.barrier()
    for _ in range(STEPS):
        step()
    kv.barrier()
    counted, crossed = np.array([kv.bytes_sent, loopback_bytes()]) - before
    total = nd.array([counted], dtype="int64")
    kv.pushpull("bytes", total)
    return [count / (STEPS * kv.num_workers) for count in (total.asscalar(), crossed)]


def main():
    kv = mx.kv.create("dist_sync")
    kv.init("bytes", nd.zeros((1,), dtype="int64"))
    rng = np.random.default_rng(kv.rank)

    def ids():
        return nd.array(rng.choice(TABLE[0], ROWS, replace=False), dtype="int64")

    def rows():
        return nd.sparse.row_sparse_array((nd.ones((ROWS, TABLE[1])), ids()), shape=TABLE)

    workloads = {
        "dense, mean": lambda: replicated(kv, "mean", (VALUES,), lambda: nd.ones((VALUES,))),
        "dense, vote": lambda: replicated(kv, "vote", (VALUES,), lambda: nd.ones((VALUES,))),
        "rows, mean": lambda: replicated(kv, "mean", TABLE, rows),
        "rows, vote": lambda: replicated(kv, "vote", TABLE, rows),
        "sharded table": lambda: sharded(kv, ids),
    }
    for name, prepare in workloads.items():
        counted, crossed = per_rank_and_step(kv, prepare())
        if kv.rank == 0:
            print(f"{name:14} {counted:12,.0f} counted {crossed:12,.0f} on loopback")


if __name__ == "__main__":
    main()
