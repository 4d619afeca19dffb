"""MXNet's optimizer classes, as mx.optimizer. nd.optim has those with parameter groups."""

from nd.optimizer.base import Optimizer, create, register
from nd.optimizer.classes import (
    FTML,
    LAMB,
    NAG,
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    GroupAdaGrad,
    Lion,
    Nadam,
    RMSProp,
    Signum,
)
from nd.optimizer.updater import Updater, get_updater

__all__ = [
    "FTML",
    "LAMB",
    "NAG",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "GroupAdaGrad",
    "Lion",
    "Nadam",
    "Optimizer",
    "RMSProp",
    "Signum",
    "Updater",
    "create",
    "get_updater",
    "register",
]
