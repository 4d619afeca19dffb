"""Caffe2's optimizers, which append their ops to two nets. See docs/caffe2.md."""

from sym.nets.net import GradientSlice
from sym.optim.adagrad import AdagradOptimizer
from sym.optim.base import AuxOptimizerParams, Optimizer, ParameterInfo
from sym.optim.classic import (
    AdadeltaOptimizer,
    AdamOptimizer,
    RmsPropOptimizer,
    SgdOptimizer,
    SignumOptimizer,
)

__all__ = [
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AuxOptimizerParams",
    "GradientSlice",
    "Optimizer",
    "ParameterInfo",
    "RmsPropOptimizer",
    "SgdOptimizer",
    "SignumOptimizer",
]
