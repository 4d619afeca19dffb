"""What people write in a rule out of habit gets an error that names the fix."""

import copy
import itertools
import math
import random
from typing import Annotated

import numpy as np
import pytest
import torch

import nd
import opreg
import sym
from nd.runtime.invoke import function_of
from opreg import Array, OpregError, State, Static, Tensor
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
        (lambda g, n: torch.clone(g), r"use x.clone\(\)$"),
        (lambda g, n: g.copy_(g), r"use state\[...\] = value$"),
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


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_state_that_is_never_written_is_refused(state_dtype):
    @update_rule()
    def slip(weight: Tensor, grad: Tensor, m: State) -> Tensor:
        m = 0.5 * m + grad
        return weight - m

    weight = nd.ones((64, 64))
    weight.grad = nd.ones((64, 64))
    with pytest.raises(OpregError, match=r"never writes its state m; assign it as m\[\.\.\.\] ="):
        nd.optim.from_rule(slip)([weight], state_dtype=state_dtype).step()
    assert (weight.asnumpy() == 1).all()


@pytest.mark.parametrize(
    "copied", [lambda x: x.clone(), lambda x: x.copy(), lambda x: x[...], copy.copy, copy.deepcopy]
)
def test_a_copy_of_a_state_keeps_the_old_value(copied):
    @update_rule()
    def rule(weight: Tensor, grad: Tensor, last: State) -> Tensor:
        old = copied(last)
        last[...] = grad
        return grad - old

    assert function_of(rule.op)(nd.zeros(1), nd.full(1, 5), nd.full(1, 2)).asscalar() == 3


@pytest.mark.parametrize(
    "draw",
    [
        np.random.normal,
        np.random.default_rng(0).random,
        lambda: torch.rand(()).item(),
        lambda: np.random.rand() < 0.7,
        lambda: random.random() < 0.7,
        itertools.count().__next__,
    ],
)
def test_a_number_that_a_rule_makes_anew_each_time_is_refused(draw):
    with pytest.raises(OpregError, match="pass such a number as a parameter"):
        call(lambda g, n: g + draw())
    opreg.elementwise_op("_noisy", gradient=None, replace=True)(lambda x: x + draw())
    with pytest.raises(OpregError, match="pass such a number as a parameter"):
        function_of(opreg.get_op("_noisy"))(nd.ones(1))


def test_a_schedule_of_a_tuple_of_floats_traces_nothing():
    traces = []

    @update_rule()
    def rule(weight: Tensor, grad: Tensor, *, betas: tuple[float, float], lr: float) -> Tensor:
        traces.append(betas)
        return weight + betas[0] + lr * betas[1]

    weight = nd.zeros(1)
    weight.grad = nd.ones(1)
    optimizer = nd.optim.from_rule(rule)([weight], lr=100, betas=(0, 0))
    optimizer.step()
    traces.clear()
    for betas in (1, 2), (3, 3), [4, 5]:
        optimizer.param_groups[0]["betas"] = betas
        optimizer.step()
    assert (weight.asscalar(), traces) == (1008, [])
    optimizer.param_groups[0]["betas"] = (1, 2, 3)
    with pytest.raises(OpregError, match="betas: expected 2 items"):
        optimizer.step()


def test_each_item_of_a_tuple_has_its_own_type_and_may_be_static():
    @opreg.elementwise_op(gradient=None, replace=True)
    def _terms(
        x: Tensor,
        *,
        line: tuple[float, ...],
        power: tuple[int, float],
        signs: Static[tuple[float, ...]],
    ) -> Tensor:
        return (line[0] * x + line[1]) * (1 if signs[0] > 0 else -1) + x ** power[0] * power[1]

    options = {"line": (2, 1), "power": "(2, 0.5)", "signs": (-1,)}
    fused = sym._internal._terms(sym.var("x") * 3, **options) + 100
    assert fused.eval(x=nd.ones(1))[0].asscalar() == -7 + 4.5 + 100


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_array_op_computes_16_bit_floats_in_float32(dtype):
    @opreg.array_op(gradient=None, replace=True)
    def _tally(xp, x: Array, seen: Annotated[Array, opreg.Input(mutated=True)], *, out):
        seen += x.sum(0)
        return xp.cumsum(x, 0, out=out)

    ones, seen = nd.ones((4096, 2), dtype=dtype), nd.zeros((4096, 2), dtype=dtype)
    totals = nd._internal._tally(ones, seen)
    assert totals.dtype == ones.dtype
    assert totals[-1, 0].asscalar() == seen[0, 0].asscalar() == 4096
