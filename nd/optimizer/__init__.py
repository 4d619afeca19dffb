"""MXNet's optimizer classes, as mx.optimizer. nd.optim has those with parameter groups."""

from typing import TYPE_CHECKING

from nd.optimizer.base import Optimizer, create, register
from nd.optimizer.fused import class_of as _class_of
from nd.optimizer.updater import Updater, get_updater
from operators.dialects.mxnet import CLASSES as _ROWS

globals().update({name: register(_class_of(name, row)) for name, row in _ROWS.items()})

__all__ = ["Optimizer", "Updater", "create", "get_updater", "register"]
__all__ += _ROWS

if TYPE_CHECKING:
    from nd.optimizer.fused import Fused

    def __getattr__(name: str) -> type[Fused]: ...
