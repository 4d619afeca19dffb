"""Makes a front's optimizer classes: those that are declared, and those for users' own rules."""

import dataclasses
import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Mapping
from typing import Any, TypeVar

from nd.optim.described import arguments, example, with_formula
from nd.update.members import MASTER, STEP
from nd.update.method import Handling, HasMethod, Method
from nd.update.modes import MODE, Modes
from operators import optimizers
from opreg.core.errors import OpregTypeError, OpregValueError, did_you_mean, placed
from opreg.core.record import Op, WhenGiven
from opreg.kernel.expression import Axes
from opreg.rules import variants
from opreg.rules.layouts import Initial, Width
from opreg.rules.recipes import Recipe, declared, step_counts
from opreg.rules.update import op_of

Base = TypeVar("Base", bound=HasMethod)

_RESERVED = {*Handling._fields, "params", "param_names"}


def declared_classes(
    base: type[Base], module: str, torch_classes: Mapping[str, type] | None = None
) -> dict[str, type[Base]]:
    """A subclass of base, and of any fallback, for each declaration. It is said to be in module."""
    for found in pkgutil.iter_modules(optimizers.__path__):
        importlib.import_module(f"{optimizers.__name__}.{found.name}")
    classes: dict[str, type[Base]] = {}
    for name, function, extends in declared.values():
        bases: list[type] = [classes[extends] if extends else base]
        bases += [torch_classes[name]] if torch_classes and name in torch_classes else []
        method = Method.of(function)
        bases[:0] = [Modes] * (MODE in method.params)
        made = classes[name] = _class(name, bases, method, module, with_formula(function.__doc__))
        made.__doc__ = f"{made.__doc__}\n\n{example(base._example, name, method)}"
    return classes


def class_from_rule(
    base: type[Base], rule: Any, name: str | None, states: Mapping[str, Any] | None
) -> type[Base]:
    """Called by each front's from_rule, in whose caller's module the class is said to be."""
    try:
        op = op_of(rule)
    except OpregTypeError:
        raise OpregTypeError(
            f"from_rule needs a rule declared with update_op, not {rule!r:.80}"
        ) from None
    with placed(f"from_rule: {op.name}"):
        method = _method_of(op, states or {}, _RESERVED | set(base._extras))
    # As with namedtuple, instances can then be pickled if the class is bound to its own name.
    module = sys._getframe(2).f_globals.get("__name__")
    return _class(name or op.name, [base], method, module, op.doc)


def _class(name: str, bases: list[type], method: Method, module: str | None, doc: str) -> type[Any]:
    fields = {"__module__": module}
    made = types.new_class(name, (*bases,), {"method": method}, lambda own: own.update(fields))
    made.__doc__ = f"{doc}\n\n{arguments(inspect.signature(made), method)}".lstrip()
    return made


def _method_of(op: Op, given: Mapping[str, Any], reserved: set[str]) -> Method:
    inputs, outputs = op.rule.inputs, op.rule.outputs
    shapes = [(each.axes, each.dtype) for each in outputs]
    if (
        len(inputs) < 2
        or inputs[1].input.mutated
        or shapes != [(Axes.ELEMENT, Width.SAME)]
        or variants.MASTER in inputs
    ):
        raise OpregValueError("it must take a weight, a gradient and states, and return the weight")
    states = [each.name for each in inputs[2:]]
    taken = (reserved & set(op.params_by_name)) | ({STEP, MASTER} & {*states})
    if taken:
        raise OpregValueError(f"optimizers use the name {min(taken)!r} themselves; rename it")
    for name, initial in given.items():
        if name not in states:
            raise OpregValueError(f"it has no state {name!r}{did_you_mean(name, states)}")
        with placed(name):
            Initial(initial)
    flags = {item.when.flag: item.name for item in op.inputs if isinstance(item.when, WhenGiven)}

    def recipe(**options: Any) -> Recipe:
        present = [name for flag, name in flags.items() if options.pop(flag)]
        return Recipe(op, options, initial=initials, optional=present)

    initials = dict(given)
    own = [
        dataclasses.replace(param, default=True) if flags.get(param.name) in given else param
        for param in op.params
        if param.name not in step_counts(op)
    ]
    return Method(op.name, recipe, own, ["lr"] if "lr" in op.params_by_name else [])
