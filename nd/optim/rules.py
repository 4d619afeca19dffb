"""Makes an optimizer class of a user's own update rule."""

import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from nd.optim.members import MASTER, STEP
from nd.optim.method import Handling, HasMethod, Method
from operators.recipes import Recipe
from opreg import StepCount, Tensor, get_op
from opreg.core.errors import OpregTypeError, OpregValueError, did_you_mean, placed
from opreg.core.parsers import Float, parsed
from opreg.rules.update_rule import SCALE, UpdateRule

Base = TypeVar("Base", bound=HasMethod)

_COUNT_PARSER = typing.get_args(StepCount)[1]
_RESERVED = {*Handling._fields, SCALE, "params", "param_names"}


def class_from_rule(
    base: type[Base], rule: Any, name: str | None, states: Mapping[str, float] | None
) -> type[Base]:
    """Called by each front's from_rule, in whose caller's module the class is said to be."""
    op = get_op(rule) if isinstance(rule, str) else getattr(rule, "op", rule)
    if not isinstance(getattr(op, "rule", None), UpdateRule):
        raise OpregTypeError(f"from_rule needs a rule declared with update_op, not {rule!r:.80}")
    with placed(f"from_rule: {op.name}"):
        method = _method_of(op, states or {}, _RESERVED | set(base._extras))
    # As with namedtuple, instances can then be pickled if the class is bound to its own name.
    fields = {"__module__": sys._getframe(2).f_globals.get("__name__"), "__doc__": op.doc}
    return types.new_class(name or op.name, (base,), {"method": method}, lambda n: n.update(fields))


def _method_of(op: Any, given: Mapping[str, float], reserved: set[str]) -> Method:
    kinds = op.rule.classes
    if (
        kinds[:2] != (Tensor, Tensor)
        or Tensor in kinds[2:]
        or op.rule.outputs > 1
        or op.rule.master
    ):
        raise OpregValueError("it must take a weight, a gradient and states, and return the weight")
    taken = (reserved & set(op.params_by_name)) | ({STEP, MASTER} & set(op.mutated_inputs))
    if taken:
        raise OpregValueError(f"optimizers use the name {min(taken)!r} themselves; rename it")
    states = dict.fromkeys(op.mutated_inputs, 0.0)
    for name, initial in given.items():
        if name not in states:
            raise OpregValueError(f"it has no state {name!r}{did_you_mean(name, states)}")
        states[name] = parsed(name, Float(), initial)
    counts = [param.name for param in op.params if param.parser is _COUNT_PARSER]

    def recipe(**options: Any) -> Recipe:
        return Recipe(op, lambda step: {**options, **dict.fromkeys(counts, step)}, states)

    own = [param for param in op.params if param.name not in counts]
    return Method(op.name, recipe, own, ["lr"] if "lr" in op.params_by_name else [])
