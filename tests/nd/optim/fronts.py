"""One way to drive nd.optim, its drop-in for PyTorch, and torch.optim, which is the oracle."""

import ml_dtypes
import numpy as np
import torch

import nd
from nd.optim import pytorch

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

# Each class, with options that give it all of its states.
EVERY = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "SparseAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adadelta": {},
    "Adagrad": {"lr_decay": 0.1},
    "RowWiseAdagrad": {},
    "SignSGD": {},
    "Signum": {},
    "Lion": {},
    "NAdam": {},
    "RAdam": {"betas": (0.9, 0.8)},
    "Adamax": {},
    "Rprop": {},
    "ASGD": {"t0": 1},
    "Adafactor": {},
    "Muon": {},
    "LAMB": {},
    "Prodigy": {"d0": 0.1},
    "AdamWScheduleFree": {"train_mode": True, "warmup_steps": 2},
}
# Those that give a sparse gradient the numbers of a dense one.
EVERY_ROW = ["ASGD", "Adafactor", "Muon", "LAMB", "Prodigy", "AdamWScheduleFree"]


class Arrays:
    optim = nd.optim

    def param(self, values, dtype="float32"):
        return nd.array(np.asarray(values, "float64"), dtype=dtype)

    def give(self, param, values, rows=None):
        """Sets the gradient; with rows, a sparse one."""
        values = np.asarray(values).astype(param.dtype)
        if rows is None:
            param.grad = nd.array(values, dtype=param.dtype)
        else:
            parts = values, np.asarray(rows, "int64")
            param.grad = nd.sparse.row_sparse_array(parts, shape=param.shape, dtype=param.dtype)

    def read(self, array):
        return array.asnumpy().astype("float64")

    def dtype(self, array):
        return np.dtype(array.dtype).name


class Tensors:
    def __init__(self, optim):
        self.optim = optim

    def param(self, values, dtype="float32"):
        return torch.nn.Parameter(torch.tensor(np.asarray(values), dtype=getattr(torch, dtype)))

    def give(self, param, values, rows=None):
        values = torch.tensor(np.asarray(values), dtype=param.dtype)
        if rows is not None:
            ids = torch.tensor(np.asarray(rows, "int64"))[None]
            values = torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)
        param.grad = values

    def read(self, array):
        return array.detach().double().numpy().copy()

    def dtype(self, array):
        return str(array.dtype).removeprefix("torch.")


ARRAYS, DROP_IN, TORCH = Arrays(), Tensors(pytorch), Tensors(torch.optim)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


def start(front, name, shapes=((5, 3), (7,)), dtype="float32", **options):
    """An optimizer over parameters whose values depend only on their place and shape."""
    if name == "Muon":
        shapes = [(*shape, 1, 1)[:2] for shape in shapes]
    params = [front.param(normal(at, *shape), dtype) for at, shape in enumerate(shapes)]
    return getattr(front.optim, name)(params, **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(front, optimizer, steps):
    """Takes the numbered steps, each with gradients of its own, and returns the weights."""
    for step in steps:
        for at, param in enumerate(params_of(optimizer)):
            front.give(param, normal([step, at, 1], *param.shape))
        optimizer.step()
    return weights(front, optimizer)


def weights(front, optimizer):
    return np.concatenate([front.read(param).ravel() for param in params_of(optimizer)])


def everything(front, optimizer):
    """The weights, states and options, as values that == compares exactly."""
    states = [
        {
            name: float(value)
            if name == "step"
            else (front.dtype(value), front.read(value).tolist())
            for name, value in optimizer.state.get(param, {}).items()
        }
        for param in params_of(optimizer)
    ]
    options = [
        {name: repr(value) for name, value in group.items() if name != "params"}
        for group in optimizer.param_groups
    ]
    return weights(front, optimizer).tolist(), states, options


def assert_close(found, expected):
    """To the rounding of a few float32 steps."""
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6, equal_nan=False)
