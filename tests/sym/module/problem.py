"""A small classification problem, and a Module for it."""

import numpy as np

import opreg as mx

CLASSES = np.arange(22) % 3
POINTS = (3 * np.eye(4)[CLASSES] + np.random.default_rng(0).normal(0, 0.3, (22, 4))).astype("f")
MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9}


def batches(size=8):
    return mx.io.NDArrayIter(POINTS, CLASSES, size)


def network():
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=5, name="low")
    hidden = mx.sym.BatchNorm(hidden, name="norm").tanh()
    scores = mx.sym.FullyConnected(hidden, num_hidden=3, name="top")
    return mx.sym.SoftmaxOutput(scores, name="softmax")


def trained(epochs=4, **options):
    mx.random.seed(0)
    module = mx.mod.Module(network())
    module.fit(batches(), optimizer_params=MOMENTUM, num_epoch=epochs, **options)
    return module


def values(module):
    return {name: a.asnumpy() for group in module.get_params() for name, a in group.items()}
