"""Checks, or makes, the arrays that an executor works in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nd.arrays.aliasing import check_gradients_apart
from nd.ndarray import NDArray, storage_of, wrap
from opreg.core.dtypes import FLOAT32, as_dtype
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, listed
from opreg.core.graph import walk
from opreg.core.inference import SHAPE, TYPE
from opreg.core.parsers import Choice, parsed
from opreg.device.context import CPU, Context, as_context
from opreg.runtime.staging import REQUESTS
from opreg.storage import spec_of, zeros
from sym.execution.executor import Executor
from sym.graph.attributes import checked_stype, partial_shape
from sym.graph.inference import Knowledge, check_names, storage_types
from sym.graph.node import SymbolNode, runnable, split_variables

if TYPE_CHECKING:
    from sym.symbol import Symbol


def bound_executor(
    heads: Symbol,
    ctx: Context | None,
    args: Any,
    args_grad: Any,
    grad_req: Any,
    aux_states: Any,
    optimize: bool,
) -> Executor:
    nodes, ctx = runnable(heads._heads), as_context(ctx)
    arguments, states = split_variables(nodes)
    # A dict may hold more than this graph needs, so that one can serve several graphs.
    given = dict(_by_name("args", args, arguments))
    for name, array in _by_name("aux_states", aux_states, states).items():
        if given.setdefault(name, array) is not array and name in arguments + states:
            raise OpregValueError(f"bind: args and aux_states give different arrays for {name}")
    if missing := [name for name in arguments + states if given.get(name) is None]:
        raise OpregValueError(f"bind: no array is given for {listed(missing)}")
    arrays = {name: _checked(name, given[name]) for name in arguments + states}
    elsewhere = [name for name, array in arrays.items() if array.context != ctx]
    if elsewhere:
        on_cpu = _kept_on_cpu(nodes)
        for name in elsewhere:
            if name not in on_cpu or arrays[name].context is not CPU:
                raise OpregValueError(f"bind: {name} is on {arrays[name].context}, not on {ctx}")

    grads = {k: v for k, v in _by_name("args_grad", args_grad, arguments).items() if v is not None}
    check_names(grads, arguments)
    for name, grad in grads.items():
        own, wanted = storage_of(_checked(name, grad)).spec, storage_of(arrays[name]).spec
        if own is not wanted.but(stype=own.stype):
            raise OpregValueError(f"bind: {name} is {wanted}, but its gradient is {own}")
    requests = {k: v for k, v in _requests(grad_req, arguments).items() if k in grads}
    check_gradients_apart({name: storage_of(grads[name]) for name in requests}, requests)
    return Executor(heads, ctx, arrays, grads, requests, optimize)


def simple_executor(
    heads: Symbol,
    ctx: Context | None,
    grad_req: Any,
    given_shapes: Mapping[str, Any],
    given_types: Mapping[str, Any],
    given_stypes: Mapping[str, str],
    optimize: bool,
) -> Executor:
    nodes, ctx = runnable(heads._heads), as_context(ctx)
    given = {k: parsed(f"the shape of {k}", partial_shape, v) for k, v in given_shapes.items()}
    shapes = Knowledge(SHAPE, nodes, given)
    if unknown := shapes.unknown():
        raise OpregValueError(f"simple_bind: these shapes are still unknown: {listed(unknown)}")
    types = Knowledge(TYPE, nodes, {name: as_dtype(dtype) for name, dtype in given_types.items()})
    types.assume(FLOAT32)
    stypes = storage_types(nodes, {name: checked_stype(s) for name, s in given_stypes.items()})
    requests, on_cpu = _requests(grad_req, split_variables(nodes)[0]), _kept_on_cpu(nodes)
    arrays = {}
    for name in shapes.variables:
        device = CPU if name in on_cpu else ctx
        spec = spec_of(shapes.values[name], types.values[name], stypes[name], device)
        arrays[name] = wrap(zeros(spec))
    return Executor(heads, ctx, arrays, {}, requests, optimize)


def _by_name(role: str, given: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if given is None or isinstance(given, Mapping):
        return given or {}
    if not isinstance(given, list | tuple):
        raise OpregTypeError(f"bind: {role} must be a dict or a list, not {type(given).__name__}")
    if given and len(given) != len(names):
        raise OpregValueError(
            f"bind: {role} has {len(given)} entries, for {listed(names) or 'none'}"
        )
    return dict(zip(names, given, strict=False))


def _checked(name: str, array: Any) -> NDArray:
    if not isinstance(array, NDArray):
        raise OpregTypeError(f"bind: {name} needs an NDArray, not {type(array).__name__}")
    return array


def _requests(grad_req: Any, arguments: Sequence[str]) -> dict[str, str]:
    """The requests other than null, by argument."""
    if isinstance(grad_req, str):
        grad_req = dict.fromkeys(arguments, grad_req)
    given = _by_name("grad_req", grad_req, arguments)
    try:
        check_names(given, arguments)
        return {name: each for name, each in given.items() if Choice(*REQUESTS)(each) != "null"}
    except OpregError as error:
        raise error.within("grad_req") from None


def _kept_on_cpu(nodes: Sequence[SymbolNode]) -> set[str]:
    """The variables behind inputs that stay on the CPU, such as a schedule's counter."""
    entries = [
        entry
        for node in nodes
        if node.op and any(item.on_cpu for item in node.op.inputs)
        for item, entry in zip(node.op.inputs_for(node.params), node.inputs, strict=True)
        if item.on_cpu
    ]
    return {node.name for node in walk(entries) if node.is_variable}
