"""The two classes that a user extends."""

from collections.abc import Sequence
from typing import Any

from nd.ndarray import NDArray
from opreg.core.parsers import Choice, parsed
from opreg.device.context import Context

Arrays = Sequence[NDArray]
Lists = Sequence[Sequence[Any]]

_REQUESTS = Choice("write", "inplace", "add", "null")


class CustomOp:
    """Computes an op that is written in Python, in MXNet's manner. A `CustomOpProp` makes it.

    One instance serves a call and its gradient, so it may keep what it likes. Each argument of its
    methods but `is_train` is a list. Outputs and gradients start as zeros.

    Example:
        >>> class Square(mx.operator.CustomOp):
        ...     def forward(self, is_train, req, in_data, out_data, aux):
        ...         self.assign(out_data[0], req[0], in_data[0] ** 2)
        ...
        ...     def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        ...         self.assign(in_grad[0], req[0], 2 * in_data[0] * out_grad[0])
    """

    def forward(
        self, is_train: bool, req: Sequence[str], in_data: Arrays, out_data: Arrays, aux: Arrays
    ) -> None:
        """Fills out_data, as in `self.assign(out_data[0], req[0], in_data[0] ** 2)`."""

    def backward(
        self,
        req: Sequence[str],
        out_grad: Arrays,
        in_data: Arrays,
        out_data: Arrays,
        in_grad: Arrays,
        aux: Arrays,
    ) -> None:
        """Fills in_grad."""

    def assign(self, dst: NDArray, req: str, src: Any) -> None:
        """Writes src to dst, adds it, or does nothing, as req says."""
        if parsed("req", _REQUESTS, req) != "null":
            dst[:] = dst + src if req == "add" else src


class CustomOpProp:
    """Describes an op that is written in Python, in MXNet's manner.

    A subclass's constructor gets the keywords of a call, as text. Inference starts once the first
    input is known. An unknown shape is then [], and an unknown type None.

    Args:
        need_top_grad: False declares a loss, whose `backward` gets an empty `out_grad`.

    Example:
        >>> class DistanceProp(mx.operator.CustomOpProp):
        ...     def list_arguments(self):
        ...         return ["left", "right"]
        ...
        ...     def infer_shape(self, in_shape):
        ...         return [in_shape[0], in_shape[0]], [in_shape[0][:1]], []
    """

    def __init__(self, need_top_grad: bool = True) -> None:
        self.need_top_grad_ = need_top_grad

    def list_arguments(self) -> Sequence[str]:
        """The names of the inputs: by default, only "data"."""
        return ["data"]

    def list_outputs(self) -> Sequence[str]:
        """The names of the outputs: by default, only "output"."""
        return ["output"]

    def list_auxiliary_states(self) -> Sequence[str]:
        """The names of the states that the op writes: by default, none."""
        return []

    def infer_shape(self, in_shape: Sequence[Any]) -> Lists:
        """The shapes of the inputs, outputs and states. By default outputs are like input 0."""
        return in_shape, [in_shape[0]] * len(self.list_outputs()), []

    def infer_type(self, in_type: Sequence[Any]) -> Lists:
        """The types of the inputs, outputs and states. By default all are like input 0."""
        others = self.list_outputs(), self.list_auxiliary_states()
        return [in_type, *([in_type[0]] * len(names) for names in others)]

    def infer_storage_type(self, in_stype: Sequence[str]) -> Lists:
        """The storage types of the inputs, outputs and states. By default all are dense."""
        groups = in_stype, self.list_outputs(), self.list_auxiliary_states()
        return [["default"] * len(group) for group in groups]

    def infer_storage_type_backward(
        self,
        ograd_stype: Sequence[str],
        in_stype: Sequence[str],
        out_stype: Sequence[str],
        igrad_stype: Sequence[str],
        aux_stype: Sequence[str],
    ) -> Lists:
        """The same five lists, for backward(). By default all are dense."""
        groups = ograd_stype, in_stype, out_stype, igrad_stype, aux_stype
        return [["default"] * len(group) for group in groups]

    def create_operator(
        self, ctx: Context, in_shapes: Sequence[Any], in_dtypes: Sequence[Any]
    ) -> CustomOp:
        """The `CustomOp` for inputs of these shapes and types. A subclass must define it."""
        raise NotImplementedError
