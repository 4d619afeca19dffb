"""Parameters, lookups, and users' own ops."""

import inspect
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nd
import opreg
import sym
from opreg import Array, Input, Momentum, Op, Param, Rate, State, Tensor, parsers
from opreg.core.parsers import as_text
from opreg.testing import check_op
from tests.trust.processes import output_of


@pytest.mark.parametrize(
    ("parser", "text", "value"),
    [
        (parsers.Float(), "0.9", 0.9),
        (parsers.Float(), "-inf", -np.inf),
        (parsers.Int(), " -3", -3),
        (parsers.Bool(), "True", True),
        (parsers.Bool(), "0", False),
        (parsers.Optional(parsers.Int()), "None", None),
        (parsers.Tuple(), "(3, 3)", (3, 3)),
        (parsers.Tuple(), "(3L,)", (3,)),
        (parsers.Tuple(), "(-1)", (-1,)),
        (parsers.Tuple(), "[]", ()),
        (parsers.Tuple(parsers.Optional(parsers.Int())), "(None, 2)", (None, 2)),
        (parsers.DataType(), "float16", np.dtype("float16")),
    ],
)
def test_parsers_read_mxnets_text(parser, text, value):
    assert parser(text) == parser(value) == parser(as_text(value)) == value


@pytest.mark.parametrize(
    ("parser", "value"),
    [
        (parsers.Float(), "0,5"),
        (parsers.Float(), True),
        (parsers.Float(0, 1), "nan"),
        (parsers.Int(), 1.5),
        (parsers.Int(), 2**63),
        (parsers.Int(1), "0"),
        (parsers.Bool(), "yes"),
        (parsers.Tuple(), "((1, 2), 3)"),
        (parsers.Tuple(), "__import__('os')"),
        (parsers.Choice("relu"), "rlu"),
        (parsers.DataType(), "object"),
    ],
)
def test_parsers_refuse(parser, value):
    with pytest.raises(opreg.OpregError) as caught:
        parser(value)
    assert isinstance(caught.value, ValueError)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(allow_nan=False) | st.floats(allow_nan=False, width=32).map(np.float32)))
def test_floats_print_back_exactly(values):
    assert parsers.Tuple(parsers.Float())(as_text(tuple(values))) == tuple(map(float, values))


def test_a_misspelt_op_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean 'adam_update'"):
        opreg.get_op("adam_updat")
    for front in (nd, nd.op, sym, sym.op):
        with pytest.raises(AttributeError, match="did you mean 'signum_update'"):
            front.signum_updte  # noqa: B018


def test_the_record_and_the_functions_describe_an_op():
    assert opreg.get_op("adam_update").mutated_inputs == ("mean", "var")
    assert opreg.MXNetError is opreg.OpregError
    for front in (nd, sym):
        parameters = inspect.signature(front.adam_update).parameters
        assert list(parameters)[:5] == ["weight", "grad", "mean", "var", "lr"]
        assert parameters["beta2"].default == 0.999
        assert "The learning rate." in front.adam_update.__doc__


def test_a_users_rule_appears_in_both_fronts():
    @opreg.update_op(lazy_rows=True)
    def user_heavy_ball(
        weight: Tensor,
        grad: Tensor,
        speed: State,
        *,
        lr: Rate,
        keep: Momentum = 0.5,
        limit: float | None = None,
        way: Literal["down", "up"] = "down",
    ) -> Tensor:
        """Rolls."""
        speed *= keep
        speed += grad if limit is None else opreg.clip(grad, limit)
        return weight + (lr if way == "up" else -lr) * speed

    check_op("user_heavy_ball", lr=0.1)
    speed = nd.ones(2)
    new = nd.user_heavy_ball(nd.ones(2), nd.full(2, 9), speed, lr=0.5, limit="2", way="up")
    assert_array_equal([new.asnumpy(), speed.asnumpy()], [[2.25] * 2, [2.5] * 2])
    step = sym.op.user_heavy_ball(lr=0.1, name="step")
    assert step.list_auxiliary_states() == ["step_speed"]
    with pytest.raises(ValueError, match="replace=True"):
        opreg.update_op(user_heavy_ball)

    @opreg.update_op(name="user_heavy_ball", replace=True)
    def rewritten(weight: Tensor) -> Tensor:
        return 2 * weight

    assert nd.user_heavy_ball(nd.ones(1)).asscalar() == 2


def test_a_users_whole_record():
    def running_sum(xp, data, *, scale):
        return scale * xp.cumsum(data)

    def gradient(forward, grad):
        backwards = forward.ops.flip(grad, axis=0)
        return [forward.ops.flip(forward.ops.user_sums(backwards, scale=forward.scale), axis=0)]

    opreg.register(
        Op(
            name="user_running_sum",
            aliases=("user_sums",),
            inputs=(Input("data", "A vector."),),
            params=(Param("scale", parsers.Float(), 1.0),),
            compute={("cpu", "dense"): opreg.array_compute(running_sum)},
            gradient=gradient,
        )
    )
    check_op("user_running_sum", [np.arange(4, dtype="float32")], scale=2)
    assert_allclose(nd.user_sums(nd.ones(3)).asnumpy(), [1, 2, 3])
    assert sym.user_sums(sym.var("x")).infer_shape(x=(3,))[1] == [(3,)]


def test_an_array_op_cannot_hand_out_its_input_or_a_wrong_shape():
    @opreg.array_op(gradient=None)
    def user_head(xp, data: Array, *, count: Annotated[int, parsers.Int(1)]):
        return data[:count]

    source = nd.ones(3)
    nd.user_head(source, count=3)[:] = 0
    assert_array_equal(source.asnumpy(), 1)
    with pytest.raises(ValueError, match=r"computed \[\(2,\)\], but inferred \[\(3,\)\]"):
        nd.user_head(source, count=2)


def positional_parameter(weight: Tensor, lr: float): ...
def reserved_name(weight: Tensor, *, out: float): ...
def bad_default(weight: Tensor, *, keep: Momentum = 2.0): ...
def unknown_kind(weight: Tensor, *, table: dict): ...


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (positional_parameter, "keyword-only"),
        (reserved_name, "reserved"),
        (bad_default, r"keep: expected float in \[0, 1\]"),
        (unknown_kind, "table: annotate it"),
    ],
)
def test_bad_declarations_are_refused(rule, message):
    with pytest.raises(opreg.OpregError, match=message):
        opreg.update_op(rule)
    assert rule.__name__ not in opreg.list_ops()


def test_a_built_in_name_is_taken_even_before_its_op_is_declared():
    assert output_of("""
        try:
            opreg.update_op(name="Pooling")(lambda weight: weight)
        except opreg.base.MXNetError as error:
            print("exists" in str(error))
    """) == ["True"]
