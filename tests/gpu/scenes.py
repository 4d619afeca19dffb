"""Plays a scene on the GPU and on the CPU, and compares the arrays that it yields."""

import numpy as np

import nd
import nd.optim
from opreg.device.context import CPU
from opreg.kernel.backends import cpu_backend

STYPES = ("default", "row_sparse", "csr")
MATRIX = np.array([[0, 2, 0], [0, 0, 0], [3, 0, -4], [0, 5, 6]], "float32")


def optimizer_names():
    return [name for name in nd.optim.__all__ if name not in ("Optimizer", "Schedule", "from_rule")]


def training(name, params, **options):
    """The optimizer of that name, ready to step."""
    optimizer = getattr(nd.optim, name)(params, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def random(*shape):
    return nd.array(np.random.default_rng(shape).uniform(-1, 1, shape))


def play(scene, gpu, *arguments):
    """A scene yields arrays, which it makes on the default device."""
    both = []
    for ctx in (gpu, CPU):
        with ctx, cpu_backend("numpy"):
            both.append([(a.context == ctx, a.stype, a.asnumpy()) for a in scene(*arguments)])
    assert both[0]
    for (placed, stype, ours), (_, wanted, theirs) in zip(*both, strict=True):
        assert (placed, stype, ours.dtype) == (True, wanted, theirs.dtype)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-4, atol=1e-5)
