"""For optimizers that keep the weights at one point for training, and at another for use."""

from collections.abc import Mapping, Sequence
from typing import Any

from nd.update.front import A, Front
from nd.update.method import Method
from nd.update.parameters import label_of
from nd.update.precision import MASTER
from nd.update.states import StatesOf
from opreg.core.errors import placed
from opreg.rules import variants
from opreg.rules.recipes import Recipe
from opreg.runtime.dispatch import plan_for
from opreg.runtime.prepared import Prepared, Work

MODE = "train_mode"
"""The option that such an optimizer has."""


class Modes:
    """Gives a class its two methods. Each does nothing if the mode is already that one."""

    def train(self) -> None:
        """Moves the weights to where gradients are taken. Call it before the first step.

        Example:
            >>> optimizer = nd.optim.AdamWScheduleFree([nd.ones(3)])
            >>> optimizer.train()
            >>> optimizer.param_groups[0]["train_mode"]
            True
        """
        self._switch(True)  # type: ignore[attr-defined]

    def eval(self) -> None:
        """Moves the weights to their average. Call it before you evaluate or save a model.

        Example:
            >>> optimizer = nd.optim.AdamWScheduleFree([nd.ones(3)])
            >>> optimizer.eval()
            >>> optimizer.param_groups[0]["train_mode"]
            False
        """
        self._switch(False)  # type: ignore[attr-defined]


def switch(
    method: Method,
    front: Front[A],
    groups: Sequence[dict[str, Any]],
    states: StatesOf[A],
    training: bool,
) -> None:
    """Checks every parameter, and then moves those whose group is in the other mode."""
    works, moved = [], []
    for number, group in enumerate(groups):
        if method.parse(group)[MODE] == training or not (turn := method.read(group).recipe.turn):
            continue
        recipe = turn()
        for at, param in enumerate(group["params"]):
            if state := states.get(param):
                with placed(label_of(group, number, at)):
                    works.append(_work(recipe, front, param, state))
                moved.append(param)
    Prepared(works, note=front.write_noter(moved)).run()
    for group in groups:
        group[MODE] = training


def _work(recipe: Recipe, front: Front[A], param: A, state: Mapping[str, Any]) -> Work:
    weight, op = front.storage(param), recipe.op
    names = [each.name for each in op.inputs[1:]]
    if MASTER in state and weight.spec.dtype.itemsize == 2:
        op, names = variants.with_master(op, weight.spec.dtype), [*names, MASTER]
    inputs, params = (
        [weight, *(front.storage(state[n]) for n in names)],
        op.parse(recipe.keywords(1)),
    )
    return Work(plan_for(op, params, [each.spec for each in inputs]), params, inputs, [weight])
