"""Sample calls of every op, which the tests that walk the registry share.

Each file here has `samples(rng)`, which yields (op name, [NumPy inputs], {parameters}).
"""

import importlib
import pkgutil

import numpy as np


def all_samples():
    """The samples of every file in this folder: the same ones, in fresh arrays, at each call."""
    found = []
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        found += importlib.import_module(module.name).samples(np.random.default_rng(0))
    return found
