"""check_op passes sound ops, and each of its checks catches the fault that it is for."""

import itertools

import numpy as np
import pytest

import nd
import opreg
from opreg import Array, Input, Op, Rate, State, Tensor, array_compute, on_every_device, per_input
from opreg.kernel import sqrt
from opreg.kernel.backends import overriding_backend
from opreg.rules.update import update_rule
from opreg.runtime.compute import Runner
from opreg.testing import CheckError, check_op

X = np.linspace(0.3, 2, 12, dtype="float32").reshape(3, 4)


def doubling(function=lambda xp, data: 2 * data, **fields):
    """An op that is sound until a field is replaced."""
    sound = {
        "inputs": (Input("data"),),
        "compute": on_every_device(array_compute(function)),
        "gradient": per_input(lambda forward, grad: 2 * grad),
    }
    return Op(name="doubling", **sound | fields)


def fails(check, match):
    return pytest.raises(CheckError, match=f"fails the {check} check.*{match}")


def test_a_sound_op_passes_and_its_inputs_are_untouched():
    given = X.copy()
    check_op(doubling(), [given])
    np.testing.assert_array_equal(given, X)


def test_inputs_are_invented_for_a_users_update_rule():
    @opreg.update_op(name="checked_rule", lazy_rows=True, replace=True)
    def rule(weight: Tensor, grad: Tensor, total: State, *, lr: Rate) -> Tensor:
        total[...] = total + grad * grad
        return weight - lr * grad / sqrt(total)

    check_op(rule, lr=0.1)
    check_op("checked_rule", lr=nd.array([0.1]))


@pytest.mark.parametrize("name", ["exp", "elemwise_mul", "add_n"])
def test_inputs_are_invented_for_elementwise_ops(name):
    check_op(name)


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "Adafactor", "Muon", "Prodigy"])
def test_the_rules_of_optimizers_pass(name):
    recipe = getattr(nd.optim, name)._method.read({}).recipe
    check_op(recipe.op, **recipe.keywords(3), **recipe.flags((5, 7)))


@pytest.mark.parametrize("present", [False, True])
def test_an_optional_state_between_others(present):
    @update_rule()
    def rule(weight: Tensor, grad: Tensor, extra: State | None, scale: Tensor) -> Tensor:
        if extra is not None:
            extra += grad
        return weight - scale * grad

    check_op(rule, **({"with_extra": True} if present else {}))
    check_op(rule, [X, X, X if present else None, X])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_sparse_update_that_is_not_the_dense_one(lazy):
    """This rule is traced twice for each kind of call, and does something else for each kind."""
    traces = itertools.count(2)
    rule = update_rule(lazy_rows=lazy)(lambda weight, grad: weight - next(traces) // 2 * grad)
    with fails("sparse", "of the listed rows" if lazy else "against the dense update"):
        check_op(rule, skip=["backends", "fronts"])


def test_sparse_inputs():
    check_op("dot", [nd.array(X * (X > 1)).tostype("csr"), X.T], skip=["gradient", "fronts"])
    check_op("square", [nd.array(X * (X > 1)).tostype("row_sparse")], skip=["gradient", "fronts"])


def test_other_ops_need_inputs():
    with pytest.raises(TypeError, match="cannot invent inputs for dot"):
        check_op("dot")


def test_a_misspelt_skip_is_refused():
    with pytest.raises(ValueError, match="did you mean 'gradient'"):
        check_op("exp", skip=["gradients"])


def test_the_random_stream_goes_on_undisturbed():
    nd.random.seed(3)
    expected = nd.random.uniform(shape=4).asnumpy()
    nd.random.seed(3)
    check_op("uniform", shape=4)
    np.testing.assert_array_equal(nd.random.uniform(shape=4).asnumpy(), expected)


def test_a_result_of_another_shape_than_inferred():
    with fails("inference", r"computed \[\(4, 3\)\]"):
        check_op(doubling(lambda xp, data: data.T), [X])


def test_inference_that_guesses_from_partial_knowledge():
    def guessing(params, inputs, outputs):
        return inputs, [inputs[0] and tuple(size or 1 for size in inputs[0])]

    with fails("inference", "output"):
        check_op(doubling(infer_shape=guessing), [X])


def test_an_undeclared_write():
    def in_place(xp, data: Array):
        data *= 2
        return data

    with fails("writes", "changes data"):
        check_op(doubling(in_place), [X])


def test_an_output_that_is_partly_written():
    def partly(xp, data, *, out):
        out[1:] = 2 * data[1:]
        return out

    with fails("writes", "in out"):
        check_op(doubling(partly), [X])


def test_a_shape_only_input_that_is_read():
    class Reading(Runner):
        def prepare(self, params, inputs, outputs):
            return lambda: np.copyto(outputs[0].array, inputs[0].array)

    op = doubling(inputs=(Input("data", shape_only=True),), compute=on_every_device(Reading))
    with fails("writes", "shape-only"):
        check_op(op, [X])


def test_back_ends_that_disagree():
    op = doubling(lambda xp, data: data * (2.001 if overriding_backend() == "numpy" else 2))
    with fails("backends", "against NumPy"):
        check_op(op, [X])


def test_fronts_that_disagree():
    def by_front(forward, grad):
        return grad * (2 if isinstance(grad, nd.NDArray) else 3)

    with fails("fronts", "sym's gradient"):
        check_op(doubling(gradient=per_input(by_front)), [X])


def test_hidden_state_shows_as_a_difference_between_fronts():
    calls = itertools.count(1)
    with fails("fronts", "in sym, against nd"):
        check_op(doubling(lambda xp, data: data * next(calls)), [X], skip=["writes", "backends"])


@pytest.mark.parametrize(
    "wrong",
    [
        lambda forward, grad: 2.002 * grad,
        lambda forward, grad: 2 * forward.ops.ones_like(grad),
        None,
    ],
    ids=["slightly off", "ignores the head", "missing"],
)
def test_a_wrong_gradient(wrong):
    op = doubling(gradient=per_input(wrong))
    with fails("gradient", "differences give"):
        check_op(op, [X])
    check_op(op, [X], skip=["gradient"])
