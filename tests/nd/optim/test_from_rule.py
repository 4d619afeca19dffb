"""A user's own update rule as an optimizer."""

import inspect

import numpy as np
import pytest

from opreg import Epsilon, OpregError, Rate, RowState, State, StepCount, Tensor, update_op
from opreg.kernel import row_sum, sqrt
from opreg.rules.update import update_rule
from tests.nd.optim.fronts import TORCH, assert_close, normal, start, train


@update_op
def my_adagrad(
    weight: Tensor, grad: Tensor, total: State, *, lr: Rate, t: StepCount, eps: Epsilon = 1e-10
) -> Tensor:
    """Adagrad whose rate decays."""
    total += grad * grad
    return weight - lr / (1 + (t - 1) * 0.5) * grad / (sqrt(total) + eps)


@update_op(lazy_rows=True)
def my_row_rule(weight: Tensor, grad: Tensor, seen: RowState, *, lr: Rate) -> Tensor:
    """Divides by all that a row has seen."""
    seen += row_sum(abs(grad))
    return weight - lr * grad / seen


@update_op
def my_clashing_rule(weight: Tensor, grad: Tensor, *, seed: float) -> Tensor:
    """Has a name that optimizers keep for themselves."""
    return weight - seed * grad


def test_initial_states_and_the_step_count(front):
    kind = front.optim.from_rule(my_adagrad, name="Mine", states={"total": 2})
    ours = kind([front.param(normal(0, 5, 3))], 0.1)
    theirs = start(TORCH, "Adagrad", [(5, 3)], lr=0.1, lr_decay=0.5, initial_accumulator_value=2)
    assert_close(train(front, ours, range(4)), train(TORCH, theirs, range(4)))
    assert isinstance(ours, front.optim.Optimizer)
    assert kind.__name__ == "Mine"
    assert list(inspect.signature(kind).parameters)[:3] == ["params", "lr", "eps"]


def test_a_state_per_row_with_a_sparse_16_bit_gradient(front):
    table = front.param(np.ones((3, 2)), "bfloat16")
    optimizer = front.optim.from_rule(my_row_rule, states={"seen": 4})([table], lr=1)
    front.give(table, [[1.0, 3.0]], [1])
    optimizer.step()
    assert front.read(optimizer.state[table]["seen"]).tolist() == [4, 8, 4]
    assert front.read(table).tolist() == [[1, 1], [7 / 8, 5 / 8], [1, 1]]


def test_a_registered_op_by_name(front):
    ours = front.optim.from_rule("sgd_update")([front.param(normal(0, 4))], lr=0.1, wd=0.2)
    theirs = start(TORCH, "SGD", [(4,)], lr=0.1, weight_decay=0.2)
    assert_close(train(front, ours, range(2)), train(TORCH, theirs, range(2)))


@update_rule(lazy_rows=True)
def _with_hessian(
    weight: Tensor, grad: Tensor, hessian: Tensor, mean: State, *, lr: Rate, t: StepCount
) -> Tensor:
    mean += (grad - mean) / t
    return weight - lr * mean / hessian


@pytest.mark.parametrize("rows", [None, [0, 1]], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {"state_dtype": "int8"}), ("bfloat16", {"maximize": True})]
)
def test_a_tensor_that_is_only_read_is_the_users_to_write(front, dtype, options, rows):
    kind = front.optim.from_rule(_with_hessian, states={"hessian": 4})
    sign = -1 if "maximize" in options else 1
    given, made = (front.param(np.zeros((2, 4)), dtype) for _ in range(2))
    optimizer = kind([given, made], lr=1, **options)
    own = front.param(np.full((2, 4), 2), "float16")
    optimizer.state[given]["hessian"] = own = getattr(own, "data", own)
    kind([given, made], lr=1).load_state_dict(optimizer.state_dict())
    for _ in range(2):
        for param in (given, made):
            front.give(param, np.full((2, 4), sign), rows)
        optimizer.step()
        own[:] = 8
    np.testing.assert_allclose(front.read(given), -1 / 2 - 1 / 8, rtol=0.03)
    np.testing.assert_allclose(front.read(made), -1 / 4 - 1 / 4, rtol=0.03)
    assert float(optimizer.state[given]["step"]) == 2


def test_refusals(front):
    from_rule, rule = front.optim.from_rule, my_adagrad
    with pytest.raises(OpregError, match="declared with update_op"):
        from_rule(len)
    with pytest.raises(OpregError, match="no state 'totl'; did you mean 'total'"):
        from_rule(rule, states={"totl": 1})
    with pytest.raises(OpregError, match="the name 'seed'"):
        from_rule(my_clashing_rule)
    with pytest.raises(OpregError, match="lr must be given"):
        from_rule(rule)([front.param([1.0])])
