"""The op Custom and its gradient, which both defer to the class that op_type names."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from nd.ndarray import NDArray, wrap
from nd.operator.classes import CustomOp, CustomOpProp
from nd.runtime import tape
from opreg.core import parsers, registry
from opreg.core.dtypes import INT64, as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.gradient import Forward
from opreg.core.inference import Shapes, Types, is_known
from opreg.core.params import MODE, Param, Params
from opreg.core.record import Input, Op
from opreg.runtime.compute import Runner, Step, on_every_device
from opreg.storage import Storage, assign, zeros

_Prop = TypeVar("_Prop", bound=type[CustomOpProp])

_classes: dict[str, type[CustomOpProp]] = {}
_tickets = itertools.count()
_operators: dict[int, tuple[CustomOp, list[NDArray]]] = {}
"""Each instance with its states, by the number in its call's hidden output, while that lives."""


def register(reg_name: str) -> Callable[[_Prop], _Prop]:
    """A decorator for a subclass of `CustomOpProp`, which makes it available to the op `Custom`.

    Args:
        reg_name: The name that calls give as `op_type`.

    Example:
        >>> class Double(mx.operator.CustomOp):
        ...     def forward(self, is_train, req, in_data, out_data, aux):
        ...         self.assign(out_data[0], req[0], 2 * in_data[0])
        >>> @mx.operator.register("double")
        ... class DoubleProp(mx.operator.CustomOpProp):
        ...     def create_operator(self, ctx, in_shapes, in_dtypes):
        ...         return Double()
        >>> nd.Custom(nd.array([1, 2]), op_type="double")
        [2. 4.]
        <NDArray 2 float32 @cpu(0)>
    """

    def decorate(prop_cls: _Prop) -> _Prop:
        if not (isinstance(prop_cls, type) and issubclass(prop_cls, CustomOpProp)):
            raise OpregTypeError(f"register takes a subclass of CustomOpProp, not {prop_cls!r:.80}")
        _classes[parsers.parsed("reg_name", parsers.Text(), reg_name)] = prop_cls
        # New records, since the old ones have planned calls for any class that had this name.
        for op in _Described(dict(_classes)).ops():
            registry.register(op, replace=True)
        return prop_cls

    return decorate


class _Described:
    """The fields of both records, as the registered classes describe them."""

    def __init__(self, classes: Mapping[str, type[CustomOpProp]]) -> None:
        self.names = parsers.Choice(*classes)
        self._make = functools.lru_cache(256)(lambda op_type, **own: classes[op_type](**own))

    def prop(self, params: Params) -> CustomOpProp:
        return self._make(**{key: value for key, value in params.items() if key != MODE})

    def ops(self) -> list[Op]:
        shared: dict[str, Any] = {
            "find_param": lambda name: Param(name, parsers.as_text),
            "count_inputs": lambda count: {},
            "random": True,  # A graph must not merge or drop calls of code that it cannot see.
        }
        op_type = Param("op_type", self.names, doc="A name given to mx.operator.register.")
        forward, backward = functools.partial(_Forward, self), functools.partial(_Backward, self)
        return [
            Op(
                name="Custom",
                doc="Calls a CustomOp. Further keywords go to its CustomOpProp, as text.",
                inputs=(Input("data", "The arguments."), Input("aux", "The states.", mutated=True)),
                params=(op_type, Param(MODE, parsers.Bool(), False)),
                list_inputs=self.inputs,
                outputs=lambda params: [*self.prop(params).list_outputs(), "ticket"],
                visible_outputs=lambda params: len(self.prop(params).list_outputs()),
                infer_shape=self.shapes,
                infer_type=self.types,
                infer_storage=self.stypes,
                compute=on_every_device(forward, forward),
                gradient=self.gradient,
                **shared,
            ),
            Op(
                name="_backward_Custom",
                doc="The gradient of Custom, from its arguments, outputs, ticket and heads.",
                inputs=(Input("data"),),
                params=(op_type,),
                list_inputs=lambda p: [Input(f"arg{at}") for at in range(sum(self.counts(p)))],
                outputs=lambda params: self.prop(params).list_arguments(),
                infer_shape=_like_arguments,
                infer_type=_like_arguments,
                infer_storage=self.backward_stypes,
                compute=on_every_device(backward, backward),
                gradient=None,
                **shared,
            ),
        ]

    def inputs(self, params: Params) -> list[Input]:
        prop = self.prop(params)
        states = (Input(name, mutated=True) for name in prop.list_auxiliary_states())
        return [*map(Input, prop.list_arguments()), *states]

    def counts(self, params: Params) -> list[int]:
        """How many arguments, outputs, tickets and heads the gradient reads."""
        prop = self.prop(params)
        outputs = len(prop.list_outputs())
        return [len(prop.list_arguments()), outputs, 1, outputs * bool(prop.need_top_grad_)]

    def _ask(self, params: Params, method: str, known: Sequence[Any]) -> tuple[list[Any], ...]:
        """What a class infers of all inputs, which may lack the states, and of the outputs."""
        prop = self.prop(params)
        count, wanted = len(prop.list_arguments()), len(prop.list_outputs())
        arguments, outputs, *rest = map(list, getattr(prop, method)(list(known[:count])))
        states = rest[0] if rest and rest[0] else list(known[count:])
        if (len(arguments), len(outputs), len(states)) != (count, wanted, len(known) - count):
            raise OpregValueError(
                f"{type(prop).__name__}.{method} must give lists for {count} arguments, "
                f"{wanted} outputs and {len(known) - count} states"
            )
        return arguments + states, outputs

    def shapes(self, params: Params, inputs: Shapes, outputs: Shapes) -> tuple[Shapes, Shapes]:
        if inputs and not is_known(inputs[0]):
            return inputs, outputs
        given = [[size or 0 for size in shape or ()] for shape in inputs]
        found, results = (
            [tuple(int(size) or None for size in shape) or None for shape in group]
            for group in self._ask(params, "infer_shape", given)
        )
        return found, [*results, (1,)]

    def types(self, params: Params, inputs: Types, outputs: Types) -> tuple[Types, Types]:
        if inputs and inputs[0] is None:
            return inputs, outputs
        given = [None if dtype is None else dtype.type for dtype in inputs]
        found, results = (
            [None if dtype is None else as_dtype(dtype) for dtype in group]
            for group in self._ask(params, "infer_type", given)
        )
        return found, [*results, INT64]

    def stypes(self, params: Params, stypes: Sequence[str]) -> list[str] | None:
        wanted, results = self._ask(params, "infer_storage_type", stypes)
        return [*results, "default"] if wanted == list(stypes) else None

    def backward_stypes(self, params: Params, stypes: Sequence[str]) -> list[str] | None:
        arguments, outputs, _, heads = _grouped(stypes, self.counts(params))
        prop, unknown = self.prop(params), ["undefined"] * len(arguments)
        states = ["default"] * len(prop.list_auxiliary_states())
        wanted = prop.infer_storage_type_backward(heads, arguments[:], outputs, unknown, states)
        return list(wanted[3]) if list(wanted[1]) == arguments else None

    def gradient(self, forward: Forward, *heads: Any) -> list[Any]:
        arguments, outputs, _, read = self.counts(forward.params)
        given = [*forward.inputs[:arguments], *map(forward.output_at, range(outputs + 1))]
        keywords = {key: value for key, value in forward.params.items() if key != MODE}
        found = forward.ops._backward_Custom(*given, *heads[:read], **keywords)
        return [*([found] if arguments == 1 else found), *[None] * len(forward.needed[arguments:])]


def _like_arguments(params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return inputs, inputs[: len(outputs)]


def _grouped(items: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [list(items[start:stop]) for start, stop in bounds]


def _cleared(outputs: Sequence[Storage]) -> list[NDArray]:
    for storage in outputs:
        assign(storage, zeros(storage.spec), take_over=True)
    return [*map(wrap, outputs)]


class _Python(Runner):
    description, lasting = "a CustomOp", True

    def __init__(self, described: _Described, call: Any) -> None:
        super().__init__(call)
        self.prop, self.counts = described.prop(call.params), described.counts(call.params)


class _Forward(_Python):
    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        arrays, ticket, count = [*map(wrap, inputs)], next(_tickets), self.counts[0]
        arguments, states = arrays[:count], arrays[count:]
        shapes, dtypes = [list(each.shape) for each in arrays], [each.dtype for each in arrays]
        operator = self.prop.create_operator(self.call.ctx, shapes[:count], dtypes[:count])
        _operators[ticket] = operator, states
        weakref.finalize(outputs[-1].array, _operators.pop, ticket)

        def step() -> None:
            results, outputs[-1].array[...] = _cleared(outputs[:-1]), ticket
            with self.call.ctx, tape.switched(recording=False, differentiating=False):
                operator.forward(params[MODE], ["write"] * len(results), arguments, results, states)

        return step


class _Backward(_Python):
    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        arguments, results, (ticket,), heads = _grouped([*map(wrap, inputs)], self.counts)

        def step() -> None:
            (operator, states), grads = _operators[int(ticket)], _cleared(outputs)
            with self.call.ctx, tape.switched(recording=False, differentiating=False):
                operator.backward(["write"] * len(grads), heads, arguments, results, grads, states)

        return step
