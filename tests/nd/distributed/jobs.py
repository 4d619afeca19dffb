"""Jobs in which rank 1 goes wrong, and a very large one: mpiexec python jobs.py NAME FOLDER."""

import os
import signal
import sys

import numpy as np

import opreg as mx
from opreg.device import launcher

if (sys.argv[1], launcher.launched_rank()) == ("exception_before_mpi_starts", "1"):
    raise ZeroDivisionError("the cause")

kv = mx.kv.create("dist_sync")


def exception(folder):
    if kv.rank == 1:
        raise ZeroDivisionError("the cause")
    kv.barrier()


def early_exit(folder):
    if kv.rank == 1:
        sys.exit("the cause")
    kv.barrier()


def killed_while_saving(folder):
    keyed, table = (
        mx.kv.ShardedTable(kv, (rows, 2), lambda params: mx.nd.optim.SGD(params, lr=1))
        for rows in (None, 5)
    )
    parts = {"keyed": keyed, "table": table}
    for step in (1, 2):
        for each in parts.values():
            each.update(mx.nd.arange(5, dtype="int64"), mx.nd.ones((5, 2)))
        if (step, kv.rank) == (2, 1):  # between this rank's two files
            table.optimizer.save = lambda path: os.kill(os.getpid(), signal.SIGKILL)
        mx.kv.save_checkpoint(folder, parts, step)


def over_2_gib(folder):
    rows, width = 2100, 1 << 18
    dense = mx.nd.full((rows, width), kv.rank + 1)
    assert 4 * dense.size > 2**31
    optimizer = mx.kv.DataParallel(mx.nd.optim.SGD([dense], lr=1), kv)
    dense.grad = mx.nd.full((rows, width), kv.rank + 1)
    optimizer.step()
    assert dense.min().asscalar() == dense.max().asscalar() == -0.5
    del optimizer, dense

    # Rank 0 asks for all of rank 1's rows.
    table = mx.kv.ShardedTable(kv, (2 * rows, width), lambda params: mx.nd.optim.SGD(params, lr=1))
    if kv.rank == 1:
        table.shard[:] = mx.nd.arange(rows).reshape(rows, 1)
    found = table.lookup(mx.nd.array(np.arange(1, 0 if kv.rank else 2 * rows, 2)))
    if kv.rank == 0:
        for extreme in (found.min(axis=1), found.max(axis=1)):
            assert np.array_equal(extreme.asnumpy(), np.arange(rows))
        print("passed")


globals()[sys.argv[1]](sys.argv[2])
