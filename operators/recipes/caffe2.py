"""Caffe2's optimizers. A state's name is the suffix of its blob.

The scalars leave out lr: it is computed in the graph, bias correction included.
"""

from typing import Any

from operators.recipes.recipe import Recipe
from operators.updates import caffe2 as rules
from operators.updates.adam import adam_update
from operators.updates.pytorch import _torch_adadelta_update, _torch_rowwise_adagrad_update
from operators.updates.sgd import sgd_update
from operators.updates.signs import signum_update


def _recipe(rule: Any, *states: str, **scalars: Any) -> Recipe:
    return Recipe(rule, lambda step: scalars, dict.fromkeys(states, 0.0))


def sgd(momentum: float, nesterov: bool) -> Recipe:
    if momentum == 0:
        return _recipe(sgd_update)
    return _recipe(rules._caffe2_momentum_update, "momentum", momentum=momentum, nesterov=nesterov)


def signum(momentum: float, weight_decay: float, wd_lh: float) -> Recipe:
    return _recipe(signum_update, "momentum", momentum=momentum, wd=weight_decay, wd_lh=wd_lh)


def adam(beta1: float, beta2: float, epsilon: float, row_wise: bool) -> Recipe:
    rule = rules._caffe2_row_adam_update if row_wise else adam_update
    second = "avg_second_moment" if row_wise else "second_moment"
    return _recipe(rule, "first_moment", second, beta1=beta1, beta2=beta2, epsilon=epsilon)


def rmsprop(decay: float, momentum: float, epsilon: float) -> Recipe:
    rule, states = rules._caffe2_rmsprop_update, ("mean_squares", "momentum")
    return _recipe(rule, *states, decay=decay, momentum=momentum, epsilon=epsilon)


def adadelta(decay: float, epsilon: float) -> Recipe:
    states = ("squared_moment", "squared_moment_update")
    return _recipe(_torch_adadelta_update, *states, rho=decay, epsilon=epsilon)


def adagrad(epsilon: float, decay: float, *, masked: bool, opened: bool) -> Recipe:
    """A masked rule has the mask as its last input, and an opened one two more outputs."""
    plain = rules._caffe2_open_adagrad_update if opened else rules._caffe2_adagrad_update
    rule = rules._caffe2_masked_adagrad_update if masked else plain
    return _recipe(rule, "squared_sum", epsilon=epsilon, decay=decay)


def row_adagrad(epsilon: float, *, masked: bool, by_rarity: bool) -> Recipe:
    """by_rarity adds a vector with each row's weight decay, for the caller to keep up."""
    if by_rarity:
        rule = rules._caffe2_rare_row_adagrad_update
        return _recipe(rule, "avg_squared_sum", "row_decay", epsilon=epsilon)
    plain = rules._caffe2_masked_row_adagrad_update if masked else _torch_rowwise_adagrad_update
    return _recipe(plain, "avg_squared_sum", epsilon=epsilon)
