"""Ops written as MXNet's CustomOp. The recorded cases train one inside a Module."""

import gc
import weakref

import numpy as np
import pytest

import opreg as mx
from opreg import nd, sym

ALIVE = weakref.WeakSet()


class Power(mx.operator.CustomOp):
    def __init__(self, exponent):
        self.exponent = exponent
        ALIVE.add(self)

    def forward(self, is_train, req, in_data, out_data, aux):
        self.slope = self.exponent * nd.array(in_data[0].asnumpy() ** (self.exponent - 1))
        self.assign(out_data[0], req[0], in_data[0].asnumpy() ** self.exponent)
        self.assign(out_data[1], req[1], float(is_train))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * self.slope)


class PowerProp(mx.operator.CustomOpProp):
    def __init__(self, exponent):
        super().__init__()
        self.exponent = int(exponent)

    def list_outputs(self):
        return ["power", "mode"]

    def create_operator(self, ctx, in_shapes, in_dtypes):
        return Power(self.exponent)


@pytest.fixture(autouse=True)
def _registered():
    mx.operator.register("power")(PowerProp)


def test_each_recorded_call_has_its_own_instance_until_the_tape_goes():
    x = nd.array([1, 2])
    x.attach_grad()
    with mx.autograd.record():
        squares, mode = nd.Custom(x, op_type="power", exponent=2)
        total = nd.Custom(squares, op_type="power", exponent=2)[0]
    total.backward()
    assert (x.grad.asnumpy().tolist(), mode.asnumpy().tolist()) == ([4, 32], [1, 1])
    del squares, mode, total
    gc.collect()
    assert not ALIVE


def test_a_saved_graph_runs_it():
    net = sym.load_json(
        sym.Custom(data=sym.var("x"), op_type="power", exponent=3, name="p").tojson()
    )
    assert net.list_outputs() == ["p_power", "p_mode"]
    mx.test_utils.check_numeric_gradient(net[0], [np.array([0.5, 1.5])], rtol=1e-2)
    assert net.eval(x=nd.ones(1))[1].asscalar() == 0


def test_a_class_may_be_replaced_and_may_take_sparse_arrays():
    class Sparse(PowerProp):
        def infer_storage_type(self, in_stype):
            return in_stype, [in_stype[0], "default"], []

        def infer_storage_type_backward(self, ograd, inputs, outputs, igrad, aux):
            return ograd, inputs, outputs, inputs, aux

    x = nd.array([[0, 3]]).tostype("csr")
    with pytest.warns(mx.StorageFallbackWarning):
        assert nd.Custom(x, op_type="power", exponent=2)[0].stype == "default"
    mx.operator.register("power")(Sparse)
    x.attach_grad()
    with mx.autograd.record():
        squares = nd.Custom(x, op_type="power", exponent=2)[0]
    squares.backward()
    assert (squares.data.asscalar(), x.grad.data.asscalar()) == (9, 6)


def test_refusals():
    with pytest.raises(mx.OpregError, match="did you mean 'power'"):
        nd.Custom(nd.ones(1), op_type="powr")
    with pytest.raises(mx.OpregError, match="subclass of CustomOpProp"):
        mx.operator.register("op")(Power)
    mx.operator.register("short")(type("Short", (PowerProp,), {"infer_shape": lambda _, s: (s, s)}))
    with pytest.raises(mx.OpregError, match="Short.infer_shape must give .* 2 outputs"):
        nd.Custom(nd.ones(1), op_type="short", exponent=1)
