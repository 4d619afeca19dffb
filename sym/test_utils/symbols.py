"""Checks a symbol's outputs and gradients.

`location` and `aux_states` hold arrays, in a dict by name or a list in the symbol's order. NumPy's
become `dtype`, or keep their own if that is "asnumpy".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import nd
from nd import NDArray
from opreg.device.context import Context
from sym.execution.executor import Executor
from sym.symbol import Symbol
from sym.test_utils.comparing import Tolerance, assert_almost_equal

_STEPS = {2: 2.0**-6, 4: 2.0**-9, 8: 2.0**-14}  # of finite differences, by the size of a float


def _by_name(given: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(given, str):
        return dict.fromkeys(names, given)
    return dict(given if isinstance(given, Mapping) else zip(names, given or (), strict=False))


def _arrays(
    given: Any, names: Sequence[str], ctx: Context | None, dtype: Any
) -> dict[str, NDArray]:
    return {
        name: value
        if isinstance(value, NDArray)
        else nd.array(value, ctx, value.dtype if dtype == "asnumpy" else dtype)
        for name, value in _by_name(given, names).items()
    }


def _bound(
    sym: Symbol,
    location: Any,
    aux_states: Any,
    ctx: Context | None,
    dtype: Any,
    requests: Mapping[str, str],
    stypes: Mapping[str, str | None],
) -> Executor:
    """Dense gradients start with arbitrary values, so that a wrong request shows."""
    args = _arrays(location, sym.list_arguments(), ctx, dtype)
    grads = {name: nd.zeros(a.shape, ctx, a.dtype, stypes.get(name)) for name, a in args.items()}
    for grad in (each for each in grads.values() if each.stype == "default"):
        grad[...] = np.random.uniform(0, 0.02, grad.shape)
    states = _arrays(aux_states, sym.list_auxiliary_states(), ctx, dtype)
    return sym.bind(ctx, args, {name: grads[name] for name in requests}, requests, states)


def _check_gradients(
    executor: Executor,
    heads: Any,
    expected: Mapping[str, Any],
    requests: Mapping[str, str],
    **options: Any,
) -> dict[str, Any]:
    grads: dict[str, Any] = {name: executor.grad_dict[name] for name in expected}
    before = {name: grad.asnumpy() for name, grad in grads.items()}
    executor.backward(heads)
    for name, grad in grads.items():
        found = grad.asnumpy() - before[name] if requests[name] == "add" else grad
        wanted = before[name] if requests[name] == "null" else expected[name]
        assert_almost_equal(wanted, found, names=("expected", f"the gradient of {name}"), **options)
    return grads


def simple_forward(
    sym: Symbol, ctx: Context | None = None, is_train: bool = False, **inputs: Any
) -> Any:
    """Runs a symbol, and gives its output as a NumPy array, or a list of them.

    Args:
        sym: The symbol.
        ctx: The device, by default the current one.
        is_train: Whether ops such as Dropout act as in training.
        **inputs: The value of each argument, by name.

    Example:
        >>> mx.test_utils.simple_forward(sym.var("x") * 2, x=np.ones(3))
        array([2., 2., 2.], dtype=float32)
    """
    executor = sym.bind(ctx, {name: nd.array(value, ctx) for name, value in inputs.items()})
    outputs = [output.asnumpy() for output in executor.forward(is_train)]
    return outputs[0] if len(outputs) == 1 else outputs


def check_symbolic_forward(
    sym: Symbol,
    location: Any,
    expected: Any,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    aux_states: Any = None,
    ctx: Context | None = None,
    equal_nan: bool = False,
    dtype: Any = np.float32,
) -> list[NDArray]:
    """Asserts that the outputs are those expected, and returns them.

    Args:
        sym: The symbol.
        location: The value of each argument, in a dict by name or a list in order.
        expected: The outputs, in the same way.
        rtol, atol: As for `assert_almost_equal`.
        aux_states: The value of each auxiliary state, in the same way.
        ctx: The device, by default the current one.
        equal_nan: Whether NaN equals NaN.
        dtype: The type that NumPy arrays become. With "asnumpy" they keep their own.

    Example:
        >>> doubled = sym.var("x") * 2
        >>> outputs = mx.test_utils.check_symbolic_forward(doubled, [np.ones(2)], [np.full(2, 2)])
    """
    outputs = _bound(sym, location, aux_states, ctx, dtype, {}, {}).forward()
    names = sym.list_outputs()
    wanted = [expected[name] for name in names] if isinstance(expected, Mapping) else expected
    for name, value, output in zip(names, wanted, outputs, strict=False):
        assert_almost_equal(value, output, rtol, atol, ("expected", name), equal_nan)
    return outputs


def check_symbolic_backward(
    sym: Symbol,
    location: Any,
    out_grads: Any,
    expected: Any,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    aux_states: Any = None,
    grad_req: Any = "write",
    ctx: Context | None = None,
    grad_stypes: Any = None,
    equal_nan: bool = False,
    dtype: Any = np.float32,
) -> dict[str, NDArray]:
    """Asserts that the arguments' gradients are those expected, and returns them by name.

    Args:
        sym: The symbol.
        location: The value of each argument, in a dict by name or a list in order.
        out_grads: The gradient of each output.
        expected: The gradient of each argument, by name or in order.
        rtol, atol: As for `assert_almost_equal`.
        aux_states: The value of each auxiliary state, in the same way.
        grad_req: "write", "add" or "null", for all arguments or for each.
        ctx: The device, by default the current one.
        grad_stypes: The storage types of the gradients, for all or for each.
        equal_nan: Whether NaN equals NaN.
        dtype: The type that NumPy arrays become. With "asnumpy" they keep their own.

    Example:
        >>> x, square = np.array([1.0, 3.0]), sym.square(sym.var("x"))
        >>> grads = mx.test_utils.check_symbolic_backward(square, [x], [nd.ones(2)], [2 * x])
    """
    names = sym.list_arguments()
    wanted, asked = _by_name(expected, names), _by_name(grad_req, names)
    requests = {name: asked.get(name, "null") for name in wanted}
    executor = _bound(sym, location, aux_states, ctx, dtype, requests, _by_name(grad_stypes, names))
    executor.forward(is_train=True)
    options = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}
    return _check_gradients(executor, out_grads, wanted, requests, **options)


def check_numeric_gradient(
    sym: Symbol,
    location: Any,
    aux_states: Any = None,
    numeric_eps: float | None = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    grad_nodes: Sequence[str] | Mapping[str, str] | None = None,
    use_forward_train: bool = True,
    ctx: Context | None = None,
    grad_stype_dict: Mapping[str, str] | None = None,
    dtype: Any = np.float32,
) -> None:
    """Asserts that a symbol's gradients agree with finite differences.

    Args:
        sym: The symbol.
        location: The value of each argument, in a dict by name or a list in order.
        aux_states: The value of each auxiliary state, in the same way.
        numeric_eps: The step of the differences. The default suits the dtype.
        rtol, atol: As for `assert_almost_equal`.
        grad_nodes: The names of the arguments to check, by default all, or a dict of each one's
            `grad_req`.
        use_forward_train: Whether the differences are taken in train mode.
        ctx: The device, by default the current one.
        grad_stype_dict: The storage types of the gradients, by name.
        dtype: The type that NumPy arrays become. With "asnumpy" they keep their own.

    Example:
        >>> mx.test_utils.check_numeric_gradient(sym.tanh(sym.var("x")), [np.array([0.1, 0.5])])
    """
    names = sym.list_arguments() if grad_nodes is None else list(grad_nodes)
    requests = _by_name(grad_nodes if isinstance(grad_nodes, Mapping) else "write", names)
    executor = _bound(sym, location, aux_states, ctx, dtype, requests, grad_stype_dict or {})
    heads = [(np.random.rand(*o.shape) + 0.1).astype(o.dtype) for o in executor.outputs]
    step = numeric_eps or _STEPS[heads[0].itemsize]
    start = {name: array.copy() for name, array in (executor.arg_dict | executor.aux_dict).items()}

    def slope(name: str, place: tuple[int, ...]) -> float:
        totals, points = [], []
        for sign in (1, -1):
            moved = start[name].asnumpy()
            moved[place] += sign * step / 2
            outputs = executor.forward(use_forward_train, **{**start, name: moved})
            pairs = zip(outputs, heads, strict=True)
            totals.append(sum(np.vdot(o.asnumpy().astype("float64"), h) for o, h in pairs))
            points.append(float(moved[place]))
        return float(totals[0] - totals[1]) / (points[0] - points[1])

    slopes = {name: np.zeros(start[name].shape, start[name].dtype) for name in names}
    for name in (name for name in names if requests[name] != "null"):
        for place in np.ndindex(slopes[name].shape):
            slopes[name][place] = slope(name, place)
    executor.forward(is_train=True, **start)
    _check_gradients(executor, heads, slopes, requests, rtol=rtol, atol=atol)
