"""Caffe2's optimizers: each one's rule, and the suffixes of its states' blobs.

The rate is not among their numbers: it is computed in the graph, bias correction included.
"""

from operators.optimizers.adadelta import _torch_adadelta_update
from operators.optimizers.adagrad import _torch_rowwise_adagrad_update
from operators.optimizers.signum import signum_update
from operators.updates import caffe2 as rules
from operators.updates.adam import adam_update
from operators.updates.sgd import sgd_update
from opreg.rules.recipes import Recipe
from opreg.rules.update import op_of

_TABLE: dict[str, tuple[object, str]] = {
    "sgd": (sgd_update, ""),
    "momentum": (rules._caffe2_momentum_update, "momentum"),
    "signum": (signum_update, "momentum"),
    "adam": (adam_update, "first_moment second_moment"),
    "row_adam": (rules._caffe2_row_adam_update, "first_moment avg_second_moment"),
    "rmsprop": (rules._caffe2_rmsprop_update, "mean_squares momentum"),
    "adadelta": (_torch_adadelta_update, "squared_moment squared_moment_update"),
    "adagrad": (rules._caffe2_adagrad_update, "squared_sum"),
    "open_adagrad": (rules._caffe2_open_adagrad_update, "squared_sum"),
    "masked_adagrad": (rules._caffe2_masked_adagrad_update, "squared_sum"),
    "row_adagrad": (_torch_rowwise_adagrad_update, "avg_squared_sum"),
    "masked_row_adagrad": (rules._caffe2_masked_row_adagrad_update, "avg_squared_sum"),
    "rare_row_adagrad": (rules._caffe2_rare_row_adagrad_update, "avg_squared_sum row_decay"),
}


def recipe(name: str, **numbers: object) -> Recipe:
    rule, suffixes = _TABLE[name]
    names = dict(zip(op_of(rule).mutated_inputs, suffixes.split(), strict=True))
    return Recipe(rule, numbers, names=names)
