"""MXNet's `mx.operator`: ops written as Python classes, and called as `Custom(op_type=...)`."""

from nd.operator.classes import CustomOp, CustomOpProp
from nd.operator.custom import register

__all__ = ["CustomOp", "CustomOpProp", "register"]
