"""The model of the checkpoint in tests/stored, which this script writes after one step."""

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


if __name__ == "__main__":
    model = parts(mx.kv.create("dist_sync"))
    step(model)
    mx.kv.save_checkpoint(sys.argv[1], model, {"step": 1})
