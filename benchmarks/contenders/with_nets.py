"""Nets that Caffe2's optimizer classes build, in Caffe2 or in opreg. Each is bound only once."""

import functools
import importlib
import itertools
from types import SimpleNamespace

import numpy as np

from benchmarks.contenders.inputs import normal


def _front(library):
    if library.__name__ == "sym":
        space = library.Workspace()
        return SimpleNamespace(
            optim=library.optim,
            Slice=library.optim.GradientSlice,
            feed=space.__setitem__,
            fetch=lambda name: space[name].asnumpy(),
            bound=lambda net: functools.partial(space.run, net),
        )
    workspace = importlib.import_module("caffe2.python.workspace")

    def bound(net):
        workspace.CreateNet(net)
        return functools.partial(workspace.C.run_net, net.Name(), 1, False)

    return SimpleNamespace(
        optim=importlib.import_module("caffe2.python.optimizer"),
        Slice=library.GradientSlice,
        feed=workspace.FeedBlob,
        fetch=workspace.FetchBlob,
        bound=bound,
    )


def rate(library, policy):
    """A net of just the counter and the schedule."""
    front, net, init = _front(library), library.Net("rate"), library.Net("init")
    name, _ = front.optim.Optimizer().build_lr(net, init, 1.0, **policy)
    front.bound(init)()
    run = front.bound(net)
    run()
    return run, lambda: front.fetch(name)


def dense(library, kind, options, count, size):
    front, net, init = _front(library), library.Net("step"), library.Net("init")
    optimizer = getattr(front.optim, kind)(**options)
    for number in range(count):
        front.feed(f"w{number}", normal(0, size))
        front.feed(f"g{number}", normal(1, size))
        optimizer(net, init, f"w{number}", f"g{number}")
    front.bound(init)()
    return front.bound(net), lambda: front.fetch("w0")


def slices(library, kind, options, counts):
    """Each step feeds new ids and rows, as many as the next of `counts`."""
    front, net, init = _front(library), library.Net("step"), library.Net("init")
    random = np.random.RandomState(2)
    batches = [(random.randint(100_000, size=n), normal(n, n, 32)) for n in counts * 4]
    front.feed("table", normal(0, 100_000, 32))
    for name, value in zip(("ids", "rows"), batches[0]):
        front.feed(name, value)
    getattr(front.optim, kind)(**options)(net, init, "table", front.Slice("ids", "rows"))
    front.bound(init)()
    run, coming = front.bound(net), itertools.cycle(batches)

    def step():
        ids, rows = next(coming)
        front.feed("ids", ids)
        front.feed("rows", rows)
        run()

    return step, lambda: front.fetch("table")
