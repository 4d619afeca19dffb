"""What an optimizer is, apart from any front: a rule, its states, and the numbers of each step.

Fronts allocate the states and call the op. None of them holds arithmetic.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from opreg.core.annotations import StepCount
from opreg.core.inference import Shape
from opreg.core.record import Op, WhenGiven
from opreg.rules.idle import Idle
from opreg.rules.layouts import Initial, Layout
from opreg.rules.update import op_of
from opreg.rules.update_rule import GRADIENT

Keywords: TypeAlias = Mapping[str, object]

_STEP_PARSER = typing.get_args(StepCount)[1]


class Vote(NamedTuple):
    """An optimizer's step, split where workers vote on its signs (Bernstein et al., 2019)."""

    ballot: "Recipe"
    """Its rule runs on each worker's own gradient and momentum, and gives signs."""
    step: "Recipe"
    """Takes the majority's signs as the gradient."""


class Recipe:
    """A step is op(weight, gradient, *states, **keywords(step)), where the first step is 1.

    `numbers` are the rule's keywords, or a function from the step to them. A StepCount among its
    parameters gets the step anyway. The other arguments go by the rule's names for its states:
    `names` are those that users see, `initial` replaces first values, and `optional` lists the
    optional states that there are, or is a module's function from a parameter's shape to that list.

    `idle` takes the step's keywords, and gives the closed form of that step for a row whose
    gradient is zero, or None if it has none. It lets the rows of a table catch up later.
    `check` refuses the shapes of parameters that the optimizer cannot take.

    A step that is taken updates its group: with the options in `carried`, and with the values of
    the global states in `shown`. If there is the option train_mode, `turn` gives the recipe whose
    op(weight, *states) moves a weight from its present mode to the other.
    """

    def __init__(
        self,
        rule: object,
        numbers: Keywords | Callable[[int], Keywords],
        *,
        names: Mapping[str, str] | None = None,
        initial: Mapping[str, float | typing.Literal["weight"]] | None = None,
        optional: Collection[str] | Callable[[Shape], Collection[str]] = (),
        vote: Vote | None = None,
        idle: Callable[..., Idle | None] | None = None,
        check: Callable[[Shape], None] = lambda shape: None,
        carried: Keywords | None = None,
        shown: Collection[str] = (),
        turn: "Callable[[], Recipe] | None" = None,
    ) -> None:
        self._idle, self.check, self.turn = idle, check, turn
        self.carried, self.shown = carried, shown
        self.op, self._numbers, self.vote = op_of(rule), numbers, vote
        self._names, self._initial, self._optional = names or {}, initial or {}, optional
        self._states: dict[Shape, list[Layout]] = {}

    def keywords(self, step: int) -> dict[str, object]:
        numbers = self._numbers(step) if callable(self._numbers) else self._numbers
        return {**dict.fromkeys(step_counts(self.op), step), **numbers}

    def idle(self, step: int) -> Idle | None:
        """Its states go by users' names."""
        return self._idle(**self.keywords(step)) if self._idle else None

    def first_shown(self) -> dict[str, object]:
        """What a group shows before its first step: those of the states that have a first value."""
        return {name: self._initial[name] for name in self.shown if name in self._initial}

    def flags(self, shape: Shape) -> dict[str, bool]:
        """The keywords that say which optional states a parameter has."""
        present = self._optional(shape) if callable(self._optional) else self._optional
        inputs = self.op.inputs
        return {i.when.flag: i.name in present for i in inputs if isinstance(i.when, WhenGiven)}

    def states(self, shape: Shape) -> list[Layout]:
        """The states of a parameter, in the rule's order and under users' names.

        What the rule only reads, beside the weight and the gradient, is kept as a state too.
        """
        if shape not in self._states:
            self._states[shape] = self._named_states(shape)
        return list(self._states[shape])

    def _named_states(self, shape: Shape) -> list[Layout]:
        layouts = self.op.rule.inputs
        if any(each.input.when for each in layouts):
            layouts = self.op.rule.present(self.op.parse(self.keywords(1) | self.flags(shape)))
        return [
            dataclasses.replace(
                each.named(self._names.get(each.name, each.name)),
                initial=Initial(self._initial.get(each.name, each.initial)).value,
            )
            for at, each in enumerate(layouts)
            if each.input.mutated or at > GRADIENT
        ]

    @functools.cached_property
    def outline(self) -> object:
        """A key that two recipes of an optimizer share if they give parameters the same states."""
        conditional = any(i.when and not isinstance(i.when, WhenGiven) for i in self.op.inputs)
        return self.op, self._names, self.states(()) if conditional else self._optional


@functools.cache
def step_counts(op: Op) -> list[str]:
    """The parameters that are annotated as StepCount."""
    return [param.name for param in op.params if param.parser is _STEP_PARSER]


class Declaration(NamedTuple):
    """An optimizer with parameter groups. The function's signature and docstring are its own."""

    name: str
    function: Callable[..., Recipe]
    extends: str | None


declared: dict[str, Declaration] = {}
F = TypeVar("F", bound=Callable[..., Recipe])


def optimizer(name: str, *, extends: str | None = None) -> Callable[[F], F]:
    """Declares a function from options to a Recipe as the class `name`, of nd.optim and PyTorch.

    The function's own name stands in saved files, so it must not change.
    """

    def declare(function: F) -> F:
        declared[name] = Declaration(name, function, extends)
        return function

    return declare
