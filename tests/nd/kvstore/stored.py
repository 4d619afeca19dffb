"""The models of the checkpoints in tests/stored, which this script writes."""

import functools
import itertools
import sys

import opreg as mx

nd, optim = mx.nd, mx.nd.optim


def parts(kv):
    table = mx.kv.ShardedTable(
        kv,
        (5, 2),
        lambda params: optim.SGD(params, lr=1, momentum=0.5),
        init=lambda ids: 2 * ids[:, None] + [0, 1],
    )
    dense = mx.kv.DataParallel(optim.Signum([("bias", nd.zeros((3,)))], lr=1), kv, by="vote")
    return {"table": table, "dense": dense}


def step(parts):
    parts["table"].update(nd.arange(5), nd.ones((5, 2)))
    parts["dense"].param_groups[0]["params"][0].grad = nd.ones((3,))
    parts["dense"].step()


BATCHES = [[0, 1, 2, 3, 4], [0, 1, 2], [3, 5]]


def keyed_parts(kv, folder):
    make = functools.partial(mx.kv.ShardedTable, kv, optimizer=optim.AdamW, seed=1, sparse=False)
    return {"keyed": make((None, 2), capacity=9), "files": make((6, 2), path=folder)}


def keyed_steps(parts, batches):
    for table, batch in itertools.product(parts.values(), batches):
        ids = nd.array(batch, dtype="int64")
        table.update(ids, table.lookup(ids))


if __name__ == "__main__":
    store = mx.kv.create("dist_sync")
    if len(sys.argv) == 2:
        step(model := parts(store))
        mx.kv.save_checkpoint(sys.argv[1], model, {"step": 1})
    else:
        model = keyed_parts(store, sys.argv[2])
        for done in (1, 2):
            keyed_steps(model, BATCHES[done - 1 : done])
            mx.kv.save_checkpoint(sys.argv[1], model, {"step": done})
