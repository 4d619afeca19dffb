"""MXNet's optimizer classes, as mx.optimizer. nd.optim has those with parameter groups."""

from typing import TYPE_CHECKING

from nd.optimizer.base import Optimizer, create, register
from nd.optimizer.fused import class_of as _class_of
from nd.optimizer.special import BASES as _BASES
from nd.optimizer.updater import Updater, get_updater
from operators.dialects.mxnet import CLASSES as _ROWS

globals().update(
    {name: register(_class_of(name, row, _BASES.get(name))) for name, row in _ROWS.items()}
)

from nd.optimizer import contrib  # noqa: E402 - it takes a class from here

__all__ = ["Optimizer", "Updater", "contrib", "create", "get_updater", "register"]
__all__ += _ROWS

if TYPE_CHECKING:
    from nd.optimizer.fused import Fused

    def __getattr__(name: str) -> type[Fused]: ...
