"""Caffe2's sparse operators, with a net prepared for each batch."""

import itertools

import numpy as np
from caffe2.python import workspace

from benchmarks.contenders import inputs
from benchmarks.contenders.inputs import RATE, TABLE, WIDTH, normal


def rows(core, rule):
    starts = {"mean": 0, "var": 0} if rule == "adam" else {"history": 1}
    blobs = {name: np.full((TABLE, WIDTH), start, "float32") for name, start in starts.items()}
    blobs.update(table=normal(0, TABLE, WIDTH), rate=np.float32([-RATE]), count=np.int64([0]))
    written, nets = ["table", *starts], []
    for number, (values, ids) in enumerate(inputs.row_gradients()):
        batch = {f"ids{number}": ids, f"values{number}": values}
        blobs.update(batch)
        net = core.Net(f"batch{number}")
        if rule == "adam":
            net.SparseAdam([*written, *batch, "rate", "count"], written, epsilon=1e-8)
            net.Iter("count", "count")
        else:
            net.SparseAdagrad([*written, *batch, "rate"], written)
        nets.append(net)
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)
    for net in nets:
        workspace.CreateNet(net)
    names = itertools.cycle([net.Name() for net in nets])
    return lambda: workspace.C.run_net(next(names), 1, False), lambda: workspace.FetchBlob("table")
