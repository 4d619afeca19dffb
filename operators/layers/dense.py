"""The fully connected layer."""

from collections.abc import Sequence
from typing import Annotated, Any

from operators.tensor.common import Data, dense_result
from operators.tensor.matrices import planned_product
from operators.tensor.products import left_factor, product_gradient, right_factor
from opreg import Input, Tensor, parsers, per_input
from opreg.core.errors import OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shapes, same_float_type, size_of
from opreg.core.params import Params
from opreg.rules.arrays import planned_op
from opreg.rules.sweep import planned_fill
from opreg.runtime.compute import Steps
from opreg.runtime.planned import Preparer, Slot, when_run
from opreg.storage import Dense, Storage


def _infer_shape(params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
    data, weight, out = inputs[0], inputs[1], outputs[0]
    if data is None:
        return inputs, outputs
    if not data:
        raise OpregValueError("data needs at least one axis")
    cut = 1 if params.flatten else len(data) - 1
    samples, features = data[:cut], data[cut:]
    column = len(inputs) > 2 and len(inputs[2] or ()) == 2  # as a row_sparse bias is in MXNet
    bias = (params.num_hidden, 1) if column else (params.num_hidden,)
    found = [(params.num_hidden, size_of(features)), bias]
    result = (*samples, params.num_hidden)
    if out is not None and len(out) == len(result):
        samples = tuple(b if a is None else a for a, b in zip(samples, out, strict=False))
    if features == (None,) and weight:
        features = weight[-1:]
    return [(*samples, *features), *found][: len(inputs)], [result]


def _infer_storage(params: Params, stypes: Sequence[str]) -> list[str] | None:
    """Making a row_sparse weight dense costs no more than the product, so it is no fallback."""
    return (
        None if stypes[0] == "row_sparse" or "csr" in stypes[1:] else dense_result(params, stypes)
    )


def _factor_gradient(side: str) -> Any:
    def gradient(forward: Forward, grad: Any) -> Any:
        flags = {"transpose_b": True, "flatten": forward.flatten}
        return product_gradient(side, grad, forward.data, forward.weight, flags)

    return gradient


def _biased(product: Tensor, bias: Tensor) -> Tensor:
    return product + bias


@planned_op(
    infer_shape=_infer_shape,
    infer_type=same_float_type,
    infer_storage=_infer_storage,
    gradient=per_input(
        _factor_gradient("lhs"),
        _factor_gradient("rhs"),
        lambda forward, grad: grad.sum(axis=-1, exclude=True).reshape_like(forward.bias),
    ),
)
def FullyConnected(
    xp: Any,
    data: Data,
    weight: Annotated[Storage, "One row for each output."],
    bias: Annotated[
        Slot | None, Input(when=lambda p: not p.no_bias), "One value, or row, for each output."
    ],
    *,
    num_hidden: Annotated[int, parsers.Int(1), "The number of outputs."],
    no_bias: Annotated[bool, "Leave the bias out."] = False,
    flatten: Annotated[bool, "All axes but the first are features, not only the last."] = True,
    out: Slot,
) -> Preparer:
    """data times the transpose of weight, plus bias. data may be csr, the others row_sparse."""
    product = planned_product(
        xp, left_factor(data, False, flatten), right_factor(weight, True), out
    )
    if bias is None:
        return product
    biased = planned_fill(out, _biased, [out, bias], (), [out.spec.shape, (num_hidden,)])

    def with_sparse_bias(operands: Sequence[Any]) -> None:
        biased([*operands[: bias.at], Dense(operands[bias.at].to_dense()), operands[out.at]])()

    second = biased if bias.spec.stype == "default" else when_run(with_sparse_bias, out.spec.ctx)
    return lambda operands: Steps([product(operands), second(operands)])
