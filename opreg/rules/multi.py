"""Derives, from an update op, the op that updates many weights in one call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opreg.core.dtypes import FLOAT32
from opreg.core.errors import OpregValueError
from opreg.core.params import FROM_INPUT, REQUIRED, Param, Params
from opreg.core.parsers import Int, Tuple
from opreg.core.record import Input, Op
from opreg.runtime.compute import Call, Runner, Step, Steps, on_every_device
from opreg.runtime.dispatch import Plan, plan_for
from opreg.runtime.packing import interleaved


def multi_of(
    op: Op,
    name: str,
    each: Mapping[str, str],
    *,
    count: str = "num_weights",
    aliases: tuple[str, ...] = (),
) -> Op:
    """An unregistered op that takes op's inputs once for each weight, and has an output for each.

    `each` names the tuples that take the place of the parameters that differ between weights,
    as in {"lr": "lrs"}. `count` names the parameter that holds the number of weights.
    """
    groups = _Groups(op, name, each, count)
    params = [
        Param(
            each[param.name],
            Tuple(param.parser),
            REQUIRED,
            f"Each weight's {param.name}.",
            runtime=True,
        )
        if param.name in each
        else param
        for param in op.params
    ]
    params.append(Param(count, Int(1), doc="The number of weights, which the inputs imply."))
    order = ", ".join(item.name for item in op.inputs)
    return Op(
        name=name,
        doc=f"{op.name} on many weights at once. To update them in place, pass a list as out.",
        aliases=aliases,
        inputs=(Input("data", f"For each weight in turn: {order}."),),
        params=tuple(params),
        outputs=lambda params: [f"output{number}" for number in range(params[count])],
        infer_shape=groups.each_by(op.infer_shape),
        infer_type=groups.each_by(op.infer_type),
        infer_storage=groups.infer_storage,
        compute=on_every_device(groups.runner, groups.runner),
        gradient=None,
        count_inputs=lambda arrays: {count: max(1, arrays // groups.size)},
        list_inputs=groups.list_inputs,
    )


def preloaded_of(op: Op, name: str, each: Mapping[str, str]) -> Op:
    """As multi_of, but the numbers that differ between weights come as vectors, after the rest."""
    listed = multi_of(op, name, each)
    groups = _VectorGroups(op, name, each, "num_weights")
    return dataclasses.replace(
        listed,
        doc=f"{listed.doc} Last come {' and '.join(each.values())}, as float32 vectors.",
        params=tuple(
            dataclasses.replace(param, accepts_array=False)
            for param in listed.params
            if param.name not in each.values()
        ),
        infer_shape=groups.each_by(op.infer_shape, lambda count: (count,)),
        infer_type=groups.each_by(op.infer_type, lambda count: FLOAT32),
        infer_storage=groups.infer_storage,
        compute=on_every_device(groups.runner, groups.runner),
        count_inputs=lambda arrays: {groups.count: max(1, (arrays - len(each)) // groups.size)},
        list_inputs=groups.list_inputs,
    )


class _Groups:
    """Splits a call into one call of the single op for each weight."""

    def __init__(self, op: Op, name: str, each: Mapping[str, str], count: str) -> None:
        self.name = name
        self.op, self.each, self.count, self.size = op, each, count, len(op.inputs)

    def list_inputs(self, params: Params) -> list[Input]:
        for name in filter(params.__contains__, self.each.values()):
            if len(params[name]) != params[self.count]:
                raise OpregValueError(
                    f"{name} has {len(params[name])} values for {params[self.count]} weights"
                ).within(self.name)
        return [
            dataclasses.replace(item, name=f"{item.name}_{number}")
            for number in range(params[self.count])
            for item in self.op.inputs
        ]

    def params_of(self, params: Params) -> Params:
        """The first weight's. The others differ from them only in run-time numbers."""
        values = {
            name: params[self.each[name]][0] if name in self.each else params[name]
            for name in self.op.params_by_name
        }
        return Params(values, self.op.runtime_params)

    def split(self, params: Params, inputs: Sequence[Any]) -> list[list[Any]]:
        """Each weight's inputs. Parameters that came as arrays are last, and serve them all."""
        end = params[self.count] * self.size
        return [[*inputs[at : at + self.size], *inputs[end:]] for at in range(0, end, self.size)]

    def each_by(self, infer: Callable[..., Any]) -> Callable[..., Any]:
        """The rule for shapes or dtypes that applies the single op's to each weight."""

        def infer_all(params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
            single = self.params_of(params)
            found = [
                infer(single, group, [outputs[number]])
                for number, group in enumerate(self.split(params, inputs))
            ]
            own = [item for group, _ in found for item in group[: self.size]]
            return [*own, *found[0][0][self.size :]], [output for _, (output,) in found]

        return infer_all

    def infer_storage(self, params: Params, stypes: Sequence[str]) -> list[str] | None:
        single = self.params_of(params)
        found = [self.op.infer_storage(single, group) for group in self.split(params, stypes)]
        return [each[0] if each else "default" for each in found] if any(found) else None

    def runner(self, call: Call) -> Runner:
        return _MultiUpdate(call, self)


class _MultiUpdate(Runner):
    def __init__(self, call: Call, groups: _Groups) -> None:
        super().__init__(call)
        self.groups, self.single = groups, groups.params_of(call.params)
        self.plans: list[Plan] = [
            plan_for(groups.op, self.single, specs, call.ctx)
            for specs in groups.split(call.params, call.inputs)
        ]
        self.in_place = [(number * groups.size,) for number in range(len(self.plans))]
        self.description = f"{self.plans[0].runner.description}, {len(self.plans)} weights"
        self.compiled = all(plan.runner.compiled and not plan.warning for plan in self.plans)
        names = [groups.each.get(name, name) for name in groups.op.runtime_params]
        firsts = [call.params.place_of(name, call.op.runtime_params) for name in names]
        own = [name in groups.each for name in groups.op.runtime_params]
        self.places = np.array(firsts, np.intp) + np.outer(range(len(self.plans)), own)
        """Where in the call's scalars each number of each weight is."""

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        numbers: Any = np.empty(self.places.shape)
        steps, given = [], np.frombuffer(params.scalars)
        parts = zip(self.plans, numbers, self.groups.split(params, inputs), outputs, strict=True)
        for plan, scalars, group, out in parts:
            single = self.single.with_numbers({}, ())
            single.scalars = scalars
            steps.append(plan.prepare(single, group, [out]))

        def spread() -> None:
            given.take(self.places, out=numbers)

        return Steps([spread, interleaved(steps)])


class _VectorGroups(_Groups):
    """Each single call takes one element of each vector, as a parameter given by an array."""

    def list_inputs(self, params: Params) -> list[Input]:
        return [*super().list_inputs(params), *map(Input, self.each.values())]

    def params_of(self, params: Params) -> Params:
        values = {n: FROM_INPUT if n in self.each else params[n] for n in self.op.params_by_name}
        return Params(values, self.op.runtime_params)

    def each_by(
        self, infer: Callable[..., Any], of_vector: Callable[[int], Any] | None = None
    ) -> Callable[..., Any]:
        """of_vector gives what is known of a vector of some length."""
        infer_groups, vectors = super().each_by(infer), len(self.each)

        def infer_all(params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
            found, outputs = infer_groups(params, [*inputs[:-vectors], *[None] * vectors], outputs)
            return [*found[:-vectors], *[of_vector and of_vector(len(outputs))] * vectors], outputs

        return infer_all

    def runner(self, call: Call) -> Runner:
        return _Preloaded(call, self)


class _Preloaded(Runner):
    description = "one kernel for each weight"

    def __init__(self, call: Call, groups: _Groups) -> None:
        super().__init__(call)
        self.groups = groups
        self.in_place = [(number * groups.size,) for number in range(len(call.outputs))]

    def prepare(self, params: Params, inputs: Sequence[Any], outputs: Sequence[Any]) -> Step:
        single, size, steps = self.groups.params_of(params), self.groups.size, []
        for at, (group, out) in enumerate(
            zip(self.groups.split(params, inputs), outputs, strict=True)
        ):
            group[size:] = [vector.view(vector.array[at : at + 1]) for vector in group[size:]]
            plan = plan_for(self.groups.op, single, [each.spec for each in group], self.call.ctx)
            steps.append(plan.prepare(single, group, [out]))
        return interleaved(steps)
