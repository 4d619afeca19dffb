"""What people write in a rule out of habit gets an error that names the fix."""

import math

import numpy as np
import pytest
import torch

import nd
from nd.runtime.invoke import function_of
from opreg import OpregError, State, Static, Tensor
from opreg.rules.update import update_rule


def call(formula):
    @update_rule()
    def rule(weight: Tensor, grad: Tensor, *, count: int = 2) -> Tensor:
        return formula(grad, count)

    return function_of(rule.op)(nd.ones((2, 2)), nd.full((2, 2), 3))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda g, n: torch.sqrt(g), r"torch.sqrt cannot .*; use opreg.kernel.sqrt"),
        (lambda g, n: torch.where(g > 0, g, 0), "use opreg.kernel.where"),
        (lambda g, n: torch.atan(g), "use opreg.kernel.arctan"),
        (lambda g, n: torch.linalg.norm(g), r"use opreg.kernel.norm"),
        (lambda g, n: torch.clamp(g, min=0), r"maximum\(a, b\)"),
        (lambda g, n: torch.zeros_like(g), "a plain number"),
        (lambda g, n: torch.ones(2) * g, "not with a torch.Tensor|torch.mul"),
        (lambda g, n: g * torch.ones(2), "not with a torch.Tensor"),
        (lambda g, n: np.sqrt(g), r"np.sqrt cannot .*; use opreg.kernel.sqrt"),
        (lambda g, n: np.mean(g, axis=1), r"row_mean\(x\)"),
        (lambda g, n: np.linalg.norm(g), "use opreg.kernel.norm"),
        (lambda g, n: np.ones(2) * g, "make it an input"),
        (lambda g, n: g * np.ones(2), "make it an input"),
        (lambda g, n: nd.sqrt(g), "opreg.kernel"),
        (lambda g, n: math.sqrt(n), "opreg.kernel's functions, not math's"),
        (lambda g, n: g.sqrt(), "use opreg.kernel.sqrt"),
        (lambda g, n: g.mul_(2), r"Python's operators, and assign a state as state\[...\]"),
        (lambda g, n: g.mean(), r"tensor_mean\(x\)"),
        (lambda g, n: g if n > 1 else -g, r"use opreg.kernel.where\(condition"),
        (lambda g, n: max(g, 0), "maximum and minimum for max and min"),
        (lambda g, n: sum(g for _ in range(n)), r"Static\[int\]"),
        (lambda g, n: sum(g), "cannot loop"),
        (lambda g, n: g / len(g), r"x.shape\[0\]"),
        (lambda g, n: n // 2, r"floor\(a / b\)"),
    ],
)
def test_the_error_names_the_fix(formula, message):
    with pytest.raises(OpregError, match=message):
        call(formula)


def test_numpys_scalars_are_numbers_on_either_side():
    found = call(lambda g, n: (np.float32(7) - g) * np.float64(2) + (np.int64(2) < g))
    assert found.asnumpy().tolist() == [[9, 9], [9, 9]]


def test_every_augmented_assignment_writes_a_state():
    @update_rule()
    def rule(weight: Tensor, grad: Tensor, state: State) -> Tensor:
        state **= 2
        state %= 5
        return weight

    function_of(rule.op)(nd.ones(1), nd.ones(1), state := nd.full(1, 3))
    assert state.asscalar() == 4


def test_a_static_number_can_be_looped_and_branched_on():
    @update_rule()
    def rule(
        weight: Tensor, grad: Tensor, *, times: Static[int], limit: Static[float | None] = None
    ) -> Tensor:
        return sum(grad for _ in range(times)) if limit is None or limit > times else weight

    calls = {"times": 2}, {"times": "3"}, {"times": 3, "limit": 2.5}
    found = [function_of(rule.op)(nd.zeros(1), nd.ones(1), **each).asscalar() for each in calls]
    assert found == [2, 3, 0]
